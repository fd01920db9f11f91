"""Preference pairs: two ways to go on from one prompt."""

import os
import re
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

from config.errors import UserError
from data.records import rows
from data.records.fields import Row, as_text, plain_name
from data.records.messages import Conversation, Message, read_turns, structured
from data.records.rows import MESSAGES, PROMPTS, RESPONSES, Columns, conversation_of

KINDS = ("response", "completion", "answer", "output", "messages")
SIDES = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("preferred", "dispreferred"),
    ("accepted", "rejected"),
    *((f"chosen_{kind}", f"rejected_{kind}") for kind in KINDS),
    *((f"{kind}_chosen", f"{kind}_rejected") for kind in KINDS),
    # ms-swift's: an ordinary chat, and what it is preferred to.
    *((own, f"rejected_{kind}") for kind in KINDS for own in (*MESSAGES, *RESPONSES)),
)
REJECTED = {rejected for _, rejected in SIDES}


class Replies(NamedTuple):
    """Whole replies to be judged: a pair's chosen and rejected one, or one with its label.

    Each side is a conversation or, as plain text, a prompt and its continuation.
    """

    sides: list[Conversation | list[str]]
    label: bool | None = None


def is_pair(row: Row) -> bool:
    if REJECTED.isdisjoint(row.values):
        return False
    return any(row.find(chosen) and row.find(rejected) for chosen, rejected in SIDES)


def read_pair(row: Row, named: Columns) -> Replies:
    there = [sides for sides in SIDES if all(side in row for side in sides)]
    if not there:
        raise UserError(f"a pair needs chosen and rejected; the columns are {list(row.values)}")
    sides = max(there, key=lambda sides: all(map(row.find, sides)))
    if isinstance(row.values.get("input"), dict):  # OpenAI's form.
        row.values |= {plain_name(name): v for name, v in row.values.pop("input").items()}
    usual = (name for name in (*PROMPTS, *MESSAGES, "input") if name not in sides)
    column = named.prompt or named.messages or row.find(*usual)
    if column and column not in row:
        raise UserError(f"there is no column {column!r}; the columns are {list(row.values)}")
    for name in filter(row.find, filter(None, (column, *sides))):
        if name in (*MESSAGES, named.messages):
            row.values[name] = structured(row.values[name], name)
        rows.unpack_messages(row, name)
    replies = [rows.reply_turns(row, side, named) for side in sides]
    if not column and not any(isinstance(row.values[side], list | dict) for side in sides):
        return _text_pair(row, sides)
    turns = _with_prompt(row, column, sides, replies)
    return _chat_pair(*(conversation_of(row, deepcopy(side), named) for side in turns))


def _with_prompt(
    row: Row, column: str | None, sides: tuple[str, str], replies: list[list[Message]]
) -> list[list[Message]]:
    """A side that does not hold its prompt gets the column's, or else the other side's."""
    whole = [
        turns[0]["role"] != "assistant" or (not column and any(t["role"] == "user" for t in turns))
        for turns in replies
    ]
    if column in PROMPTS and isinstance(row.values[column], list):
        given = read_turns(row, row.take(column), column)
        for side, turns, has_prompt in zip(sides, replies, whole, strict=True):
            if has_prompt and turns[: len(given)] != given:
                raise UserError(f"{side} starts with a prompt of its own, which is not {column}")
    if all(whole):
        if column and row.values[column] in [turn["content"] for turn in replies[0]]:
            row.take(column)
        return replies
    if column:
        rows.refuse_formatted(row, column, sides[0])
        prompt = rows.prompt_turns(row, column)
    else:
        prompt = replies[whole.index(True)] if any(whole) else []
    if prompt and prompt[-1]["role"] == "assistant":
        prompt = _without_reply(prompt, replies)
    return [turns if own else prompt + turns for turns, own in zip(replies, whole, strict=True)]


def _without_reply(prompt: list[Message], replies: list[list[Message]]) -> list[Message]:
    def texts(turns: list[Message]) -> list[str]:
        return [turn["content"].strip() for turn in turns]

    for turns in replies:
        reply = turns if turns[0]["role"] == "assistant" else turns[-1:]
        if texts(prompt[-len(reply) :]) == texts(reply):
            return prompt[: -len(reply)]
    raise UserError("the prompt ends with a reply that is neither the chosen nor the rejected one")


def _chat_pair(chosen: Conversation, rejected: Conversation) -> Replies:
    """The prompt is the messages that both share. Two equal sides share all but their reply."""
    if not (chosen.trained and rejected.trained):
        raise UserError("a side of the pair has no reply that is scored")
    turns = zip(chosen.messages, rejected.messages, strict=False)
    differing = (index for index, (a, b) in enumerate(turns) if a != b)
    prompt = min(next(differing, len(chosen.messages)), chosen.trained[-1], rejected.trained[-1])
    if any(side.messages[prompt]["role"] != "assistant" for side in (chosen, rejected)):
        raise UserError("chosen and rejected differ before a reply, so they share no prompt")
    both = chosen, rejected
    return Replies([replace(s, trained=[i for i in s.trained if i >= prompt]) for s in both])


def _text_pair(row: Row, sides: tuple[str, str]) -> Replies:
    """The prompt is the whole words that both start with."""
    texts = [as_text(row.take(side), side) for side in sides]
    words = re.match(r".*\S(?=\s)", os.path.commonprefix(texts), re.DOTALL)
    others = [name for _, name, value in row.untaken() if isinstance(value, str)]
    if {*others} & {*rows.SYSTEMS, *rows.CONTEXTS} or (others and not words):
        raise UserError(f"which of {others} is the prompt? Name it with --data.prompt_field")
    cut = words.end() if words else 0
    return Replies([[text[:cut], text[cut:]] for text in texts])
