"""A list of files as one stream of items that are small enough to tokenize."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import xxhash

from config.errors import UserError
from data.checksums import digests
from data.records.controls import refuse_ignored_controls
from data.records.fields import Mark, Row, read_rows
from data.records.messages import Conversation
from data.records.pairs import Replies, is_pair
from data.records.readers import is_running_text, read_blocks
from data.records.rows import Columns
from data.records.schemas import CHATS_OR_TEXT, RecordKind
from data.records.sources import Source

PIECE_CHARS = 2**13
MAX_CHAT_CHARS = 2**23  # A chat is tokenized whole, which takes 200 times its size.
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
    content: Piece | Conversation | Replies
    file: int
    where: str
    digest: int | None  # Of the record's content. A text file has no records, so none.
    characters: int
    marks: set[Mark]


@dataclass(frozen=True)
class Corpus:
    sources: list[Source]
    columns: Columns
    kind: RecordKind
    max_records: int | None = None
    for_training: bool = True

    @cached_property
    def files(self) -> list[Path]:
        return [file for source in self.sources for file in source.files]

    def items(self) -> Iterator[Item]:
        for index, file in enumerate(self.files):
            empty = True
            for item in _read(file, index, self):
                empty = False
                yield item
            if empty and len(self.files) == 1:
                raise UserError(f"{file} is empty")
            if empty and not is_running_text(file):
                raise UserError(f"{file} is empty; remove it, or leave it out")

    def has_chats(self) -> bool:
        """Going by each file's first record."""
        firsts = (item for file in self.files for item in islice(_read(file, 0, self), 1))
        return any(not isinstance(item.content, Piece) for item in firsts)

    def starts_with_pair(self) -> bool:
        pairs = read_rows(self.files[0], self.columns.ignored, lambda row, _: is_pair(row))
        return not (self.columns.shape or is_running_text(self.files[0])) and next(pairs, False)

    @cached_property
    def content_hash(self) -> str:
        settings = self.columns, self.kind.name, self.max_records, self.for_training
        parts = [sorted(f.glob("data-*.arrow")) if f.is_dir() else [f] for f in self.files]
        kinds = [
            (file.suffixes[-2:], len(own)) for file, own in zip(self.files, parts, strict=True)
        ]
        facts = settings, kinds, digests([path for own in parts for path in own])
        return xxhash.xxh3_128_hexdigest(repr(facts).encode())


def _read(file: Path, index: int, corpus: Corpus) -> Iterator[Item]:
    if is_running_text(file) and corpus.kind is not CHATS_OR_TEXT:
        raise UserError(f"{file} is running text, but the --task needs {corpus.kind.name}")
    if is_running_text(file):
        for piece in _pieces(read_blocks(file)):
            yield Item(piece, index, str(file), None, len(piece.text), set())
        return
    for items in read_rows(file, corpus.columns.ignored, partial(_items_of, corpus, index)):
        yield from items


def _items_of(corpus: Corpus, file: int, row: Row, where: str) -> Iterable[Item]:
    content = corpus.kind.read(row, corpus.columns)
    refuse_ignored_controls(row, not isinstance(content, str), corpus.for_training)
    spelled = content if isinstance(content, str) else _spell(content)
    digest, marks = xxhash.xxh3_64_intdigest(spelled.encode()), row.all_marks()
    if isinstance(content, str):
        return (Item(p, file, where, digest, len(p.text), marks) for p in _pieces([content]))
    if len(spelled) > MAX_CHAT_CHARS:
        raise UserError(f"it has {len(spelled):,} characters; a chat may have {MAX_CHAT_CHARS:,}")
    return [Item(content, file, where, digest, len(spelled), marks)]


def _spell(content: Conversation | Replies | list[str]) -> str:
    if isinstance(content, Replies):
        return "".join(map(_spell, content.sides))
    if isinstance(content, list):
        return "\0".join(content)
    parts = [content.messages, content.tools, content.trained]
    return json.dumps(parts, ensure_ascii=False, default=str)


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
