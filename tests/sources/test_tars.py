"""What the tar format allows beyond one plain archive."""

import gzip
import tarfile

import pytest

from shardmill.errors import InputError
from support.sources import contents, rows, write_files

END = bytes(2 * tarfile.BLOCKSIZE)


def member(name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    for field, value in ({"size": len(content)} | fields).items():
        setattr(info, field, value)
    return info.tobuf(tarfile.GNU_FORMAT) + content + bytes(-len(content) % tarfile.BLOCKSIZE)


ONE, TWO = member("1.jpg", b"one"), member("2.jpg", b"two")


@pytest.fixture(params=[bytes, gzip.compress], ids=["plain", "gzip"])
def tar(list_, data, request):
    def list_tar(*pieces):
        write_files(data, {"a.tar": request.param(b"".join(pieces))})
        return list_({"kind": "folder", "uri": data / "a.tar"})

    return list_tar


def remarks(listing):
    return " ".join(note for note in listing.notes if "a.tar" in note)


def test_tars_that_cat_joined_are_read_to_the_end(tar):
    listing = tar(END, ONE, END * 5, TWO, END)
    assert (contents(listing), remarks(listing)) == ([b"one", b"two"], "")


@pytest.mark.parametrize(
    ("pieces", "note"),
    [
        ([ONE], "no end marker, so it may have been cut off"),
        ([ONE, END, b"junk" * 200], "what follows the end marker at byte 1,024"),
        ([member("1.jpg", b"old"), ONE, END], "Skipped 1 member"),
    ],
    ids=["cut", "junk", "replaced"],
)
def test_what_may_be_lost_is_noted_in_every_run(tar, list_, data, pieces, note):
    for listing in (tar(*pieces), list_({"kind": "folder", "uri": data / "a.tar"})):
        assert contents(listing) == [b"one"] and note in remarks(listing)


def test_notes_on_many_tars_are_counted(list_, data):
    listing = list_({"kind": "folder", "uri": write_files(data, {f"{n}.tar": ONE for n in range(7)})})
    assert sum("end marker" in note for note in listing.notes) == 5
    assert "There are 2 more such notes on archives." in listing.notes


def test_a_header_of_zeros_does_not_hide_the_rest(tar):
    with pytest.raises(InputError, match="header at byte 1,024"):
        tar(ONE, bytes(512) + TWO[512:], member("3.jpg", b"three"), END)


@pytest.mark.parametrize("size", [2**40, 2**63 - 2000, 2**70])
def test_a_size_that_no_disk_has_is_refused(tar, size):
    with pytest.raises(InputError, match=r"a\.tar"):
        tar(ONE, member("big.jpg", size=size), END)


def test_links_lead_where_tar_would_unpack_them(tar):
    def link(name, target, kind=tarfile.LNKTYPE):
        return member(name, type=kind, linkname=target)

    listing = tar(
        ONE,
        link("1.jpg", "1.jpg"),  # GNU tar, given one file twice
        link("2.jpg", "1.jpg"),
        member("1.jpg", b"new"),
        link("3.jpg", "4.jpg", tarfile.SYMTYPE),
        link("4.jpg", "2.jpg", tarfile.SYMTYPE),
        link("5.jpg", "5.jpg", tarfile.SYMTYPE),
        END,
    )
    assert contents(listing) == [b"new", b"one", b"one", b"one"]
    assert rows(listing, "reason")[-1] == "its links lead to no file"
