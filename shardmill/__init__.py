"""Raw images in; curated, balanced, versioned training shards out."""

import importlib
from types import ModuleType

__version__ = "0.1.0"

_PUBLIC_MODULES = ("compat", "errors", "flows", "knn", "loaders", "recipe")


def __getattr__(name: str) -> ModuleType:
    # Imported on first use, because these pull in Prefect or torch.
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
