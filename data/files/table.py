"""Where a table is in its file: on which sheet, and below which titles."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

OPENING_ROWS = 20  # The header is among these.


class Table(NamedTuple):
    sheet: str | None = None
    # How much a row looks like the header: 0 not at all, and from 2 on beyond chance.
    likeness: Callable[[list[str]], int] = lambda cells: 0

    def header_in(self, rows: Iterable[list[str]]) -> int | None:
        """The first that looks like it at all, if that is sure."""
        for number, cells in enumerate(rows):
            if likeness := self.likeness(cells):
                return number if likeness >= 2 else None
        return None
