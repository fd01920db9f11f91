"""What a record is, from its columns: text, a conversation, or a preference pair."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from config.errors import UserError
from data.messages import (
    Conversation,
    Message,
    as_text,
    build_conversation,
    is_blank,
    read_tools,
    read_turns,
    structured,
)
from data.pairs import Pair, chat_pair, text_pair
from data.readers import Record

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "instruction", "query")
RESPONSES = ("completion", "response", "answer", "output")
CONTEXTS = ("input", "context")
SYSTEMS = ("system", "system_prompt")
SIDES = {"chosen": "rejected", "preferred_output": "non_preferred_output"}
OPTIONS = (
    "--data.text_field, --data.messages_field, or --data.prompt_field with --data.response_field"
)


@dataclass(frozen=True)
class Fields:
    """The columns to read: those that the user named, or those that were recognised."""

    text: str | None = None
    messages: str | None = None
    prompt: str | None = None
    response: str | None = None


def read_record(record: Record, named: Fields, pairs: bool) -> str | Conversation | Pair | None:
    """None for a row with nothing in it."""
    if all(is_blank(value) for _, value in record.columns):
        return None
    try:
        row = {_plain(name): value for name, value in record.columns}
        if pairs:
            return _pair(row, named)
        if named == Fields() and is_pair(record):
            raise UserError(
                f"this is a preference pair; add --task dpo or --task reward, or choose {OPTIONS}"
            )
        fields = recognise(tuple(name for name, _ in record.columns), named)
        if named.prompt and named.response and fields.prompt != "instruction":
            # Just the two that were named; only Alpaca's instruction is incomplete by itself.
            row = {name: row[name] for name in row if name in (fields.prompt, fields.response)}
        if fields.text:
            text = as_text(row[fields.text], fields.text)
            return None if is_blank(text) else text
        turns = read_turns(row[fields.messages], fields.messages) if fields.messages else []
        return _conversation(row, turns or _exchange(row, fields))
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from error


def is_pair(record: Record) -> bool:
    return any(_plain(name) in SIDES for name, _ in record.columns)


@lru_cache(maxsize=1024)
def recognise(columns: tuple[str, ...], named: Fields) -> Fields:
    names = [_plain(name) for name in columns]
    found = f"the columns are {', '.join(repr(name[:40]) for name in columns[:30])}"

    def among(kind: str, usual: tuple[str, ...]) -> list[str]:
        chosen = getattr(named, kind)
        if chosen and _plain(chosen) not in names:
            raise UserError(f"--data.{kind}_field is {chosen!r}, but {found}")
        return [_plain(chosen)] if chosen else [name for name in usual if name in names]

    prompts = among("prompt", PROMPTS) or among("prompt", ("input",))
    responses = among("response", RESPONSES)
    shapes = [Fields(text=name) for name in among("text", ("text",))]
    shapes += [Fields(messages=name) for name in among("messages", MESSAGES)]
    shapes += [Fields(prompt=p, response=r) for p in prompts for r in responses if p != r]
    if named != Fields():
        shapes = [s for s in shapes if all(vars(s)[k] for k, v in vars(named).items() if v)]
    if not shapes:
        raise UserError(
            f"{found}, which is no known shape. Name the columns with {OPTIONS}. "
            "In a table, the first line must be the header, with no title above it"
        )
    if len(shapes) > 1:
        ways = " or as ".join(" + ".join(filter(None, vars(s).values())) for s in shapes)
        raise UserError(f"{found}, which could be read as {ways}. Choose with {OPTIONS}")
    for name in filter(None, vars(shapes[0]).values()):
        if names.count(name) > 1:
            raise UserError(f"{found}, so {name!r} is there twice; rename one")
    return shapes[0]


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip(' \t\n"\xa0').casefold())


def _exchange(row: dict[str, Any], fields: Fields) -> list[Message]:
    """A prompt and its response, with Alpaca's input, Dolly's context and any earlier turns."""
    if not (fields.prompt and fields.response):
        return []
    response = row[fields.response]
    if is_blank(response):
        raise UserError(f"{fields.response} is empty; fill it in, or remove the record")
    if not isinstance(response, list):
        response = [{"role": "assistant", "content": as_text(response, fields.response)}]
    return [
        *_history(row.get("history")),
        *_prompt(row, fields.prompt, fields.response),
        *read_turns(response, fields.response),
    ]


def _prompt(row: dict[str, Any], column: str, response: str) -> list[Message]:
    prompt = row[column]
    if not isinstance(prompt, list):
        extras = [name for name in CONTEXTS if name not in (column, response)]
        parts = [as_text(row.get(name), name) for name in (column, *extras)]
        if all(map(is_blank, parts)):
            raise UserError(f"{column} is empty; fill it in, or remove the record")
        prompt = [{"role": "user", "content": "\n\n".join(p for p in parts if not is_blank(p))}]
    return [turn | {"weight": 0} for turn in read_turns(prompt, column)]


def _pair(row: dict[str, Any], named: Fields) -> Pair:
    sides = next(((a, b) for a, b in SIDES.items() if a in row and b in row), None)
    if not sides:
        raise UserError(f"a preference pair needs chosen and rejected; the columns are {list(row)}")
    for side in filter(lambda side: is_blank(row[side]), sides):
        raise UserError(f"{side} is empty; fill it in, or remove the record")
    if isinstance(row.get("input"), dict):  # OpenAI's form.
        row = row | {"input": None} | row["input"]
    chosen = named.prompt or named.messages
    usual = (name for name in (*PROMPTS, *MESSAGES, "input") if not is_blank(row.get(name)))
    column = _plain(chosen) if chosen else next(usual, None)
    if column and column not in row:
        raise UserError(f"there is no column {chosen!r}; the columns are {list(row)}")
    if not column and not any(isinstance(row[side], list | dict) for side in sides):
        return text_pair(*(as_text(row[side], side) for side in sides))

    def turns(side: str) -> list[Message]:
        value = row[side]
        if not isinstance(value, list | dict):
            value = {"role": "assistant", "content": as_text(value, side)}
        own = read_turns(value if isinstance(value, list) else [value], side)
        if not column or own[0]["role"] != "assistant":  # The side holds its prompt itself.
            return own
        whole = row | {column: structured(row[column], column)} if column in MESSAGES else row
        return [*_history(row.get("history")), *_prompt(whole, column, side), *own]

    return chat_pair(*(_conversation(row, turns(side)) for side in sides))


def _history(value: Any) -> list[Message]:
    pairs = [] if is_blank(value) else structured(value, "history")
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        return read_turns(pairs, "history")
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return read_turns(turns, "history")


def _conversation(row: dict[str, Any], turns: list[Message]) -> Conversation:
    for name in SYSTEMS:
        system = {"role": "system", "content": as_text(row.get(name), name), "weight": 1}
        if not is_blank(system["content"]) and system not in turns[:1]:
            turns.insert(0, system)
    return build_conversation(turns, read_tools(row.get("tools") or row.get("functions")))
