"""A file's text, from its start or from a bookmark."""

import codecs
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import IncrementalNewlineDecoder
from pathlib import Path
from typing import IO

import pyarrow

from config.errors import UserError, first_line
from data.files.remote import File
from data.files.stamps import size_of

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
BLOCK_BYTES, TRIAL_BYTES = 2**18, 2**23


@dataclass
class Bookmark:
    """Where a reader stands. It starts from here, and moves this past all that it yields."""

    records: int = 0
    characters: int = 0
    line: int = 1
    # A byte to seek to, in the decompressed file, and the characters before it.
    offset: int = 0
    characters_before: int = 0
    in_array: bool = False  # Of JSON.
    after: str = ""  # In running text: the last character, and the ids of an unfinished window.
    carried: list[int] = field(default_factory=list)


@contextmanager
def open_bytes(path: File, offset: int = 0) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as raw:
            if not (compression := _compression(path)):
                raw.seek(offset)
                yield raw
                return
            stream = pyarrow.input_stream(raw, compression)
            room = memoryview(bytearray(min(offset, BLOCK_BYTES)))
            for left in range(offset, 0, -BLOCK_BYTES):  # Such a file has no index.
                stream.readinto(room[:left])
            yield stream
    except OSError as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}") from error


def read_blocks(path: File, mark: Bookmark | None = None) -> Iterator[str]:
    """Its text in blocks, with every kind of line end as a line feed.

    The caller moves the characters and the line of the `mark`, and this moves its offset.
    """
    mark = mark or Bookmark()
    offset, before, first, line = mark.offset, mark.characters_before, mark.characters, mark.line
    # Bad bytes are let through here, so that `checked` can name their line.
    utf8 = codecs.getincrementaldecoder("utf-8" if offset else "utf-8-sig")("surrogateescape")
    decoder, starts, raw = IncrementalNewlineDecoder(utf8, True), deque[tuple[int, int]](), b"."
    with open_bytes(path, offset) as file:
        while raw:
            undecoded, flags = decoder.getstate()  # The lowest flag is for a carriage return.
            starts.append((offset - len(undecoded) - flags % 2, before))
            while starts and starts[0][1] <= mark.characters:
                mark.offset, mark.characters_before = starts.popleft()
            raw = file.read(BLOCK_BYTES)
            whole = decoder.decode(raw, final=not raw)
            block = whole[max(first - before, 0) :]
            offset, before = offset + len(raw), before + len(whole)
            if block:
                yield checked(block, path, line)
                line += block.count("\n")


def checked(text: str, path: File, line: int, may_hold_nul: bool = False) -> str:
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


def estimate_characters(path: File) -> float:
    """From its first few megabytes."""
    with path.open("rb") as raw:
        stream = pyarrow.input_stream(raw, _compression(path))
        start = stream.read(TRIAL_BYTES if _compression(path) else 4 * BLOCK_BYTES)
        return len(start.decode(errors="ignore")) * size_of(path) / max(raw.tell(), 1)


def _compression(path: File) -> str | None:
    return COMPRESSIONS.get(Path(path.name).suffix.lower())
