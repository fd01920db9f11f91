"""Tokenizing a stream: some characters from each of a few shards, with the ranks sharing them."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import pyarrow as pa

from config.errors import LlamatrainError, UserError, first_line
from data.checksums import Team
from data.files.remote import RemoteFile, look_up
from data.files.stamps import stamp_of
from data.files.text import Bookmark
from data.records.corpus import Corpus, Item, Piece
from data.tokens.cache import SCHEMA, as_batches
from data.tokens.encoding import Encoder
from data.tokens.lengths import fit_to_length
from data.tokens.tally import Tally

THREADS = 16  # The tokenizer, the decompressor and the network all let go of the interpreter.


class Chunk(NamedTuple):
    file: int
    start: Bookmark
    characters: int  # It ends with the record that reaches so many.


class Tokenized(NamedTuple):
    table: pa.Table  # As the cache's.
    tally: Tally
    end: Bookmark | None  # None at the end of the file.


@dataclass
class ChunkReader:
    """A shard stays open between its chunks, on one rank. Tokens pass through no disk."""

    corpus: Corpus
    stamps: list[int]  # Of its files, when the command started.
    encoder: Encoder
    seq_len: int
    team: Team | None = None
    _open: dict[int, tuple[Bookmark, Generator[Item]]] = field(default_factory=dict, init=False)
    _owners: dict[int, int] = field(default_factory=dict, init=False)
    _turns: Iterator[int] = field(default_factory=count, init=False)

    def read(self, chunks: list[Chunk]) -> list[Tokenized]:
        """All of the team ask for the same, and all get every result, or the same fault."""
        rank, size = (self.team.rank, self.team.size) if self.team else (0, 1)
        for chunk in (chunk for chunk in chunks if chunk.file not in self._owners):
            self._owners[chunk.file] = next(self._turns) % size
        own = [chunk for chunk in chunks if self._owners[chunk.file] == rank]
        with ThreadPoolExecutor(THREADS) as threads:
            done = dict(zip((c.file for c in own), threads.map(self._try, own), strict=True))
        for share in self.team.gather(done, "chunks") if self.team else ():
            done |= share
        results = []
        for chunk in chunks:
            if isinstance(result := done[chunk.file], LlamatrainError):
                raise result
            results.append(result)
        return results

    def _try(self, chunk: Chunk) -> Tokenized | LlamatrainError:
        try:
            return self._tokenize(chunk)
        except LlamatrainError as error:
            return error
        except OSError as error:
            return UserError(f"{self.corpus.files[chunk.file]} cannot be read: {first_line(error)}")

    def _tokenize(self, chunk: Chunk) -> Tokenized:
        mark, items = self._open.pop(chunk.file, (None, None))
        if not (items and isinstance(self.corpus.files[chunk.file], RemoteFile)):
            self._check_unchanged(chunk.file)  # A server is asked only once.
        if not (mark and items and mark == chunk.start):
            mark = deepcopy(chunk.start)
            items = self.corpus.read(chunk.file, mark)

        def some() -> Iterator[Item]:
            left = chunk.characters
            for item in items:
                yield item
                left -= item.characters
                ends = not isinstance(item.content, Piece) or item.content.last
                # Records are left between two, and a running text anywhere but at its end.
                if left <= 0 and ends != (item.digest is None):
                    self._open[chunk.file] = mark, items
                    return

        tally, encoded = Tally(), ((item, self.encoder.encode(item)) for item in some())
        examples = fit_to_length(encoded, self.seq_len, None, tally, mark.carried)
        placed = (e if e.place else e._replace(place=f"near line {mark.line}") for e in examples)
        table = pa.Table.from_batches(list(as_batches(placed)), SCHEMA)
        return Tokenized(table, tally, deepcopy(mark) if chunk.file in self._open else None)

    def _check_unchanged(self, number: int) -> None:
        file = self.corpus.files[number]
        now = look_up(file.url, patient=True) if isinstance(file, RemoteFile) else file
        if stamp_of(now) != self.stamps[number]:
            raise UserError(f"{file} has changed while the run was under way")
