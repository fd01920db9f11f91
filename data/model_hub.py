"""Files of a model on the hub. One that cannot be fetched is never taken for one that it lacks."""

import re
from pathlib import Path

from config.errors import UserError, first_line

HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors")


def hub_file(model: str, name: str) -> Path | None:
    """None if the model has no such file."""
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(model, name))
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == 404 or try_to_load_from_cache(model, name) is not None:  # Marked as lacking.
            return None
        # With no network, a model that was downloaded is what the cache holds of it.
        files = (f"{weights}{index}" for weights in WEIGHTS for index in ("", ".index.json"))
        cached = any(isinstance(try_to_load_from_cache(model, file), str) for file in files)
        if status is None and (cached or constants.HF_HUB_OFFLINE):
            return None
        raise UserError(
            f"the hub did not say whether {model} has a {name}: "
            f"{first_line(error.__cause__ or error)}. Try again when it answers"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UserError(
            f"the hub did not give {name} of {model}: {first_line(error)} "
            "A gated model needs `hf auth login`."
        ) from error
