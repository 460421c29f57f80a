import pyarrow as pa
import pytest

from shardmill.errors import InputError
from shardmill.sources.files.entries import Entry, to_table
from shardmill.sources.files.opener import Opener
from shardmill.sources.masks import match_masks, pair_masks, take_masks, with_masks
from shardmill.store.objects import open_store


def entries(*keys):
    return to_table(Entry(key, f"/data/{key}", f"/data/{key}", None, 9, key) for key in keys)


@pytest.mark.parametrize(
    "pairs",
    [
        {"a.jpg": "a.png", "b.c.JPG": "b.c.tif", "d.jpg": "d.jpg.png"},
        {"train/images/0.jpg": "train/masks/0.png", "val/images/0.jpg": "val/masks/0.png"},
        {"train_img/0.jpg": "train_seg/0.png", "val_img/0.jpg": "val_seg/0.png"},
        {"nut/test/bent/0.png": "nut/ground_truth/bent/0_mask.png", "nut/train/good/0.png": None},
        {"image_1.jpg": "mask_1.png", "image_2.jpg": "mask_2.png"},
        {f"{town}_1_leftImg8bit.png": f"{town}_1_gtFine_labelIds.png" for town in ("ulm", "jena")},
        {"cat.jpg": None, "dog.jpg": "dog.png"},
    ],
)
def test_each_image_finds_the_mask_of_its_name(pairs):
    masks = sorted(filter(None, pairs.values()), reverse=True)
    rows = match_masks(pa.chunked_array([list(pairs)]), pa.chunked_array([masks]))
    assert [masks[row] if row >= 0 else None for row in rows] == list(pairs.values())


def test_missing_ambiguous_and_unmatched_masks_are_recorded():
    images = entries("train/a.jpg", "train/b.jpg", "train/c.jpg", "train/c.png", "test/d.jpg")
    samples, unmatched, notes = pair_masks(images, entries("train/a.png", "train/c.png", "train/z.png"))
    ambiguous = "its mask is unusable: its name fits several images or masks"
    assert samples["reason"].to_pylist() == [None, "its mask is missing", ambiguous, ambiguous, None]
    assert samples["mask_file"].is_valid().to_pylist() == [True, False, False, False, False]
    assert "train/z.png" in unmatched["key"].to_pylist()
    assert "Kept 1 image without a mask, in /data/test." in notes


@pytest.mark.parametrize("suffix", ["-m", "-m.png"])
def test_a_suffix_tells_masks_from_images(tmp_path, suffix):
    opener = Opener(open_store(str(tmp_path)))
    images, masks = take_masks(suffix, entries("a.jpg", "a-m.png", "b.png", "b-m.PNG"), opener)
    paired = pair_masks(images, masks).samples["mask_file"].to_pylist()
    assert [mask["source"] for mask in paired] == ["/data/a-m.png", "/data/b-m.PNG"]
    with pytest.raises(InputError, match="matches no image file"):
        take_masks("_other", images, opener)


def test_masks_at_web_addresses_are_refused():
    masks = to_table([Entry("a", "https://example.com/a.png", "https://example.com/a.png")])
    with pytest.raises(InputError, match="masks are not downloaded"):
        with_masks(entries("a.jpg"), masks)
