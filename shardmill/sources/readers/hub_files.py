"""The Parquet files of a dataset on the Hugging Face hub."""

import os
from collections.abc import Callable
from functools import partial
from urllib.parse import quote

from shardmill.errors import InputError, ShardmillError
from shardmill.sources.files.entries import Entry
from shardmill.sources.files.opener import Opener

# The hub converts each dataset that isn't Parquet, and keeps the result on this branch.
_CONVERTED = "refs/convert/parquet"


def hub_files(name: str, revision: str | None, opener: Opener) -> dict[str, Callable[[], Entry]]:
    """For each Parquet file's path, the call that fetches it."""
    from huggingface_hub import HfApi, errors, utils

    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    for branch in [revision] if revision else ["main", _CONVERTED]:
        try:
            info = api.dataset_info(
                name, revision=branch, files_metadata=True, timeout=opener.download.timeout
            )
        except errors.RevisionNotFoundError:
            continue
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise InputError(
                f"{name} is neither a path nor a dataset on the Hugging Face hub that you may read; "
                "check the name, or set HF_TOKEN."
            ) from error
        except Exception as error:  # the hub's client has changed its HTTP library, and so its errors
            problem = str(error).strip().partition("\n")[0]
            raise ShardmillError(
                f"The Hugging Face hub could not be asked about {name}: {problem}"
            ) from error
        token = {
            key: value for key, value in utils.build_hf_headers().items() if key.lower() == "authorization"
        }
        start = f"{api.endpoint.rstrip('/')}/datasets/{name}/resolve/{info.sha}"
        found: dict[str, Callable[[], Entry]] = {
            file.rfilename: partial(
                opener.fetch,
                f"{start}/{quote(file.rfilename)}",
                file.lfs.sha256 if file.lfs else None,
                headers=token,
            )
            for file in info.siblings or []
            if file.rfilename.endswith(".parquet")
        }
        if found:
            return found
    raise InputError(
        f"The hub's dataset {name} has no Parquet files at {revision or 'main'}; check the revision, or "
        "download the dataset and name its folder."
    )
