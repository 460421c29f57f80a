"""Each move of `latest` is announced, whenever its run ends, and a night with nothing new is not."""

import pytest

from shardmill import flows
from shardmill.store.history import History
from shardmill.store.objects import Store
from shardmill.tasks.support import artifacts
from support.pictures import picture
from support.platform import Api, eventually
from support.runs import recipe_for


class Killed(Exception):
    pass


@pytest.fixture
def sent(monkeypatch):
    """The events that reached the server, repeats too."""
    send, events = artifacts._send, []

    async def record(event):
        await send(event)
        events.append(event)

    monkeypatch.setattr(artifacts, "_send", record)
    return events


def test_the_next_run_announces_what_a_killed_one_published(photos, store, prefect_server, monkeypatch):
    recipe, advance = recipe_for(photos, store), History.advance

    def then_die(self, version):
        advance(self, version)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(History, "advance", then_die)
        flows.run(recipe)
    result = flows.run(recipe)

    def announced():
        events = Api(prefect_server).events(artifacts.PUBLISHED_EVENT)
        return [event for event in events if event["payload"]["uri"] == result.uri]

    (event,) = eventually(announced, "the event")
    assert event["payload"]["counts"] == {"kept": 24}
    assert "flow-run" in {related["prefect.resource.role"] for related in event["related"]}


def test_only_a_move_of_latest_is_announced_and_so_is_a_move_back(photos, store, sent):
    recipe = recipe_for(photos, store)
    first, _ = flows.run(recipe), flows.run(recipe)
    picture(99).save(photos / "cat/new.jpg")
    second = flows.run(recipe)
    (photos / "cat/new.jpg").unlink()
    flows.run(recipe)
    assert [event.payload["version"] for event in sent] == [first.version, second.version, first.version]
    assert len({event.id for event in sent}) == 3


def test_an_event_that_the_server_did_not_take_waits_for_the_next_run(photos, store, sent, monkeypatch):
    def refuse(**options):
        raise ConnectionRefusedError("no websockets")

    with monkeypatch.context() as patch:
        patch.setattr(artifacts, "get_events_client", refuse)
        result = flows.run(recipe_for(photos, store))
    assert result.published and not sent and "the next run sends it" in result.notes[-1]
    flows.run(recipe_for(photos, store))
    assert len(sent) == 1


def test_a_repeat_has_the_same_id_so_that_prefect_drops_it(photos, store, sent, monkeypatch):
    delete = Store.delete

    def die_first(self, *paths):
        if any(path.endswith(".unannounced") for path in paths):
            raise Killed
        delete(self, *paths)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Store, "delete", die_first)
        flows.run(recipe_for(photos, store))
    flows.run(recipe_for(photos, store))
    assert [event.id for event in sent] == [sent[0].id] * 2
