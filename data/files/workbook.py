"""The rows of an .xlsx workbook's sheet, as text."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from statistics import median_high
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import iterparse

from more_itertools import rstrip

from config.errors import UserError, first_line
from data.files.remote import File
from data.files.table import OPENING_ROWS, Table

MOST_BYTES = 2**31  # Unpacked. The texts of its cells are all held in memory.
HIDDEN_ROW = "a row that is hidden or filtered out, which is read like any other"
ONLY_SHEET = "the workbook's only sheet, which is not the --data.sheet"


class SheetRow(NamedTuple):
    number: int
    cells: list[str]
    notes: tuple[str, ...] = ()  # Where it is not read as the user may expect.


class Markup(NamedTuple):
    """What openpyxl gives of a sheet only if it holds all of it in memory. Each is by row."""

    merged: dict[int, dict[int, int]]  # For each column, the last row of a merge that starts there.
    uncomputed: dict[int, list[int]]  # The columns of formulas with no saved value.
    hidden: set[int]


class ErrorCell(str):
    """What is wrong with a cell: an error such as #N/A, or a formula with no value."""


NO_VALUE = ErrorCell("a formula that was never computed; open the workbook and save it")


def sheet_rows(path: File, table: Table) -> Iterator[SheetRow]:
    """The header, and each row below it that is not empty."""
    try:
        with path.open("rb") as file, closing(_open(file, path)) as book:
            rows = _as_shown(*_chosen(book, table.sheet, path))
            if opening := list(islice(rows, OPENING_ROWS)):
                cells = [row.cells for row in opening]
                at = _first_wide(cells) if (named := table.header_in(cells)) is None else named
                yield (header := opening[at])
                below = chain(opening[at + 1 :], rows)
                yield from (row for row in below if row.cells != header.cells)  # On each page.
    except UserError:
        raise
    except Exception as error:  # The zip, the XML and openpyxl each have their own.
        raise UserError(
            f"{path} cannot be read as a workbook ({first_line(error)}); "
            "save it as .xlsx, with no password"
        ) from error


def _open(file: IO[bytes], path: File) -> Any:
    from openpyxl import load_workbook

    if (size := sum(part.file_size for part in zipfile.ZipFile(file).infolist())) > MOST_BYTES:
        raise UserError(f"{path} unpacks to {size:,} bytes, and {MOST_BYTES:,} fit; save it as CSV")
    warnings.filterwarnings("ignore", module="openpyxl")  # Of styles that it does not keep.
    return load_workbook(file, read_only=True, data_only=True)


def _chosen(book: Any, name: str | None, path: File) -> tuple[Any, tuple[str, ...]]:
    """And notes. A workbook with one sheet needs no name, since the eval data's may be another."""
    wanted, sheets = (name or "").strip().casefold(), book.worksheets
    filled = [sheet for sheet in sheets if any(_rows(sheet))]
    named = [sheet for sheet in sheets if sheet.title.strip().casefold() == wanted]
    visible = [sheet for sheet in filled if sheet.sheet_state == "visible"]
    may_mean_hidden = visible != filled and (name or not visible)
    if not named and (len(visible) > 1 or may_mean_hidden):
        has = f"has no sheet {name!r}, but" if name else "has the sheets"
        raise UserError(f"{path} {has} {_titles(filled)}; choose one with --data.sheet")
    chosen = (named or visible or sheets)[0]
    if others := _titles([sheet for sheet in filled if sheet is not chosen]):
        return chosen, (f"the sheet {chosen.title!r}; left out: {others}",)
    return chosen, (ONLY_SHEET,) if name and not named else ()


def _titles(sheets: list[Any]) -> str:
    return ", ".join(repr(s.title) + " (hidden)" * (s.sheet_state != "visible") for s in sheets)


def _first_wide(rows: list[list[str]]) -> int:
    """The first that reaches as far as most of those below it. A title is narrower."""
    for number, cells in enumerate(rows[:-1]):
        usual = median_high(map(len, rows[number + 1 :]))
        if len(cells) >= usual and sum(map(bool, cells)) >= min(usual, 2):
            return number
    return 0


def _as_shown(sheet: Any, notes: tuple[str, ...]) -> Iterator[SheetRow]:
    """A cell that is merged over several rows counts for each."""
    merged, uncomputed, hidden = _markup(sheet)
    running: dict[int, tuple[int, str]] = {}  # By column: a merge's last row, and its text.
    for number, cells in _rows(sheet):
        texts = dict(enumerate(cells, 1)) | dict.fromkeys(uncomputed.get(number, ()), NO_VALUE)
        running |= {c: (last, texts.get(c, "")) for c, last in merged.get(number, {}).items()}
        texts |= {column: text for column, (last, text) in running.items() if number <= last}
        cells = [texts.get(column, "") for column in range(1, max(texts) + 1)]
        yield SheetRow(number, cells, (*notes, HIDDEN_ROW) if number in hidden else notes)


def _markup(sheet: Any) -> Markup:
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    found = Markup({}, {}, set())
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if (tag := element.tag.rpartition("}")[2]) == "mergeCell":
                column, first, _, last = range_boundaries(element.get("ref"))
                found.merged.setdefault(first, {})[column] = last
            elif tag == "c" and len(element) and element[0].tag.endswith("}f"):
                if element.get("t") != "str" and not element.findtext("{*}v") and element.get("r"):
                    row, column = coordinate_to_tuple(element.get("r"))
                    found.uncomputed.setdefault(row, []).append(column)
            elif tag == "row":
                if element.get("hidden") in ("1", "true"):
                    found.hidden.add(int(element.get("r", 0)))
                element.clear()
    return found


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    from data.files.cells import shown

    def text(cell: Any) -> str:
        if cell.data_type == "e":
            return ErrorCell(f"the error {cell.value}")
        return shown(cell.value, cell.number_format)

    sheet.reset_dimensions()  # Some programs write wrong ones.
    for number, row in enumerate(sheet.iter_rows(), 1):
        if cells := list(rstrip(map(text, row), lambda cell: not cell.strip())):
            yield number, cells
