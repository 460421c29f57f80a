"""Text that can be stored."""


def is_text(value: object) -> bool:
    """JSON can spell half of a surrogate pair, which no file name, table or terminal takes."""
    return type(value) is str and (value.isascii() or value.encode(errors="replace").decode() == value)
