"""Chat messages in the spellings that users have, as the one form that templates read."""

import json
import math
from dataclasses import dataclass
from typing import Any

from config.errors import UserError
from data.readers import MAX_NESTING, Spelled

Message = dict[str, Any]
MAX_MESSAGES = 1000
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    trained: list[int]  # The indices of the replies that are scored.


def is_blank(value: Any) -> bool:
    return _is_null(value) or value == [] or (isinstance(value, str) and not value.strip())


def _is_null(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, name: str) -> str:
    """A cell as its file spells it."""
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{name} must be text, not a {type(value).__name__}")
    if isinstance(value, Spelled):
        return value.spelling
    return "" if _is_null(value) else json.dumps(value) if isinstance(value, bool) else str(value)


def structured(value: Any, name: str) -> Any:
    """Lists and objects, which a CSV cell or a Parquet column may hold as JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value, parse_float=Spelled)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{name} is text, but must be a list or an object, or JSON") from error
    level = [value]
    for _ in range(MAX_NESTING):
        nested = (
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (list, dict)
        )
        if not (level := [inner for values in nested for inner in values]):
            return value
    raise UserError(f"{name} is nested more than {MAX_NESTING} deep")


def read_turns(value: Any, name: str) -> list[Message]:
    """OpenAI's messages or ShareGPT's. A reply that must not be scored has a weight of 0."""
    turns = structured(value, name) if not is_blank(value) else []
    if not isinstance(turns, list):
        raise UserError(f"{name} must be a list of messages")
    return [_read_turn(turn, f"{name}[{index}]") for index, turn in enumerate(turns)]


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
    if not trained:
        raise UserError("the conversation has no assistant reply to train on")
    _link_calls(messages)
    return Conversation(messages, tools, trained)


def _read_turn(turn: Any, name: str) -> Message:
    turn = structured(turn, name) if isinstance(turn, str) else turn
    if not isinstance(turn, dict):
        raise UserError(f"{name} must be an object with role and content, or from and value")
    turn = {key.strip().lower(): value for key, value in turn.items() if not _is_null(value)}
    spelled = turn.get("role", turn.get("from"))
    role = ROLES.get(str(spelled).strip().lower())
    if role is None:
        raise UserError(f"{name} has the role {spelled!r}; known roles are {', '.join(ROLES)}")
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if role == "call":
        role, content, calls = "assistant", "", content
    message: Message = {"role": role, "content": _content(content, name, role)}
    if calls:
        calls = structured(calls, name)
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_read_call(call, name) for call in calls]
    elif role == "assistant" and is_blank(message["content"]):
        raise UserError(f"{name} is a reply with no text")
    elif content is None:
        raise UserError(f"{name} has no content")
    for key in ("name", "tool_call_id", "reasoning_content"):
        if not is_blank(turn.get(key)):
            message[key] = as_text(turn[key], f"{name}.{key}")
    if turn.get("weight", 1) not in (0, 1):
        raise UserError(f"{name} has a weight of {turn['weight']!r}; it must be 0 or 1")
    return message | {"weight": turn.get("weight", 1)}


def _content(content: Any, name: str, role: str) -> str:
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(part, dict) and "type" in part for part in parts):
        if other := [part["type"] for part in parts if "text" not in part]:
            raise UserError(f"{name} has a part of type {other[0]}; only text can be trained on")
        return "".join(as_text(part["text"], name) for part in parts)
    if role == "tool" and isinstance(content, list | dict):
        return json.dumps(content, ensure_ascii=False)
    return as_text(content, f"{name}'s content")


def _read_call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{name} has a tool call with no name")
    # Templates write the arguments as JSON themselves; given text, they would quote it again.
    arguments = function.get("arguments") or function.get("parameters") or {}
    function = {"name": function["name"], "arguments": structured(arguments, f"{name}'s arguments")}
    return {"type": "function", "id": call.get("id"), "function": function}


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
