"""A file of prompts: one on each line of a text file, or one in each record."""

import json
from collections.abc import Iterator, Mapping
from itertools import starmap
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from config.errors import UserError
from data.files.remote import File
from data.files.text import read_blocks
from data.records.controls import LABELS
from data.records.fields import Row, as_text, as_truth, is_blank, plain_name
from data.records.invalid import Invalid, read_rows, skip_or_refuse
from data.records.messages import Conversation, Message, read_tools, read_turns
from data.records.pairs import Replies, is_pair, read_pair
from data.records.readers import FORMATS, format_of, is_running_text
from data.records.rows import (
    MESSAGES,
    PROMPTS,
    RESPONSES,
    Columns,
    format_prompt,
    prompt_turns,
    with_system,
)

ANSWERS = ("answer", *RESPONSES, "solution", "ground_truth", "target", "chosen")


class Question(NamedTuple):
    """What a record asks, and what else a scoring function may want of it."""

    messages: list[Message]
    answer: str | None = None
    columns: Mapping[str, Any] = MappingProxyType({})  # But for the prompt's.
    is_text: bool = True  # The record gives its prompt as text, not as messages.
    tools: list[dict[str, Any]] | None = None

    @classmethod
    def of(cls, text: str) -> "Question":
        return cls([{"role": "user", "content": text}])

    def as_json(self) -> str:
        return json.dumps(self._replace(columns=dict(self.columns)), default=str)

    @classmethod
    def from_json(cls, text: str) -> "Question":
        return cls(*json.loads(text))


class Prompt(NamedTuple):
    where: str
    messages: list[Message]
    answer: str | None = None

    @classmethod
    def of(cls, where: str, text: str) -> "Prompt":
        return cls(where, Question.of(text).messages)


def read_prompts(name: str, named: Columns, skip_invalid: bool = False) -> list[Prompt]:
    path = Path(name).expanduser()
    if not path.is_file() or not format_of(path):
        raise UserError(f"--prompts {name} must be a file that ends in {', '.join(FORMATS)}")

    def prompt(row: Row, where: str) -> Prompt:
        return Prompt(where, *read_question(format_prompt(row, named), named)[:2])

    rows = read_rows(path, named.ignored, named.table, prompt)
    found = list(starmap(Prompt.of, read_lines(path)) if is_running_text(path) else rows)
    bad = [each.message for each in found if isinstance(each, Invalid)]
    skip_or_refuse(len(bad), bad, skip_invalid)
    if not found:
        raise UserError(f"--prompts {name} is empty")
    return [each for each in found if isinstance(each, Prompt)]


def read_lines(path: File) -> Iterator[tuple[str, str]]:
    """The place and the text of each line that is not blank."""
    for number, line in enumerate("".join(read_blocks(path)).split("\n"), 1):
        if line.strip():
            yield f"{path}, line {number}", line


def read_question(row: Row, named: Columns) -> Question:
    """A record may hold the answer too, as training data does."""
    if not named.shape and is_pair(row) and not row.find(*MESSAGES, *PROMPTS):
        return question_in(read_pair(row, named), row, named)
    column = named.prompt or named.messages or named.text
    usual = [name for name in (*MESSAGES, *PROMPTS) if name in row] or ["text", "input", "problem"]
    found = [name for name in ([column] if column else usual) if name in row]
    if len(found) != 1:
        raise UserError(
            f"the columns are {', '.join(repr(name[:40]) for name in row.header[:30])}; "
            "name the prompt's with --data.prompt_field. "
            "A table needs a header, which is then found below any title"
        )
    columns = {
        n: row.values[plain_name(n)]
        for n in row.header
        if plain_name(n) in row.values.keys() - found
    }
    if found[0] in (*MESSAGES, named.messages):
        turns, is_text = read_turns(row, row.take(found[0]), found[0]), False
    else:
        turns = prompt_turns(row, found[0], [named.system])
        is_text = not isinstance(row.values[found[0]], list)
    turns = with_system(row, turns, named)
    answer = _take_answer(row, named, turns)
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns:
        raise UserError(f"{found[0]} has no message to answer")
    asked = [{key: value for key, value in turn.items() if key != "weight"} for turn in turns]
    return Question(asked, answer, columns, is_text, read_tools(row.take("tools", "functions")))


def _take_answer(row: Row, named: Columns, turns: list[Message]) -> str | None:
    """From its column, or else the reply that the `turns` end with."""
    answer = row.take(*([named.response] if named.response else ANSWERS))
    last = answer[-1] if answer and isinstance(answer, list) else None
    if isinstance(last, dict) and last.keys() & {"role", "from"}:
        answer = read_turns(row, answer, "the answer")[-1]["content"]
    if is_blank(answer) and turns and turns[-1]["role"] == "assistant":
        answer = turns[-1]["content"]
    if row.find(*RESPONSES[:2]) and any(as_truth(row.values.get(n)) is False for n in LABELS):
        return None  # It is a reply that is marked as bad.
    if is_blank(answer) or isinstance(answer, list | dict):
        return None  # A user's function finds such an answer among the columns.
    return as_text(answer, "answer")


def question_in(content: Conversation | Replies, row: Row, named: Columns) -> Question:
    """Its last reply that is scored is the answer; of a pair, the chosen one."""
    chat = content.sides[0] if isinstance(content, Replies) else content
    columns = {name: row.values[plain_name(name)] for name in row.header if plain_name(name) in row}
    if isinstance(chat, list):
        return Question(Question.of(chat[0]).messages, chat[1], columns)
    last = chat.trained[-1] if chat.trained else 0
    listed = (*MESSAGES, "prompt", "chosen", named.messages or "")
    is_text = not any(isinstance(row.values.get(name), list) for name in listed)
    answer = None if is_blank(text := chat.messages[last]["content"]) else text
    return Question(chat.messages[:last], answer, columns, is_text, chat.tools)
