"""CIFAR's batch files, Python or binary. Unpickling builds arrays and plain values, and runs nothing."""

import io
import pickle
import pickletools
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shardmill.errors import InputError
from shardmill.store import files

BATCH_NAME = r"(^|/)(data_batch_\d+|test_batch|train|test|train_data|test_data)(\.bin)?$"
SIDE = 32
PIXELS = 3 * SIDE * SIDE
_LARGEST_TUPLE = 100
_NUMPY = (
    "numpy",
    "numpy.core.multiarray",
    "numpy._core.multiarray",
    "numpy.core.numeric",
    "numpy._core.numeric",
)


class CifarBatch(NamedTuple):
    pixels: np.ndarray  # uint8, (n, 3072): the red, green and blue planes
    labels: np.ndarray  # int64; CIFAR-100's fine ones
    coarse_labels: np.ndarray | None  # CIFAR-100 only


def parse_cifar_batch(data: bytes, name: str) -> CifarBatch:
    """A Python batch or, when `name` ends in .bin, a binary one."""
    if name.lower().endswith(".bin"):
        return _binary_batch(data, name)
    fields = _unpickle(data, name)
    pixels = fields.get("data")
    if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8 or pixels.shape[1:] != (PIXELS,):
        raise _not_cifar(name, f"its data is not a uint8 array of {PIXELS} columns")
    labels = _labels(fields.get("labels", fields.get("fine_labels")), len(pixels), name)
    coarse = fields.get("coarse_labels")
    return CifarBatch(pixels, labels, None if coarse is None else _labels(coarse, len(pixels), name))


def as_png(pixels: np.ndarray) -> bytes:
    """One row of a batch's pixels."""
    png = io.BytesIO()
    Image.fromarray(pixels.reshape(3, SIDE, SIDE).transpose(1, 2, 0)).save(png, "PNG", compress_level=1)
    return png.getvalue()


def parse_cifar_names(data: bytes, name: str, *, coarse: bool = False) -> list[str]:
    """The classes in a pickled `meta` file, or in a text file with one a line."""
    if name.lower().endswith(".txt"):
        return [line.strip() for line in files.to_text(data).splitlines() if line.strip()]
    fields = _unpickle(data, name)
    names = fields.get("label_names", fields.get("coarse_label_names" if coarse else "fine_label_names"))
    if not isinstance(names, list) or not all(isinstance(each, str | bytes) for each in names):
        raise _not_cifar(name, "it lists no class names")
    return list(map(_text, names))


def _not_cifar(name: str, problem: object) -> InputError:
    return InputError(f"{name} is not a CIFAR file ({str(problem)[:200]}); fetch it again.")


def _binary_batch(data: bytes, name: str) -> CifarBatch:
    official_100 = name.lower().rsplit("/", 1)[-1] in ("train.bin", "test.bin")
    for label_bytes in (2, 1) if official_100 else (1, 2):
        if data and not len(data) % (PIXELS + label_bytes):
            records = np.frombuffer(data, np.uint8).reshape(-1, PIXELS + label_bytes)
            labels = records[:, :label_bytes].astype(np.int64)
            return CifarBatch(
                records[:, label_bytes:], labels[:, -1], labels[:, 0] if label_bytes == 2 else None
            )
    raise _not_cifar(name, f"its {len(data):,} bytes are not whole records of 3,073 or 3,074: it is cut off")


def _labels(values: object, count: int, name: str) -> np.ndarray:
    if isinstance(values, np.ndarray) and values.size == count:
        values = values.ravel().tolist()
    if not isinstance(values, list) or len(values) != count:
        raise _not_cifar(name, f"it does not have a label for each of its {count:,} images")
    if not all(isinstance(value, int) and abs(value) < 2**63 for value in values):
        raise _not_cifar(name, "its labels are not integers")
    return np.array(values, np.int64)


def _text(value: str | bytes) -> str:
    return (value if isinstance(value, bytes) else value.encode(errors="replace")).decode(errors="replace")


def _unpickle(data: bytes, name: str) -> dict[str, Any]:
    try:
        _dry_pass(data)
        fields = _ArrayUnpickler(data).load()
        return {
            _text(key): value.array if isinstance(value, _Array) else value for key, value in fields.items()
        }
    except Exception as error:  # pickle's documentation allows any exception for a malformed file
        raise _not_cifar(name, error) from error


def _dry_pass(data: bytes) -> None:
    """Refuses lengths and memo slots that would be allocated before they are found false, and large tuples.

    As a dict's key, a tuple of tuples takes for ever to hash, or overflows the C stack.
    """
    sizes: list[int] = []  # for each object on the stack, the items of all the tuples in it
    marks, memo = [], dict[Any, int]()
    for operation, argument, _ in pickletools.genops(data):
        name, takes = operation.name, operation.stack_before
        if name == "POP" or (name.endswith("PUT") and isinstance(argument, int) and argument > len(data)):
            raise ValueError("it is not as pickle writes arrays")
        if name == "MARK":
            marks.append(len(sizes))
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = sizes[-1]
        elif name.endswith("GET"):
            sizes.append(memo[argument])
        else:
            mark = pickletools.markobject
            start = marks.pop() - takes.index(mark) if mark in takes else len(sizes) - len(takes)
            size = 1 + sum(sizes[start:]) if "TUPLE" in name else sizes[start] if start < len(sizes) else 1
            if size > _LARGEST_TUPLE:
                raise ValueError("it holds a tuple that no array needs")
            sizes[start:] = [size] * len(operation.stack_after)


class _Type:
    """Stands in for numpy.dtype, whose own unpickling trusts the file."""

    def __init__(self, code: str | bytes) -> None:
        self.dtype = np.dtype(_text(code))
        if self.dtype.kind not in "iu":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(">" if _text(state[1]) == ">" else "<")


class _Array:
    """Stands in for numpy.ndarray: only a view of bytes that the file really holds."""

    def __init__(self) -> None:
        self.array: np.ndarray | None = None

    def __setstate__(self, state: tuple) -> None:
        shape, kind, fortran, data = state[-4:]
        self.array = _from_buffer(data, kind, shape, "F" if fortran else "C")


def _from_buffer(data: bytes, kind: _Type, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(data, kind.dtype).reshape(shape, order=order)


class _ArrayUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="bytes")
        self._unspent = len(data)

    def _encode(self, text: str) -> bytes:
        self._unspent -= len(text)
        if self._unspent < 0:
            raise pickle.UnpicklingError("it spells more bytes than it holds")
        return text.encode("latin-1")

    def find_class(self, module: str, name: str) -> Any:
        # Fresh functions, since a pickle can set attributes on whatever it is given.
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: self._encode(text)
        admitted = {
            "_reconstruct": lambda *_: _Array(),
            "ndarray": lambda *_: _Array(),
            "dtype": lambda code, *_: _Type(code),
            "scalar": lambda kind, data: np.frombuffer(data, kind.dtype).item(),
            "_frombuffer": lambda data, kind, shape, order: _from_buffer(data, kind, shape, order),
        }
        if module not in _NUMPY or name not in admitted:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are admitted")
        return admitted[name]
