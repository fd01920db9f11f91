"""A stream, as far as it is known before training: its shards, and a sample from their starts."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import xxhash

from config.errors import UserError
from data.checksums import Team
from data.examples import Examples, Indices
from data.files.stamps import size_of, stamps_of, told_apart
from data.files.text import Bookmark
from data.records.corpus import Corpus
from data.records.readers import is_running_text, share_read
from data.tokens.cache import Table
from data.tokens.chunks import Chunk, ChunkReader, Tokenized
from data.tokens.encoding import Encoder
from data.tokens.tally import Tally

SAMPLE_CHARS, CHARS_AN_EXAMPLE, SAMPLED_SHARDS = 2**19, 2**12, 4
# A source within these is read whole, so that its examples are counted exactly.
SMALL_BYTES, SMALL_SHARDS, SMALL_CHARS = 2**21, 256, 2**24


@dataclass(frozen=True)
class Stream:
    reader: ChunkReader
    shards: list[int]  # Each file's stamp. No two are equal.
    sizes: list[int]  # Each file's bytes.
    counts: list[int]  # Each source's examples.
    is_counted: bool  # Or they are estimated.
    sample: int  # The characters that were read of each source, unless it was small.
    held_out: Indices  # The keys of examples that are never trained on.

    def shards_of(self, source: int) -> set[int]:
        return {self.shards[number] for number in self.reader.corpus.file_numbers[source]}

    def shared_among(self, team: Team | None) -> "Stream":
        return replace(self, reader=replace(self.reader, team=team))

    def fingerprints(self) -> list[str]:
        own = (sorted(self.shards_of(source)) for source in range(len(self.counts)))
        return [xxhash.xxh3_128_hexdigest(repr(shards).encode()) for shards in own]

    def without(self, sample: Examples, keys: Indices) -> "Stream":
        held = sample.source_numbers[sample.are_among(keys)]
        counts = self.counts - np.bincount(held, minlength=len(self.counts))
        return replace(self, counts=counts.tolist(), held_out=keys)


def open_stream(
    corpus: Corpus, encoder: Encoder, seq_len: int, wanted: int, least: int
) -> tuple[Stream, Examples]:
    """And its sample, which is large enough to hold out `wanted` examples. No seed changes it.

    A branch reads at `least` as much as its run did, to find the same held-out examples.
    """
    stamps, sizes = stamps_of(corpus.files), list(map(size_of, corpus.files))
    for file, size in zip(corpus.files, sizes, strict=True):
        if not (size or is_running_text(file)):
            raise UserError(f"{file} is empty; remove it, or leave it out")
    shards, reader = told_apart(stamps), ChunkReader(corpus, stamps, encoder, seq_len)
    each = max(SAMPLE_CHARS, CHARS_AN_EXAMPLE * wanted // len(corpus.sources), least)
    tally, tables, counts, is_counted = Tally(), [], [], True
    for files in corpus.file_numbers:
        size, chosen = sum(sizes[n] for n in files), sorted(files, key=shards.__getitem__)
        if size <= SMALL_BYTES and len(files) <= SMALL_SHARDS:
            characters = SMALL_CHARS
        else:
            enough = int(np.cumsum([sizes[n] for n in chosen]).searchsorted(each)) + 1
            chosen, characters = chosen[: min(max(enough, SAMPLED_SHARDS), SMALL_SHARDS)], each
        total = max(sum(sizes[n] for n in chosen), 1)
        chunks = [Chunk(n, Bookmark(), characters * sizes[n] // total) for n in sorted(chosen)]
        found = replace(reader).read(chunks)
        read = sum(sizes[c.file] * _share(corpus, c, f) for c, f in zip(chunks, found, strict=True))
        counts.append(math.ceil(sum(len(f.table) for f in found) * size / max(read, 1)))
        is_counted &= len(chunks) == len(files) and not any(f.end for f in found)
        for part in found:
            tables.append(part.table)
            tally.update(part.tally)
    table = Table(pa.concat_tables(tables))
    sample = Examples(table, np.arange(len(table)), corpus, tally)
    return Stream(reader, shards, sizes, counts, is_counted, each, np.zeros(0, np.int64)), sample


def _share(corpus: Corpus, chunk: Chunk, found: Tokenized) -> float:
    file, table = corpus.files[chunk.file], corpus.columns.table
    return min(share_read(file, found.end, table), 1) if found.end else 1
