"""From a file to its records, as written: no type is guessed, and nothing is held whole."""

import csv
import json
import re
from collections.abc import Iterator
from io import TextIOWrapper
from itertools import accumulate, chain, islice, pairwise, takewhile, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet
from more_itertools import ilen, peekable

from config.errors import UserError, first_line
from config.files import without_repeats
from data.files.remote import File
from data.files.table import OPENING_ROWS, Table
from data.files.text import (
    COMPRESSIONS,
    Bookmark,
    checked,
    estimate_characters,
    open_bytes,
    read_blocks,
)
from data.files.workbook import sheet_rows

TEXT, JSON, TABLES = (".txt", ".md"), (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
WORKBOOK = ".xlsx"
FORMATS = (*TEXT, *JSON, *TABLES, WORKBOOK, ".parquet")
MAX_RECORD_CHARS = 64 * 2**20
MAX_NESTING = 64
MOST_HEADER_CHARS = 2**16  # That are searched for names.
BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]+")


class Record(NamedTuple):
    where: str  # "FILE, line N"
    columns: list[tuple[str, Any]]
    fault: str = ""  # Of a record that cannot be read, where the next one can.
    notes: tuple[str, ...] = ()


class Spelled(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 stays 1.50."""

    spelling: str

    def __new__(cls, spelling: str) -> "Spelled":
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


def format_of(path: File) -> str | None:
    name = Path(path.name.lower())
    suffix = (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix
    return suffix if suffix in FORMATS else None


def is_running_text(path: File) -> bool:
    return format_of(path) in TEXT and not path.is_dir()


def is_arrow_folder(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def read_records(
    path: File, mark: Bookmark | None = None, table: Table | None = None
) -> Iterator[Record]:
    kind, mark = None if path.is_dir() else format_of(path), mark or Bookmark()
    if kind in (*TABLES, WORKBOOK):
        read = _sheet_records if kind == WORKBOOK else _table_records
        records = read(path, mark, table or Table())
    else:
        records = _json_records(path, mark) if kind in JSON else _arrow_records(path, mark)
    for record in records:
        mark.records += 1
        yield record


def _arrow_folder(path: File) -> Any:
    from datasets import load_from_disk  # It takes half a second to import.

    return load_from_disk(path)


def share_read(path: File, mark: Bookmark, table: Table) -> float:
    """About how much of a file lies before the mark."""
    if path.is_dir():
        return mark.records / len(_arrow_folder(path))
    if format_of(path) == WORKBOOK:
        return mark.records / ilen(read_records(path, None, table))
    if format_of(path) != ".parquet":
        return mark.characters / estimate_characters(path)
    with path.open("rb") as file:
        return mark.records / pyarrow.parquet.read_metadata(file).num_rows


class _JsonText:
    """What has been read of a file and is not yet parsed: `text`, from `start` on."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.blocks, self.text, self.start = blocks, "", 0
        self.decoder = json.JSONDecoder(parse_float=Spelled, object_pairs_hook=without_repeats)

    def read_more(self) -> bool:
        parts, size = [self.text[self.start :]], 0
        for block in self.blocks:  # At least doubling keeps the retries on one long record linear.
            parts.append(block)
            if (size := size + len(block)) >= len(parts[0]):
                break
        self.text, self.start = "".join(parts), 0
        return bool(size)

    def record(self, where: str, in_array: bool) -> tuple[Record, int]:
        """The one at `start`, and its end. Outside an array, a bad one ends at the next."""
        while True:
            text, start, fault = self.text, self.start, ""
            try:
                if text[start] != "{":
                    found = text[start : start + 40].partition("\n")[0]
                    fault = f"{where} must start a JSON object, with {{, but has: {found}"
                    raise json.JSONDecodeError("", text, start)
                value, end = self.decoder.raw_decode(text, start)
                return Record(where, list(value.items())), end
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so a fault before the last line break is real.
                if text.find("\n", error.pos) < 0:
                    _check_size(where, len(text) - start)
                    if self.read_more():
                        continue
                fault = fault or f"{where} starts a record that is bad JSON: {error.msg}"
                if in_array or not (end := self._next_line_with_record()):
                    raise UserError(fault) from error
                return Record(where, [], fault), end
            except UserError as error:
                raise UserError(f"{where}: {error}") from error
            except (RecursionError, ValueError) as error:
                raise UserError(
                    f"{where} is nested more than {MAX_NESTING} deep, or has an endless number"
                ) from error

    def _next_line_with_record(self) -> int:
        """0 if none is near."""
        while (found := self.text.find("\n{", self.start)) < 0:
            if len(self.text) - self.start >= MAX_RECORD_CHARS:
                break
            if not self.read_more():
                return len(self.text)
        return found + 1


def _json_records(path: File, mark: Bookmark) -> Iterator[Record]:
    """Objects one after another, or in one array: the content decides, not the file's name."""
    unread = _JsonText(read_blocks(path, mark))
    while unread.start < len(unread.text) or unread.read_more():
        record, where = None, f"{path}, line {mark.line}"
        if gap := BETWEEN_RECORDS.match(unread.text, unread.start):
            end = gap.end()
        elif unread.text[unread.start] == ("]" if mark.in_array else "["):
            end, mark.in_array = unread.start + 1, not mark.in_array
        else:
            record, end = unread.record(where, mark.in_array)
            _check_size(where, end - unread.start)
        mark.line += unread.text.count("\n", unread.start, end)
        mark.characters, unread.start = mark.characters + end - unread.start, end
        if record:
            yield record
    if mark.in_array:
        raise UserError(
            f"{path}, line {mark.line}: the array has no closing ]; is the file cut short?"
        )


def _check_size(where: str, characters: int) -> None:
    if characters > MAX_RECORD_CHARS:
        raise UserError(f"{where} starts a record of more than {MAX_RECORD_CHARS:,} characters")


def _table_records(path: File, mark: Bookmark, table: Table) -> Iterator[Record]:
    """A table is read from its header on, whatever the mark."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    with open_bytes(path) as stream:
        file = TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
        lines = peekable(enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1))
        filled = ((number, text) for number, text in lines if text.strip(' \t\n,;|"'))
        header_line, first = next(filled, (0, ""))
        separators = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
        if said := re.fullmatch(r'(?i)"?sep=(.)"?[,;\s]*', first):  # As Excel reads and writes.
            separators, (header_line, first) = said[1], next(filled, (0, ""))
        for _ in range(_title_lines(first, lines, separators, table)):
            header_line, first = next(lines)
        _check_size(f"{path}, line {header_line}", len(checked(first, path, header_line)))
        separator = max(separators, key=lambda s: len(next(csv.reader([first], delimiter=s))))
        # A header typed as "a, b" shows that a space belongs to the separator, not to the text.
        spaced = 0 < first.count(separator) == first.count(f"{separator} ")
        taken: list[str] = []  # The lines of the row that is being read.

        def take() -> Iterator[str]:
            for number, text in chain([(header_line, first)], lines):
                _check_size(f"{path}, line {number}", len(text))
                taken.append(checked(text, path, number, may_hold_nul=True))
                yield text

        rows = csv.reader(take(), delimiter=separator, skipinitialspace=spaced, strict=True)
        line, found = header_line, False
        try:
            header = next(rows)
            while header and not header[-1].strip():
                header.pop()
            line, taken[:] = header_line + rows.line_num, []
            for number, row in enumerate(rows):
                where, fault = f"{path}, line {line}", ""
                if any(cell.strip() for cell in row[len(header) :]):
                    fault = (
                        f"{where} has {len(row)} cells, but the header on line {header_line} has "
                        f"{len(header)}. If that line is a title, remove it; if not, put quotes "
                        f"around each cell that holds a {separator!r}"
                    )
                if separator == "\t" and len(taken) > 1 and "\t" in "".join(row):
                    _refuse_merged_rows(where, taken, len(header))
                row += [""] * (len(header) - len(row))
                if number >= mark.records:
                    mark.characters += sum(map(len, taken))
                    yield Record(where, list(zip(header, row, strict=False)), fault)
                line, found, taken[:] = header_line + rows.line_num, True, []
        except csv.Error as error:
            raise UserError(f"{path}, line {line} has broken quotes or is huge: {error}") from error
        if first and not found:
            raise UserError(f"{path}, line {header_line} is read as the header, and no row follows")


def _title_lines(first: str, below: "peekable[Any]", separators: str, table: Table) -> int:
    """How many stand above the header. A first line with any column's name is the header, and the
    search ends at a quoted cell that spans lines."""

    def cells(line: str) -> list[str]:
        start = line[: min(MOST_HEADER_CHARS, MAX_RECORD_CHARS)]
        return max((next(csv.reader([start], delimiter=s), []) for s in separators), key=len)

    if table.names_in(cells(first)):
        return 0
    opening = [first, *(text for _, text in below[: OPENING_ROWS - 1])]
    whole = takewhile(lambda line: line.count('"') % 2 == 0, opening)
    return table.header_in(map(cells, whole)) or 0


def _refuse_merged_rows(where: str, lines: list[str], cells: int) -> None:
    """Many programs write tabs and no quotes, so a cell may well start with one."""
    rows = [line.split("\t") for line in lines if line.strip()]
    # A line that starts with a tab is more likely code than a row, unless it has all the cells.
    if all(1 < len(row) <= cells and (row[0].strip(' "') or len(row) == cells > 2) for row in rows):
        raise UserError(
            f'{where} has a cell that starts with ", which joins {len(rows)} lines that each look '
            'like a row. If they are rows, put that cell in quotes and write its own as ""; '
            "if not, save the table with commas"
        )


def _sheet_records(path: File, mark: Bookmark, table: Table) -> Iterator[Record]:
    rows = sheet_rows(path, table)
    header = next((row.cells for row in rows), [])
    for number, cells, notes in islice(rows, mark.records, None):
        columns = list(zip_longest(header, cells, fillvalue=""))
        yield Record(f"{path}, row {number}", columns, notes=notes)


def _arrow_records(path: File, mark: Bookmark) -> Iterator[Record]:
    try:
        for number, row in enumerate(_arrow_rows(path, mark.records), mark.records + 1):
            yield Record(f"{path}, row {number}", [(k, _without_nulls(v)) for k, v in row.items()])
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}") from error


def _arrow_rows(path: File, first: int) -> Iterator[dict[str, Any]]:
    if path.is_dir():
        for batch in _arrow_folder(path).data.table.slice(first).to_batches(256):
            yield from batch.to_pylist()
        return
    with path.open("rb") as file:
        # With a buffer, a large row group is never held whole.
        table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
        sizes = (table.metadata.row_group(n).num_rows for n in range(table.num_row_groups))
        for group, (start, end) in enumerate(pairwise(accumulate(sizes, initial=0))):
            for batch in table.iter_batches(256, [group], use_threads=False) if end > first else ():
                yield from batch[max(first - start, 0) :].to_pylist()
                start += len(batch)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every nested object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
