"""Where a table is in its file: on which sheet, and below which titles."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

OPENING_ROWS = 20  # The header is among these.
SURE, TITLE_CELLS = 2, 2


class Table(NamedTuple):
    sheet: str | None = None
    # The columns' names among some cells, each with a weight. A sum of SURE is beyond chance.
    names_in: Callable[[list[str]], Counter[str]] = lambda cells: Counter()

    def header_in(self, rows: Iterable[list[str]]) -> int | None:
        """The first with any name, if that is sure; but a title may repeat a column's name."""
        header, width, names = 0, 0, Counter[str]()
        for number, cells in enumerate(rows):
            own, filled = self.names_in(cells), sum(bool(cell.strip()) for cell in cells)
            if own > names or (names and own == names and filled > width):
                header, width, names = number, filled, own
            if width > TITLE_CELLS:
                break
        return header if names.total() >= SURE else None
