"""From items to examples: token ids, and the spans of them that are trained."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import xxhash
from transformers import PreTrainedTokenizerFast

from config.errors import UserError
from data.chats import ChatWriter
from data.codec import Codec, Ids
from data.corpus import Item, Piece
from data.messages import Conversation, Message
from data.pairs import Pair


class Example(NamedTuple):
    ids: Ids  # A window also holds the token after it, as its last target.
    length: int  # How many of the ids the model reads.
    spans: list[int]  # Start, end, start, end, ... of the trained ids.
    digest: int  # Equal for examples of equal records.
    opens_record: bool
    running_text: bool
    file: int
    place: str  # Within the file, as "line 7".
    rejected_at: int = 0  # A pair is two documents: the chosen one, and from here the other.


class Encoded(NamedTuple):
    sequences: list[list[Ids]]  # Of a conversation: as `chats.Segments`. Of a piece: one of one.
    spells_special: bool = False


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, special_tokens_in_text: bool) -> None:
        self.tokenizer, self.codec = tokenizer, Codec(tokenizer)
        self.special_tokens_in_text = special_tokens_in_text

    @cached_property
    def chats(self) -> ChatWriter:
        if not self.tokenizer.chat_template:
            raise UserError("a chat follows plain text; add --data.chat_template builtin")
        return ChatWriter(self.tokenizer, self.codec)

    def encode(self, item: Item) -> Encoded:
        if isinstance(item.content, Piece):
            return self._encode_piece(item.content)
        try:
            if isinstance(item.content, Pair):
                return Encoded([self._encode_side(side) for side in item.content])
            written = self.chats.write(item.content)
        except UserError as error:
            raise UserError(f"{item.where}: {error}") from error
        return Encoded([self.codec.encode(texts, ["", *texts[:-1]]) for texts in written])

    def text_prompt(self, text: str) -> list[int]:
        ids = self._encode_piece(Piece(text, "", last=False)).sequences[0][0]
        return ids.tolist() or [self.codec.eos]

    def chat_prompt(self, messages: list[Message]) -> list[int]:
        return self.codec.encode([self.chats.prompt(messages)], [""])[0].tolist()

    def _encode_side(self, side: Conversation | list[str]) -> list[Ids]:
        if isinstance(side, list):
            prompt, reply = side
            (ending,), _ = self._encode_piece(Piece(reply, prompt[-1:] or " ", last=True))
            return [np.array(self.text_prompt(prompt), np.int32), *ending, ending[0][:0]]
        texts, *others = self.chats.write(side)
        if others:
            raise UserError("the chat template cannot write this side of a pair as one sequence")
        # As in TRL, the white space after the last end-of-turn token counts as part of the reply.
        texts[-2:] = [texts[-2] + texts[-1], ""]
        return self.codec.encode(texts, ["", *texts[:-1]])

    def _encode_piece(self, piece: Piece) -> Encoded:
        codec, active = self.codec, self.special_tokens_in_text
        (ids,) = codec.encode([codec.activate(piece.text) if active else piece.text], [piece.after])
        bos = [] if piece.after or ids[:1].tolist() == codec.bos else codec.bos
        eos = [codec.eos] if piece.last and ids[-1:].tolist() != [codec.eos] else []
        ids = np.concatenate([bos, ids, eos], dtype=np.int32, casting="unsafe")
        return Encoded([[ids]], not active and codec.spells_special(piece.text))


def fit_to_length(
    encoded: Iterable[tuple[Item, Encoded]], seq_len: int, limit: int | None, counts: Counter[str]
) -> Iterator[Example]:
    """Cut text into windows and chats to `seq_len`, for at most `limit` records."""
    carried, opens = np.zeros(0, np.int32), True
    for item, (sequences, spells_special) in encoded:
        counts["spelled_special"] += spells_special
        place = "" if item.digest is None else item.where.rpartition(", ")[2]
        rejected_at = 0
        if isinstance(item.content, Pair):
            rejected_at = sum(map(len, sequences[0]))
            parts, ends = _join_sides(sequences, seq_len, counts), True
        elif isinstance(item.content, Piece):
            parts, carried = _windows(
                np.concatenate([carried, sequences[0][0]]), seq_len, item.content
            )
            ends = item.content.last
        else:
            cuts = (_cut(segments, seq_len, counts) for segments in sequences)
            parts, ends = [cut for cut in cuts if cut], True
            counts["divided"] += len(sequences) > 1
        for ids, spans in parts:
            running = item.digest is None
            digest = xxhash.xxh3_64_intdigest(ids.tobytes()) if item.digest is None else item.digest
            length = len(ids) if rejected_at else min(len(ids), seq_len)
            yield Example(
                ids, length, spans, digest, opens or running, running, item.file, place, rejected_at
            )
            opens = False
            counts["records"] += running
            if counts["records"] == limit:
                return
        opens = opens or ends
        counts["records"] += ends and item.digest is not None
        if counts["records"] == limit:
            return


def _windows(ids: Ids, seq_len: int, piece: Piece) -> tuple[list[tuple[Ids, list[int]]], Ids]:
    """Windows in which each token but the text's first is a target once, and the ids left over."""
    starts = range(0, len(ids) - (1 if piece.last else seq_len), seq_len)
    windows = [ids[start : start + seq_len + 1] for start in starts]
    left = ids[:0] if piece.last else ids[len(starts) * seq_len :]
    return [(window, [1, len(window)]) for window in windows], left


def _cut(segments: list[Ids], seq_len: int, counts: Counter[str]) -> tuple[Ids, list[int]] | None:
    """Keep a conversation's start. It is dropped if no token of a reply is within the limit."""
    *ends, _ = accumulate(map(len, segments))
    replies = zip(ends[::2], ends[1::2], strict=True)
    spans = [
        e for start, end in replies if start < seq_len for e in (max(start, 1), min(end, seq_len))
    ]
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
    """A pair is dropped, never cut: the preference may rest on the end that would be lost."""
    longest = max(sum(map(len, segments)) for segments in sides)
    counts["longest"] = max(counts["longest"], longest)
    if longest > seq_len:
        counts["dropped"] += 1
        return []
    # Each side ends with an empty segment; without the first, prompts and replies alternate.
    segments = [*sides[0][:-1], *sides[1][:-1]]
    return [(np.concatenate(segments), list(accumulate(map(len, segments))))]
