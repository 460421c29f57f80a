from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from shardmill.audit import audit
from shardmill.knn import search
from shardmill.recipe.audit import Audit
from support.curation import evidence, table
from support.pictures import encoded

NOISE = np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)
PHOTO = encoded(Image.fromarray(NOISE).resize((96, 96)))
PAGE = encoded(Image.new("RGB", (96, 96), "white"))


def blobs(sizes, spread=0.35):
    rng = np.random.default_rng(0)
    kind = np.repeat(np.arange(len(sizes)), sizes)
    return rng.normal(size=(len(sizes), 48))[kind] + rng.normal(0, spread, (len(kind), 48)), kind


def judged(features, labels=None, pages=(), metric="cosine"):
    samples = table(len(features), **({} if labels is None else {"label": list(map(str, labels))}))
    known = replace(
        evidence(samples, features),
        previews=lambda images: (PAGE if image in pages else PHOTO for image in images),
    )
    if metric == "l2":
        known = replace(known, metric=metric, graph=search(known.features, 20, metric=metric))
    return audit(samples, known, Audit(duplicates="ignore", leaks="ignore", labels="ignore", outliers="drop"))


def outliers(found):
    return np.flatnonzero(found.samples["status"].to_numpy() == "outlier").tolist()


@pytest.mark.parametrize(
    ("scale", "metric"), [(1e-12, "cosine"), (1e12, "cosine"), (1, "cosine"), (50, "l2")]
)
def test_strays_are_outliers_and_a_rare_class_is_not(scale, metric):
    features, kind = blobs([80, 80, 4])
    features[:3] = np.random.default_rng(5).normal(size=(3, 48))
    found = judged(features * scale, kind, metric=metric)
    assert outliers(found) == [0, 1, 2]
    scores = found.samples["outlier_score"].to_numpy()
    assert 0 <= scores.min() <= scores.max() <= 1


@pytest.mark.parametrize("labelled", [True, False])
def test_strays_that_resemble_each_other_do_not_vouch_for_each_other(labelled):
    features, kind = blobs([25, 1200, 1200])
    labels = np.where(kind == 0, 1 + np.arange(len(kind)) % 2, kind)
    assert outliers(judged(features, labels if labelled else None)) == list(range(25))


def test_a_wrong_label_or_a_large_minority_is_no_outlier():
    features, kind = blobs([400, 50])
    assert outliers(judged(features)) == []
    kind[0] = 1
    assert outliers(judged(features, kind)) == []


def test_where_all_vectors_differ_widely_it_takes_odd_pixels_too():
    features, _ = blobs([400, 4], spread=1.6)
    features[400:] = features[400:] * 0.3 + features[400]
    assert outliers(judged(features, pages=range(400, 404))) == [400, 401, 402, 403]
    assert outliers(judged(features)) == []
    assert outliers(judged(features, pages=[int((features[:400] @ features.mean(0)).argmax())])) == []


def test_too_few_images_for_outliers_is_said():
    found = judged(*blobs([6, 6]))
    assert found.samples["outlier_score"].null_count == 12
    assert "Outliers are judged only" in found.notes[-1]


def test_a_uniform_majority_does_not_make_outliers_of_all_the_rest():
    frames, photos = blobs([60], spread=0.02)[0], np.random.default_rng(1).normal(size=(40, 48))
    assert outliers(judged(np.vstack([frames, photos]))) == []
