"""From items, and prompts, to token ids."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerFast

from config.errors import UserError
from data.records.corpus import Item, Piece
from data.records.fields import NOTED, Mark, Note
from data.records.invalid import Invalid
from data.records.messages import Conversation, Message
from data.records.pairs import Replies
from data.records.prompts import Question
from data.records.token_ids import TokenIds
from data.tokens.chats import ChatWriter
from data.tokens.codec import Codec, Ids


class Encoded(NamedTuple):
    sequences: list[list[Ids]]  # Of a conversation: as `chats.Segments`. Of a piece: one of one.
    marks: set[Mark]
    fault: str = ""  # Of a bad record.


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
        marks: set[Mark] = set()
        if isinstance(item.content, Invalid):
            return Encoded([], marks, item.content.message)
        if isinstance(item.content, Piece):
            return Encoded([[self._encode_piece(item.content, marks)]], marks)
        try:
            if isinstance(item.content, TokenIds):
                return Encoded(self._checked(item.content), marks)
            if isinstance(item.content, Question):
                ids = self.chat_prompt(item.content.messages, tools=item.content.tools)
                return Encoded([[np.array(ids, np.int32)]], marks)
            if isinstance(item.content, Replies):
                return Encoded([self.encode_side(s, marks) for s in item.content.sides], marks)
            written = self.chats.write(item.content, marks)
        except UserError as error:
            return Encoded([], set(), f"{item.where}: {error}")
        sequences = [self.codec.encode(texts, ["", *texts[:-1]]) for texts in written]
        if item.content.cut_short and sequences:
            sequences[-1][-2] = sequences[-1][-2][:-1]
        return Encoded(sequences, marks)

    def text_prompt(self, text: str) -> list[int]:
        return self._encode_piece(Piece(text, "", last=False), set()).tolist() or [self.codec.eos]

    def chat_prompt(
        self, messages: list[Message], thinking: bool = True, tools: Any = None
    ) -> list[int]:
        return self.codec.encode([self.chats.prompt(messages, thinking, tools)], [""])[0].tolist()

    def _checked(self, record: TokenIds) -> list[list[Ids]]:
        ids, size = record.ids, self.codec.vocabulary_size
        for unknown in ids[(ids < 0) | (ids >= size)][:1]:
            raise UserError(
                f"input_ids has {unknown}, but the tokenizer's ids run from 0 to {size - 1}; "
                "give the --data.tokenizer that made them"
            )
        return [] if record.spans == [] else [np.split(ids.astype(np.int32), record.spans or [])]

    def encode_side(self, side: Conversation | list[str], marks: set[Mark]) -> list[Ids]:
        if isinstance(side, list):
            prompt, reply = side
            reply = reply if self.special_tokens_in_text else self.codec.without_stop(reply)
            if reply != side[1]:
                marks.add((NOTED, Note.CLOSING_STOP))
            if not self.special_tokens_in_text and self.codec.spells_special(prompt):
                marks.add((NOTED, Note.SPELLED_IN_TEXT))
            ending = self._encode_piece(Piece(reply, prompt[-1:] or " ", last=True), marks)
            return [np.array(self.text_prompt(prompt), np.int32), ending, ending[:0]]
        (texts,) = self.chats.write(side, marks, as_one=True)
        # As in TRL, the white space after the last end-of-turn token counts as part of the reply.
        texts[-2:] = [texts[-2] + texts[-1], ""]
        return self.codec.encode(texts, ["", *texts[:-1]])

    def _encode_piece(self, piece: Piece, marks: set[Mark]) -> Ids:
        codec, active = self.codec, self.special_tokens_in_text
        if not active and codec.spells_special(piece.text):
            marks.add((NOTED, Note.SPELLED_IN_TEXT))
        (ids,) = codec.encode([codec.activate(piece.text) if active else piece.text], [piece.after])
        bos = [] if piece.after or ids[:1].tolist() == codec.bos else codec.bos
        eos = [codec.eos] if piece.last and ids[-1:].tolist() != [codec.eos] else []
        return np.concatenate([bos, ids, eos], dtype=np.int32, casting="unsafe")
