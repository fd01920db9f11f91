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
    is_blank,
    read_turns,
    structured,
)
from data.pairs import SIDES, Pair, is_pair, read_pair
from data.readers import Record
from data.rows import (
    MESSAGES,
    PROMPTS,
    RESPONSES,
    conversation_of,
    history_turns,
    plain_name,
    prompt_turns,
)

MAY_HOLD_MESSAGES = {*PROMPTS, *RESPONSES, *SIDES, *SIDES.values()}
MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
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
        row = {plain_name(name): value for name, value in record.columns}
        for name in row.keys() & MAY_HOLD_MESSAGES if record.from_table else ():
            if MESSAGES_AS_TEXT.match(row[name]):
                row[name] = structured(row[name], name)
        if pairs:
            return read_pair(row, named.prompt or named.messages)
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
        return conversation_of(row, turns or _exchange(row, fields))
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from error


@lru_cache(maxsize=1024)
def recognise(columns: tuple[str, ...], named: Fields) -> Fields:
    names = [plain_name(name) for name in columns]
    found = f"the columns are {', '.join(repr(name[:40]) for name in columns[:30])}"

    def among(kind: str, usual: tuple[str, ...]) -> list[str]:
        chosen = getattr(named, kind)
        if chosen and plain_name(chosen) not in names:
            raise UserError(f"--data.{kind}_field is {chosen!r}, but {found}")
        return [plain_name(chosen)] if chosen else [name for name in usual if name in names]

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
        *history_turns(row.get("history")),
        *prompt_turns(row, fields.prompt, fields.response),
        *read_turns(response, fields.response),
    ]
