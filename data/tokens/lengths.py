"""From token ids to examples of at most `seq_len`, with the spans that are trained."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import xxhash

from data.records.corpus import Item, Piece
from data.records.fields import Mark
from data.records.pairs import Replies
from data.records.prompts import Question
from data.tokens.codec import Ids
from data.tokens.encoding import Encoded
from data.tokens.tally import Tally


class Example(NamedTuple):
    ids: Ids  # A window also holds the token after it, as its last target.
    length: int  # How many of the ids the model reads.
    spans: list[int]  # Start, end, start, end, ... of the trained ids.
    rejected_at: int = 0  # A pair is two documents: the chosen one, and from here the other.
    label: bool | None = None  # Of a reply that is marked good or bad.
    checksum: int = 0  # Of all the above.
    digest: int = 0  # Equal for examples of equal records.
    opens_record: bool = False
    running_text: bool = False
    file: int = 0
    place: str = ""  # As "line 7" in the cache, and with its file once it is read from there.
    question: str = ""  # As JSON, where replies are to be scored.
    asked: int = 0  # How many of the ids are the prompt of that question.

    @property
    def prompt(self) -> Ids:
        return self.ids[: self.asked]

    def answered(self, reply: list[int]) -> "Example":
        """The reply's last token is a target, and need not be read."""
        ids = np.concatenate([self.prompt, reply], dtype=np.int32, casting="unsafe")
        return Example(ids, len(ids) - 1, [self.asked, len(ids)], place=self.place)

    @property
    def scored(self) -> int:
        return sum(self.spans[1::2]) - sum(self.spans[::2])


def fit_to_length(
    encoded: Iterable[tuple[Item, Encoded]],
    seq_len: int,
    limit: int | None,
    tally: Tally,
    unfinished: list[int],
) -> Iterator[Example]:
    """Cut text into windows and chats to `seq_len`, for at most `limit` more records.

    `unfinished` has the ids of a running text that fill no window yet: before, and again after.
    """
    carried, opens, counts, marked = np.array(unfinished, np.int32), True, tally.totals, set[Mark]()
    limit = limit and limit + counts["records"]
    for item, (sequences, marks, fault) in encoded:
        if fault:
            tally.add_invalid(fault)
            continue
        tally.add_systems([item.system])
        place = "" if item.digest is None else item.where.rpartition(", ")[2]
        tally.add((item.marks | marks) - marked, item.file, place)
        rejected_at, label = 0, None
        if isinstance(item.content, Replies):
            rejected_at = sum(map(len, sequences[0])) if len(sequences) > 1 else 0
            label = item.content.label
            parts, ends = _join_sides(sequences, seq_len, counts), True
        elif isinstance(item.content, Question):
            parts, ends = _whole_prompt(sequences[0][0], seq_len, counts), True
        elif item.is_text:
            ends = not isinstance(item.content, Piece) or item.content.last
            parts, carried = _windows(np.concatenate([carried, sequences[0][0]]), seq_len, ends)
        else:
            cuts = (_cut(segments, seq_len, counts) for segments in sequences)
            parts, ends = [cut for cut in cuts if cut], True
            counts["divided"] += len(sequences) > 1
        for ids, spans in parts:
            running = item.digest is None
            digest = xxhash.xxh3_64_intdigest(ids.tobytes()) if item.digest is None else item.digest
            length = len(ids) if rejected_at else min(len(ids), seq_len)
            facts = repr(spans) if label is None else repr((spans, label))
            facts += item.question if isinstance(item.content, Question) else ""
            checksum = xxhash.xxh3_64_intdigest(ids.tobytes() + facts.encode())
            source = digest, opens or running, running, item.file, place
            asked = _asked(item, sequences) if ids is parts[-1][0] else 0
            asking = (item.question, asked) if 0 < asked <= len(ids) else ("", 0)
            yield Example(ids, length, spans, rejected_at, label, checksum, *source, *asking)
            opens = False
            counts["records"] += running
            if counts["records"] == limit:
                return
        opens, marked = opens or ends, set() if ends else marked | item.marks | marks
        counts["records"] += ends and item.digest is not None
        if counts["records"] == limit:
            return
    unfinished[:] = carried.tolist()


def _asked(item: Item, sequences: list[list[Ids]]) -> int:
    """The tokens before the answer to the item's question."""
    if not item.question:
        return 0
    segments = sequences[0 if isinstance(item.content, Replies) else -1]
    return sum(map(len, segments if isinstance(item.content, Question) else segments[:-2]))


def _whole_prompt(ids: Ids, seq_len: int, counts: Counter[str]) -> list[tuple[Ids, list[int]]]:
    """It is dropped if it leaves no room for a reply."""
    counts["longest"] = max(counts["longest"], len(ids) + 1)
    counts["dropped"] += len(ids) >= seq_len
    return [(ids, [1, len(ids)])] if len(ids) < seq_len else []


def _windows(ids: Ids, seq_len: int, last: bool) -> tuple[list[tuple[Ids, list[int]]], Ids]:
    """Windows in which each token but the text's first is a target once, and the ids left over."""
    starts = range(0, len(ids) - (1 if last else seq_len), seq_len)
    windows = [ids[start : start + seq_len + 1] for start in starts]
    left = ids[:0] if last else ids[len(starts) * seq_len :]
    return [(window, [1, len(window)]) for window in windows], left


def _cut(segments: list[Ids], seq_len: int, counts: Counter[str]) -> tuple[Ids, list[int]] | None:
    """Keep a conversation's start. It is dropped if no token of a reply is within the limit."""
    *ends, _ = accumulate(map(len, segments))
    replies = zip(ends[::2], ends[1::2], strict=True)
    begun = ((max(start, 1), min(end, seq_len)) for start, end in replies if start < seq_len)
    spans = [edge for span in begun for edge in span]
    counts["longest"] = max(counts["longest"], ends[-1])
    if not spans:
        counts["dropped"] += 1
        return None
    cut = ends[-1] > seq_len
    counts["cut"] += cut
    return np.concatenate(segments)[: spans[-1] if cut else seq_len], spans


def _join_sides(
    sides: list[list[Ids]], seq_len: int, counts: Counter[str]
) -> list[tuple[Ids, list[int]]]:
    """Replies are dropped, never cut: the verdict may rest on the end that would be lost."""
    longest = max(sum(map(len, segments)) for segments in sides)
    counts["longest"] = max(counts["longest"], longest)
    if longest > seq_len:
        counts["dropped"] += 1
        return []
    # Each side ends with an empty segment; without the first, prompts and replies alternate.
    segments = [segment for side in sides for segment in side[:-1]]
    return [(np.concatenate(segments), list(accumulate(map(len, segments))))]
