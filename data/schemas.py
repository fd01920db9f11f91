"""What a record is, from its columns: text, or a conversation."""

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
from data.readers import Record

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "instruction", "query")
RESPONSES = ("completion", "response", "answer", "output")
CONTEXTS = ("input", "context")
SYSTEMS = ("system", "system_prompt")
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


def read_record(record: Record, named: Fields) -> str | Conversation | None:
    """None for a row with nothing in it."""
    if all(is_blank(value) for _, value in record.columns):
        return None
    try:
        fields = recognise(tuple(name for name, _ in record.columns), named)
        row = {_plain(name): value for name, value in record.columns}
        if fields.text:
            text = as_text(row[fields.text], fields.text)
            return None if is_blank(text) else text
        turns = read_turns(row[fields.messages], fields.messages) if fields.messages else []
        return _conversation(row, turns or _exchange(row, fields))
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from error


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
    prompt, response = row[fields.prompt], row[fields.response]
    if is_blank(response):
        raise UserError(f"{fields.response} is empty; fill it in, or remove the record")
    if not isinstance(prompt, list):
        extras = [name for name in CONTEXTS if name not in (fields.prompt, fields.response)]
        parts = [as_text(row.get(name), name) for name in (fields.prompt, *extras)]
        if all(map(is_blank, parts)):
            raise UserError(f"{fields.prompt} is empty; fill it in, or remove the record")
        prompt = [{"role": "user", "content": "\n\n".join(p for p in parts if not is_blank(p))}]
    if not isinstance(response, list):
        response = [{"role": "assistant", "content": as_text(response, fields.response)}]
    context = [turn | {"weight": 0} for turn in read_turns(prompt, fields.prompt)]
    return [*_history(row.get("history")), *context, *read_turns(response, fields.response)]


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
