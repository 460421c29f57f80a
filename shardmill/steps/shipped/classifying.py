"""`shardmill.steps:classifier`: any image classifier of transformers or timm."""

import functools
import os
import re
import threading
from typing import Any, NamedTuple

import shardmill
from shardmill.errors import InputError

# Up to this many classes, each gets a column.
_FEW_CLASSES = 10
_loading = threading.Lock()


class _Classifier(NamedTuple):
    processor: Any
    network: Any
    classes: list[str]


@shardmill.step
def classifier(
    batch: Any, model: shardmill.Model, name: str = "", labels: list[str] | None = None, device: str = "auto"
) -> dict[str, Any]:
    """`top_label` and `top_score`, and the probability of each of `labels`. `name` prefixes the columns.

    A model with one output, such as an aesthetic one, gives that alone, as `name` or `score`.
    """
    import torch

    with _loading:
        processor, network, classes = _load(model, model.identity, device)
    wanted = _places(model, labels, classes)
    with torch.inference_mode():
        inputs = processor(batch.images, return_tensors="pt").to(network.device)
        logits = network(**inputs).logits.float().cpu()
    if network.config.problem_type == "multi_label_classification":
        scores = logits.sigmoid()
    elif network.config.problem_type == "regression" or len(classes) == 1:
        scores = logits
    else:
        scores = logits.softmax(1)
    if len(classes) == 1:
        return {name or "score": scores[:, 0]}
    top = scores.max(1)
    columns = {"top_label": [classes[place] for place in top.indices], "top_score": top.values}
    columns |= {column: scores[:, place] for column, place in wanted.items()}
    return {f"{name}_{column}" if name else column: values for column, values in columns.items()}


def _places(model: str, labels: list[str] | None, classes: list[str]) -> dict[str, int]:
    """The class of each column. `tabby` finds ImageNet's `tabby, tabby cat`."""
    if labels is None:
        places: dict[str, int] = {}
        for place, label in enumerate(classes if len(classes) <= _FEW_CLASSES else ()):
            column = _column(label)
            places[f"{column}_{place}" if not column or column in places else column] = place
        return places
    places = {}
    for label in labels:
        column = _column(label)
        fitting = [place for place, each in enumerate(classes) if column == _column(each)] or [
            place for place, each in enumerate(classes) if column in map(_column, each.split(","))
        ]
        if len(fitting) != 1:
            known = "; ".join([classes[place] for place in fitting] or classes[: 2 * _FEW_CLASSES])
            raise InputError(
                f"'{label}' names no one class of {model}; in labels, name some such as: {known}."
            )
        places[column] = fitting[0]
    return places


def _column(label: str) -> str:
    """A name that `where` takes without quotes."""
    return re.sub(r"^(?=\d)", "class_", re.sub(r"\W+", "_", label.lower()).strip("_"))


@functools.lru_cache(4)
def _load(model: str, identity: str, device: str) -> _Classifier:
    import torch
    import transformers

    if device == "auto":
        device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    source, safe = os.path.expanduser(model), {"trust_remote_code": False}
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source, **safe)
        network, report = transformers.AutoModelForImageClassification.from_pretrained(
            source, dtype=torch.float32, weights_only=True, output_loading_info=True, **safe
        )
        network = network.to(device).eval()
    except Exception as error:  # damaged files can raise anything, and no sample is to blame
        problem = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise InputError(
            f"{model} can't be loaded on {device} ({problem}). Code that comes with a model is never run; "
            "name an image classifier of transformers or timm, with its config and its preprocessor's."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    # transformers would make up the weights that are missing.
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise InputError(
            f"{model} has no weights for {missing[0]}; name a model that was trained to classify."
        )
    names = network.config.id2label
    return _Classifier(processor, network, [str(names[place]) for place in range(len(names))])
