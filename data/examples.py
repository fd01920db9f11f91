"""A selection of tokenized examples. Their tokens stay on disk."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from data.records.corpus import Corpus
from data.tokens.cache import Table
from data.tokens.lengths import Example
from data.tokens.tally import Tally

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Examples:
    table: Table
    rows: Indices
    corpus: Corpus
    tally: Tally  # Of the whole corpus.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        row = self.table.row(int(self.rows[index]))
        ids = row["ids"][0].values.to_numpy()
        found = Example(ids, *(row[name][0].as_py() for name in Example._fields[1:]))
        place = found.place or f"window {self.rows[index] + 1}"
        return found._replace(place=f"{self.corpus.files[found.file]}, {place}")

    def take(self, indices: Iterable[int] | None = None) -> list[Example]:
        return [self[index] for index in (range(len(self)) if indices is None else indices)]

    def shifted(self, index: int, by: int) -> Example:
        """A window of a text file, so many tokens on. The last one only gets shorter."""
        window = self[index]
        if not window.running_text or len(window.ids) < by + 2:
            return window
        ids, full = window.ids[by:], len(window.ids) - 1
        if index + 1 < len(self) and self.rows[index + 1] == self.rows[index] + 1:
            following = self[index + 1]
            if following.file == window.file:
                ids = np.concatenate([ids, following.ids[1 : by + 1]])
        return window._replace(ids=ids, length=min(len(ids), full), spans=[1, len(ids)])

    def column(self, name: str) -> NDArray[Any]:
        return self.table.column(name)[self.rows]

    @property
    def counts(self) -> Counter[str]:
        return self.tally.totals

    @cached_property
    def source_numbers(self) -> Indices:
        sizes = [len(source.files) for source in self.corpus.sources]
        return np.repeat(np.arange(len(sizes)), sizes)[self.column("file")]

    @cached_property
    def lengths(self) -> Indices:
        return self.column("length").astype(np.int64)

    @cached_property
    def scored(self) -> Indices:
        return self.column("scored").astype(np.int64)

    def select(self, which: NDArray[Any]) -> "Examples":
        return replace(self, rows=self.rows[which])

    def with_all_rows(self) -> "Examples":
        return replace(self, rows=np.arange(len(self.table)))

    def by_source(self) -> list["Examples"]:
        order = np.argsort(self.source_numbers, kind="stable")
        ends = self.source_numbers[order].searchsorted(range(1, len(self.corpus.sources)))
        return [self.select(own) for own in np.split(order, ends)]

    def split_off(self, rows: Indices) -> tuple["Examples", "Examples"]:
        """The others, and these rows."""
        chosen = np.isin(self.rows, rows)
        return self.select(~chosen), self.select(chosen)

    def spread(self, most: int) -> "Examples":
        """At most `most` examples, evenly spaced, so that a sorted file is still represented."""
        count = min(most, len(self))
        return self.select(np.arange(count) * len(self) // max(count, 1))

    def fingerprint(self) -> str:
        """Equal for equal tokens and targets in equal order, wherever the files lie."""
        return xxhash.xxh3_128_hexdigest(self.column("checksum").tobytes())

    def source_fingerprints(self) -> list[str]:
        """A source that is named again gets one of its own."""
        ends = self.source_numbers.searchsorted(range(1, len(self.corpus.sources)))
        parts = np.split(self.column("checksum"), ends)
        return numbered([xxhash.xxh3_128_hexdigest(part.tobytes()) for part in parts])

    def keys(self) -> tuple[Indices, Indices]:
        """Of each one's record, and of itself. They are equal for copies, wherever those are."""
        record, own = self.column("digest"), self.column("digest") + self.column("checksum")
        return (record >> 1).astype(np.int64), (own >> 1).astype(np.int64)

    def are_among(self, keys: Indices) -> NDArray[np.bool_]:
        records, own = self.keys()
        return np.isin(records, keys) | np.isin(own, keys)

    def record_digests(self) -> NDArray[np.uint64]:
        return self.column("digest")[self.column("opens_record")]


def numbered(names: Iterable[str]) -> list[str]:
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        distinct.append(name + f"-{seen[name]}" * bool(seen[name]))
        seen[name] += 1
    return distinct
