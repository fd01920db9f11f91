"""What a user should know about the data before it is trained on."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerFast

from data.examples import Examples
from data.files.remote import File
from data.files.workbook import HIDDEN_ROW, ONLY_SHEET
from data.order.steps import Order
from data.records.fields import IGNORED, NOTED, USED, Note
from data.records.invalid import bad_records
from data.records.readers import WORKBOOK, format_of
from data.records.schemas import PROMPTS
from data.records.sources import EVAL_SPLITS, SPARE_WORKBOOK, Source, short_names, split_of
from data.splits import MOST_SOURCES, Splits
from data.tokens.tokenizer import is_byte_level

MOST_NAMES = 20


def describe(examples: Examples) -> str:
    tokens, scored = examples.lengths.sum(), examples.scored.sum()
    of_them = "all in prompts" if examples.corpus.kind is PROMPTS else f"{scored:,} of them scored"
    return f"{len(examples):,} examples, {tokens:,} tokens, {of_them}"


def describe_training(splits: Splits) -> str:
    if not (stream := splits.stream):
        return describe(splits.train)
    about, sources = "" if stream.is_counted else "about ", splits.train.by_source()
    tokens = sum(n * own.lengths.mean() for n, own in zip(stream.counts, sources, strict=True))
    return (
        f"{about}{sum(stream.counts):,} examples, {about}{tokens:,.0f} tokens, "
        f"streamed from {len(stream.shards):,} shards of {sum(stream.sizes) / 1e6:,.1f} MB in all"
    )


def describe_mixture(order: Order, steps: int) -> str:
    """Each of several sources' shares, and how often it is read by the end of so many `steps`."""
    data = order.data
    if not 1 < len(sources := data.train.corpus.sources) <= MOST_SOURCES:
        return ""
    tokens = data.shares * [own.lengths.mean() if len(own) else 0 for own in data.train.by_source()]
    facts = short_names(sources), data.shares, tokens / tokens.sum(), order.passes(steps)
    return "\n".join(
        f"{name} has {share:.1%} of the examples and {of_tokens:.1%} of the tokens, "
        f"and is read {passes:.3g} times"
        for name, share, of_tokens, passes in zip(*facts, strict=True)
    )


def account(splits: Splits, whole: bool = False) -> list[str]:
    """For each source its files, its examples and its fields. Only a `whole` one cuts no list."""
    train, evaluation = splits.train, splits.eval

    def counted(examples: Examples) -> np.ndarray:
        return np.bincount(examples.source_numbers, minlength=len(examples.corpus.sources))

    held = counted(evaluation) if splits.is_held_out else 0 * counted(train)
    shares = [f"{a:,} trained, {b:,} held out" for a, b in zip(counted(train), held, strict=True)]
    if splits.stream:
        shares = [f"in a sample from the starts of its shards: {share}" for share in shares]
    lines = list(_sources("Source", train, shares, whole))
    if not splits.is_held_out:
        shares = [f"{count:,} for evaluation" for count in counted(evaluation)]
        lines += _sources("Eval source", evaluation, shares, whole)
    return [_printable(line) for line in lines]


def thinks(examples: Examples) -> bool:
    """False if every record is trained after an empty think block."""
    plain = examples.tally.of().get((NOTED, Note.EMPTY_THOUGHT))
    return not plain or plain.records < examples.counts["records"]


def lost_records(examples: Examples, name: str) -> list[str]:
    counts, notes = examples.counts, []
    if counts["invalid"]:
        lines = bad_records(counts["invalid"], examples.tally.invalid).split("\n")
        notes.append(f"{name}: skipped " + "\n".join(map(_printable, lines)))
    if counts["cut"] or counts["dropped"]:
        notes.append(
            f"{name}: of {counts['records']:,} records, {counts['cut']:,} are cut at the "
            f"length limit and {counts['dropped']:,} are dropped. "
            f"--data.seq_len {counts['longest']} would keep them all whole"
        )
    return notes


def cautions(splits: Splits) -> list[str]:
    train = splits.train
    notes, marks = lost_records(train, "training data"), train.tally.of()
    if not splits.is_held_out:
        notes += lost_records(splits.eval, "eval data")
    if overlap := splits.overlap():
        notes.append(
            f"overlap: {overlap:,} of the {len(splits.eval.record_digests()):,} eval records are "
            "in the training data too, so the eval loss will look better than it is"
        )
    files = train.corpus.files
    tests = [file for file in files if split_of(Path(file.name)) in EVAL_SPLITS]
    if 0 < len(tests) < len(files):
        notes.append(f"{tests[0]} is named as eval data, but --data.train names it, so is trained")
    left_out = (entry for source in train.corpus.sources for entry in source.left_out.items())
    for book in islice((file for file, why in left_out if why == SPARE_WORKBOOK), 1):
        notes.append(f"{book} lies beside other data and is left out; name it to train on it")
    if divided := train.counts["divided"]:
        notes.append(
            f"the chat template rewrites earlier turns, so {divided:,} conversations are trained "
            "as several examples, each reply after the prompt that generation builds for it"
        )
    if (NOTED, Note.SPELLED_IN_TEXT) in marks:
        notes.append(
            "the text spells special tokens, which are read as plain text; "
            "if they are meant as tokens, add --data.special_tokens_in_text"
        )
    if (IGNORED, "reply") in marks and (USED, "answer") in marks:
        notes.append("answer is trained, and reply is not; --data.response_field chooses")
    notes += _about_sheets(splits)
    if splits.shifts_windows and not train.column("running_text").any():
        notes.append("--data.shift_windows has no effect, since --data.train has no text file")
    seen = {name for _, field in marks for name in (field, field.rpartition("[].")[2])}
    for name in (name for name in train.corpus.columns.ignored if name not in seen):
        notes.append(f"--data.ignore_fields has {name}, but no training record has such a field")
    return notes


def _about_sheets(splits: Splits) -> Iterator[str]:
    both = splits.train, splits.eval
    if hidden := splits.train.tally.of().get((NOTED, HIDDEN_ROW)):
        yield f"{hidden.records:,} hidden or filtered rows are read too; if unwanted, delete them"
    if name := splits.train.corpus.columns.sheet:
        has_it = (
            format_of(file) == WORKBOOK and (NOTED, ONLY_SHEET) not in examples.tally.of([number])
            for examples in both
            for number, file in enumerate(examples.corpus.files)
        )
        if not any(has_it):
            yield f"--data.sheet has no effect, since the data has no sheet {name!r}"


def _sources(title: str, examples: Examples, shares: list[str], whole: bool) -> Iterator[str]:
    def listed(names: list[str]) -> str:
        more = 0 if whole else max(len(names) - MOST_NAMES, 0)
        return ", ".join(names[: len(names) - more]) + f", and {more:,} more" * bool(more)

    sources, first = examples.corpus.sources, 0
    for source, share in list(zip(sources, shares, strict=True))[: None if whole else MOST_SOURCES]:
        marks = examples.tally.of(range(first, first := first + len(source.files)))
        fields: dict[str, list[str]] = {USED: [], IGNORED: [], NOTED: []}
        for (kind, name), seen in marks.items():
            fields[kind].append(f"{name or '(no name)'} ({seen.records:,})")
        left_out = [f"{_name_in(source, file)} ({why})" for file, why in source.left_out.items()]
        rows = {
            "files read": listed([_name_in(source, file) for file in source.files]),
            "left out": listed(left_out),
            "examples": share,
            "fields used": listed(fields[USED]),
            "ignored": listed(fields[IGNORED]),
        }
        yield f"{title} {source.name}"
        yield from (f"  {name:12}{text}" for name, text in rows.items() if text)
        for (kind, note), seen in marks.items():
            if kind == NOTED:
                yield f"  {'noted':12}{seen.records:,} with {note}"
    if not whole and len(sources) > MOST_SOURCES:
        yield f"And {len(sources) - MOST_SOURCES:,} more sources, which the inspect verb lists"


def _name_in(source: Source, file: File) -> str:
    if not isinstance(file, Path):
        return file.name
    inside = os.path.isdir(source.name) and file.is_relative_to(source.name)
    return str(file.relative_to(source.name)) if inside and file != Path(source.name) else file.name


def _printable(line: str) -> str:
    """Names come from the data, which must not drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


@lru_cache(maxsize=1)
def scored_bytes(examples: Examples, tokenizer: PreTrainedTokenizerFast) -> int:
    """The text that the scored tokens stand for, by which losses under two tokenizers compare."""
    counts: Counter[int] = Counter()
    for example in examples.take():
        for start, end in zip(example.spans[::2], example.spans[1::2], strict=True):
            counts.update(example.ids[start:end].tolist())
    added, byte_level = tokenizer.added_tokens_decoder, is_byte_level(tokenizer)

    def size(index: int) -> int:
        if index in added:
            return 0 if added[index].special else len(added[index].content.encode())
        token = tokenizer.backend_tokenizer.id_to_token(index)
        if byte_level:
            return len(token)
        return 1 if re.fullmatch(r"<0x..>", token) else len(token.replace("▁", " ").encode())

    return sum(count * size(index) for index, count in counts.items())
