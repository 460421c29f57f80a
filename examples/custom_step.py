"""A step of your own, and a run that keeps the sharpest half of each class by it.

python examples/custom_step.py photos/

A recipe beside this file lists it as `steps: [{use: "custom_step:sharpness", options: {side: 64}}]`.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import shardmill


def edge_strength(image: Image.Image, side: int) -> float:
    """The mean difference between neighbouring pixels, from 0 to 1."""
    gray = np.asarray(image.convert("L").resize((side, side)), np.float32) / 255
    return float(np.abs(np.diff(gray, axis=0)).mean() + np.abs(np.diff(gray, axis=1)).mean()) / 2


@shardmill.step
def sharpness(batch, side=64):
    return {"sharpness": [edge_strength(image, side) for image in batch.images]}


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("photos", help="a folder with one sub-folder a class")
    arguments.add_argument("--store")
    options = arguments.parse_args()
    recipe = {
        "name": "sharp-photos",
        "sources": [{"kind": "folder", "uri": options.photos}],
        "steps": [{"use": "custom_step:sharpness", "folder": Path(__file__).parent}],
        "select": {"strategy": "top", "by": "sharpness", "fraction": 0.5},
    }
    result = shardmill.flows.run(recipe, store=options.store)
    print(result.uri, result.counts)
