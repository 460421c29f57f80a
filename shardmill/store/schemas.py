"""What stored JSON must look like, since corruption or an edit may have changed it.

These are schemas of pydantic's core: its models would add a fifth of a second to the start of each loader.
"""

import json
import re
from typing import Any

from pydantic_core import SchemaValidator, ValidationError
from pydantic_core import core_schema as core

_has_bad_step = re.compile(r"(^|[/\\])(\.{0,2}($|[/\\])|[^/]{256})|\0").search


def parse(data: bytes | None, schema: SchemaValidator) -> Any:
    """The value as it is stored, or None if the file is missing, is not JSON or does not fit."""
    try:
        # pydantic's own parser refuses the half surrogates that a note may quote from a file's name.
        value = json.loads(data or b"")
        schema.validate_python(value, strict=True)
    except (ValidationError, ValueError, RecursionError):
        return None
    return value


def _fields(**fields: core.CoreSchema) -> core.CoreSchema:
    return core.typed_dict_schema({name: core.typed_dict_field(inner) for name, inner in fields.items()})


def _stays_inside(path: str) -> str:
    if _has_bad_step(path):
        raise ValueError("leaves its folder")
    return path


# A constraint makes pydantic refuse half a surrogate pair, which no file name, table or terminal takes.
_TEXT = core.str_schema(min_length=0)
_PATH = core.no_info_after_validator_function(_stays_inside, core.str_schema(max_length=1024))
_SHA256 = core.str_schema(pattern="^[0-9a-f]{64}$")
_COUNT = core.int_schema(ge=0, lt=2**53)
_COUNTS = core.dict_schema(_TEXT, _COUNT)
_OBJECT = core.dict_schema()

ANY_OBJECT = SchemaValidator(_OBJECT)
# A newer format need keep nothing but its number.
FORMAT = SchemaValidator(_fields(format_version=_COUNT))
MANIFEST = SchemaValidator(
    _fields(
        format_version=_COUNT,
        name=_PATH,
        version=_PATH,
        classes=core.list_schema(_TEXT),
        categories=core.list_schema(_fields(id=core.int_schema(), name=_TEXT)),
        counts=_COUNTS,
        splits=_COUNTS,
        sources=_COUNTS,
        outputs=core.dict_schema(_PATH, _OBJECT),
        files=core.dict_schema(_PATH, _fields(sha256=_SHA256, bytes=_COUNT)),
    )
)
RECORD = SchemaValidator(
    _fields(
        listed_at=core.float_schema(ge=0, lt=2**53, allow_inf_nan=False),
        uses=core.list_schema(_TEXT),
        classes=core.list_schema(_TEXT),
        sources=_COUNTS,
    )
)
MARKER = SchemaValidator(_fields(hashes=core.dict_schema(_TEXT, _SHA256), sizes=_COUNTS, summary=_OBJECT))
EXPORTED_FILES = SchemaValidator(core.dict_schema(_PATH, _SHA256))
