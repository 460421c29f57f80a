"""`shardmill cifar`: ExecuTorch's CIFAR-10 data preparation, with its flags."""

from typing import Annotated

from cyclopts import Parameter, validators

Positive = Annotated[int, Parameter(validator=validators.Number(gte=1))]


def cifar(
    *,
    data_dir: str = "./data",
    train_images_per_class: Positive = 100,
    use_balanced_dataset: Annotated[bool, Parameter(negative="--no-use-balanced-dataset")] = True,
    allow_short_classes: bool = False,
    batch_size: Positive = 4,
    num_workers: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 2,
    train_data_batch_path: str | None = None,
    test_data_batch_path: str | None = None,
    train_output_path: str | None = None,
    test_output_path: str | None = None,
) -> None:
    """Cut a balanced subset of CIFAR-10 in its binary layout, and print the class counts of both loaders.

    Parameters
    ----------
    data_dir
        The folder or S3 prefix of cifar-10-batches-py, which is downloaded if it is absent.
    train_images_per_class
        The first this many images of each class are kept, for testing too.
    use_balanced_dataset
        Without it, the loaders have all of CIFAR-10, and nothing is written.
    allow_short_classes
        Keep what there is of a class with too few images, which is otherwise an error.
    batch_size
        The loaders' batch size.
    num_workers
        The loaders' worker processes.
    train_data_batch_path
        The Python batch to cut. By default DATA_DIR/cifar-10-batches-py/data_batch_1.
    test_data_batch_path
        By default DATA_DIR/cifar-10-batches-py/test_batch.
    train_output_path
        The file to write. By default DATA_DIR/cifar-10/extracted_data/train_data.bin.
    test_output_path
        By default DATA_DIR/cifar-10/extracted_data/test_data.bin.
    """
    from shardmill.compat.cifar import count_images_per_class, get_data_loaders

    loaders = get_data_loaders(
        batch_size,
        num_workers,
        data_dir,
        use_balanced_dataset,
        train_images_per_class,
        allow_short_classes=allow_short_classes,
        data_batch_paths=(train_data_batch_path, test_data_batch_path),
        output_paths=(train_output_path, test_output_path),
    )
    for split, loader in zip(("train", "test"), loaders, strict=True):
        print(f"Class counts in {split} dataset: {dict(count_images_per_class(loader))}")
