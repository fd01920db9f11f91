"""Entries of the cache: each is written once, however many ranks ask, and checked when read."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import datasets
from filelock import FileLock

from config.errors import UserError
from config.files import DRAFT, checksum, drafted, remove
from config.logs import log

CHECKSUMS = "checksums.json"


def cache_folder() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE, "llamatrain")


def cached(key: str, write: Callable[[Path], object]) -> Path:
    """The entry's folder. If it is missing or damaged, `write` fills a new one."""
    entry = cache_folder() / key
    if _is_sound(entry):
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if not _is_sound(entry):
                _write(entry, write)
    except OSError as error:
        raise UserError(
            f"the data could not be tokenized into {datasets.config.HF_DATASETS_CACHE}: {error}. "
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
        (draft / CHECKSUMS).write_text(json.dumps({f.name: checksum(f) for f in draft.iterdir()}))


def _is_sound(entry: Path) -> bool:
    with suppress(OSError, ValueError):
        expected = json.loads((entry / CHECKSUMS).read_bytes())
        return all(checksum(entry / name) == value for name, value in expected.items())
    return False
