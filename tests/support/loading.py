"""Small loaders, and what they yield."""

from shardmill.loaders import ShardLoader


def small_loader(uri, **options):
    return ShardLoader(uri, **{"batch_size": 8, "image_size": 16, "num_workers": 0} | options)


def ids_of(batches):
    return [id for batch in batches for id in batch["id"]]


def pixels_of(batches):
    return {
        id: image.numpy().tobytes()
        for batch in batches
        for id, image in zip(batch["id"], batch["image"], strict=True)
    }
