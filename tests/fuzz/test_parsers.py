"""Each damaged input works, or gets one of shardmill's errors.

SHARDMILL_FUZZ=1000 tries that many inputs for each parser, and SHARDMILL_FUZZ=1000:7 draws others.
"""

import os
import random
import tarfile

import pytest
from fuzz.harness import REFUSED, WORKED
from fuzz.mutations import with_checksum
from fuzz.targets import TARGETS

ROUNDS, _, SEED = (os.environ.get("SHARDMILL_FUZZ") or "20").partition(":")


@pytest.mark.parametrize("name", TARGETS)
def test_a_damaged_input_works_or_is_refused(sandbox, tmp_path, name):
    target, faults = TARGETS[name](tmp_path / "store"), {}
    valid, outcomes = target.write(target.model), set()
    for number in range(int(ROUNDS)):
        data = target.input(random.Random(f"{name} {SEED} {number}"))
        outcomes.add(outcome := sandbox.run(target.check, data, valid=valid))
        if outcome not in (WORKED, REFUSED):
            (kept := tmp_path / str(number)).write_bytes(data)
            place = tuple(line for line in outcome.splitlines() if line.startswith("  File"))
            faults.setdefault(place, f"{kept}: {outcome}")
    if faults:
        pytest.fail("\n\n".join(faults.values()), pytrace=False)
    assert WORKED in outcomes or int(ROUNDS) < 100, "the damage is too heavy to reach past the first check"


def _sparse_header_without_its_extension():
    header = bytearray(tarfile.TarInfo("a.jpg").tobuf(tarfile.GNU_FORMAT))
    header[156], header[482] = ord("S"), 1
    return with_checksum(header)


# Random damage is unlikely to spell these.
BUILT = {
    "a deep tuple as a key": ("cifar", b"})" + b"\x85" * 1_000_000 + b"Ns."),
    "a doubling tuple as a key": ("cifar", b"})" + b"2\x86Nb" * 64 + b"Ns."),
    "one text encoded many times": (
        "cifar",
        b"(c_codecs\nencode\nq\0V" + b"x" * 200_000 + b"\nN\x86q\1" + b"h\0h\1R" * 10_000 + b"l.",
    ),
    "a long default attribute": (
        "voc",
        b'<!DOCTYPE a [<!ATTLIST b c CDATA "%s">]><annotation>%s</annotation>'
        % (b"x" * 200_000, b"<b/>" * 10_000),
    ),
    "deep XML": ("voc", b"<annotation>" + b"<a>" * 100_000 + b"</a>" * 100_000 + b"</annotation>"),
    "deep JSON": ("coco", b'{"images": [{"id": ' + b"[" * 900 + b"]" * 900 + b"}]}"),
    "a cut-off sparse map": ("tar", _sparse_header_without_its_extension()),
    "quotes that never close": ("csv", b"path,label\n" + b'a.jpg,"' + b'""\n' * 3_000),
}


@pytest.mark.parametrize("case", BUILT)
def test_an_input_built_to_harm_works_or_is_refused(sandbox, case):
    name, data = BUILT[case]
    target = TARGETS[name](None)
    assert sandbox.run(target.check, data, valid=target.write(target.model)) in (WORKED, REFUSED)
