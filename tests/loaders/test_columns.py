import pytest
import torch

from shardmill.loaders import ShardDataset
from support.loading import ids_of, small_loader
from support.versions import labelled, publish, sample_id

COLUMNS = {
    "sku": ["007", "7", "8", "9"],
    "score": ["10", "9", "", "11"],
    "sharpness": [0.5, None, 0.25, 1.0],
    "faces": [1, 0, 2, 3],
    "safe": [True, False, True, True],
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    samples = [
        sample | {f"user.{name}": values[row] for name, values in COLUMNS.items()}
        for row, sample in enumerate(labelled(4))
    ]
    return publish(tmp_path_factory.mktemp("store"), samples).uri


def test_where_takes_sql_and_resumes_a_state_of_the_same_samples(shop):
    loader = small_loader(shop, where="score > 9", batch_size=1)
    assert sorted(ids_of(loader)) == sorted(map(sample_id, (0, 3)))
    assert ShardDataset(shop, where="sku = '007'").samples["id"].to_pylist() == [sample_id(0)]
    by_values = small_loader(shop, where={"score": ["10", "11"]}, batch_size=1)
    next(iter(by_values))
    loader.load_state_dict(by_values.state_dict())
    assert ids_of(loader) == ids_of(small_loader(shop, where={"score": ["10", "11"]}, batch_size=1))[1:]


def test_columns_follow_their_samples_into_batches_and_items(shop):
    (batch,) = small_loader(shop, columns=[*COLUMNS, "label"], seed=3)
    rows = [[sample_id(row) for row in range(4)].index(id) for id in batch["id"]]
    assert rows != sorted(rows)
    for name in ("sku", "score"):
        assert batch[name] == [COLUMNS[name][row] for row in rows]
    for name, dtype in (("faces", torch.int64), ("safe", torch.bool), ("sharpness", torch.float32)):
        expected = torch.tensor([torch.nan if one is None else one for one in COLUMNS[name]], dtype=dtype)
        torch.testing.assert_close(batch[name], expected[rows], equal_nan=True)
    assert batch["label"].dtype == torch.int64
    item = ShardDataset(shop, columns=["sku", "faces", "sharpness"], where="faces = 2")[0]
    assert (item["id"], item["sku"], item["faces"], item["sharpness"]) == (sample_id(2), "8", 2, 0.25)
