"""The rows of an .xlsx workbook's sheet, as text."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from typing import IO, Any

from config.errors import UserError, first_line
from data.files.remote import File

MOST_BYTES = 2**31  # Unpacked. The texts of its cells are all held in memory.
TITLE_ROWS = 10
SheetRow = tuple[int, list[str]]  # With its number.


class ErrorCell(str):
    """Such as #N/A."""


def sheet_rows(path: File, sheet: str | None) -> Iterator[SheetRow]:
    """The header, and each row below it that is not empty. A title above it has one cell."""
    try:
        with path.open("rb") as file, closing(_open(file, path)) as book:
            rows = _rows(_chosen(book, sheet, path))
            opening = list(islice(rows, TITLE_ROWS))
            wide = (n for n, (_, cells) in enumerate(opening) if sum(map(bool, cells)) > 1)
            yield from chain(opening[next(wide, 0) :], rows)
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
    if name:
        found = [
            s for s in book.worksheets if s.title.strip().casefold() == name.strip().casefold()
        ]
    else:
        found = [s for s in book.worksheets if s.sheet_state == "visible" and any(_rows(s))]
    if len(found) > 1 or (name and not found):
        titles = ", ".join(repr(sheet.title) for sheet in found or book.worksheets)
        raise UserError(f"{path} has the sheets {titles}; choose one with --data.sheet")
    return (found or book.worksheets)[0]


def _rows(sheet: Any) -> Iterator[SheetRow]:
    from data.files.cells import shown

    sheet.reset_dimensions()  # Some programs write wrong ones.
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [
            ErrorCell(cell.value)
            if cell.data_type == "e"
            else shown(cell.value, cell.number_format)
            for cell in row
        ]
        if any(map(str.strip, cells)):
            yield number, cells
