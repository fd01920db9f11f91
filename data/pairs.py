"""Preference pairs: two ways to go on from one prompt."""

import os
import re
from dataclasses import replace
from typing import Any, NamedTuple

from config.errors import UserError
from data.messages import Conversation, Message, as_text, is_blank, read_turns, structured
from data.readers import Record
from data.rows import (
    CONTEXTS,
    MESSAGES,
    PROMPTS,
    SYSTEMS,
    conversation_of,
    history_turns,
    plain_name,
    prompt_turns,
)

SIDES = {"chosen": "rejected", "preferred_output": "non_preferred_output"}


class Pair(NamedTuple):
    """Each side is a conversation or, as plain text, a prompt and its continuation."""

    chosen: Conversation | list[str]
    rejected: Conversation | list[str]


def is_pair(record: Record) -> bool:
    return any(plain_name(name) in SIDES for name, _ in record.columns)


def read_pair(row: dict[str, Any], named_prompt: str | None) -> Pair:
    sides = next(((a, b) for a, b in SIDES.items() if a in row and b in row), None)
    if not sides:
        raise UserError(f"a preference pair needs chosen and rejected; the columns are {list(row)}")
    for side in filter(lambda side: is_blank(row[side]), sides):
        raise UserError(f"{side} is empty; fill it in, or remove the record")
    if isinstance(row.get("input"), dict):  # OpenAI's form.
        row = row | {"input": None} | row["input"]
    usual = (name for name in (*PROMPTS, *MESSAGES, "input") if not is_blank(row.get(name)))
    column = plain_name(named_prompt) if named_prompt else next(usual, None)
    if column and column not in row:
        raise UserError(f"there is no column {named_prompt!r}; the columns are {list(row)}")
    if column in MESSAGES:
        row = row | {column: structured(row[column], column)}
    if column or any(isinstance(row[side], list | dict) for side in sides):
        return _chat_pair(*(conversation_of(row, _turns(row, column, side)) for side in sides))
    return _text_pair(row, sides)


def _turns(row: dict[str, Any], column: str | None, side: str) -> list[Message]:
    value = row[side]
    if not isinstance(value, list | dict):
        value = {"role": "assistant", "content": as_text(value, side)}
    own = read_turns(value if isinstance(value, list) else [value], side)
    if column and own[0]["role"] == "assistant":
        return [*history_turns(row.get("history")), *prompt_turns(row, column, side), *own]
    # The side holds its prompt itself.
    if column in PROMPTS and isinstance(row[column], list):
        given = read_turns(row[column], column)
        if own[: len(given)] != given:
            raise UserError(f"{side} starts with a prompt of its own, which is not {column}")
    return own


def _chat_pair(chosen: Conversation, rejected: Conversation) -> Pair:
    """The prompt is the messages that both share. Two equal sides share all but their reply."""
    both = zip(chosen.messages, rejected.messages, strict=False)
    differing = (index for index, (a, b) in enumerate(both) if a != b)
    prompt = min(next(differing, len(chosen.messages)), chosen.trained[-1], rejected.trained[-1])
    if any(side.messages[prompt]["role"] != "assistant" for side in (chosen, rejected)):
        raise UserError("chosen and rejected differ before a reply, so they share no prompt")
    return Pair(
        *(replace(s, trained=[i for i in s.trained if i >= prompt]) for s in (chosen, rejected))
    )


def _text_pair(row: dict[str, Any], sides: tuple[str, str]) -> Pair:
    """The prompt is the whole words that both start with."""
    texts = [as_text(row[side], side) for side in sides]
    words = re.match(r".*\S(?=\s)", os.path.commonprefix(texts), re.DOTALL)
    others = [name for name, v in row.items() if name not in sides and isinstance(v, str) and v]
    if {*others} & {*SYSTEMS, *CONTEXTS} or (others and not words):
        raise UserError(f"which of {others} is the prompt? Name it with --data.prompt_field")
    cut = words.end() if words else 0
    return Pair(*([text[:cut], text[cut:]] for text in texts))
