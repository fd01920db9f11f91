"""The order of a stream. Shards are opened in a random order, several at a time. A window is the
next chunk of each open one, shuffled together.

Shards are known by their stamps, and shards and examples are ordered by random keys. So a place is
two thresholds and the open shards' bookmarks, and it holds for any part of the shards too.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Set
from concurrent.futures import Executor, Future
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from config.logs import log
from data.examples import Examples
from data.files.text import Bookmark
from data.files.workbook import HIDDEN_ROW
from data.order.cursor import Cursor, Place
from data.records.fields import NOTED
from data.records.invalid import skip_or_refuse
from data.splits import Member
from data.stream import Stream
from data.tokens.cache import SCHEMA, Table
from data.tokens.chunks import Chunk
from data.tokens.lengths import Example
from data.tokens.tally import Tally

# A change to these changes the order of runs that are under way.
WINDOW_CHARS, OPEN_SHARDS, FEWEST_OPEN, MOST_OPEN = 2**22, 16, 4, 256
MOST_AHEAD = 16  # Windows. Half of one is kept ready, or two steps if those take more.


class Start(NamedTuple):
    """Of a window."""

    epoch: int
    opened: int  # The key of the last shard that was opened.
    chunks: list[Chunk]


class Window(NamedTuple):
    examples: Examples  # In their order.
    keys: np.ndarray
    following: Start


class StreamCursor(Cursor):
    def __init__(
        self,
        sources: list[int],
        members: list[Member],
        stream: Stream,
        seed: int,
        share: float,
        thread: Executor,
    ) -> None:
        """A source with a smaller `share` of each step gets a smaller window."""
        super().__init__(sources, members)
        self.stream, self.seed, self.thread = stream, seed, thread
        self.files = [n for source in sources for n in stream.reader.corpus.file_numbers[source]]
        self.characters = round(WINDOW_CHARS * share)
        self.least_open = max(round(OPEN_SHARDS * min(2 * share, 1)), FEWEST_OPEN)
        self._shuffled: tuple[int, list[tuple[int, int]]] = -1, []
        # By epoch: shards that joined after their turn, each with a key that is still to come.
        self.late: dict[int, list[tuple[int, int]]] = {}
        self._told_of_losses = self._told_of_hidden_rows = stream.is_counted
        self._begin(self._topped_up(0, -1, {}), -1.0)

    def _begin(self, start: Start, passed: float) -> None:
        self.start, self.passed = start, passed  # The key of the last example that was taken.
        self.window: Window | None = None
        self.windows, self.ahead = self._windows(start), deque[Future[Window]]()
        self._stored: tuple[Start | None, list] = None, []

    def take(self, count: int) -> list[Example]:
        examples: list[Example] = []
        while len(examples) < count:
            if not self.window:
                self._read_ahead(1)
                self.window = self.ahead.popleft().result()
            keys, following = self.window.keys, self.window.following
            first = int(keys.searchsorted(self.passed, "right"))
            last = min(first + count - len(examples), len(keys))
            examples += self.window.examples.take(range(first, last))
            self.taken += last - first
            lacking = max(2 * count, len(keys) // 2) - (len(keys) - last)
            self._read_ahead(min(math.ceil(lacking / max(len(keys), 1)), MOST_AHEAD))
            if last < len(keys):
                self.passed = float(keys[last - 1])
                continue
            self.start, self.passed, self.window = following, -1.0, None
            if following.epoch > self.epoch:
                self.epoch, self.taken = following.epoch, 0
                if examples:
                    break
        return examples

    def place(self) -> Place:
        if self._stored[0] is not self.start:
            chunks = self.start.chunks
            shards = [[self.stream.shards[c.file], asdict(c.start), c.characters] for c in chunks]
            self._stored = self.start, shards
        window = {"opened": self.start.opened, "shards": self._stored[1], "passed": self.passed}
        return super().place() | window | {"late": self.late.get(self.epoch, [])}

    def seek(self, place: Place, old_shards: Set[int]) -> None:
        files = {self.stream.shards[number]: number for number in self.files}
        chunks = [
            Chunk(files[shard], Bookmark(**mark), characters)
            for shard, mark, characters in place["shards"]
            if shard in files
        ]
        size = sum(Member(*member).examples for member in place["members"])
        self.epoch, self.taken = place["epoch"], place["taken"] * min(self.size, size) // size
        opened, late = place["opened"], dict(place["late"])
        for shard in files.keys() - old_shards if old_shards else ():
            late[shard] = opened + 1 + self._key(self.epoch, shard) % (2**64 - opened)
        self.late, self._shuffled = {self.epoch: sorted(late.items())}, (-1, [])
        self._begin(Start(self.epoch, opened, chunks), place["passed"])

    def _read_ahead(self, windows: int) -> None:
        while len(self.ahead) < windows:
            self.ahead.append(self.thread.submit(next, self.windows))

    def _windows(self, start: Start) -> Iterator[Window]:
        reader = self.stream.reader
        while True:
            tables, keys, tally = [SCHEMA.empty_table()], [np.zeros(0)], Tally()
            marks: dict[int, Bookmark] = {}
            for chunk, found in zip(start.chunks, reader.read(start.chunks), strict=True):
                where = self.stream.shards[chunk.file], chunk.start.records, chunk.start.characters
                seeds = divmod(self._key(start.epoch, *where), 2**32)
                keys.append(np.random.RandomState(seeds).random_sample(len(found.table)))
                tables.append(found.table)
                tally.update(found.tally)
                marks |= {chunk.file: found.end} if found.end else {}
            self._check(tally, start.epoch)
            start = self._topped_up(start.epoch, start.opened, marks)
            order = np.argsort(drawn := np.concatenate(keys), kind="stable")
            table = Table(pa.concat_tables(tables))
            examples = Examples(table, order, reader.corpus, tally)
            examples = examples.select(~examples.are_among(self.stream.held_out))
            yield Window(examples, drawn[examples.rows], start)

    def _topped_up(self, epoch: int, opened: int, marks: dict[int, Bookmark]) -> Start:
        """Open further shards. Each gives a chunk by its size, so all last about as long."""
        if self._shuffled[0] != epoch:
            late, shards = dict(self.late.get(epoch, [])), self.stream.shards
            keyed = ((late.get(shards[n]) or self._key(epoch, shards[n]), n) for n in self.files)
            self._shuffled = epoch, sorted(keyed)
        order, sizes = self._shuffled[1], self.stream.sizes
        total = sum(sizes[number] for number in marks)
        for key, number in order[bisect_right(order, opened, key=lambda s: s[0]) :][:MOST_OPEN]:
            full = len(marks) >= self.least_open and total >= self.characters
            if full or len(marks) >= MOST_OPEN:
                break
            opened, marks[number], total = key, Bookmark(), total + sizes[number]
        if not marks:
            return self._topped_up(epoch + 1, -1, {})
        shares = {number: self.characters * sizes[number] // max(total, 1) for number in marks}
        return Start(epoch, opened, [Chunk(n, mark, shares[n]) for n, mark in marks.items()])

    def _key(self, *facts: int) -> int:
        return xxhash.xxh3_64_intdigest(repr((self.seed, *facts)).encode())

    def _check(self, tally: Tally, epoch: int) -> None:
        """The opening summary covers a stream that was counted whole, and a sample of any other."""
        counts, skips = tally.totals, self.stream.reader.corpus.skips_invalid
        if not (skips and (self.stream.is_counted or epoch)):
            skip_or_refuse(counts["invalid"], tally.invalid, skips)
        if (NOTED, HIDDEN_ROW) in tally.of() and not self._told_of_hidden_rows:
            self._told_of_hidden_rows = True
            log.warning("%s has hidden or filtered rows, which are read too", self.members[0].name)
        if (counts["cut"] or counts["dropped"]) and not self._told_of_losses:
            self._told_of_losses = True
            log.warning(
                "%s: of the next %d records, %d are cut at --data.seq_len and %d are dropped",
                *(self.members[0].name, counts["records"], counts["cut"], counts["dropped"]),
            )
