"""What all option models share."""

import os
import reprlib
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from shardmill.store import files

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"

_BYTE_SIZE = TypeAdapter(ByteSize)


class Options(BaseModel):
    # Unknown keys are errors. A number where text is wanted, such as a class named 7, is that text.
    model_config = ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        return {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in given.items()
            if value is not None or key not in known or known[key].default is None
        }


@dataclass(frozen=True)
class Anchor:
    """Where relative paths start: at `folder`, but at the working directory for those that were `typed`."""

    folder: str | None = None
    typed: frozenset[str] = frozenset()


def anchored(path: str, info: ValidationInfo) -> str:
    if "\0" in files.local_path(path):
        raise ValueError("a path can't hold a NUL character")
    anchor = info.context
    if not isinstance(anchor, Anchor) or not path:
        return path
    return files.absolute(path, None if path in anchor.typed else anchor.folder)


def _anchored_if_path(name: str, info: ValidationInfo) -> str:
    path = anchored(name, info)
    return path if name.startswith((".", "~")) or (files.is_local(path) and os.path.exists(path)) else name


def _to_bytes(value: Any) -> int:
    try:
        return int(_BYTE_SIZE.validate_python(value))
    except (ValueError, OverflowError):
        raise ValueError(f"{reprlib.repr(value)} is not a size, such as 256MB") from None


# A path or URL.
Location = Annotated[str, AfterValidator(anchored)]
# A name on the Hugging Face hub, unless a file or folder has it.
NameOrLocation = Annotated[str, AfterValidator(_anchored_if_path)]
Size = Annotated[
    int,
    Field(gt=0),
    BeforeValidator(_to_bytes),
    WithJsonSchema(
        {"anyOf": [{"type": "integer", "title": "Bytes"}, {"type": "string", "title": "With a unit"}]}
    ),
]
