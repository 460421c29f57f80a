"""Ways to damage a valid file: in its bytes, its values, its columns or its tar headers."""

import copy
import datetime
import decimal
import re
import tarfile

import pyarrow as pa

MARKS = [
    *(bytes([byte]) for byte in b"\"',;|\t\n\r\0\\/{}[]<>:#&*!?%-. \x80\xff"),
    *(b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\xff\xfe", b"\xef\xbb\xbf", b"\xe2\x80\xa8", b"\xc2\x85"),
    *(b"../", b"~/", b"file://", b"%00", b"\\ud800", b"\\u0000", b"&#0;", b"&a ", b"*a", b"!!int ", b"<<: "),
]
NUMBERS = [b"-1", b"0", b"0.5", b"1e999", b"NaN", b"2147483648", b"9223372036854775807", b"9" * 5000]
VALUES = [
    *(None, True, False, 0, -1, 255, 2**31, 2**63 - 1, 2**63, -(2**63), 10**400),
    *(0.5, 1e17, 1e308, float("nan"), float("inf")),
    *(
        "",
        " ",
        "x",
        "7",
        "²",
        "..",
        "/",
        "../a.jpg",
        "a\0b",
        "~\0",
        "\ud800",
        "é" * 300,
        "\n",
        "train",
        "avoid",
    ),
    *([], [[]], [None], [1, "a"], [0] * 6, [[1e17] * 6], {}, {"a": {}}, {"": None}, {"bytes": 1}),
]


def changed_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        # Headers and trailers hold most of the structure.
        near = rng.randrange(min(len(data), 200) + 1)
        at = rng.choice([near, len(data) - near, rng.randrange(len(data) + 1)])
        piece = data[at : at + rng.choice([1, 2, 8, 64])]
        way = rng.choices(range(7), [12, 12, 5, 2, 3, 1, 6])[0]
        if way == 0:
            data[at : at + 1] = rng.randbytes(1)
        elif way == 1:
            mark = rng.choice(MARKS)
            data[at : at + rng.choice([0, len(mark)])] = mark
        elif way == 2:
            del data[at : at + len(piece)]
        elif way == 3:
            del data[at:]
        elif way == 4:
            data[near:near] = piece
        elif way == 5:  # long enough to show time that grows with the square of the size
            piece = rng.choice([piece, rng.choice(MARKS)])
            data[at:at] = piece * (2_000 if b"\n" in piece or b"\r" in piece else 100_000 // (len(piece) + 1))
        elif numbers := [match.span() for match in re.finditer(rb"\d+", data[:10_000])]:
            data[slice(*rng.choice(numbers))] = rng.choice(NUMBERS)
    return bytes(data)


def changed_values(document, rng, values=VALUES):
    """Nested dicts and lists, with a few nodes replaced, dropped, repeated, wrapped or renamed."""
    root = [copy.deepcopy(document)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        places = list(_places(root))
        holder, key = rng.choice(places)
        way = rng.choices(range(5), [10, 3, 3, 2, 2])[0] if holder is not root else 0
        if way == 0:
            holder[key] = copy.deepcopy(rng.choice(values))
        elif way == 1:
            del holder[key]
        elif way == 2:
            other, other_key = rng.choice(places)
            holder[key] = copy.deepcopy(other[other_key])
        elif way == 3:
            for _ in range(rng.choice([1, 1, 2, 40])):
                holder[key] = rng.choice([[holder[key]], {"a": holder[key]}])
        elif isinstance(holder, list):
            holder.append(copy.deepcopy(holder[key]))
        else:
            names = [name for _, name in places if isinstance(name, str)]
            holder[rng.choice([*names, "", "\0", "\0problem", "key", "reason", "a.b"])] = holder.pop(key)
    return root[0]


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


_CELLS = [
    *((None, kind) for kind in (pa.null(), pa.string(), pa.int64(), pa.list_(pa.string()))),
    *((value, pa.int64()) for value in (0, -1, -5, 2**40, 2**63 - 1)),
    *((value, pa.float64()) for value in (1.0, 0.5, float("nan"))),
    *((value, pa.string()) for value in ("", "x", "../x", "a\0b")),
    *((b"\xff", kind) for kind in (pa.binary(), pa.large_binary(), pa.binary(1))),
    *(
        (2**62, kind)
        for kind in (pa.timestamp("us"), pa.timestamp("ns"), pa.duration("s"), pa.duration("ns"))
    ),
    (1, pa.timestamp("ns")),
    (1, pa.time64("ns")),
    (0, pa.timestamp("ms", "No/Where")),
    (2**31 - 1, pa.date32()),
    (datetime.date(2024, 1, 2), pa.date32()),
    (decimal.Decimal("1.50"), pa.decimal128(5, 2)),
    (2**64 - 1, pa.uint64()),
    (True, pa.bool_()),
    (b"0123456789abcdef", pa.uuid()),
    ("a.jpg", pa.large_string()),
    ("a.jpg", pa.string_view()),
    ("a.jpg", pa.dictionary(pa.int8(), pa.string())),
    ([None, "a"], pa.large_list(pa.string())),
    (["a"], pa.list_(pa.dictionary(pa.int8(), pa.string()))),
    ([2**62], pa.list_(pa.timestamp("us"))),
    ([[1]], pa.list_(pa.list_(pa.int8()))),
    ([0.5, 1], pa.list_(pa.float32(), 2)),
    ([("a", 1), ("a", 2)], pa.map_(pa.string(), pa.int8())),
    ({"bytes": None}, pa.struct({"bytes": pa.binary()})),
    ({"a": b"\xff"}, pa.struct({"a": pa.binary()})),
]


def changed_columns(table, rng):
    """A table with columns of other types and values, dropped or doubled, or with fewer rows."""
    for _ in range(rng.choice([1, 1, 2])):
        place, (value, kind) = rng.randrange(table.num_columns), rng.choice(_CELLS)
        name, column = table.column_names[place], pa.array([value] * len(table), kind)
        way = rng.choices(range(6), [10, 3, 1, 1, 1, 8])[0]
        if way == 0:
            table = table.set_column(place, name, column)
        elif way == 1:
            table = table.append_column(rng.choice([name, "more", "", "a.b", "\0problem"]), column)
        elif way == 2:
            table = table.remove_column(place)
        elif way == 3:
            table = table.slice(0, rng.randrange(2))
        elif way == 4:
            table = table.take(pa.array([None, *range(1, len(table))], pa.int64())[: len(table)])
        elif len(table):
            table = table.set_column(place, name, _one_cell_changed(table[place].combine_chunks(), rng))
    return table


def _one_cell_changed(column, rng):
    if pa.types.is_integer(column.type):
        new = pa.array([rng.choice([0, 1, 2, 1000, 2**31 - 1])]).cast(column.type, safe=False)
    else:
        new = pa.array([rng.choice(["", "x", "_info.json"])]) if column.type == pa.string() else column[:1]
    row = rng.randrange(len(column))
    return pa.concat_arrays([column[:row], new, column[row + 1 :]])


# Where a header has its name, size, type, link, magic, prefix, and GNU's sparse map and real size.
_TAR_FIELDS = [
    (0, 100),
    (124, 12),
    (124, 12),
    (156, 1),
    (156, 1),
    (157, 100),
    (257, 8),
    (345, 155),
    (386, 109),
]
_TAR_VALUES = [
    *(bytes([kind]) for kind in b"01257LKSxgV"),
    *(b"", b"a.jpg", b"a.jpg/", b"/", b".", b"../a.jpg", b"\xff.jpg", b"inner.tar"),
    *(b"777", b"7" * 200, b"-1000", b"\xff" * 12, b"\x80\0\0\0\x7f" + b"\xff" * 7, b"\x80\0\0\0\x01"),
]


def changed_tar_headers(data, rng):
    """A tar with other fields in its headers. Their checksums are mended, so that they are believed."""
    data = bytearray(data)
    starts = [at for at in range(0, len(data), tarfile.BLOCKSIZE) if data[at + 257 : at + 262] == b"ustar"]
    for _ in range(rng.choice([1, 1, 2, 3])):
        start, (at, size) = rng.choice(starts), rng.choice(_TAR_FIELDS)
        header = data[start : start + tarfile.BLOCKSIZE]
        header[at : at + size] = rng.choice(_TAR_VALUES)[:size].ljust(size, b"\0")
        data[start : start + tarfile.BLOCKSIZE] = with_checksum(header)
    return bytes(data)


def with_checksum(header):
    return bytes(header[:148] + b"%06o\0 " % sum(header[:148] + b" " * 8 + header[156:]) + header[156:])
