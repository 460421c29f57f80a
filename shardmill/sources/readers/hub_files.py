"""The files of a dataset on the Hugging Face hub, or of a copy of its repository."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

import yaml

from shardmill.errors import InputError, ShardmillError
from shardmill.sources.files.entries import Entry
from shardmill.sources.files.opener import Opener
from shardmill.store import files

# The hub converts each dataset that isn't Parquet, and keeps the result on this branch.
CONVERTED = "refs/convert/parquet"
_CARD = "README.md"
_front_matter = re.compile(r"(?s)\s*---\s*?\n(.*?)\n---").match

Fetchers = dict[str, Callable[[], Entry]]


@dataclass
class Repository:
    name: str
    files: Fetchers  # for each path, the call that fetches it
    card: dict[str, Any]  # the YAML at the top of its README
    converted: bool = False


def read_card(fetchers: Fetchers) -> dict[str, Any]:
    if _CARD not in fetchers:
        return {}
    entry = fetchers[_CARD]()
    if not (found := _front_matter(files.to_text(entry.read()).replace("\r", ""))):
        return {}
    try:
        card = yaml.load(found[1], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split())[:200]
        raise InputError(f"{entry.source} does not start with valid YAML ({problem}); fix it.") from error
    return card if isinstance(card, dict) else {}


def hub_repository(name: str, revision: str, opener: Opener) -> Repository | None:
    """None if there is no such revision."""
    from huggingface_hub import HfApi, errors, utils

    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    page = f"{api.endpoint.rstrip('/')}/datasets/{name}"
    gated = InputError(
        f"The dataset {name} is gated; accept its terms at {files.redact(page)}, and set HF_TOKEN to a token "
        "of that account that may read gated repositories."
    )
    try:
        info = api.dataset_info(name, revision=revision, files_metadata=True, timeout=opener.download.timeout)
    except errors.RevisionNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise gated from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{name} is neither a path nor a dataset on the Hugging Face hub that you may read; "
            "check the name, or set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's client has changed its HTTP library, and so its errors
        problem = str(error).strip().partition("\n")[0]
        raise ShardmillError(f"The Hugging Face hub could not be asked about {name}: {problem}") from error
    token = {key: value for key, value in utils.build_hf_headers().items() if key.lower() == "authorization"}

    def fetch(path: str, sha256: str | None) -> Entry:
        try:
            return opener.fetch(f"{page}/resolve/{info.sha}/{quote(path)}", sha256, headers=token)
        except InputError as error:
            # The hub lists a gated dataset's files for anyone, and refuses only their content.
            if re.search(r"\(HTTP 40[13]\)", str(error)):
                raise gated from error
            raise

    fetchers: Fetchers = {
        file.rfilename: partial(fetch, file.rfilename, file.lfs.sha256 if file.lfs else None)
        for file in info.siblings or []
    }
    card = info.card_data.to_dict() if info.card_data else {}
    if not card:
        with suppress(InputError):  # the hub found no card in it either
            card = read_card(fetchers)
    return Repository(name, fetchers, card, converted=revision == CONVERTED)
