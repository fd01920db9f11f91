"""The training and the evaluation examples of a command."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerFast

from config.arguments import DataArguments
from config.errors import UserError
from data.examples import Examples, Indices
from data.records.corpus import Corpus
from data.records.fields import IN_MESSAGE, USED
from data.records.invalid import bad_records, refuse_bad_records
from data.records.rows import Columns
from data.records.schemas import CHATS_OR_TEXT, PAIRS, RecordKind
from data.records.sources import Selection, Source, find_source, hint_at_streaming, short_names
from data.stream import Stream
from data.tokens.cache import tokenize

SAMPLE_TOKENS, MIXED_SIZES = 4096, 4096
MOST_SOURCES = 32  # With no weights, more than these are one: a shell has expanded a glob.


class Sizes(NamedTuple):
    """For planning: of each training example, or of a sample that is mixed as the steps are."""

    lengths: Indices
    scored: Indices
    documents: int  # In an example.
    examples: int  # In an epoch.
    group: int = 1  # Replies that are sampled for each.
    updates: int = 1  # Steps on each batch.
    frozen: int = 0  # Weights of a second model, which each rank holds whole.
    soft_targets: bool = False


class Member(NamedTuple):
    """A source's training examples, as a run remembers them."""

    name: str
    fingerprint: str
    examples: int


@dataclass(frozen=True)
class Splits:
    train: Examples  # Of a stream, a sample.
    eval: Examples  # May be empty.
    seq_len: int
    most_evaluated: int
    weights: list[float] | None = None
    stream: Stream | None = None
    shifts_windows: bool = False
    system: str = ""  # The prompt that all training chats share, for the saved template.

    @property
    def is_held_out(self) -> bool:
        return self.eval.table is self.train.table

    @cached_property
    def evaluated(self) -> Examples:
        return self.eval.spread(self.most_evaluated)

    @cached_property
    def train_sample(self) -> Examples:
        """A few fixed training examples, to be measured as the eval data is."""
        return self.train.spread(max(int(SAMPLE_TOKENS / self.train.lengths.mean()), 8))

    @cached_property
    def members(self) -> list[Member]:
        names, train, stream = [s.name for s in self.train.corpus.sources], self.train, self.stream
        if stream:
            return list(map(Member, names, stream.fingerprints(), stream.counts))
        counts = np.bincount(train.source_numbers, minlength=len(names)).tolist()
        return list(map(Member, names, train.source_fingerprints(), counts))

    @cached_property
    def fingerprint(self) -> str:
        """Of a stream, the sample's tokens stand for how all of it is read."""
        facts = self.train.fingerprint(), self.stream and self.stream.fingerprints()
        return xxhash.xxh3_128_hexdigest(repr(facts).encode()) if self.stream else facts[0]

    @property
    def shares(self) -> NDArray[np.float64]:
        """Each source's, of the examples that are trained on."""
        weights = np.array(self.weights or [member.examples for member in self.members], float)
        return weights / weights.sum()

    @property
    def sizes(self) -> Sizes:
        used, train = np.flatnonzero(self.shares), self.train
        if self.weights or (self.stream and not self.stream.is_counted):
            rows, sources = [], train.by_source()
            for own, share in ((sources[n], self.shares[n]) for n in used):
                count = math.ceil(share * MIXED_SIZES)
                rows += [np.resize(own.spread(count).rows, count), own.rows[[own.lengths.argmax()]]]
            train = replace(train, rows=np.concatenate(rows))
        examples = sum(self.members[number].examples for number in used)
        return Sizes(train.lengths, train.scored, train.corpus.kind.documents, examples)

    def overlap(self) -> int:
        """How many evaluation records are training records too."""
        return int(np.isin(self.eval.record_digests(), self.train.record_digests()).sum())


def named_parts(examples: Examples) -> dict[str, Examples]:
    """Each of several sources' examples, under its short name. One source has no name."""
    if not 1 < len(sources := examples.corpus.sources) <= MOST_SOURCES:
        return {"": examples}
    parts = zip(short_names(sources), examples.by_source(), strict=True)
    return {name: own for name, own in parts if len(own)}


def find_corpora(
    args: DataArguments, kind: RecordKind | None, scored: bool = False
) -> tuple[Corpus | None, Corpus | None]:
    """The training files and the evaluation files, where each is named.

    With no `kind`, each holds pairs if its first record is one. If replies will be `scored`, each
    example keeps its question.
    """
    columns = Columns.named_in(args)
    if args.split and not args.train:
        raise UserError("--data.split is for --data.train; for --data.eval use --data.eval_split")

    def corpus(names: list[str], selection: Selection, **more: Any) -> Corpus:
        sources = [find_source(name, selection) for name in names]
        more |= {"keeps_questions": scored, "skips_invalid": args.skip_invalid}
        found = Corpus(sources, columns, kind or CHATS_OR_TEXT, **more)
        return replace(found, kind=PAIRS) if not kind and found.starts_with_pair() else found

    train = evaluation = None
    if args.train:
        limit, mixed = args.max_examples, bool(args.weights)
        reading: Any = "start" if limit else "stream" if args.stream else "whole"
        selection = Selection("train", args.split, args.config, reading)
        train = corpus(
            args.train,
            selection,
            max_records=limit,
            is_mixture=mixed,
            is_stream=reading == "stream",
        )
        if reading == "whole":
            hint_at_streaming(train.files)
        if train.is_stream and not mixed and len(train.sources) > MOST_SOURCES:
            whole = Source(os.path.commonprefix(args.train) + "*", train.files)
            train = replace(train, sources=[whole])
    if names := args.eval or (args.eval_split and args.train):
        evaluation = corpus(
            names, Selection("eval", args.eval_split, args.config), for_training=False
        )
    return train, evaluation


def load_examples(
    corpus: Corpus, tokenizer: PreTrainedTokenizerFast, seq_len: int, special_tokens_in_text: bool
) -> Examples:
    table, tally = tokenize(corpus, tokenizer, seq_len, special_tokens_in_text)
    return check_examples(Examples(table, np.arange(len(table)), corpus, tally), seq_len)


def check_examples(examples: Examples, seq_len: int) -> Examples:
    corpus, bad = examples.corpus, examples.counts["invalid"]
    if bad and not (len(examples) or examples.counts["dropped"]):
        raise UserError(f"the data has nothing but {bad_records(bad, examples.tally.invalid)}")
    if not corpus.skips_invalid:
        refuse_bad_records(bad, examples.tally.invalid)
    if corpus.columns.default_system and corpus.for_training and not examples.tally.systems:
        raise UserError("--data.system has no effect, since the data has no chats")
    if examples.counts["dropped"] and not len(examples):
        raise UserError(
            f"{corpus.files[0]} has nothing left to score: no record fits --data.seq_len "
            f"{seq_len}. Its longest conversation needs {examples.counts['longest']}"
        )
    if not len(examples):
        raise UserError(f"{corpus.files[0]} is empty, or has nothing to score")
    used = {name.removeprefix(IN_MESSAGE) for kind, name in examples.tally.of() if kind == USED}
    for kind in ("system", "reasoning") if corpus.for_training else ():
        if (name := getattr(corpus.columns, kind)) and name not in used:
            raise UserError(f"--data.{kind}_field is {name!r}, but no chat has such a field")
    return examples
