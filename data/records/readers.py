"""From a file to its records, as written: no type is guessed, and nothing is held whole."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow
import pyarrow.parquet

from config.errors import UserError, first_line
from config.files import without_repeats

TEXT, JSON, TABLES = (".txt", ".md"), (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
FORMATS = (*TEXT, *JSON, *TABLES, ".parquet")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
MAX_RECORD_CHARS = 64 * 2**20
MAX_NESTING = 64
BLOCK_CHARS = 2**20


class Record(NamedTuple):
    where: str  # "FILE, line N"
    columns: list[tuple[str, Any]]


class Spelled(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 stays 1.50."""

    spelling: str

    def __new__(cls, spelling: str) -> "Spelled":
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


def format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    suffix = (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix
    return suffix if suffix in FORMATS else None


def is_running_text(path: Path) -> bool:
    return format_of(path) in TEXT and not path.is_dir()


def is_arrow_folder(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def read_blocks(path: Path) -> Iterator[str]:
    """A file's text in blocks, with every kind of line end as a line feed."""
    with _open(path) as file:
        line = 1
        while block := file.read(BLOCK_CHARS):
            yield _checked(block, path, line)
            line += block.count("\n")


def read_records(path: Path) -> Iterator[Record]:
    kind = None if path.is_dir() else format_of(path)
    if kind in JSON:
        return _json_records(path)
    return _table_records(path) if kind in TABLES else _arrow_records(path)


@contextmanager
def _open(path: Path) -> Iterator[TextIOWrapper]:
    try:
        stream = pyarrow.input_stream(str(path), COMPRESSIONS.get(path.suffix.lower()))
        # Bad bytes are let through here, so that `_checked` can name their line.
        with TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except OSError as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}") from error


def _checked(text: str, path: Path, line: int, may_hold_nul: bool = False) -> str:
    if not may_hold_nul and (at := text.find("\0")) >= 0:
        line += text.count("\n", 0, at)
        raise UserError(
            f"{path}, line {line} is not UTF-8 text: it has NULs, as UTF-16 and damaged files do; "
            "save the file as UTF-8"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise UserError(f"{path}, line {line} is not UTF-8; save the file as UTF-8") from error
    return text


def _json_records(path: Path) -> Iterator[Record]:
    """Objects one after another, or in one array: the content decides, not the file's name."""
    blocks = read_blocks(path)
    decoder = json.JSONDecoder(parse_float=Spelled, object_pairs_hook=without_repeats)
    gap = re.compile(r"[\s,\ufeff]*")
    text, start, line, in_array = "", 0, 1, False

    def read_more() -> bool:
        nonlocal text, start
        # At least doubling keeps the retries on one long record linear.
        more = [next(blocks, "") for _ in range(1 + (len(text) - start) // BLOCK_CHARS)]
        text, start = text[start:] + "".join(more), 0
        return any(more)

    while start < len(text) or read_more():
        where = f"{path}, line {line}"
        end = gap.match(text, start).end()  # type: ignore[union-attr]
        if end == start and text[start] == ("]" if in_array else "["):
            end, in_array = start + 1, not in_array
        elif end == start:
            if text[start] != "{":
                found = text[start : start + 40].partition("\n")[0]
                raise UserError(f"{where} must start a JSON object, with {{, but has: {found}")
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so a fault before the last line break is real.
                if text.find("\n", error.pos) < 0:
                    _check_size(where, len(text) - start)
                    if read_more():
                        continue
                raise UserError(f"{where} starts a record that is bad JSON: {error.msg}") from error
            except UserError as error:
                raise UserError(f"{where}: {error}") from error
            except (RecursionError, ValueError) as error:
                raise UserError(
                    f"{where} is nested more than {MAX_NESTING} deep, or has an endless number"
                ) from error
            _check_size(where, end - start)
            yield Record(where, list(value.items()))
        line, start = line + text.count("\n", start, end), end
    if in_array:
        raise UserError(f"{path}, line {line}: the array has no closing ]; is the file cut short?")


def _check_size(where: str, characters: int) -> None:
    if characters > MAX_RECORD_CHARS:
        raise UserError(f"{where} starts a record of more than {MAX_RECORD_CHARS:,} characters")


def _table_records(path: Path) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    with _open(path) as file:
        lines = enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1)
        header_line, first = next(((n, t) for n, t in lines if t.strip(' \t\n,;|"')), (0, ""))
        _check_size(f"{path}, line {header_line}", len(_checked(first, path, header_line)))
        separators = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
        separator = max(separators, key=lambda s: len(next(csv.reader([first], delimiter=s))))
        # A header typed as "a, b" shows that a space belongs to the separator, not to the text.
        spaced = 0 < first.count(separator) == first.count(f"{separator} ")
        taken: list[str] = []  # The lines of the row that is being read.

        def take() -> Iterator[str]:
            for number, text in chain([(header_line, first)], lines):
                _check_size(f"{path}, line {number}", len(text))
                taken.append(_checked(text, path, number, may_hold_nul=True))
                yield text

        rows = csv.reader(take(), delimiter=separator, skipinitialspace=spaced, strict=True)
        line, found = header_line, False
        try:
            header = next(rows)
            while header and not header[-1].strip():
                header.pop()
            line, taken[:] = header_line + rows.line_num, []
            for row in rows:
                where = f"{path}, line {line}"
                if any(cell.strip() for cell in row[len(header) :]):
                    raise UserError(
                        f"{where} has {len(row)} cells, but the header on line {header_line} has "
                        f"{len(header)}. If that line is a title, remove it; if not, put quotes "
                        f"around each cell that holds a {separator!r}"
                    )
                if separator == "\t" and len(taken) > 1 and "\t" in "".join(row):
                    _refuse_merged_rows(where, taken, len(header))
                row += [""] * (len(header) - len(row))
                yield Record(where, list(zip(header, row, strict=False)))
                line, found, taken[:] = header_line + rows.line_num, True, []
        except csv.Error as error:
            raise UserError(f"{path}, line {line} has broken quotes or is huge: {error}") from error
        if first and not found:
            raise UserError(f"{path}, line {header_line} is read as the header, and no row follows")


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


def _arrow_records(path: Path) -> Iterator[Record]:
    try:
        if path.is_dir():
            batches = datasets.load_from_disk(path).with_format("arrow").iter(256)
        else:
            batches = pyarrow.parquet.ParquetFile(path, pre_buffer=False).iter_batches(256)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(f"{path}, row {number}", [(k, _without_nulls(v)) for k, v in row.items()])
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}") from error


def _without_nulls(value: Any) -> Any:
    """Arrow gives every nested object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
