"""Entries of the cache: each is written once, however many ranks ask, and checked when read."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from huggingface_hub.constants import HF_HOME

from config.errors import UserError
from config.files import DRAFT, drafted, remove
from config.logs import log
from data.checksums import digests, shared_among

CHECKSUMS = "checksums.json"


def cache_folder() -> Path:
    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets"), "llamatrain")


def cached(key: str, write: Callable[[Path], object]) -> Path:
    """The entry's folder. If it is missing or damaged, `write` fills a new one."""
    entry = cache_folder() / key
    found = _version(entry)
    if _is_sound(entry):
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")), shared_among(None):
            if _version(entry) in (found, None):  # Or another process has just written it.
                _write(entry, write)
    except OSError as error:
        raise UserError(
            f"the data could not be tokenized into {entry.parents[1]}: {error}. "
            "HF_DATASETS_CACHE moves that folder"
        ) from error
    return entry


def _write(entry: Path, write: Callable[[Path], object]) -> None:
    if entry.exists():
        log.warning("the cache's entry %s is damaged, and is made again", entry)
    for stale in (entry, *entry.parent.glob(f"{DRAFT}*-{entry.name}")):
        remove(stale)
    with drafted(entry) as draft:
        draft.mkdir()
        write(draft)
        files = list(draft.iterdir())
        written = {file.name: digest for file, digest in zip(files, digests(files), strict=True)}
        (draft / CHECKSUMS).write_text(json.dumps(written))


def _version(entry: Path) -> int | None:
    with suppress(OSError):
        return (entry / CHECKSUMS).stat().st_mtime_ns
    return None


def _is_sound(entry: Path) -> bool:
    expected = {}
    with suppress(OSError, ValueError):
        expected = json.loads((entry / CHECKSUMS).read_bytes())
    found = digests([entry / name for name in expected if (entry / name).is_file()])
    return bool(found) and found == list(expected.values())
