"""Chat messages in the spellings that users have, as the one form that templates read."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from config.errors import UserError
from data.records.controls import is_scored
from data.records.fields import IN_MESSAGE, Note, Row, as_text, is_blank
from data.records.readers import MAX_NESTING, Spelled

Message = dict[str, Any]
MAX_MESSAGES = 1000
MAX_LITERAL_CHARS = 2**23  # Python's parser takes a hundred times the memory of its text.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response", "tool_result"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
REASONING = ("reasoning_content", "reasoning", "thinking")
# Under those names, data sets also say whether or how hard a model was asked to think.
EFFORTS = ("on", "off", "true", "false", "none", "low", "medium", "high")
IN_CALL = f"{IN_MESSAGE}tool_calls[]."
TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    trained: list[int]  # The indices of the replies that are scored.
    cut_short: bool = False  # The last reply does not end.


def structured(value: Any, name: str) -> Any:
    """Lists and objects, which a cell may hold as JSON text or as Python prints them."""
    if isinstance(value, str):
        value = _parsed(value, name)
    level = [value]
    for _ in range(MAX_NESTING):
        nested = (v.values() if type(v) is dict else v for v in level if type(v) in (list, dict))
        if not (level := [inner for values in nested for inner in values]):
            return value
    raise UserError(f"{name} is nested more than {MAX_NESTING} deep")


def read_turns(row: Row, value: Any, name: str, reasoning: str | None = None) -> list[Message]:
    """OpenAI's messages or ShareGPT's. A reply that must not be scored has a weight of 0.

    `reasoning` is the user's own name for the key of that.
    """
    turns = structured(value, name) if not is_blank(value) else []
    if not isinstance(turns, list):
        raise UserError(f"{name} must be a list of messages")
    messages: list[Message] = []
    for index, turn in enumerate(turns):
        message = _read_turn(row, turn, f"{name}[{index}]", reasoning)
        if messages and _continues(messages[-1], message):
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            if "reasoning_content" in message:
                thoughts = (m.get("reasoning_content") for m in (messages[-1], message))
                messages[-1]["reasoning_content"] = "\n".join(filter(None, thoughts))
            row.note(Note.JOINED_CALLS)
        else:
            messages.append(message)
    for index, message in enumerate(messages):
        is_empty = is_blank(message["content"]) and "tool_calls" not in message
        if is_empty and message["role"] == "assistant":
            raise UserError(f"{name}[{index}] is a reply with no text")
    return messages


def take_reasoning(row: Row, named: str | None) -> str:
    """`named` is the user's own name for it."""
    if named and row.find(named):
        return as_text(row.take(named), named)
    for name in filter(row.find, REASONING):
        value = row.values[name]
        if isinstance(value, str) and value.strip().lower() not in EFFORTS:
            return row.take(name)
        if isinstance(value, bool):
            row.take(name, listed=False)
    return ""


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = [] if is_blank(value) else structured(value, "tools")
    tools = [structured(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UserError("tools must be a list of objects")
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None


def build_conversation(messages: list[Message], tools: list[dict[str, Any]] | None) -> Conversation:
    if len(messages) > MAX_MESSAGES:
        raise UserError(f"the conversation has {len(messages):,} messages; {MAX_MESSAGES:,} fit")
    weights = [message.pop("weight", 1) for message in messages]
    # An opening greeting answers no prompt, so it is context only.
    trained = [i for i, m in enumerate(messages) if i and m["role"] == "assistant" and weights[i]]
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise UserError("the conversation has no assistant reply to train on")
    _link_calls(messages)
    return Conversation(messages, tools, trained)


def _parsed(text: str, name: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=Spelled)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(text) <= MAX_LITERAL_CHARS:  # numpy prints no comma between two objects.
            literal = ast.literal_eval(re.sub(r"\}\n\s*\{", "}, {", text.strip()))
            return json.loads(json.dumps(literal))
    raise UserError(f"{name} is text, but must be a list or an object, or JSON")


def _read_turn(record: Row, turn: Any, name: str, reasoning: str | None) -> Message:
    turn = structured(turn, name) if isinstance(turn, str) else turn
    if not isinstance(turn, dict):
        raise UserError(f"{name} must be an object with role and content, or from and value")
    row = record.nested(turn)
    spelled = row.take("role", "from", listed=False)
    role = ROLES.get(str(spelled).strip().lower())
    if role is None:
        raise UserError(f"{name} has the role {spelled!r}; known roles are {', '.join(ROLES)}")
    content = row.take("content", "value", "parts", listed=False)
    calls = row.take("tool_calls", "function_call")
    if role == "call":
        role, content, calls = "assistant", content if calls else "", calls or content
    row.is_reply = role == "assistant"
    text, thought = _content(row, content, name, role)
    message: Message = {"role": role, "content": text}
    if calls:
        calls = structured(calls, name)
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_read_call(row, call, name) for call in calls]
    elif content is None and not row.is_reply:
        raise UserError(f"{name} has no content")
    if row.is_reply and not thought:
        thought = take_reasoning(row, reasoning)
    # Whether a name is used is known only once the template has written it.
    extras = {key: row.take(key, listed=False) for key in ("name", "tool_call_id")}
    for key, value in (extras | {"reasoning_content": thought}).items():
        if not is_blank(value):
            message[key] = as_text(value, f"{name}.{key}")
    return message | {"weight": int(is_scored(row, name))}


def _content(message: Row, content: Any, name: str, role: str) -> tuple[str, str]:
    """A message's text, and the reasoning among its parts."""
    parts = content if isinstance(content, list) else [content] * isinstance(content, dict)
    if role == "tool" and not (parts and isinstance(content, list) and all(map(_is_text, parts))):
        plain = isinstance(content, list | dict)
        return json.dumps(content, ensure_ascii=False) if plain else as_text(content, name), ""
    if not parts:
        return as_text(None if content == [] else content, f"{name}'s content"), ""
    text = thought = ""
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        row = message.nested(fields, f"{IN_MESSAGE}content[].")
        row.is_reply = message.is_reply
        kind = row.take("type", listed=False)
        keys = ["text", *["value", "content"] * (kind in (*TEXT_PARTS, *REASONING))]
        if message.is_reply and (row.take("thought") or kind in REASONING):  # Gemini's, or others'.
            thought += as_text(row.take(*REASONING, *keys), name)
        elif any(key in row for key in keys):
            text += as_text(row.take(*keys, listed=False), name)
        else:
            what = f"a part of type {kind}" if kind else "an object as its content"
            raise UserError(f"{name} has {what}; only text can be trained on")
    return text, thought


def _is_text(part: Any) -> bool:
    """A tool's result may be any list, so its parts must say that they are text."""
    return isinstance(part, dict) and part.get("type") in TEXT_PARTS


def _continues(reply: Message, message: Message) -> bool:
    """Calls in a turn of their own. Kept apart, they would teach the model to stop before them."""
    alike = reply["role"] == message["role"] == "assistant" and reply["weight"] == message["weight"]
    return alike and "tool_calls" in message and is_blank(message["content"])


def _read_call(message: Row, call: Any, name: str) -> dict[str, Any]:
    outer = row = message.nested(call if isinstance(call, dict) else {}, IN_CALL)
    outer.take("type", listed=False)
    if isinstance(outer.values.get("function"), dict):
        row = outer.nested(outer.take("function", listed=False), IN_CALL)
    if not isinstance(called := row.take("name", listed=False), str):
        raise UserError(f"{name} has a tool call with no name")
    # Templates write the arguments as JSON themselves; given text, they would quote it again.
    arguments = row.take("arguments", "parameters", "args", "input") or {}
    function = {"name": called, "arguments": structured(arguments, f"{name}'s arguments")}
    return {"type": "function", "id": outer.take("id", listed=False), "function": function}


def _link_calls(messages: list[Message]) -> None:
    """Number the calls that have no id. Mistral's templates insist on nine characters."""
    unanswered: list[str] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                count += 1
                call["id"] = call["id"] or f"call{count:05d}"
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
