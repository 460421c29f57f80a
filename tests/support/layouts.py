"""A random dataset, planted in one of the layouts that people have."""

import json
import random
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from PIL import Image

from support.pictures import encoded
from support.sources import voc_xml

_RANDOM = np.random.default_rng(0)
PHOTO = encoded(Image.fromarray(_RANDOM.integers(0, 256, (48, 64, 3), np.uint8)))
MASK = encoded(Image.fromarray(_RANDOM.integers(0, 2, (48, 64), np.uint8)), "PNG")
_SPELLINGS = {
    "train": ["train", "Train", "training", "train2017", "train_set"],
    "val": ["val", "valid", "Validation", "dev", "eval", "val2017"],
    "test": ["test", "Testing", "test1", "test_set"],
}
_STRAYS = {
    "README.md": "# Pets\nSee 0001.jpg and 0002.jpg.",
    "credits.txt": "0001.jpg by a friend\n0002.jpg by another\nimg_1.jpg\nimg_2.jpg",
    "LICENSE": "Free",
    ".DS_Store": "x",
    "scripts/split.py": "print(1)",
    "info.json": '{"version": 1}',
    "notes.txt": "Collected on 3 days.",
    "clip.mp4": "x",
}


@dataclass(frozen=True)
class Sample:
    """What a listing must give back. `content` ends each file, and tells the samples apart."""

    content: bytes
    split: str
    label: str | None = None
    caption: str | None = None
    boxes: tuple = ()  # (label, x, y, width, height)
    mask: bytes | None = None


class Planting:
    """`files` holds the dataset `samples`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.files, self.samples = {}, []
        choice = self.random.choice
        splits = choice([["train"], ["train", "val"], ["train", "test"], ["train", "val", "test"]])
        self.words = {split: choice(_SPELLINGS[split]) if len(splits) > 1 else "" for split in splits}
        self.classes = self.random.sample(["cat", "dog", "sea lion", "café", "bus"], choice([2, 3]))
        self.layout = choice(LAYOUTS)
        self.layout(self)
        # Around a flat folder, it would be a class.
        wrapper = choice(["", "", "pets/", "archive/pets v2/"]) * any("/" in path for path in self.files)
        self.files |= dict(self.random.sample(sorted(_STRAYS.items()), self.random.randrange(4)))
        self.files = {wrapper + path: content for path, content in self.files.items()}

    def items(self, *, reuse=True):
        """Each sample's split, its folder's name, its class and its stem. Splits may reuse stems."""
        pattern, again = self.random.choice(["{:04d}", "img_{}", "{}"]), reuse and self.random.random() < 0.5
        number = 0
        for split, word in self.words.items():
            number *= not again
            for label in self.classes * self.random.randint(1, 3):
                number += 1
                yield split, word, label, pattern.format(number)

    def add(self, path, split, **known):
        content = f"sample {len(self.samples):04d}".encode()
        self.put(path, PHOTO + content)
        self.samples.append(Sample(content, split, **known))

    def put(self, path, content):
        self.files["/".join(filter(None, path.split("/")))] = content

    def box(self, label):
        return label, self.random.randrange(1, 5) * 4, self.random.randrange(1, 4) * 6, 16, 12


def _class_folders(plant):
    shape = plant.random.choice(["{s}/{c}", "{c}/{s}", "images/{s}/{c}", "{s}/{s}/{c}", "{s}/images/{c}"])
    beside = plant.random.choice([None, "txt", "json", "metadata"])
    lines = defaultdict(list)
    for split, word, label, stem in plant.items():
        path = f"{shape.format(s=word, c=label)}/{stem}"
        caption = beside and f"a {label}, number {len(plant.samples)}"
        plant.add(f"{path}.jpg", split, label=label, caption=caption)
        if beside == "metadata":
            lines["metadata.jsonl"].append(
                {"file_name": "/".join(filter(None, f"{path}.jpg".split("/"))), "text": caption}
            )
        elif beside:
            plant.put(f"{path}.{beside}", caption if beside == "txt" else json.dumps({"caption": caption}))
    for path, records in lines.items():
        plant.put(path, "\n".join(map(json.dumps, records)))


def _captions(plant):
    apart = plant.random.choice([("", ""), ("images", "captions")])
    for split, word, label, stem in plant.items():
        caption = f"a {label}, number {len(plant.samples)}"
        plant.add(f"{word}/{apart[0]}/{stem}.jpg", split, caption=caption)
        plant.put(f"{word}/{apart[1]}/{stem}.txt", caption + "\n")


def _masks(plant):
    image, mask = plant.random.choice(
        [
            ("{s}/images/{n}.jpg", "{s}/masks/{n}.png"),
            ("img/{s}/{n}.jpg", "ann/{s}/{n}.png"),
            ("{s}/{n}.jpg", "{s}/{n}_mask.png"),
            ("{s}/{n}.jpg", "{s}/{n}.png"),
            ("{s}/imgs/{n}.jpg", "{s}/outlines/{n}.png"),
        ]
    )
    for split, word, _, stem in plant.items():
        content = f"mask {len(plant.samples):06d}".encode()
        plant.add(image.format(s=word, n=stem), split, mask=content)
        plant.put(mask.format(s=word, n=stem), MASK + content)


def _voc(plant):
    official = plant.random.random() < 0.3
    image, xml = plant.random.choice([("{s}", "{s}"), ("{s}/images", "{s}/annots"), ("img/{s}", "xml/{s}")])
    image, xml = ("JPEGImages", "Annotations") if official else (image, xml)
    sets = defaultdict(list)
    for split, word, label, stem in plant.items(reuse=not official):
        _, x, y, width, height = box = plant.box(label)
        plant.add(f"{image.format(s=word)}/{stem}.jpg", split, label=label, boxes=(box,))
        corners = x + 1, y + 1, x + width, y + height
        plant.put(f"{xml.format(s=word)}/{stem}.xml", voc_xml(f"{stem}.jpg", [(label, corners, False)]))
        sets[word].append(stem)
    for word in filter(None, sets) if official else ():
        plant.put(f"ImageSets/Main/{word}.txt", "\n".join(sets[word]))


def _coco(plant):
    folder, path, name = plant.random.choice(
        [
            ("{s}", "annotations/instances_{s}.json", "{n}"),
            ("{s}", "{s}/_annotations.coco.json", "{n}"),
            ("images/{s}", "{s}_boxes.json", "C:\\upload\\{n}"),
            ("images/{s}", "all.json", "images/{s}/{n}"),
        ]
    )
    categories = [{"id": number, "name": label} for number, label in enumerate(plant.classes)]
    documents = defaultdict(lambda: {"images": [], "annotations": [], "categories": categories})
    for number, (split, word, label, stem) in enumerate(plant.items()):
        box, document = plant.box(label), documents[path.format(s=word)]
        plant.add(f"{folder.format(s=word)}/{stem}.jpg", split, label=label, boxes=(box,))
        document["images"].append(
            {"id": number, "file_name": name.format(s=word, n=f"{stem}.jpg").replace("//", "/")}
        )
        document["annotations"].append(
            {"image_id": number, "category_id": plant.classes.index(label), "bbox": box[1:]}
        )
    for path, document in documents.items():
        plant.put(path, json.dumps(document))


def _yolo(plant):
    image, text = plant.random.choice(
        [("images/{s}", "labels/{s}"), ("{s}/images", "{s}/labels"), ("{s}", "{s}")]
    )
    for split, word, label, stem in plant.items():
        _, x, y, width, height = box = plant.box(label)
        plant.add(f"{image.format(s=word)}/{stem}.jpg", split, label=label, boxes=(box,))
        fractions = (x + width / 2) / 64, (y + height / 2) / 48, width / 64, height / 48
        plant.put(
            f"{text.format(s=word)}/{stem}.txt", " ".join(map(str, [plant.classes.index(label), *fractions]))
        )
    plant.put("classes.txt", "\n".join(plant.classes))


def _tables(plant):
    shared = plant.random.random() < 0.5
    lines = defaultdict(lambda: ["filename,label"])
    for split, word, label, stem in plant.items(reuse=not shared):
        plant.add(f"{'images' if shared else word}/{stem}.jpg", split, label=label)
        lines[word or "labels"].append(f"{stem}.jpg,{label}")
    for word, own in lines.items():
        plant.put(f"{word}.csv", "\n".join(own))


LAYOUTS = [_class_folders, _class_folders, _captions, _masks, _voc, _coco, _yolo, _tables]
