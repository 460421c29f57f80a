"""Raw images in; curated, balanced, versioned training shards out."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardmill.dataset import open_dataset
    from shardmill.steps.marking import step
    from shardmill.steps.models import Model

__version__ = "0.1.0"
__all__ = ["Model", "open_dataset", "step"]

_PUBLIC_MODULES = ("compat", "errors", "flows", "knn", "loaders", "recipe", "tasks")
_HOMES = {"Model": "steps.models", "open_dataset": "dataset", "step": "steps.marking"}


def __getattr__(name: str) -> Any:
    # Imported on first use, because these pull in Prefect, torch or Arrow.
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
