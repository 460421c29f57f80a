"""A list whose site gives it new tokens every night."""

from shardmill import flows
from shardmill.cli import main
from shardmill.ingest import tokens
from shardmill.store import bundles
from shardmill.store.objects import Store
from support.pictures import encoded, picture
from support.runs import NO_AUDIT, rows_of
from support.traces import find_traces
from support.web import Reply, serving


def test_the_tokens_of_many_nights_take_few_requests_to_s3(seaweedfs_bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(bundles, "MOST_SMALL", 1)
    read, paths = Store.read, []
    monkeypatch.setattr(Store, "read", lambda self, path: paths.append(path) or read(self, path))
    sources = [{"kind": "table", "uri": str(listing := tmp_path / "urls.csv")}]
    recipe = {"name": "web", "sources": sources, "store": seaweedfs_bucket, "audit": NO_AUDIT}
    with serving({f"/0.jpg?token={night}": encoded(picture(1)) for night in range(3)}) as site:
        for path in list(site.pages):
            listing.write_text(f"url\n{site.url(path)}\n")
            flows.run(recipe | {"download": {"allow_private": True}})
    paths.clear()
    assert len(tokens.answers(Store(seaweedfs_bucket)).rows()) == 3
    assert sum(path.startswith("records/") for path in paths) == 1


def test_a_dead_url_stays_and_a_forgotten_one_stays_out(tmp_path):
    dying, forgotten, other = (encoded(picture(seed)) for seed in range(3))
    store, sources = tmp_path / "store", [{"kind": "table", "uri": str(listing := tmp_path / "urls.csv")}]
    recipe = {"name": "web", "sources": sources, "store": str(store), "audit": NO_AUDIT, "keep_last": 1}
    with serving() as site:

        def night(token, *replies):
            pages = {f"/{number}.jpg?token=secret{token}": reply for number, reply in enumerate(replies)}
            site.pages.update(pages)
            listing.write_text("url\n" + "".join(f"{site.url(path)}\n" for path in pages))
            result = flows.run(recipe | {"download": {"allow_private": True}})
            main(["gc", "--store", str(store), "--keep-downloads-days", "0", "--yes"])
            return [row["status"] for _, row in sorted(rows_of(result).items())]

        assert night(0, dying, forgotten, other) == ["kept"] * 3
        main(["forget", str(store / "datasets/web"), site.url("/1.jpg?token=secret0"), "--yes"])
        assert night(1, Reply(status=404), forgotten, other) == ["kept", "filtered", "kept"]
    assert find_traces(store, {"image": forgotten[-70:], "token": b"secret"}) == {}
    assert find_traces(store / "originals", {"image": dying[-70:]})
