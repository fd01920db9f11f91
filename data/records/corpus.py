"""A list of files as one stream of items that are small enough to tokenize."""

import json
import re
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, islice, pairwise
from pathlib import Path

import xxhash

from config.errors import UserError
from data.checksums import digests
from data.files.remote import File
from data.files.stamps import parts_of, version_of
from data.files.text import Bookmark, read_blocks
from data.records.controls import refuse_ignored_controls
from data.records.fields import Mark, Row
from data.records.invalid import Invalid, read_rows
from data.records.messages import Conversation
from data.records.pairs import Replies, is_pair
from data.records.prompts import Question, question_in, read_lines
from data.records.readers import is_running_text
from data.records.rows import Columns, format_prompt
from data.records.schemas import CHATS_OR_TEXT, PROMPTS, RecordKind
from data.records.sources import Source
from data.records.token_ids import TokenIds

PIECE_CHARS, MOST_OPENED = 2**13, 16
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
    content: Piece | TokenIds | Conversation | Replies | Question | Invalid
    file: int
    where: str
    digest: int | None  # Of the record's content. A text file has no records, so none.
    characters: int
    marks: set[Mark]
    question: str = ""  # As JSON, where replies are to be scored.

    @property
    def system(self) -> str | None:
        """The system prompt of a chat, which may be empty."""
        chat = self.content.sides[0] if isinstance(self.content, Replies) else self.content
        if not isinstance(chat, Conversation | Question):
            return None
        return chat.messages[0]["content"] if chat.messages[0]["role"] == "system" else ""

    @property
    def is_text(self) -> bool:
        """All of it is trained, so it may be cut into windows."""
        content = self.content
        return (
            content.spans is None if isinstance(content, TokenIds) else isinstance(content, Piece)
        )


@dataclass(frozen=True)
class Corpus:
    sources: list[Source]
    columns: Columns
    kind: RecordKind
    max_records: int | None = None
    for_training: bool = True
    is_mixture: bool = False  # Then `max_records` is for each source.
    is_stream: bool = False
    keeps_questions: bool = False
    skips_invalid: bool = False

    @cached_property
    def files(self) -> list[File]:
        return [file for source in self.sources for file in source.files]

    @cached_property
    def file_numbers(self) -> list[range]:
        """Of each source."""
        ends = accumulate((len(source.files) for source in self.sources), initial=0)
        return [range(start, end) for start, end in pairwise(ends)]

    @property
    def parts(self) -> list[range]:
        """The files that a limit counts together."""
        return self.file_numbers if self.is_mixture else [range(len(self.files))]

    @property
    def is_read_in_part(self) -> bool:
        return self.is_stream or self.max_records is not None

    def items(self, files: range) -> Iterator[Item]:
        for index in files:
            empty, file = True, self.files[index]
            for item in self.read(index):
                empty = False
                yield item
            if empty and len(self.files) == 1:
                raise UserError(f"{file} is empty")
            if empty and not is_running_text(file):
                raise UserError(f"{file} is empty; remove it, or leave it out")

    def read(self, index: int, mark: Bookmark | None = None) -> Generator[Item]:
        file, mark = self.files[index], mark or Bookmark()
        if not is_running_text(file):
            how = self.columns.ignored, self.columns.table, partial(_items_of, self, index)
            for found in read_rows(file, *how, mark):
                if isinstance(found, Invalid):
                    yield Item(found, index, str(file), 0, 1, set())
                else:
                    yield from found
            return
        if self.kind is PROMPTS:
            for where, line in islice(read_lines(file), mark.records, None):
                mark.records, mark.characters = mark.records + 1, mark.characters + len(line) + 1
                yield from _items_of(
                    self, index, Row([(self.columns.prompt or "prompt", line)]), where
                )
            return
        if self.kind is not CHATS_OR_TEXT:
            raise UserError(f"{file} is running text, but the --task needs {self.kind.name}")
        for piece in _pieces(read_blocks(file, mark), mark.after):
            mark.characters, mark.after = mark.characters + len(piece.text), piece.text[-1:]
            mark.line += piece.text.count("\n")
            yield Item(piece, index, str(file), None, len(piece.text), set())

    @cached_property
    def openings(self) -> list[Item]:
        """Each file's first item; of a corpus that may be huge, only a few files'."""
        files: Iterable[int] = range(len(self.files))
        if self.is_read_in_part:
            firsts = (numbers[0] for numbers in self.file_numbers[:MOST_OPENED])
            near = (n for n, file in enumerate(self.files[:MOST_OPENED]) if isinstance(file, Path))
            files = sorted({*firsts, *near})
        sound = ((i for i in self.read(n) if not isinstance(i.content, Invalid)) for n in files)
        return [item for items in sound for item in islice(items, 1)]

    def has_chats(self) -> bool:
        return any(not isinstance(item.content, Piece | TokenIds) for item in self.openings)

    def has_only_text(self) -> bool:
        return all(item.is_text for item in self.openings)

    def starts_with_pair(self) -> bool:
        file, named = self.files[0], self.columns
        found = read_rows(file, named.ignored, named.table, lambda row, _: is_pair(row))
        pairs = (is_one for is_one in found if isinstance(is_one, bool))
        return not (named.shape or is_running_text(file)) and next(pairs, False)

    @cached_property
    def content_hash(self) -> str:
        """Local files are hashed, unless only a part of them is needed."""
        reading = self.columns, self.kind.name, self.for_training, self.keeps_questions
        settings = reading, self.max_records, self.parts
        parts = [[] if self.is_read_in_part else parts_of(file) for file in self.files]
        kinds = [
            (Path(file.name).suffixes[-2:], len(own) or version_of(file))
            for file, own in zip(self.files, parts, strict=True)
        ]
        facts = settings, kinds, digests([path for own in parts for path in own])
        return xxhash.xxh3_128_hexdigest(repr(facts).encode())


def _items_of(corpus: Corpus, file: int, row: Row, where: str) -> Iterable[Item]:
    content = corpus.kind.read(format_prompt(row, corpus.columns), corpus.columns)
    refuse_ignored_controls(row, not isinstance(content, str | Question), corpus.for_training)
    if isinstance(content, TokenIds):
        digest = xxhash.xxh3_64_intdigest(content.ids.tobytes())
        return [Item(content, file, where, digest, 4 * len(content.ids), row.all_marks())]
    spelled = content if isinstance(content, str) else _spell(content)
    digest, marks = xxhash.xxh3_64_intdigest(spelled.encode()), row.all_marks()
    if isinstance(content, str):
        return (Item(p, file, where, digest, len(p.text), marks) for p in _pieces([content]))
    if len(spelled) > MAX_CHAT_CHARS:
        raise UserError(f"it has {len(spelled):,} characters; a chat may have {MAX_CHAT_CHARS:,}")
    question = spelled if isinstance(content, Question) else ""
    is_bad = isinstance(content, Replies) and content.label is False  # So it is no answer.
    if corpus.keeps_questions and not is_bad and not isinstance(content, Question):
        question = question_in(content, row, corpus.columns).as_json()
    return [Item(content, file, where, digest, len(spelled), marks, question)]


def _spell(content: Conversation | Replies | Question | list[str]) -> str:
    if isinstance(content, Question):
        return content.as_json()
    if isinstance(content, Replies):
        return "".join(map(_spell, content.sides))
    if isinstance(content, list):
        return "\0".join(content)
    parts = [content.messages, content.tools, content.trained]
    return json.dumps(parts, ensure_ascii=False, default=str)


def _pieces(blocks: Iterable[str], after: str = "") -> Iterator[Piece]:
    """Cut a text where its tokens are the same as in the whole."""
    rest = ""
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
