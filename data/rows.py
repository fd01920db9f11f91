"""The usual names of columns, and the turns that a row's columns stand for."""

import re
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

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "instruction", "query")
RESPONSES = ("completion", "response", "answer", "output")
CONTEXTS = ("input", "context")
SYSTEMS = ("system", "system_prompt")


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip(' \t\n"\xa0').casefold())


def prompt_turns(row: dict[str, Any], column: str, response: str) -> list[Message]:
    prompt = row[column]
    if not isinstance(prompt, list):
        extras = [name for name in CONTEXTS if name not in (column, response)]
        parts = [as_text(row.get(name), name) for name in (column, *extras)]
        if all(map(is_blank, parts)):
            raise UserError(f"{column} is empty; fill it in, or remove the record")
        prompt = [{"role": "user", "content": "\n\n".join(p for p in parts if not is_blank(p))}]
    return [turn | {"weight": 0} for turn in read_turns(prompt, column)]


def history_turns(value: Any) -> list[Message]:
    pairs = [] if is_blank(value) else structured(value, "history")
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        return read_turns(pairs, "history")
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return read_turns(turns, "history")


def conversation_of(row: dict[str, Any], turns: list[Message]) -> Conversation:
    for name in SYSTEMS:
        system = {"role": "system", "content": as_text(row.get(name), name), "weight": 1}
        if not is_blank(system["content"]) and system not in turns[:1]:
            turns.insert(0, system)
    return build_conversation(turns, read_tools(row.get("tools") or row.get("functions")))
