"""Pre-flight checks of models and devices, against a hub of the test's own."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub.constants
import pytest

from shardmill import embed
from shardmill.embed import devices
from shardmill.embed.models.files import locate
from shardmill.errors import InputError
from shardmill.samples.features import FeatureSpec
from support.embedding import embedder
from support.gpus import with_cards
from support.models import tiny_model

FIRST, SECOND = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        _, owner, name, _, revision, filename = self.path.split("/", 5)
        commits = self.server.models.get(f"{owner}/{name}", {})
        commit = max(commits, default="") if revision == "main" else revision
        content = commits.get(commit, {}).get(filename)
        self.send_response(200 if content else 404 if commits else 401)
        self.send_header("X-Repo-Commit", commit)
        if content:
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        else:
            self.send_header("X-Error-Code", "EntryNotFound" if commits else "RepoNotFound")
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.models, server.requests = {}, []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    yield server
    server.shutdown()
    server.server_close()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_hub_model_is_downloaded_quietly_and_then_needs_no_network(hub, tiny, photos, capfd):
    hub.models["lab/tiny"] = {FIRST: contents(tiny)}
    embed.check_model("lab/tiny")
    assert not any("safetensors" in path for path in hub.requests)
    model = embedder("lab/tiny", precision="fp32")
    assert model.resolved.revision == FIRST
    assert (model.embed(photos) == embedder(tiny, precision="fp32").embed(photos)).all()
    assert capfd.readouterr() == ("", "")

    hub.requests.clear()
    embed.check_model("lab/tiny")
    locate("lab/tiny", FIRST)
    assert embed.model_identity("lab/tiny") == "lab/tiny"
    assert not hub.requests


def test_loading_keeps_to_the_resolved_commit(hub, tiny, tmp_path):
    hub.models["lab/moving"] = {
        FIRST: contents(tiny),
        SECOND: contents(tiny_model(tmp_path / "newer", seed=1)),
    }
    embed.check_model("lab/moving")
    assert locate("lab/moving", FIRST).weights[0].read_bytes() == contents(tiny)["model.safetensors"]


@pytest.mark.parametrize("name", ["lab/absent", "not a name", ""])
def test_an_unknown_hub_name(hub, name):
    with pytest.raises(InputError, match=f"Model '{name}' is neither a local path nor a model"):
        embed.check_model(name)


def test_a_text_model(hub):
    hub.models["lab/bert"] = {FIRST: {"config.json": json.dumps({"model_type": "bert"}).encode()}}
    with pytest.raises(InputError, match="'lab/bert' is not a timm or transformers image model"):
        embed.check_model("lab/bert")
    assert all(path.endswith("/config.json") for path in hub.requests)


def test_a_hub_that_does_not_answer(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.shutdown()
    hub.server_close()
    with pytest.raises(InputError, match="'lab/tiny' is not in the local cache and could not be fetched"):
        embed.check_model("lab/tiny")


@pytest.mark.parametrize("name", ["weights.pth", "./weights", "/no/such/folder", "runs/3/best"])
def test_a_missing_path_is_not_looked_for_on_the_hub(hub, name):
    with pytest.raises(InputError, match=f"Model '{name}' does not exist"):
        embed.check_model(name)
    assert not hub.requests


def test_a_folder_without_weights_or_with_a_broken_config(tmp_path):
    with pytest.raises(InputError, match=r"has no complete model\.safetensors"):
        embed.check_model(str(tmp_path))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match=r"config\.json can't be read as JSON"):
        embed.check_model(str(tmp_path))


def test_a_local_model_is_known_by_its_content(tiny, tmp_path):
    moved = shutil.copytree(tiny, tmp_path / "moved")
    assert embed.model_identity(str(moved)) == embed.model_identity(tiny)
    assert embed.model_identity(tiny_model(moved, seed=1)) != embed.model_identity(tiny)


@pytest.mark.parametrize(
    ("device", "gpus", "message"),
    [
        ("cuda", 0, "no CUDA GPU"),
        ("cuda:2", 2, "only 2 CUDA"),
        ("mps", 1, "no Apple GPU"),
        ("tpu", 0, "'tpu' is unknown"),
    ],
)
def test_an_absent_device(monkeypatch, device, gpus, message):
    with_cards(monkeypatch, *[None] * gpus)
    monkeypatch.setattr(devices, "has_mps", lambda: False)
    with pytest.raises(InputError, match=message):
        embed.check_device(device)


@pytest.mark.parametrize(
    ("gpus", "mps", "expected"), [(1, True, "cuda"), (0, True, "mps"), (0, False, "cpu")]
)
def test_auto_tries_cuda_then_mps_then_the_cpu(monkeypatch, gpus, mps, expected):
    with_cards(monkeypatch, *[None] * gpus)
    monkeypatch.setattr(devices, "has_mps", lambda: mps)
    assert devices.pick_device("auto", "auto") == expected
    assert devices.pick_device("auto", "int8") == "cpu"


def test_a_precision_that_cannot_be(tiny, monkeypatch):
    with_cards(monkeypatch, None)
    with pytest.raises(InputError, match="'int8' runs on the CPU only"):
        embed.resolve(FeatureSpec(tiny, precision="int8"), "cuda")
    with pytest.raises(InputError, match="'fp8' is unknown"):
        embed.resolve(FeatureSpec(tiny, precision="fp8"), "cpu")
