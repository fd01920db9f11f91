"""Reading a file's records with the bad ones marked, so that they can be counted or skipped."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TypeVar

from config.errors import UserError
from config.logs import log
from data.files.remote import File
from data.files.table import Table
from data.files.text import Bookmark
from data.records.fields import Row, is_blank
from data.records.readers import read_records

T = TypeVar("T")
SHOWN_BAD, MOST_BAD_AT_FIRST = 5, 1000


class Invalid(NamedTuple):
    """In place of a bad record."""

    message: str  # With its place.


def read_rows(
    file: File,
    ignore: Collection[str],
    table: Table,
    read: Callable[[Row, str], T],
    mark: Bookmark | None = None,
) -> Iterator[T | Invalid]:
    """What `read` makes of each record that is not empty, and of its place.

    A file that opens with only bad records has a fault of its own, and is refused at once.
    """
    opening: list[Invalid] | None = None if mark and mark.records else []
    for where, columns, fault, notes in read_records(file, mark, table):
        if not fault and all(is_blank(value) for _, value in columns):
            continue
        row = Row(columns, ignore)
        for note in notes:
            row.note(note)
        try:
            found = Invalid(fault) if fault else read(row, where)
        except UserError as error:
            found = Invalid(f"{where}: {error}")
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            found = Invalid(f"{where} has {half}, which is half a character")
        if opening is not None and isinstance(found, Invalid):
            opening.append(found)
            if len(opening) == MOST_BAD_AT_FIRST:
                break
            continue
        yield from [*(opening or []), found]
        opening = None
    if opening:
        alike = f"\nNone of its first {len(opening):,} records can be read" * (len(opening) > 1)
        raise UserError(opening[0].message + alike)


def bad_records(count: int, first: list[str]) -> str:
    listed = "".join(f"\n  {message}" for message in first[:SHOWN_BAD])
    more = f"\n  and {count - SHOWN_BAD:,} more" * (count > SHOWN_BAD)
    return f"{count:,} bad record{'s' * (count > 1)}:{listed}{more}"


def refuse_bad_records(count: int, first: list[str]) -> None:
    if count:
        raise UserError(
            f"the data has {bad_records(count, first)}\n"
            "Mend the data, or add --data.skip_invalid to go on without such records"
        )


def skip_or_refuse(count: int, first: list[str], skip: bool) -> None:
    if not skip:
        refuse_bad_records(count, first)
    elif count:
        log.warning("skipped %s", bad_records(count, first))
