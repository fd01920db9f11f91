"""A file of prompts: one on each line of a text file, or one in each record."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from config.errors import UserError
from data.files.text import read_blocks
from data.records.fields import Row, read_rows
from data.records.messages import Message, read_turns
from data.records.readers import FORMATS, format_of, is_running_text
from data.records.rows import MESSAGES, PROMPTS, Columns, prompt_turns, with_system


class Prompt(NamedTuple):
    where: str
    messages: list[Message]

    @classmethod
    def of(cls, where: str, text: str) -> "Prompt":
        return cls(where, [{"role": "user", "content": text}])


def read_prompts(name: str, named: Columns) -> list[Prompt]:
    path = Path(name).expanduser()
    if not path.is_file() or not format_of(path):
        raise UserError(f"--prompts {name} must be a file that ends in {', '.join(FORMATS)}")
    records = read_rows(path, named.ignored, partial(_prompt, named))
    if not (prompts := list(_lines(path) if is_running_text(path) else records)):
        raise UserError(f"--prompts {name} is empty")
    return prompts


def _lines(path: Path) -> Iterator[Prompt]:
    for number, line in enumerate("".join(read_blocks(path)).split("\n"), 1):
        if line.strip():
            yield Prompt.of(f"{path}, line {number}", line)


def _prompt(named: Columns, row: Row, where: str) -> Prompt:
    """A record may hold the answer too, as training data does. That is left out."""
    column = named.prompt or named.messages or named.text
    usual = [name for name in (*MESSAGES, *PROMPTS) if name in row] or ["text", "input"]
    found = [name for name in ([column] if column else usual) if name in row]
    if len(found) != 1:
        raise UserError(
            f"the columns are {', '.join(repr(name[:40]) for name in row.header[:30])}; "
            "name the prompt's with --data.prompt_field. "
            "In a table, the first line must be the header"
        )
    if found[0] in (*MESSAGES, named.messages):
        turns = read_turns(row, row.take(found[0]), found[0])
    else:
        turns = prompt_turns(row, found[0], [named.system])
    turns = with_system(row, turns, named)
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns:
        raise UserError(f"{found[0]} has no message to answer")
    return Prompt(where, turns)
