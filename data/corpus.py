"""A list of files as one stream of items that are small enough to tokenize."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import xxhash

from config.errors import UserError
from data.messages import Conversation
from data.readers import is_running_text, read_blocks, read_records
from data.schemas import Fields, read_record

PIECE_CHARS = 2**13
# No tokenizer in use joins a word to the white space after it. Before a space is safest.
SAFE_CUTS = [re.compile(rf".*[^\W_](?={after})", re.DOTALL) for after in (r" \S", r"\s")]


@dataclass
class Piece:
    """Part of a text."""

    text: str
    after: str  # The character before it; empty at the start of the text.
    last: bool


@dataclass
class Item:
    content: Piece | Conversation
    file: int
    where: str
    digest: int | None  # Of the record's content. A text file has no records, so none.
    characters: int


@dataclass(frozen=True)
class Corpus:
    files: list[Path]
    fields: Fields
    max_records: int | None = None

    def items(self) -> Iterator[Item]:
        for index, file in enumerate(self.files):
            empty = True
            for item in _read(file, index, self.fields):
                empty = False
                yield item
            if empty and len(self.files) == 1:
                raise UserError(f"{file} is empty")
            if empty and not is_running_text(file):
                raise UserError(f"{file} is empty; remove it, or leave it out")

    def has_chats(self) -> bool:
        """Going by each file's first record."""
        firsts = (item for file in self.files for item in islice(_read(file, 0, self.fields), 1))
        return any(isinstance(item.content, Conversation) for item in firsts)

    def content_hash(self) -> str:
        digest = xxhash.xxh3_128(repr((self.fields, self.max_records)).encode())
        for source in self.files:
            digest.update("".join(source.suffixes[-2:]).encode())
            for path in sorted(source.glob("data-*.arrow")) if source.is_dir() else [source]:
                digest.update(f"{path.stat().st_size} bytes".encode())
                with path.open("rb") as file:
                    while block := file.read(2**22):
                        digest.update(block)
        return digest.hexdigest()


def _read(file: Path, index: int, fields: Fields) -> Iterator[Item]:
    if is_running_text(file):
        for piece in _pieces(read_blocks(file)):
            yield Item(piece, index, str(file), None, len(piece.text))
        return
    for record in read_records(file):
        if (content := read_record(record, fields)) is None:
            continue
        spelled = content if isinstance(content, str) else _spell(content)
        try:
            digest = xxhash.xxh3_64_intdigest(spelled.encode())
        except UnicodeEncodeError as error:
            half = ascii(spelled[error.start])
            raise UserError(f"{record.where} has {half}, which is half a character") from error
        if isinstance(content, Conversation):
            yield Item(content, index, record.where, digest, len(spelled))
        else:
            yield from (
                Item(p, index, record.where, digest, len(p.text)) for p in _pieces([content])
            )


def _spell(conversation: Conversation) -> str:
    parts = [str(value) for message in conversation.messages for value in message.values()]
    return "\0".join([*parts, str(conversation.tools), str(conversation.trained)])


def _pieces(blocks: Iterable[str]) -> Iterator[Piece]:
    """Cut a text where its tokens are the same as in the whole."""
    rest = after = ""
    for block in blocks:
        text, start = rest + block, 0
        while len(text) - start > PIECE_CHARS:
            cuts = (cut.match(text, start, start + PIECE_CHARS) for cut in SAFE_CUTS)
            end = next((found.end() for found in cuts if found), start + PIECE_CHARS)
            yield Piece(text[start:end], after, last=False)
            after, start = text[end - 1], end
        rest = text[start:]
    if after or rest.strip():
        yield Piece(rest, after, last=True)
