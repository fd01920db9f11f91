"""Files of a model on the hub. One that cannot be fetched is never taken for one that it lacks."""

import re
from functools import partial
from pathlib import Path

from config.errors import UserError, first_line

HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors")


class HubFiles:
    """All come from the commit of the first that is found, so the cache can answer for the rest."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.model, self.revision = model, revision
        self.commit: str | None = None
        self._found: dict[str, Path | None] = {}

    def find(self, name: str) -> Path | None:
        if name not in self._found:
            self._found[name] = file = _fetch(self.model, name, self.commit or self.revision)
            self.commit = self.commit or (file.parent.name if file else None)
        return self._found[name]


def _fetch(model: str, name: str, revision: str | None) -> Path | None:
    """None if the model has no such file."""
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    in_cache = partial(try_to_load_from_cache, model, revision=revision)
    try:
        if re.fullmatch("[0-9a-f]{40}", revision or "") and (known := in_cache(name)) is not None:
            return Path(known) if isinstance(known, str) else None  # A commit never changes.
        return Path(hf_hub_download(model, name, revision=revision))
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{model} has no --model.revision {revision} on the hub") from error
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == 404 or in_cache(name) is not None:  # Marked as lacking.
            return None
        # With no network, a model that was downloaded is what the cache holds of it.
        files = (f"{weights}{index}" for weights in WEIGHTS for index in ("", ".index.json"))
        cached = any(isinstance(in_cache(file), str) for file in files)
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
