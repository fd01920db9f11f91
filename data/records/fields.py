"""A record's fields. Each is used, or is listed as ignored; none is passed over in silence."""

import json
import math
import re
from collections.abc import Collection, Iterator
from enum import StrEnum
from functools import lru_cache
from typing import Any

from config.errors import UserError
from data.files.workbook import ErrorCell
from data.records.readers import Spelled

USED, IGNORED, NOTED = "used", "ignored", "noted"
Mark = tuple[str, str]  # One of those three, and a field's name or a note.
IN_MESSAGE = "messages[]."
FORMATTED = "(prompt)"  # The column that --data.prompt_format fills.
TRUTHS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad", "undesirable"), False),
    **dict.fromkeys(("-1", "rejected", "incorrect", "wrong"), False),
}


class Note(StrEnum):
    """Where a record is not trained letter for letter as it is written."""

    UNSCORED = "replies that are read but not scored"
    UNANSWERED = "messages after the last reply, which are left out"
    UNPACKED = "messages written as text, which are read as messages"
    JOINED_CALLS = "tool calls that join the reply before them"
    CLOSING_STOP = "a stop token that closes a reply, which is its end of turn"
    EMPTY_THOUGHT = "no reasoning, so the empty think block is part of the prompt"
    SPELLED_IN_CHAT = "a special token's spelling in a message, which stays text"
    CUT_SHORT = "a reply that was cut short, which is trained with no end of turn"
    BLANK_SLOT = "a blank column in --data.prompt_format"
    NO_LABEL = "no label but -100, which are skipped"
    SPELLED_IN_TEXT = "a special token's spelling, which stays text"


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip(' \t\n"\xa0').casefold())


def is_blank(value: Any) -> bool:
    return is_null(value) or value == [] or (isinstance(value, str) and not value.strip())


def is_null(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, name: str) -> str:
    """A cell as its file spells it."""
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{name} must be text, not a {type(value).__name__}")
    if isinstance(value, ErrorCell):
        raise UserError(f"{name} holds {value}")
    if isinstance(value, Spelled):
        return value.spelling
    return "" if is_null(value) else json.dumps(value) if isinstance(value, bool) else str(value)


def as_truth(value: Any) -> bool | None:
    """None for a value that says neither yes nor no."""
    return None if isinstance(value, list | dict) else TRUTHS.get(str(value).strip().lower())


class Row:
    """The fields of a record or, below it, of a message. It remembers which ones were taken."""

    def __init__(
        self, items: Collection[tuple[Any, Any]], ignore: Collection[str] = (), prefix: str = ""
    ) -> None:
        self.header = tuple(str(name) for name, _ in items)
        self.ignore, self.prefix = ignore, prefix
        self.values: dict[str, Any] = {}
        self.inner: list[Row] = []
        self.is_reply = False
        self.marks: set[Mark] = set()
        self._taken: set[str] = set()
        self._repeated: set[str] = set()
        for spelling, value in items:
            name = plain_name(str(spelling))
            if name in ignore or prefix + name in ignore:
                self.marks |= set() if is_blank(value) else {(IGNORED, prefix + name)}
            elif is_blank(self.values.get(name)):
                self.values[name] = value
            elif not is_blank(value):
                self._repeated.add(name)

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def find(self, *names: str) -> str | None:
        """The first of the names that has a value."""
        return next((name for name in names if not is_blank(self.values.get(name))), None)

    def take(self, *names: str, listed: bool = True) -> Any:
        """The value of the first name that has one."""
        if not (name := self.find(*names)):
            return next((v for v in map(self.values.get, names) if not is_null(v)), None)
        if name in self._repeated:
            raise UserError(f"{name!r} is there twice; rename one")
        self._taken.add(name)
        if listed:
            self.marks.add((USED, self.prefix + name))
        return self.values[name]

    def nested(self, fields: dict[Any, Any], prefix: str = IN_MESSAGE) -> "Row":
        self.inner.append(Row(fields.items(), self.ignore, prefix))
        return self.inner[-1]

    def note(self, note: str) -> None:
        self.marks.add((NOTED, note))

    def untaken(self) -> Iterator[tuple["Row", str, Any]]:
        for name, value in self.values.items():
            if name not in self._taken and not is_blank(value):
                yield self, name, value
        for row in self.inner:
            yield from row.untaken()

    def all_marks(self) -> set[Mark]:
        own = (n for n, v in self.values.items() if n not in self._taken and not is_blank(v))
        ignored = {(IGNORED, self.prefix + name) for name in own}
        return (self.marks - {(USED, FORMATTED)}).union(
            ignored, *(row.all_marks() for row in self.inner)
        )
