"""The columns of segmentation masks. A sample table has them only if one of its sources has masks."""

import pyarrow as pa

# Where the mask's file lies, or null. The fields mean what the image's columns of those names do.
MASK_FILE = "mask_file"
MASK_LOCATION = pa.struct(
    [
        ("source", pa.string()),
        ("uri", pa.string()),
        ("offset", pa.int64()),
        ("length", pa.int64()),
        ("stamp", pa.string()),
    ]
)


def mask_files(samples: pa.Table) -> pa.Table:
    """MASK_FILE's fields as columns."""
    return pa.table(samples[MASK_FILE].flatten(), MASK_LOCATION.names)
