"""torch.save, made fit for a disk that may fill up."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, cast

import torch


def torch_save(
    state: Any, path: Path | str, after_write: Callable[[], None] = lambda: None
) -> None:
    """torch.save, but a full disk raises the OSError that says so."""
    try:
        with open(path, "wb") as file:

            def write(data: bytes) -> None:
                file.write(data)
                after_write()

            torch.save(state, cast(IO[bytes], SimpleNamespace(write=write, flush=file.flush)))
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
