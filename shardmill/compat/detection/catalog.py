"""Several named datasets: joined for training, and apart for testing."""

import bisect
from collections.abc import Sequence
from typing import Any

from torch.utils import data

from shardmill.compat.detection.datasets import COCODataset, PascalVOCDataset, Transforms
from shardmill.errors import InputError

_FACTORIES = {"COCODataset": COCODataset, "PascalVOCDataset": PascalVOCDataset}


class ConcatDataset(data.ConcatDataset):
    datasets: list[Any]

    def get_idxs(self, index: int) -> tuple[int, int]:
        """Which part holds an item, and where."""
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return part, index - [0, *self.cumulative_sizes][part]

    def get_img_info(self, index: int) -> dict[str, Any]:
        part, own = self.get_idxs(index)
        return self.datasets[part].get_img_info(own)


def build_dataset(
    dataset_list: Sequence[str], transforms: Transforms | None, dataset_catalog: Any, is_train: bool = True
) -> tuple[list[Any], int]:
    """Named datasets, joined into one for training and kept apart for testing, and their total size.

    `dataset_catalog.get(name)` gives a `factory` and its `args`. The factory is COCODataset or
    PascalVOCDataset: the name, the class or a subclass.
    """
    if not isinstance(dataset_list, list | tuple) or not dataset_list:
        raise InputError(f"The datasets are {dataset_list!r}; give a list of one or more names.")
    datasets: list[Any] = []
    for name in dataset_list:
        entry = dataset_catalog.get(name) or {}
        factory: Any = _FACTORIES.get(entry.get("factory", ""), entry.get("factory"))
        if not (isinstance(factory, type) and issubclass(factory, tuple(_FACTORIES.values()))):
            raise InputError(
                f"The catalog has no dataset {name!r} whose factory is {' or '.join(_FACTORIES)}; add it."
            )
        arguments = {**entry["args"], "transforms": transforms}
        if issubclass(factory, COCODataset):
            arguments["remove_images_without_annotations"] = is_train
        else:
            arguments["use_difficult"] = not is_train
        datasets.append(factory(**arguments))
    total = sum(map(len, datasets))
    return [ConcatDataset(datasets)] if is_train and len(datasets) > 1 else datasets, total
