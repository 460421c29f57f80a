"""Download and check photos from a slow loopback server, beside img2dataset in a venv of its own."""

import asyncio
import json
import multiprocessing
import os
import socket
import subprocess
import tempfile
import time
import venv
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pyarrow as pa
from common import parser, show

from shardmill import ingest
from shardmill.cores import core_count
from shardmill.recipe.compute import Compute
from shardmill.recipe.stages import Download
from shardmill.samples.schema import LISTED, conform
from shardmill.store.files import machine_cache
from shardmill.store.objects import Store

DELAY = 0.05
CONNECTIONS = 128


def serve(listener: socket.socket, photos: list[Path]) -> None:
    """A bare HTTP server, so that it takes little of the CPU that both contenders need."""
    head = b"HTTP/1.1 %b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
    replies = [head % (b"200 OK", len(data)) + data for data in map(Path.read_bytes, photos)]

    class Connection(asyncio.Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            self.transport, self.request = transport, b""

        def data_received(self, data: bytes) -> None:
            self.request += data
            if self.request.endswith(b"\r\n\r\n"):
                name, self.request = self.request.split(maxsplit=2)[1][1:].removesuffix(b".jpg"), b""
                reply = replies[int(name) % len(replies)] if name.isdigit() else head % (b"404 Not Found", 0)
                asyncio.get_running_loop().call_later(DELAY, self.transport.write, reply)

    async def forever() -> None:
        server = await asyncio.get_running_loop().create_server(Connection, sock=listener, backlog=1024)
        await server.serve_forever()

    asyncio.run(forever())


def ours(urls: list[str], folder: Path) -> float:
    import shardmill.ingest.runner  # noqa: F401  (the peer's figure leaves out its imports too)

    samples = conform(pa.table({"uri": urls, "status": ["kept"] * len(urls)}), LISTED)
    store = Store(str(folder))
    download = Download(per_host=CONNECTIONS, connections=CONNECTIONS, allow_private=True)
    start = time.perf_counter()
    plan = ingest.plan(samples, store, download, part_size=Compute().part_size, refresh=False)
    with ThreadPoolExecutor(ingest.parts_at_once(plan, download)) as pool:
        parts = map(plan.rows, plan.parts)
        list(pool.map(lambda rows: ingest.ingest_part(rows, store, download, lambda count: None), parts))
    joined = ingest.join(samples, store, download).samples
    elapsed = time.perf_counter() - start
    if joined["sha256"].null_count:
        raise SystemExit(f"shardmill failed on {joined['sha256'].null_count} images")
    return len(urls) / elapsed


def peer(program: Path, urls: list[str], folder: Path, *, reencode: bool, threads: int) -> float:
    """img2dataset's own figure: from its first shard's start to its last one's end, without start-up."""
    (folder / "urls.txt").write_text("\n".join(urls))
    options = {
        "url_list": folder / "urls.txt",
        "output_folder": folder / "out",
        "output_format": "parquet",
        "processes_count": core_count(),
        "thread_count": max(1, threads // core_count()),
        "number_sample_per_shard": -(-len(urls) // core_count()),
        # It still decodes and hashes each image, as shardmill does.
        "resize_mode": "no",
        "skip_reencode": not reencode,
        "extract_exif": False,
    }
    command = [str(program), *(f"--{name}={value}" for name, value in options.items())]
    offline = {"WANDB_MODE": "disabled", "NO_ALBUMENTATIONS_UPDATE": "1"}
    subprocess.run(command, check=True, capture_output=True, env=os.environ | offline)
    shards = [json.loads(path.read_text()) for path in folder.glob("out/*_stats.json")]
    if failures := len(urls) - sum(shard["successes"] for shard in shards):
        raise SystemExit(f"img2dataset failed on {failures} images")
    return len(urls) / (max(s["end_time"] for s in shards) - min(s["start_time"] for s in shards))


def in_scratch(run: Callable[[Path], float]) -> float:
    """Deleting the files frees their page cache. On a virtual machine, memory is slow at its first use."""
    with tempfile.TemporaryDirectory() as scratch:
        return run(Path(scratch))


def installed_peer(folder: Path) -> Path:
    program = folder / "bin" / "img2dataset"
    if not program.exists():
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", "img2dataset"], check=True)
    return program


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--images", type=int, default=10_000)
    arguments.add_argument(
        "--peer-venv", type=Path, default=machine_cache() / "img2dataset", help="made if absent"
    )
    options = arguments.parse_args()
    program = installed_peer(options.peer_venv)
    os.environ["no_proxy"] = "127.0.0.1"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        photos = sorted(options.data.glob("flowers/*/*.jpg"))
        server = multiprocessing.Process(target=serve, args=(listener, photos), daemon=True)
        server.start()
        urls = [f"http://127.0.0.1:{listener.getsockname()[1]}/{n}.jpg" for n in range(options.images)]
        rate, fastest = 0.0, 0.0
        # Each gets two turns. img2dataset may do better with fewer threads than it is allowed connections.
        for threads in (CONNECTIONS, CONNECTIONS // 2):
            fastest = max(fastest, in_scratch(partial(peer, program, urls, reencode=False, threads=threads)))
            rate = max(rate, in_scratch(partial(ours, urls)))
        usual = in_scratch(partial(peer, program, urls, reencode=True, threads=CONNECTIONS // 2))
        server.terminate()
    peers = {"no resize, no re-encoding": fastest, "no resize": usual}
    title = f"{len(urls):,} photos, {DELAY * 1000:.0f} ms delay, {CONNECTIONS} connections (images/s)"
    rows = [[name, round(rate), round(theirs), rate / theirs] for name, theirs in peers.items()]
    show(title, ["img2dataset's settings", "shardmill", "img2dataset", "ratio"], rows)


if __name__ == "__main__":
    main()
