"""A file of prompts: one on each line of a text file, or one in each record."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from config.errors import UserError
from data.messages import Message, as_text, is_blank, read_turns
from data.readers import FORMATS, Record, format_of, is_running_text, read_blocks, read_records
from data.rows import MESSAGES, PROMPTS, SYSTEMS, history_turns, plain_name, prompt_turns


class Prompt(NamedTuple):
    where: str
    messages: list[Message]

    @classmethod
    def of(cls, where: str, text: str) -> "Prompt":
        return cls(where, [{"role": "user", "content": text}])


def read_prompts(name: str, column: str | None) -> list[Prompt]:
    path = Path(name).expanduser()
    if not path.is_file() or not format_of(path):
        raise UserError(f"--prompts {name} must be a file that ends in {', '.join(FORMATS)}")
    prompts = list(_lines(path) if is_running_text(path) else _records(path, column))
    if not prompts:
        raise UserError(f"--prompts {name} is empty")
    return prompts


def _lines(path: Path) -> Iterator[Prompt]:
    for number, line in enumerate("".join(read_blocks(path)).split("\n"), 1):
        if line.strip():
            yield Prompt.of(f"{path}, line {number}", line)


def _records(path: Path, column: str | None) -> Iterator[Prompt]:
    for record in read_records(path):
        if not all(is_blank(value) for _, value in record.columns):
            try:
                messages = _messages(record, column)
            except UserError as error:
                raise UserError(f"{record.where}: {error}") from error
            yield Prompt(record.where, messages)


def _messages(record: Record, column: str | None) -> list[Message]:
    """A record may hold the answer too, as training data does. That is left out."""
    row = {plain_name(name): value for name, value in record.columns}
    usual = [name for name in (*MESSAGES, *PROMPTS) if name in row] or ["text", "input"]
    found = [name for name in ([plain_name(column)] if column else usual) if name in row]
    if len(found) != 1:
        raise UserError(
            f"the columns are {', '.join(repr(name[:40]) for name, _ in record.columns[:30])}; "
            "name the prompt's with --data.prompt_field. "
            "In a table, the first line must be the header"
        )
    if found[0] in MESSAGES:
        turns = read_turns(row[found[0]], found[0])
    else:
        turns = [*history_turns(row.get("history")), *prompt_turns(row, found[0], "")]
    for system in (as_text(row[name], name) for name in SYSTEMS if not is_blank(row.get(name))):
        turns.insert(0, {"role": "system", "content": system})
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns:
        raise UserError(f"{found[0]} has no message to answer")
    return turns
