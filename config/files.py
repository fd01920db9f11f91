"""Files: writing them whole or not at all, checking them, and telling ours from others."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from config.errors import UserError

RUN_FILE, STATE_FILE = "run.json", "state.json"  # They mark a run folder, and a checkpoint.
DRAFT = ".partial-"


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A name beside `path` to make a file, a link or a folder under. It becomes `path` by a rename
    if the block succeeds, so a crash leaves the old content or the new."""
    draft = path.with_name(f"{DRAFT}{secrets.token_hex(4)}-{path.name}")
    try:
        yield draft
        if not draft.is_symlink():
            sync(draft)
        draft.replace(path)
    finally:
        remove(draft)


def replace_file(path: Path, content: bytes) -> None:
    with drafted(path) as draft:
        draft.write_bytes(content)


def remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def made(folder: Path) -> Iterator[None]:
    """Make a folder and its parents. Those that are new and stay empty are removed again."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        with suppress(OSError):
            for path in filter(Path.exists, new):
                path.rmdir()


def is_run_folder(folder: Path) -> bool:
    with suppress(OSError), (folder / RUN_FILE).open("rb") as file:
        start = file.read(200)
        return b'"format_version"' in start and b'"settings"' in start
    return False


def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Of two equal keys, a JSON or YAML parser would drop the first in silence."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UserError(f"the key {key!r} is there twice; keep one")
        found[key] = value
    return found
