"""What all option models share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter, WithJsonSchema


class Options(BaseModel):
    # Unknown keys are errors. A number where text is wanted, such as a class named 7, is that text.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True)


class IsPath:
    """Marks a field as a path or URL. A relative one starts at the recipe's folder."""


def _to_bytes(value: Any) -> int:
    return int(TypeAdapter(ByteSize).validate_python(value))


Location = Annotated[
    str, BeforeValidator(lambda value: getattr(value, "__fspath__", lambda: value)()), IsPath
]
Size = Annotated[
    int,
    Field(gt=0),
    BeforeValidator(_to_bytes),
    WithJsonSchema(
        {"anyOf": [{"type": "integer", "title": "Bytes"}, {"type": "string", "title": "With a unit"}]}
    ),
]
