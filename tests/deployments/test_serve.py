"""`shardmill serve` with its embedded server, used through a real browser."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from shardmill.recipe import Recipe
from shardmill.store.versions import open_version
from support.docs import ROOT
from support.models import tiny_model
from support.pictures import encoded, image_folder, picture
from support.platform import PATIENCE, Api, database_bytes, eventually, own_environment
from support.runs import NO_AUDIT, command, recipe_for, write_recipe
from support.servers import free_port, is_listening, running
from support.web import Reply, serving

pytestmark = pytest.mark.platform

PUBLISHED = "shardmill.version.published"
SECRET = "hunter2-signature"
OFFLINE = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    photos = image_folder(folder / "photos", {"cat": 8, "dog": 6})
    shutil.copy(photos / "cat" / "000.jpg", photos / "cat" / "copy.jpg")
    # The form would give a folder output a shard_size, if it opened the wrong tab.
    outputs = [{"format": "folder"}, {"format": "hdf5"}]
    store, port, log = folder / "store", free_port(), folder / "log"
    first = recipe_for(
        photos, store, tiny_model(folder / "model"), outputs=outputs, audit={"duplicates": "flag"}
    )
    shutil.copy(ROOT / "examples" / "custom_step.py", folder)
    first["steps"] = [{"use": "custom_step:sharpness", "options": {"side": 32}}]
    with serving({"/slow.jpg": Reply(delay=10 * PATIENCE)}) as site:
        site.pages[table := f"/urls.csv?token={SECRET}"] = (
            f"url,label\n{site.url('/slow.jpg')},owl\n".encode()
        )
        second = {
            "name": "web",
            "sources": [{"kind": "folder", "uri": "photos"}, {"kind": "table", "uri": site.url(table)}],
            "download": {"allow_private": True, "timeout": 10 * PATIENCE},
            "audit": NO_AUDIT,
            "store": "web-store",
        }
        recipes = [write_recipe(folder / f"{each['name']}.json", each) for each in (first, second)]
        serve = command("serve", *recipes, "--cron", "0 2 29 2 *", "--port", port)
        with running(serve, log, env=own_environment(folder / "home")) as process:
            eventually(lambda: process.poll() is not None or "Ctrl-C" in log.read_text(), "serve to start")
            ui = f"http://127.0.0.1:{port}"
            assert re.search(rf"UI +{ui}\n", log.read_text()), log.read_text()
            stored = Path(re.search(r"Sign in .*`cat (.*)`", log.read_text())[1])
            assert stored.stat().st_mode & 0o077 == 0
            password = stored.read_text().strip()
            api = Api(f"{ui}/api", password)
            yield SimpleNamespace(ui=ui, api=api, password=password, folder=folder, site=site)
            process.terminate()
            assert process.wait(PATIENCE) == 0
            assert not is_listening(port)
            written = database_bytes(folder / "home") + log.read_bytes()
            assert b"env://SHARDMILL_SECRET_WEB_SOURCES_1_URI" in written
            assert SECRET.encode() not in written
            assert password.encode() not in written


@pytest.fixture(scope="module")
def page(served):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    outside = []
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=chromium, args=OFFLINE.split()) as browser,
    ):
        page = browser.new_page(viewport={"width": 1280, "height": 900}, reduced_motion="reduce")
        page.set_default_timeout(120_000)
        page.route(
            lambda url: not url.startswith(f"{served.ui}/"),
            lambda route: (outside.append(route.request.url), route.abort()),
        )
        page.goto(f"{served.ui}/v2/")
        page.locator("input[type=password]").fill(served.password)
        page.keyboard.press("Enter")
        page.locator("input[type=password]").wait_for(state="detached")
        yield page
    assert not outside


def documented_automation(api):
    """The automation that the manual shows, starting a deployment that no worker takes."""
    manual = (ROOT / "docs" / "production.md").read_text()
    automation = yaml.safe_load(re.search(r"```yaml\n(name: train.*?)```", manual, re.DOTALL)[1])
    flow = api.ask("POST", "/flows/", {"name": "train"})
    deployment = api.ask("POST", "/deployments/", {"name": "model", "flow_id": flow["id"]})
    automation["actions"][0]["deployment_id"] = deployment["id"]
    api.ask("POST", "/automations/", automation)


def answer_to_submit(page):
    with page.expect_response("**/create_flow_run") as waited:
        page.get_by_role("button", name="Submit").click()
    return waited.value


def submit(page):
    answer = answer_to_submit(page)
    assert answer.status == 201, answer.text()
    return answer.json()["id"]


def test_a_custom_run_publishes_and_an_unchanged_one_waits_for_its_slot(served, page):
    api = served.api
    documented_automation(api)
    deployment = api.deployment("photos")
    assert deployment["entrypoint"] == "shardmill.flows.pipeline.build"

    page.goto(f"{served.ui}/v2/deployments/deployment/{deployment['id']}")
    page.get_by_role("button", name="Run", exact=True).first.click()
    page.get_by_text("Custom run").click()
    page.get_by_text("Labels that are probably wrong.").wait_for()
    assert page.get_by_label("Max Failed").input_value() == str(Recipe.model_fields["max_failed"].default)
    assert page.get_by_label("Split Seed").input_value() == "0"
    assert not page.get_by_text(re.compile("^Field")).count()
    page.get_by_text("Publish although the sources lost").wait_for()
    page.get_by_label("URI").first.fill(f"https://me:{SECRET}@example.com/photos.zip")
    assert answer_to_submit(page).status == 409
    page.get_by_text("Prefect would store this secret").first.wait_for()
    # Prefect's Submit goes by the errors of the check before: the next click might only clear this one.
    page.reload()
    page.get_by_label("Split Seed").fill("7")
    page.get_by_role("button", name="Select Duplicates").click()
    page.get_by_role("option").first.wait_for()
    assert page.get_by_role("option").all_inner_texts() == ["drop", "flag", "ignore"]
    page.get_by_role("option", name="drop").click()
    page.get_by_role("listbox").wait_for(state="detached")
    page.get_by_role("button", name="Select Exact").click()
    page.get_by_role("option", name="false").click()
    store = served.folder / "another-store"
    page.locator("textarea", has_text=str(served.folder / "store")).fill(str(store))
    first = submit(page)
    page.goto("about:blank")

    recipe = deployment["parameters"]["recipe"]
    recipe |= {"store": str(store), "split_seed": 7, "audit": recipe["audit"] | {"duplicates": "drop"}}
    recipe["neighbors"]["exact"] = False
    assert api.run(first)["parameters"]["recipe"] == recipe
    eventually(lambda: api.run(first)["state_type"] != "SCHEDULED", "the run to be taken")
    second = api.start("photos", parameters={"recipe": recipe})
    first, second = api.ended(first), api.ended(second)
    assert [first["state_name"], second["state_name"]] == ["Completed"] * 2, first["state"]["message"]
    assert second["start_time"] >= first["end_time"]
    eventually(lambda: "publish" in api.tasks(second["id"]), "the tasks to be recorded")
    assert api.tasks(first["id"])["audit"] == "Completed"
    assert api.tasks(second["id"])["audit"] == "Cached"

    version = open_version(str(store / "datasets" / "photos"))
    assert "sharpness" in version.table().column_names
    artifacts = {each["description"]: each for each in api.artifacts(first["id"])}
    assert artifacts.keys() >= {"Summary", "Report", "Classes, listed and kept", "Sample duplicates"}
    assert artifacts["ingest"]["data"] == 100
    page.goto(f"{served.ui}/v2/artifacts/artifact/{artifacts['Summary']['id']}")
    page.get_by_role("cell", name=f"{version.version} (published)").wait_for()
    page.goto(f"{served.ui}/v2/artifacts/artifact/{artifacts['Sample duplicates']['id']}")
    page.wait_for_function("document.querySelector('img[alt=\"Sample duplicates\"]')?.naturalWidth")
    assert "base64" not in page.inner_text("body")
    link = re.search(r"\]\((.*)\)", artifacts["Report"]["data"])[1]
    page.goto(link)
    assert "photos" in page.title()
    page.goto("about:blank")
    with httpx.Client(trust_env=False, timeout=PATIENCE) as stranger:
        bare, auth = link.partition("&ticket")[0], tuple(served.password.split(":"))
        for other in (
            bare,
            link.replace(version.version, "0" * len(version.version)),
            f"{api.url}/admin/version",
        ):
            assert stranger.get(other).status_code == 401
        # The password opens only the stores of the recipes that are served.
        assert stranger.get(bare, auth=auth).status_code == 404
        served_copy = shutil.copytree(store, served.folder / "store", dirs_exist_ok=True)
        bare = bare.replace(store.name, served_copy.name)
        assert stranger.get(bare, auth=auth).status_code == 200
        assert stranger.get(f"{bare}%2F..%2F{version.version}", auth=auth).status_code == 404
        (report := Path(version.uri, "report.html")).unlink()
        report.symlink_to(served.folder / "photos.json")
        assert stranger.get(link).status_code == 404

    events = [event for event in api.events(PUBLISHED) if event["payload"]["name"] == "photos"]
    assert [event["payload"]["uri"] for event in events] == [version.uri]
    trainings = eventually(lambda: api.runs("model", flow="train"), "the automation")
    assert [run["parameters"] for run in trainings] == [{"dataset": version.uri}]


def test_a_try_with_bad_input_shows_its_sentence_without_a_reload_or_a_traceback(served, page):
    page.goto(f"{served.ui}/v2/deployments/deployment/{served.api.deployment('photos')['id']}/run")
    page.get_by_role("tab", name="Try without publishing").click()
    page.get_by_label("URI").first.fill(str(missing := served.folder / "gone"))
    run = submit(page)
    assert served.api.run(run)["parameters"]["until"] == "select"
    page.goto(f"{served.ui}/v2/runs/flow-run/{run}?tab=Logs")
    page.get_by_text(f"{missing} does not exist; check the path.", exact=True).first.wait_for()
    page.goto("about:blank")
    said = (served.folder / "log").read_text
    eventually(lambda: f"Finished in state Failed('{missing}" in said(), "the run's last line")
    logs = served.api.ask("POST", "/logs/filter", {"logs": {"flow_run_id": {"any_": [run]}}})
    assert "Engine execution exited" not in said() + str(logs)


def test_cancel_stops_a_run_that_blocks_no_other_dataset_and_retry_resumes_it(served):
    api, site = served.api, served.site
    run = api.start("web")
    eventually(lambda: "/slow.jpg" in site.asked(), "the download to start")

    recipe = recipe_for(
        served.folder / "photos", served.folder / "store", select={"total": 2, "per_class": 1}
    )
    failing = api.ended(api.start("photos", parameters={"recipe": recipe}))
    assert (
        failing["state"]["message"] == "The recipe: select: give only one of per_class, total and fraction."
    )
    done = eventually(lambda: finished_parts(api, run), "the folder's part")
    assert len(done) == 1

    api.set_state(run, type="CANCELLING")  # as the UI's buttons do
    assert api.ended(run)["state_name"] == "Cancelled"
    assert not (served.folder / "web-store" / "datasets" / "web" / "latest").exists()

    site.pages["/slow.jpg"] = encoded(picture(99))
    api.set_state(run, type="SCHEDULED", name="AwaitingRetry")
    eventually(lambda: api.run(run)["run_count"] == 2, "the retry")
    assert api.ended(run)["state_name"] == "Completed"
    assert open_version(str(served.folder / "web-store" / "datasets" / "web")).table().num_rows == 16
    eventually(lambda: "publish" in api.tasks(run), "the tasks to be recorded")
    assert finished_parts(api, run) - done == {"ingest: part 1 of 1"}


def finished_parts(api, run):
    tasks = api.tasks(run).items()
    return {name for name, state in tasks if name.startswith("ingest: part") and state == "Completed"}
