"""Files of the Hugging Face hub. What is in the local hub cache is used without the network."""

import os
from pathlib import Path

from shardmill.embed.quiet import first_line, quiet
from shardmill.errors import InputError


def fetch(model: str, filename: str, revision: str | None) -> Path | None:
    """The file's place in the hub cache, downloaded if need be. None if the model has no such file."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    try:
        if (known := try_to_load_from_cache(model, filename, revision=revision)) is not None:
            return Path(known) if isinstance(known, str) else None
        with quiet("huggingface_hub"), disable_progress_bars("huggingface_hub"):
            return Path(hf_hub_download(model, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise InputError(
            f"Model '{model}' is gated: accept its terms on the Hugging Face hub and set HF_TOKEN."
        ) from error
    except (errors.HFValidationError, OSError) as error:
        raise InputError(_explain(model, error)) from error


def is_cached(model: str, filename: str, revision: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(model, filename, revision=revision), str)


def _explain(model: str, error: Exception) -> str:
    from huggingface_hub import errors

    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    if isinstance(error, errors.HFValidationError) or getattr(response, "status_code", 0) in (401, 403, 404):
        return (
            f"Model '{model}' is neither a local path nor a model that the Hugging Face hub lets you read: "
            "use a name like facebook/dinov2-small or timm/resnet50.a1_in1k (a private one needs HF_TOKEN)."
        )
    return (
        f"Model '{model}' is not in the local cache and could not be fetched from the Hugging Face hub "
        f"({first_line(error.__cause__ or error)}): check the connection, or name a local weights file."
    )
