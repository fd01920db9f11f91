"""Writing so that a crash leaves the old file or the new one, and checking what was written."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

RUN_FILE = "run.json"


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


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


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A new folder, which is gone after the block unless that has renamed it."""
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def is_run_folder(folder: Path) -> bool:
    with suppress(OSError), (folder / RUN_FILE).open("rb") as file:
        start = file.read(200)
        return b'"format_version"' in start and b'"settings"' in start
    return False
