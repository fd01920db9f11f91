"""The rows of an .xlsx workbook's sheet, as text."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from statistics import median_high
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from more_itertools import rstrip

from config.errors import UserError, first_line
from data.files.remote import File

MOST_BYTES = 2**31  # Unpacked. The texts of its cells are all held in memory.
OPENING_ROWS = 20
SheetRow = tuple[int, list[str]]  # With its number.


class ErrorCell(str):
    """What is wrong with a cell: an error such as #N/A, or a formula with no value."""


NO_VALUE = ErrorCell("a formula that was never computed; open the workbook and save it")


def sheet_rows(path: File, sheet: str | None) -> Iterator[SheetRow]:
    """The header, and each row below it that is not empty. A title above it is narrower."""
    try:
        with path.open("rb") as file, closing(_open(file, path)) as book:
            rows = _as_shown(_chosen(book, sheet, path))
            if opening := list(islice(rows, OPENING_ROWS)):
                at = _header_among([cells for _, cells in opening])
                yield opening[at]
                below = chain(opening[at + 1 :], rows)
                yield from (
                    row for row in below if row[1] != opening[at][1]
                )  # Printed on each page.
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


def _chosen(book: Any, name: str | None, path: File) -> Any:
    """A workbook with one sheet needs no name, since the eval data's may have another."""
    wanted = (name or "").strip().casefold()
    found = [sheet for sheet in book.worksheets if sheet.title.strip().casefold() == wanted]
    found = found or [s for s in book.worksheets if s.sheet_state == "visible" and any(_rows(s))]
    if len(found) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in found)
        raise UserError(f"{path} has the sheets {titles}; choose one with --data.sheet")
    return (found or book.worksheets)[0]


def _header_among(rows: list[list[str]]) -> int:
    """The first that reaches as far as most of those below it."""
    for number, cells in enumerate(rows[:-1]):
        usual = median_high(map(len, rows[number + 1 :]))
        if len(cells) >= usual and sum(map(bool, cells)) >= min(usual, 2):
            return number
    return 0


def _as_shown(sheet: Any) -> Iterator[SheetRow]:
    """A cell that is merged over several rows counts for each."""
    merged, uncomputed = _what_values_lack(sheet)
    running: dict[int, tuple[int, str]] = {}  # By column: a merge's last row, and its text.
    for number, cells in _rows(sheet):
        texts = dict(enumerate(cells, 1)) | dict.fromkeys(uncomputed.get(number, ()), NO_VALUE)
        running |= {c: (last, texts.get(c, "")) for c, last in merged.get(number, {}).items()}
        texts |= {column: text for column, (last, text) in running.items() if number <= last}
        yield number, [texts.get(column, "") for column in range(1, max(texts) + 1)]


def _what_values_lack(sheet: Any) -> tuple[dict[int, dict[int, int]], dict[int, list[int]]]:
    """By row: the last row of each column's merge that starts there, and the formulas with no
    saved value. openpyxl gives neither unless it holds the whole sheet in memory."""
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    merged: dict[int, dict[int, int]] = {}
    uncomputed: dict[int, list[int]] = {}
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if (tag := element.tag.rpartition("}")[2]) == "mergeCell":
                column, first, _, last = range_boundaries(element.get("ref"))
                merged.setdefault(first, {})[column] = last
            elif tag == "c" and len(element) and element[0].tag.endswith("}f"):
                if element.get("t") != "str" and not element.findtext("{*}v") and element.get("r"):
                    row, column = coordinate_to_tuple(element.get("r"))
                    uncomputed.setdefault(row, []).append(column)
            elif tag == "row":
                element.clear()
    return merged, uncomputed


def _rows(sheet: Any) -> Iterator[SheetRow]:
    from data.files.cells import shown

    def text(cell: Any) -> str:
        if cell.data_type == "e":
            return ErrorCell(f"the error {cell.value}")
        return shown(cell.value, cell.number_format)

    sheet.reset_dimensions()  # Some programs write wrong ones.
    for number, row in enumerate(sheet.iter_rows(), 1):
        if cells := list(rstrip(map(text, row), lambda cell: not cell.strip())):
            yield number, cells
