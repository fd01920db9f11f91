"""The program's one logger. It writes to standard error, and on the first rank only."""

import logging
import os
import sys
from contextlib import suppress

from tqdm import tqdm

log = logging.getLogger("llamatrain")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        if record.levelno < logging.ERROR:  # An error is printed on the way out.
            with suppress(OSError):  # Ctrl-C ends a `tee` too, and the run has yet to save.
                tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def start_logging() -> None:
    # transformers' notices concern its own models, which are not used here.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log.propagate = False
    log.setLevel(logging.DEBUG)
    console = _Console(logging.INFO)
    log.handlers = [console if os.environ.get("RANK", "0") == "0" else logging.NullHandler()]


def near(path: os.PathLike[str]) -> str:
    """A path as it is shortest to read."""
    return min(os.fspath(path), os.path.relpath(path), key=len)
