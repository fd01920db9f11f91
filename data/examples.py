"""A selection of tokenized examples. Their tokens stay on disk."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import datasets
import numpy as np
import xxhash
from numpy.typing import NDArray

from data.corpus import Corpus
from data.lengths import Example
from data.tally import Tally

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Examples:
    dataset: datasets.Dataset
    rows: Indices
    corpus: Corpus
    tally: Tally  # Of the whole corpus.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        row = self.dataset.data.fast_slice(int(self.rows[index]), 1)
        ids = row["ids"][0].values.to_numpy()
        return Example(ids, *(row[name][0].as_py() for name in Example._fields[1:]))

    def column(self, name: str) -> NDArray[Any]:
        return self.dataset.data.column(name).to_numpy()[self.rows]

    @property
    def counts(self) -> Counter[str]:
        return self.tally.totals

    @property
    def source_numbers(self) -> Indices:
        sizes = [len(source.files) for source in self.corpus.sources]
        return np.repeat(np.arange(len(sizes)), sizes)[self.column("file")]

    @cached_property
    def lengths(self) -> Indices:
        return self.column("length").astype(np.int64)

    @cached_property
    def scored(self) -> Indices:
        return self.column("scored").astype(np.int64)

    @cached_property
    def checksums(self) -> NDArray[np.uint64]:
        """Of each example's tokens and targets."""
        return self.column("checksum")

    def select(self, which: NDArray[Any]) -> "Examples":
        return replace(self, rows=self.rows[which])

    def spread(self, most: int) -> "Examples":
        """At most `most` examples, evenly spaced, so that a sorted file is still represented."""
        count = min(most, len(self))
        return self.select(np.arange(count) * len(self) // max(count, 1))

    def fingerprint(self) -> str:
        """Equal for equal tokens and targets in equal order, wherever the files lie."""
        return xxhash.xxh3_128_hexdigest(self.checksums.tobytes())

    def places(self, indices: Iterable[int]) -> list[str]:
        examples, files = ((index, self[index]) for index in indices), self.corpus.files
        return [f"{files[e.file]}, {e.place or f'window {self.rows[i] + 1}'}" for i, e in examples]

    def record_digests(self) -> NDArray[np.uint64]:
        return self.column("digest")[self.column("opens_record")]
