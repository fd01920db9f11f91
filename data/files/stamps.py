"""Telling files apart without reading them."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import xxhash

from data.checksums import in_shares
from data.files.remote import File, RemoteFile

SAMPLE_BYTES, SAMPLES = 2**15, 4
READ_WHOLE = 2**20  # Bytes that cost no more to read than the samples' seeks.


def parts_of(file: File) -> list[Path]:
    """The local files that hold its data: itself, or an Arrow folder's."""
    if isinstance(file, RemoteFile):
        return []
    return sorted(file.glob("data-*.arrow")) if file.is_dir() else [file]


def size_of(file: File) -> int:
    if isinstance(file, RemoteFile):
        return file.size
    return sum(part.stat().st_size for part in parts_of(file))


def version_of(file: File) -> object:
    """What any write to the file changes, and any move too."""
    if isinstance(file, RemoteFile):
        return file
    return [
        (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, parts_of(file))
    ]


def stamp_of(file: File) -> int:
    """The same for a copy: a hash of its size, and of its samples or its server's checksum."""
    if isinstance(file, RemoteFile):
        return xxhash.xxh3_64_intdigest(repr((file.name, file.size, file.checksum)).encode())
    state = xxhash.xxh3_64()
    for part in parts_of(file):
        state.update(str(size := part.stat().st_size).encode())
        last = size - SAMPLE_BYTES
        starts = [last * number // (SAMPLES - 1) for number in range(SAMPLES)]
        with part.open("rb") as opened:
            for start in starts if size > READ_WHOLE else range(0, size, SAMPLE_BYTES):
                opened.seek(start)
                state.update(opened.read(SAMPLE_BYTES))
    return state.intdigest()


def stamps_of(files: Sequence[File]) -> list[int]:
    local = [file for file in files if isinstance(file, Path)]
    found = in_shares(local, dict.fromkeys(files, 1), stamp_of)
    return [found[file] for file in files]


def told_apart(stamps: Sequence[int]) -> list[int]:
    """A further copy of a file gets a stamp of its own."""
    seen: Counter[int] = Counter()
    distinct = []
    for stamp in stamps:
        distinct.append((stamp + seen[stamp]) % 2**63)
        seen[stamp] += 1
    return distinct
