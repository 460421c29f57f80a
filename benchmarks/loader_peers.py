"""Other loaders at the task of benchmarks/loader.py, each with its own format."""

import io
import os
import random
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image, read_file
from torchvision.transforms import v2

from shardmill.loaders.batches import Normaliser

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"

BATCH, WORKERS, SIDE, SHARD_BYTES = 64, 2, 224, 64 << 20
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_on_pillow = transforms.Compose(
    [
        transforms.RandomResizedCrop(SIDE),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(_MEAN, _STD),
    ]
)
_on_tensors = v2.Compose(
    [
        v2.RandomResizedCrop(SIDE),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(_MEAN, _STD, inplace=True),
    ]
)


def usual(data: bytes) -> torch.Tensor:
    """Pillow and torchvision's classic transforms, as most training scripts have them."""
    return _on_pillow(Image.open(io.BytesIO(data)).convert("RGB"))


def tuned(data: bytes) -> torch.Tensor:
    """torchvision's advice for speed: its own decoder, and v2 transforms on uint8 tensors."""
    return _on_tensors(decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8), "RGB"))


def image_folder(root: Path, tune: bool) -> Iterable[Any]:
    if tune:
        dataset = ImageFolder(root, _on_tensors, loader=lambda path: decode_image(read_file(path), "RGB"))
    else:
        dataset = ImageFolder(root, _on_pillow)
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=WORKERS)


def web_dataset(root: Path, tune: bool) -> Iterable[Any]:
    import webdataset

    shards = sorted(map(str, root.glob("train-*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(1000).to_tuple("jpg", "cls")
    batches = samples.map_tuple(tuned if tune else usual, int).batched(BATCH)
    return DataLoader(batches, None, num_workers=WORKERS)


def write_litdata(samples: list[dict[str, Any]], folder: Path) -> None:
    from litdata.streaming.writer import BinaryWriter

    folder.mkdir()
    writer = BinaryWriter(str(folder), chunk_bytes=SHARD_BYTES)
    for number, sample in enumerate(samples):
        writer.add_item(number, {"image": sample["data"], "label": sample["number"]})
    writer.done()
    writer.merge()


def litdata(uri: str, cache: Path) -> Iterable[Any]:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming.downloader import _OBSTORE_CLIENT_OPTIONS

    # The loopback server has no TLS, and litdata has no option for that.
    _OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    dataset = StreamingDataset(
        uri,
        str(cache),
        shuffle=True,
        max_cache_size="50GB",
        transform=lambda one: (tuned(one["image"]), one["label"]),
    )
    return StreamingDataLoader(dataset, batch_size=BATCH, num_workers=WORKERS)


def write_mosaic(samples: list[dict[str, Any]], folder: Path) -> None:
    from streaming import MDSWriter

    with MDSWriter(
        out=str(folder), columns={"image": "bytes", "label": "int"}, size_limit=SHARD_BYTES
    ) as writer:
        for sample in samples:
            writer.write({"image": sample["data"], "label": sample["number"]})


def mosaic(uri: str, cache: Path) -> Iterable[Any]:
    from streaming import StreamingDataset

    class Photos(StreamingDataset):
        def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
            sample = super().__getitem__(index)
            return tuned(sample["image"]), sample["label"]

    dataset = Photos(remote=uri, local=str(cache), shuffle=True, batch_size=BATCH)
    # Forked workers would share the connection that fetched the index, and read each other's answers.
    for stream in dataset.streams:
        stream._downloader.clean_up()
    return DataLoader(dataset, BATCH, num_workers=WORKERS)


def dali(root: Path) -> Iterable[Any]:
    """On the CPU. It decodes only the crop, with the fast inverse DCT, and its batches are not copied."""
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None, exec_dynamic=True)
    def photos() -> tuple[Any, Any]:
        data, labels = fn.readers.file(file_root=str(root), shuffle_after_epoch=True, name="files")
        images = fn.decoders.image_random_crop(
            data, device="cpu", use_fast_idct=True, adjust_orientation=False
        )
        images = fn.resize(images, size=(SIDE, SIDE), interp_type=types.INTERP_LINEAR, antialias=True)
        mean, std = ([255 * value for value in values] for values in (_MEAN, _STD))
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip()), labels

    pipeline = photos()
    pipeline.build()
    for _ in range(pipeline.epoch_size("files") // BATCH):
        yield [torch.from_dlpack(output.as_tensor()) for output in pipeline.run()]


def spdl(root: Path) -> Iterable[Any]:
    """FFmpeg decodes at the smallest scale that serves, and crops and resizes before it converts colours."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    samples = ImageFolder(root).samples
    random.shuffle(samples)
    scales = [spdl.io.decode_config(decoder_options={"lowres": str(halvings)}) for halvings in range(4)]
    unprobed = spdl.io.demux_config(format="image2")
    own = threading.local()

    def frame(path: str) -> Any:
        packets = spdl.io.demux_image(path, demux_config=unprobed)
        box = _random_crop(packets.width, packets.height)
        halvings = min(max(min(box[:2]) // SIDE, 1).bit_length() - 1, 3)
        crop = ":".join(str(number >> halvings) for number in box)
        flip = ",hflip" * random.getrandbits(1)
        filters = f"crop={crop},scale={SIDE}:{SIDE}:flags=fast_bilinear{flip},format=rgb24"
        return spdl.io.decode_packets(packets, filters, scales[halvings])

    def batch(chosen: list[tuple[str, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        paths, labels = zip(*chosen, strict=True)
        pixels = spdl.io.to_numpy(spdl.io.convert_frames(list(map(frame, paths))))
        # shardmill's, which is faster than torch's operators.
        normaliser = vars(own).setdefault("normaliser", Normaliser(_MEAN, _STD, torch.float32))
        return normaliser.from_slot(pixels.transpose(0, 3, 1, 2)), torch.tensor(labels)

    builder = PipelineBuilder().add_source(samples).aggregate(BATCH).pipe(batch, concurrency=WORKERS)
    pipeline = builder.add_sink(2).build(num_threads=WORKERS)
    with pipeline.auto_stop():
        yield from pipeline


def _random_crop(width: int, height: int) -> tuple[int, int, int, int]:
    """The width, height, left and top of a crop, as RandomResizedCrop draws it but without tensors."""
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
        if across <= width and down <= height:
            return across, down, random.randint(0, width - across), random.randint(0, height - down)
    side = min(width, height)
    return side, side, (width - side) // 2, (height - side) // 2
