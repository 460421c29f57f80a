"""`shardmill icgan`: IC-GAN's make_hdf5.py and make_hdf5_nns.py, with their flags."""

import sys
from typing import Annotated, Literal

from cyclopts import App, Parameter, validators

import shardmill
from shardmill.errors import InputError

app = App(
    name="icgan",
    version=shardmill.__version__,
    help="Write IC-GAN's images, features and neighbours files.",
    # The original's flags have underscores, and no negative forms.
    default_parameter=Parameter(name_transform=str, negative=()),
)

Positive = Annotated[int, Parameter(validator=validators.Number(gte=1))]
Split = Literal["train", "val", "test"]
Extractor = Literal["classification", "selfsupervised"]


@app.command
def extract(
    *,
    resolution: Positive = 128,
    split: Split = "train",
    data_root: str = "data",
    out_path: str = "data",
    which_dataset: str = "imagenet",
    feature_extractor: Extractor = "classification",
    backbone_feature_extractor: Literal["resnet50"] = "resnet50",
    pretrained_model_path: Annotated[str, Parameter(alias="--model")] = "",
    save_features_only: bool = False,
    save_images_only: bool = False,
    feature_augmentation: bool = False,
    instance_json: str = "",
    stuff_json: str = "",
    longtail_list: str = "",
    batch_size: Positive = 256,
    num_workers: int = 16,
    chunk_size: Positive = 500,
    compression: bool = False,
    device: str = "auto",
) -> None:
    """Write one split's images and features files.

    Parameters
    ----------
    resolution
        The side of each stored image, in pixels.
    split
        For coco, val is the first 1,024 validation images and test is the rest.
    data_root
        A folder or S3 prefix: of train/ and val/ for ImageNet, of images for coco, else of class folders.
    out_path
        The folder or S3 prefix to write to.
    which_dataset
        imagenet, imagenet_lt, coco, or your own name, which begins the file names.
    feature_extractor
        How the model was trained. selfsupervised needs --pretrained_model_path.
    backbone_feature_extractor
        Part of the file names.
    pretrained_model_path
        A weights file, such as SwAV's, or a model on the hub. By default timm/resnet50.tv_in1k.
    save_features_only
        Write no images file.
    save_images_only
        Write no features file, and load no model.
    feature_augmentation
        Also store the features of the mirrored images.
    instance_json
        For coco: the instance annotations.
    stuff_json
        For coco: the stuff annotations.
    longtail_list
        For imagenet_lt: the split's list. By default ImageNet_LT_SPLIT.txt in --data_root, here, or in
        BigGAN_PyTorch/imagenet_lt.
    batch_size
        Images held in memory at a time.
    num_workers
        Threads that decode images.
    chunk_size
        Rows in each HDF5 chunk.
    compression
        Compress with LZF.
    device
        auto, cpu, mps, cuda or cuda:N.
    """
    from rich.console import Console
    from rich.progress import Progress

    from shardmill.compat.icgan import commands, listing
    from shardmill.formats.icgan_files import Chunking, Names, feature_specs
    from shardmill.recipe.research_outputs import ICGAN_MODEL
    from shardmill.store.files import absolute, redact

    if save_features_only and save_images_only:
        raise InputError(
            "--save_features_only with --save_images_only would write nothing; give at most one."
        )
    if feature_extractor == "selfsupervised" and not (pretrained_model_path or save_images_only):
        raise InputError(
            "--feature_extractor selfsupervised needs --pretrained_model_path: SwAV's "
            "swav_800ep_pretrain.pth.tar, or a hub name."
        )
    if which_dataset == "coco":
        images = listing.list_coco_stuff(data_root, split, instance_json, stuff_json)
    elif which_dataset == "imagenet_lt":
        images = listing.list_longtail(data_root, split, longtail_list)
    else:
        images = listing.list_classes(data_root, split if which_dataset == "imagenet" else None)
    model = pretrained_model_path or ICGAN_MODEL
    specs = feature_specs(model, resolution, which_dataset != "coco", feature_augmentation, "fp32")
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        bar = bars.add_task("extract", total=len(images))
        done = commands.extract(
            images,
            absolute(out_path),
            Names(which_dataset, resolution, split, feature_extractor, backbone_feature_extractor),
            save_images=not save_features_only,
            specs={} if save_images_only else specs,
            chunking=Chunking(chunk_size, compression),
            batch_size=batch_size,
            threads=num_workers,
            device=device,
            progress=lambda count: bars.advance(bar, count),
        )
    if done.skipped:
        source, reason = done.skipped[0]
        print(
            f"Skipped {len(done.skipped):,} of {len(images):,} images, which the _skipped.csv file lists. "
            f"The first is {source}: {reason}",
            file=sys.stderr,
        )
    for uri in done.written:
        print(f"Wrote {done.rows:,} rows to {redact(uri)}")


@app.command
def neighbors(
    *,
    resolution: Positive = 128,
    split: Split = "train",
    data_root: str = "data",
    out_path: str = "data",
    which_dataset: str = "imagenet",
    feature_extractor: Extractor = "classification",
    backbone_feature_extractor: Literal["resnet50"] = "resnet50",
    k_nn: Positive = 100,
    num_workers: int = 16,
    chunk_size: Positive = 500,
    compression: bool = False,
    device: str = "auto",
) -> None:
    """Write the exact nearest neighbours of every row of a features file, and print the label agreement.

    Parameters
    ----------
    resolution
        Part of the file names.
    split
        Part of the file names.
    data_root
        The folder or S3 prefix that holds the features file and, for the labels, the images file.
    out_path
        The folder or S3 prefix to write to.
    which_dataset
        imagenet, imagenet_lt, coco, or your own name, which begins the file names.
    feature_extractor
        Part of the file names.
    backbone_feature_extractor
        Part of the file names.
    k_nn
        Neighbours of each image.
    num_workers
        Has no effect, as in the original: the search uses every core.
    chunk_size
        Rows in each HDF5 chunk.
    compression
        Compress with LZF.
    device
        auto, cpu, cuda (every GPU) or cuda:N.
    """
    from shardmill.compat.icgan import commands
    from shardmill.formats.icgan_files import Chunking, Names
    from shardmill.store.files import absolute, redact

    names = Names(which_dataset, resolution, split, feature_extractor, backbone_feature_extractor)
    chunking = Chunking(chunk_size, compression)
    done = commands.neighbors(absolute(data_root), absolute(out_path), names, k_nn, chunking, device)
    print(f"Wrote {redact(done.written)}")
    agreement = (
        f"unknown, without labels in {names.images}" if done.agreement is None else f"{done.agreement:.4f}"
    )
    print(f"Label agreement for k = {k_nn}: {agreement}")
