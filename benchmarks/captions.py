"""Swapped captions in COCO beside DataComp's filter, and scoring pairs beside a tuned transformers loop."""

import io
import json
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from common import parser, seconds, show
from PIL import Image

from shardmill import embed
from shardmill.audit.captions import CaptionEvidence
from shardmill.audit.captions.verdicts import Fault, judge
from shardmill.embed.models.towers import trained_size
from shardmill.embed.text.encoding import embed_captions, text_spec
from shardmill.embed.text.references import REFERENCE_CAPTIONS
from shardmill.recipe.audit import DEFAULT_TEXT_MODEL
from shardmill.samples.features import FeatureSpec
from shardmill.samples.vectors import unit_rows
from shardmill.threads import thread_map

Photo = tuple[bytes, list[str]]
Vectors = tuple[np.ndarray, np.ndarray]
ROUNDS = 3


def coco(data: Path) -> list[Photo]:
    photos = []
    for split in ("train2017", "val2017"):
        listed = json.loads((data / f"coco/annotations/captions_{split}.json").read_text())
        for image in listed["images"]:
            own = [
                each["caption"].strip() for each in listed["annotations"] if each["image_id"] == image["id"]
            ]
            photos.append(((data / "coco" / split / image["file_name"]).read_bytes(), own))
    return photos


class Ours:
    def __init__(self, model: str) -> None:
        spec = FeatureSpec(model, trained_size(model))
        self.pictures, self.texts = (
            embed.load(each, embed.resolve(each, "cpu"), "cpu") for each in (spec, text_spec(spec))
        )

    def windows(self, texts: list[str]) -> list[np.ndarray]:
        return list(embed_captions(self.texts, texts))

    def __call__(self, images: list[bytes], texts: list[str]) -> Vectors:
        return self.pictures.embed(images), np.concatenate(self.windows(texts))


def transformers_loop(model: str, precision: str, batch: int) -> Callable[[list[bytes], list[str]], Vectors]:
    """Batches in inference mode with fused attention, and JPEGs decoded at a reduced size on threads."""
    import torch
    import transformers

    dtype, side = torch.bfloat16 if precision == "bf16" else torch.float32, trained_size(model)
    network = transformers.AutoModel.from_pretrained(model, dtype=dtype, attn_implementation="sdpa").eval()
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    # SigLIP was trained on padded texts, and CLIP never sees its padding.
    padding = "longest" if network.config.model_type == "clip" else "max_length"

    def decoded(data: bytes) -> Image.Image:
        image = Image.open(io.BytesIO(data))
        image.draft("RGB", (2 * side, 2 * side))
        return image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC)

    @torch.inference_mode()
    def run(images: list[bytes], texts: list[str]) -> Vectors:
        pictures, found = list(thread_map(decoded, images)), []
        for start in range(0, len(images), batch):
            pixels = processor(pictures[start : start + batch], return_tensors="pt")["pixel_values"]
            words = [text.lower() for text in texts[start : start + batch]]
            tokens = tokenizer(words, padding=padding, truncation=True, return_tensors="pt")["input_ids"]
            both = network(input_ids=tokens, pixel_values=pixels.to(dtype))
            found.append(torch.stack([both.image_embeds, both.text_embeds]).float())
        first, second = torch.cat(found, 1).numpy()
        return first, second

    return run


def speed(model: str, ours: Ours, photos: list[Photo], count: int) -> None:
    images, texts = [data for data, _ in photos[:count]], [own[0] for _, own in photos[:count]]
    exact: list[Vectors] = []
    plain = transformers_loop(model, "fp32", 8)
    plain(images[:1], texts[:1])
    took = seconds(lambda: exact.append(plain(images, texts)))
    rows: list[list[object]] = [["transformers, fp32, batches of 8", count / took, 1.0, 1.0]]
    tools = {
        f"transformers, bf16, batches of {size}": transformers_loop(model, "bf16", size) for size in (4, 16)
    }
    tools[f"shardmill, {ours.pictures.resolved.precision} and {ours.texts.resolved.precision}"] = ours
    found = {name: tool(images, texts) for name, tool in tools.items()}
    times = [
        [seconds(lambda tool=tool: tool(images, texts)) for tool in tools.values()] for _ in range(ROUNDS)
    ]
    for (name, vectors), own in zip(found.items(), zip(*times, strict=True), strict=True):
        pairs = zip(vectors, exact[0], strict=True)
        cosines = [
            float(np.vecdot(unit_rows(each), unit_rows(reference)).mean()) for each, reference in pairs
        ]
        rows.append([name, count / statistics.median(own), *cosines])
    show(f"Scoring {count} pairs", ["", "pairs/s", "cosine to fp32: pictures", "captions"], rows)


def swapped(photos: list[Photo], *, one_each: bool, share: float, seed: int) -> tuple[np.ndarray, list[str]]:
    """Each caption's photo, and the captions once a share of them has moved on to another photo."""
    rng = np.random.default_rng(seed)
    lists = [[own[rng.integers(len(own))]] if one_each else own for _, own in photos]
    owners, texts = (
        np.repeat(np.arange(len(lists)), list(map(len, lists))),
        [text for own in lists for text in own],
    )
    while True:
        chosen = rng.choice(len(texts), round(share * len(texts)), replace=False)
        if (owners[chosen] != owners[np.roll(chosen, 1)]).all():
            break
    origins = np.arange(len(texts))
    origins[chosen] = np.roll(chosen, 1)
    return owners, [texts[origin] for origin in origins]


def accuracy(ours: Ours, photos: list[Photo], seeds: int) -> None:
    known = list(dict.fromkeys([*REFERENCE_CAPTIONS, *(text for _, own in photos for text in own)]))
    pictures, windows = ours.pictures.embed(data for data, _ in photos), ours.windows(known)
    names = pa.chunked_array([list(map(str, range(len(photos))))])
    evidence = CaptionEvidence(
        hashes=names,
        pictures=pictures.__getitem__,
        texts=pa.chunked_array([known]),
        windows=np.array(list(map(len, windows))),
        text_vectors=lambda rows: np.concatenate([windows[row] for row in rows]),
        references=np.arange(len(REFERENCE_CAPTIONS)),
    )
    vector_of = {text: unit_rows(own)[0] for text, own in zip(known, windows, strict=True) if len(own)}
    rows = []
    for title, one_each, share in [
        ("five captions a photo, a tenth swapped", False, 0.1),
        ("one caption a photo, a tenth swapped", True, 0.1),
        ("five captions a photo, none swapped", False, 0.0),
    ]:
        marks: dict[str, list[np.ndarray]] = {"truth": [], "shardmill": [], "the top 30% by cosine": []}
        for seed in range(seeds if share else 1):
            owners, texts = swapped(photos, one_each=one_each, share=share, seed=seed)
            marks["truth"].append(
                np.array([text not in photos[n][1] for n, text in zip(owners, texts, strict=True)])
            )
            labels, source = pa.nulls(len(texts), pa.string()), np.zeros(len(texts), int)
            verdicts = judge(pa.array(texts), names.take(owners), labels, source, evidence)
            marks["shardmill"].append((verdicts.fault != Fault.NONE) & verdicts.sure)
            vectors = np.array([vector_of.get(text, 0 * pictures[0]) for text in texts])
            cosines = np.vecdot(unit_rows(pictures)[owners], vectors)
            marks["the top 30% by cosine"].append(cosines < np.quantile(cosines, 0.7))
        truth = np.array(marks.pop("truth"))
        for name, dropped in ((name, np.array(each)) for name, each in marks.items()):
            hits = dropped & truth
            figures = [hits.sum() / dropped.sum(), hits.sum() / truth.sum()] if share else ["", ""]
            rows.append([title, name, *figures, (dropped & ~truth).sum() / (~truth).sum()])
    show(f"Captions dropped, over {seeds} seeds", ["", "", "precision", "recall", "right ones lost"], rows)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--model", default=DEFAULT_TEXT_MODEL, help="a CLIP or a SigLIP")
    arguments.add_argument("--seeds", type=int, default=50, help="0 leaves the swaps out")
    arguments.add_argument("--pairs", type=int, default=32, help="0 leaves the timing out")
    options = arguments.parse_args()
    towers, listed = Ours(options.model), coco(options.data)
    if options.seeds:
        accuracy(towers, listed, options.seeds)
    if options.pairs:
        speed(options.model, towers, listed, options.pairs)
