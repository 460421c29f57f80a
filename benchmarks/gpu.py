"""Checks every CUDA path, and times it beside plain torch, on data that it makes. It needs no network.

It exits with 1 if any path has a fault. `--device cpu` rehearses it small, on CPU tensors.
"""

import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar
from unittest import mock

import numpy as np
import torch
from common import parser, seconds, show
from embed import gpu_checks

from shardmill import embed
from shardmill.cores import gpu_problems, usable_gpus
from shardmill.embed.devices import fast_precisions
from shardmill.embed.text.encoding import embed_captions, text_spec
from shardmill.embed.text.references import REFERENCE_CAPTIONS
from shardmill.knn import Neighbors, approximate, cuda, engine, graph, search
from shardmill.knn.incremental import Earlier
from shardmill.loaders.prefetch import Prefetcher
from shardmill.samples.blocks import blocks, seeded_sample
from shardmill.samples.features import FeatureSpec

T = TypeVar("T")
# A path, its items a second, plain torch's, and its faults.
Row = tuple[str, float, float, str]
K = 50
CHECKED_ROWS = 500


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def faults(found: dict[str, object]) -> str:
    return "; ".join(fault for fault, present in found.items() if present)


def made_up_features(count: int, width: int) -> np.ndarray:
    """Like a model's: many classes, and few directions that matter."""
    rng = np.random.default_rng(0)
    normal = partial(rng.standard_normal, dtype=np.float32)
    latent = normal((1000, 32))[rng.integers(1000, size=count)] + 0.7 * normal((count, 32))
    return latent @ normal((32, width)) + normal((count, width))


def plain_search_rate(x: np.ndarray, device: str) -> float:
    """Rows a second of a float32 product and `topk`, timed on some of the rows."""
    base = torch.from_numpy(x).to(device)
    norms, asked = base.square().sum(1), base[: len(x) // 20]

    def work(queries: torch.Tensor) -> None:
        for block in queries.split(max(1, (1 << 28) // len(x))):
            found = torch.addmm(norms, block, base.T, alpha=-2).topk(K + 1, largest=False)
        found.indices.cpu()

    work(asked[:100])
    return len(asked) / seconds(partial(work, asked))


def search_checks(device: str, count: int, width: int) -> Iterator[Row]:
    """The truth is the CPU's answer for a sample of the rows."""
    x, rows, old = made_up_features(count, width), seeded_sample(count, CHECKED_ROWS), count * 99 // 100
    plain, truth = plain_search_rate(x, device), graph.search_rows(x, rows, K, "l2", "cpu")
    history = np.where(np.arange(count) < old, np.arange(count), -1)

    def inexact(found: Neighbors, expected: Neighbors, rows: np.ndarray | slice = rows) -> str:
        same = all(np.array_equal(ours[rows], theirs) for ours, theirs in zip(found, expected, strict=True))
        return faults({"differs from the CPU's answer": not same})

    def by_cells(x: np.ndarray, earlier: Earlier | None = None) -> graph.Graph:
        job = graph.self_job(x, K, "l2")
        return graph.answer(job, "cuda", None, earlier, recall=graph.RECALL, updatable=True)

    def too_rough(answer: graph.Graph) -> str:
        indices, distances = (array[rows] for array in answer.found)
        recall = np.mean(distances[:, :10] <= truth.distances[:, 9:10])
        measured = np.linalg.norm(x[indices].astype(np.float64) - x[rows, None], axis=2)
        return faults(
            {
                f"recall is {recall:.3f}": recall < graph.RECALL - 0.02,
                "distances are wrong": not np.allclose(distances, measured, 1e-12),
                "fell back to the exact search": answer.recall is None,
            }
        )

    # This also compiles the kernels, outside the timings.
    before = graph.self_search(x[:old], K, "l2", "cuda")
    found, took = timed(partial(search, x, K, device="cuda"))
    yield "exact search", count / took, plain, inexact(found, truth)

    found, took = timed(partial(graph.self_search, x, K, "l2", "cuda", None, Earlier(before, history)))
    yield "exact update, 1% added", count / took, plain, inexact(found, truth)

    asked = np.roll(x[: count // 4], 1, axis=1)
    found, took = timed(partial(search, x, K, asked, device="cuda"))
    expected = search(x, K, asked[:CHECKED_ROWS], device="cpu")
    yield (
        "exact search by other queries",
        len(asked) / took,
        plain,
        inexact(found, expected, slice(CHECKED_ROWS)),
    )

    first = by_cells(x[:old])
    answer, took = timed(partial(by_cells, x))
    yield "approximate search", count / took, plain, too_rough(answer)

    earlier = Earlier(first.found, history, cells=first.cells, spare=first.spare)
    answer, took = timed(partial(by_cells, x, earlier))
    yield "approximate update, 1% added", count / took, plain, too_rough(answer)

    # The screen of cards without int8, and of data that is too fine for it.
    few = x[: count // 4]
    expected, plain = graph.search_rows(few, range(100), K, "l2", "cpu"), plain_search_rate(few, device)
    with mock.patch.object(cuda, "WIDEST_INT8", 0):
        search(few[:1000], K, device="cuda")
        for allowed in (True, False):
            torch.backends.cuda.matmul.allow_tf32 = allowed
            found, took = timed(partial(search, few, K, device="cuda"))
            name = f"exact search in floats, TF32 {'on' if allowed else 'off'}"
            yield name, len(few) / took, plain, inexact(found, expected, slice(100))


def text_checks(device: str, count: int, layers: int) -> Iterator[Row]:
    """A CLIP with random weights, whose tokens are the captions' words. The truth is fp32 on the CPU."""
    import tokenizers
    import transformers

    words = ["<pad>", "<unk>", *sorted(set(" ".join(REFERENCE_CAPTIONS).split())), "<end>"]
    numbers = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    ending = [("<end>", numbers["<end>"])]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <end>", special_tokens=ending)
    text = {"vocab_size": len(words), "num_hidden_layers": layers, "eos_token_id": numbers["<end>"]}
    vision = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 24}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(text_config=text | {"bos_token_id": 0}, vision_config=vision)
    model = transformers.CLIPModel(config).eval()
    captions = [REFERENCE_CAPTIONS[number % len(REFERENCE_CAPTIONS)] for number in range(count)]

    @torch.inference_mode()
    def plain(captions: list[str]) -> np.ndarray:
        rows = []
        for batch in blocks(len(captions), 256):
            tokens = torch.tensor([each.ids for each in tokenizer.encode_batch(captions[batch])])
            rows.append(model.text_projection(model.text_model(tokens.to(model.device)).pooler_output))
        return torch.cat(rows).float().cpu().numpy()

    dtypes = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
    with tempfile.TemporaryDirectory() as folder:
        transformers.logging.disable_progress_bar()
        model.save_pretrained(folder)
        tokenizer.save(f"{folder}/tokenizer.json")
        tokenizer.enable_padding()
        truth = plain(captions[:8])
        for precision in (each for each in dtypes if each in ("fp32", *fast_precisions(device))):
            spec = text_spec(FeatureSpec(folder, precision=precision))
            ours = partial(embed_captions, embed.load(spec, embed.resolve(spec, device), device))
            found = np.concatenate(list(ours(captions[:8])))
            error = np.linalg.norm(found - truth) / np.linalg.norm(truth)
            model.to(device, dtypes[precision])
            plain(captions[:256])
            yield (
                f"text tower in {precision}",
                count / seconds(partial(list, ours(captions))),
                count / seconds(partial(plain, captions)),
                faults({f"off by {error:.1e}": not error < (1e-4 if precision == "fp32" else 0.05)}),
            )


def prefetch_checks(device: str, count: int, side: int) -> Iterator[Row]:
    """A step keeps the device busy, and only then reads its batch, which a careless copy would overwrite."""
    torch.manual_seed(0)
    pool = [torch.randint(256, (64, 3, side, side), dtype=torch.uint8) for _ in range(7)]
    batches = [{"image": pool[number % len(pool)]} for number in range(count)]
    weights = torch.randn(8 * side, 8 * side, device=device)

    def train(batches: Iterable[dict[str, torch.Tensor]]) -> list[int]:
        sums = []
        for batch in batches:
            weights.mm(weights)
            sums.append(batch["image"].sum(dtype=torch.int32))
        return torch.stack(sums).tolist()

    def plain() -> list[int]:
        return train({"image": batch["image"].to(device)} for batch in batches)

    train(Prefetcher(batches[:8], device))
    (ours, took), (theirs, plain_took) = timed(lambda: train(Prefetcher(batches, device))), timed(plain)
    wrong = faults({"batches differ": ours != theirs})
    yield "prefetch to the device", 64 * count / took, 64 * count / plain_took, wrong


def main() -> None:
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    arguments.add_argument("--only", nargs="+", choices=["search", "images", "text", "prefetch"])
    options = arguments.parse_args()
    device, small = options.device, options.device == "cpu"
    if small:
        engine.usable_gpus = lambda device: ["cpu"]  # type: ignore[attr-defined]
        graph.FEWEST_ROWS_FOR_CELLS, approximate.MOST_SCANNED = 1000, 1
    elif not usable_gpus("cuda"):
        sys.exit(" ".join(gpu_problems("cuda")) or "There is no CUDA GPU here; rehearse with --device cpu.")
    checks = {
        "search": partial(search_checks, device, *((12_000, 64) if small else (500_000, 384))),
        "images": partial(gpu_checks, device, *((16, 32) if small else (2048, 224))),
        "text": partial(text_checks, device, *((16, 1) if small else (8192, 12))),
        "prefetch": partial(prefetch_checks, device, *((20, 16) if small else (500, 224))),
    }
    table = []
    for name in options.only or checks:
        try:
            for path, ours, plain, found in checks[name]():
                print(f"{path}: {found or 'right'}", flush=True)
                table.append([path, round(ours), round(plain), ours / plain, found])
        except Exception as error:  # The other paths are still worth the rented minutes.
            traceback.print_exc()
            table.append([name, "", "", "", type(error).__name__])
        torch.cuda.empty_cache()
    gpus = ["cpu"] if small else usable_gpus("cuda")
    place = "CPU tensors" if small else ", ".join(map(torch.cuda.get_device_name, gpus))
    screens = ["int8" if screen.packing else "float32" for screen in cuda.proven_screens(gpus, 384)]
    title = f"Rows, images or captions a second on {place}; screens: {', '.join(screens)}"
    show(title, ["path", "shardmill", "plain torch on one device", "ratio", "faults"], table)
    sys.exit(any(row[-1] for row in table))


if __name__ == "__main__":
    main()
