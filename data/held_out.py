"""Which examples are kept from training, where no evaluation data is named."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from data.examples import Examples, Indices
from data.stream import Stream

USUAL_FRACTION = 0.05
OWN_SHARE = 8  # A source or a text file of so many records or windows gives at least one.


def choose_held_out(examples: Examples, fraction: float | None, scored: int) -> Indices:
    """Rows for evaluation: each text file's tail, and whole records with all of their copies.

    With no `fraction`, no more are held out than will be `scored`.
    """
    share = USUAL_FRACTION if fraction is None else fraction
    unit_of, group, key = _units(examples, share)
    rank, size = _ranks(group, key)
    # The small groups give one share together, from their tails, and so rarely a whole one.
    small = size < OWN_SHARE
    order = np.argsort(np.argsort(((rank + 0.5) / size)[small], kind="stable"))
    rank[small], size[small] = order, len(order)
    least = np.where(small, small.all(), True) & (share > 0)
    chosen = np.flatnonzero(rank < np.clip(np.round(size * share), least, size - 1))
    if fraction is None:
        chosen = chosen[np.argsort((rank / size)[chosen], kind="stable")]
        counts = np.bincount(unit_of)[chosen]
        fitting = counts <= scored
        fitting &= np.cumsum(counts * fitting) <= scored
        chosen = chosen[fitting] if fitting.any() else chosen[:1]
    return examples.rows[np.isin(unit_of, chosen)]


def _units(examples: Examples, share: float) -> tuple[Indices, Indices, NDArray[np.uint64]]:
    """Each example's unit: a window, or a record and its copies. Each unit's group and key."""
    running, sources = examples.column("running_text"), examples.source_numbers
    record = np.cumsum(examples.column("opens_record"))
    # A record that is more than its source's share gives its tail, as a text file does.
    held = share * np.bincount(sources)[sources]
    long = np.bincount(record)[record] >= np.maximum(held, OWN_SHARE)
    texts = np.where(long, len(examples.corpus.files) + record, examples.column("file"))
    running = running | long
    windows, records = np.flatnonzero(running)[::-1], np.flatnonzero(~running)
    # Digests are hashes: a choice that is random, but the same for any seed or file order.
    digests = examples.column("digest")[records]
    digests, firsts, copies = np.unique(digests, return_index=True, return_inverse=True)
    unit_of = np.empty(len(examples), np.int64)
    unit_of[records], unit_of[windows] = copies, len(digests) + np.arange(len(windows))
    groups = -1 - sources[records[firsts]], texts[windows]
    keys = digests, np.arange(len(windows), dtype=np.uint64)
    return unit_of, np.concatenate(groups), np.concatenate(keys)


def _ranks(group: Indices, key: NDArray[np.uint64]) -> tuple[Indices, Indices]:
    """Each unit's place in its group, by key, and the size of that group."""
    _, number, sizes = np.unique(group, return_inverse=True, return_counts=True)
    place = np.argsort(np.lexsort((key, number)))
    return place - (np.cumsum(sizes) - sizes)[number], sizes[number]


def keeping_earlier(examples: Examples, chosen: Indices, earlier: Mapping[str, Indices]) -> Indices:
    """At a branch, an unchanged source holds out what it did. `earlier` counts within each."""
    sources, digests = examples.source_numbers, examples.column("digest")
    held, is_old = np.isin(examples.rows, chosen), np.zeros(len(examples), bool)
    for number, fingerprint in enumerate(examples.source_fingerprints()):
        if fingerprint in earlier:
            start, end = sources.searchsorted([number, number + 1])
            held[start:end], is_old[start:end] = False, True
            held[start + earlier[fingerprint]] = True
    # A new source's copy of an old record falls on the side of that.
    trained, kept = (np.isin(digests, digests[is_old & side]) for side in (~held, held))
    return examples.rows[np.where(is_old, held, (held | kept) & ~trained)]


def choose_in_stream(
    stream: Stream, sample: Examples, fraction: float | None, scored: int, earlier: Indices
) -> Indices:
    """Keys from the sample: as many of each source, but at most its share, and half of its sample.

    A source that has some of the `earlier` keys gives no more.
    """
    share = USUAL_FRACTION if fraction is None else fraction
    keys, each = [earlier], max(scored // len(stream.counts), 1)
    for own, count in zip(sample.by_source(), stream.counts, strict=True):
        if share and len(own) > 1 and not own.are_among(earlier).any():
            rows = choose_held_out(own, min(min(share * count, each) / len(own), 0.5), each)
            (trained, _), (records, windows) = (part.keys() for part in own.split_off(rows))
            # A whole record's key holds under any length limit.
            keys.append(np.where(np.isin(records, trained), windows, records))
    return np.unique(np.concatenate(keys))
