"""Checksums of large files. They are taken in blocks, so that ranks can share out the reading."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, Protocol, TypedDict, TypeVar

import xxhash

J = TypeVar("J")
T = TypeVar("T")
BLOCK_BYTES, READ_BYTES = 2**26, 2**20


class Digest(TypedDict):
    bytes: int
    block: int
    checksums: list[str]


class Team(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def gather(self, value: T, about: str = "") -> list[T]: ...


_team: ContextVar[Team | None] = ContextVar("team", default=None)


@contextmanager
def shared_among(team: Team | None) -> Iterator[None]:
    """Within this block, all of the `team` must call `in_shares` equally often."""
    token = _team.set(team)
    try:
        yield
    finally:
        _team.reset(token)


def in_shares(files: Iterable[Path], sizes: Mapping[J, int], work: Callable[[J], T]) -> dict[J, T]:
    """Do each job in `sizes`, which reads so much of the `files`.

    Ranks that see the very same files each do one stretch of the jobs. A node that has copies of
    its own reads those, since they may differ.
    """
    if not (team := _team.get()):
        return {job: work(job) for job in sizes}
    stats = [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]
    identity = xxhash.xxh3_128_hexdigest(repr((stats, list(sizes.values()))).encode())
    peers = [rank for rank, other in enumerate(team.gather(identity, "files")) if other == identity]
    share, total, done = peers.index(team.rank), sum(sizes.values()) + 1, {}
    for number, (job, end) in enumerate(zip(sizes, accumulate(sizes.values()), strict=True)):
        if (end - sizes[job] // 2) * len(peers) // total == share:
            done[number] = work(job)
    shares = team.gather(done, "results")
    results = {number: result for rank in peers for number, result in shares[rank].items()}
    return {job: results[number] for number, job in enumerate(sizes)}


def digests(files: Sequence[Path], blocks: Mapping[Path, int] | None = None) -> list[Digest]:
    """`blocks` has the block size of each file that has a digest to be compared with."""
    found = {
        file: Digest(
            bytes=file.stat().st_size, block=(blocks or {}).get(file, BLOCK_BYTES), checksums=[]
        )
        for file in files
    }
    spans = {
        (file, start): min(digest["block"], digest["bytes"] - start)
        for file, digest in found.items()
        for start in range(0, digest["bytes"] or 1, digest["block"])
    }

    def checksum(span: tuple[Path, int]) -> str:
        state = xxhash.xxh3_128()
        with span[0].open("rb", buffering=0) as file:
            file.seek(span[1])
            for left in range(spans[span], 0, -READ_BYTES):
                state.update(file.read(min(left, READ_BYTES)))
        return state.hexdigest()

    for (file, _), value in in_shares(files, spans, checksum).items():
        found[file]["checksums"].append(value)
    return [found[file] for file in files]


class HashingFile:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.flush, self.size, self.states = file, file.flush, 0, [xxhash.xxh3_128()]

    def write(self, data: Any) -> None:
        self.file.write(rest := memoryview(data).cast("B"))
        while rest:
            if self.size == BLOCK_BYTES * len(self.states):
                self.states.append(xxhash.xxh3_128())
            piece = rest[: BLOCK_BYTES * len(self.states) - self.size]
            self.states[-1].update(piece)
            self.size, rest = self.size + len(piece), rest[len(piece) :]


@dataclass
class OutputFolder:
    """A folder that several ranks write into. What is opened here need not be read back."""

    path: Path
    rank: int = 0
    ranks: int = 1
    written: dict[Path, Digest] = field(default_factory=dict)  # By this rank.

    @contextmanager
    def open(self, name: str | Path) -> Iterator[HashingFile]:
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            yield (hashing := HashingFile(file))
        checksums = [state.hexdigest() for state in hashing.states]
        self.written[path] = Digest(bytes=hashing.size, block=BLOCK_BYTES, checksums=checksums)
