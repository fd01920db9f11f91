"""The training and the evaluation examples of a command."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerFast

from config.arguments import DataArguments
from config.errors import UserError
from data.examples import Examples, Indices
from data.records.corpus import Corpus
from data.records.fields import IN_MESSAGE, USED
from data.records.rows import Columns
from data.records.schemas import CHATS_OR_TEXT, PAIRS, RecordKind
from data.records.sources import Selection, find_source
from data.tokens.cache import tokenize

USUAL_FRACTION, SAMPLE_TOKENS = 0.05, 4096
OWN_SHARE = 8  # A source or a text file of so many records or windows gives at least one.


class Sizes(NamedTuple):
    """Of each training example, for planning."""

    lengths: Indices
    scored: Indices
    documents: int  # In an example.


@dataclass(frozen=True)
class Splits:
    train: Examples
    eval: Examples  # May be empty.
    seq_len: int
    most_evaluated: int

    @property
    def is_held_out(self) -> bool:
        return self.eval.dataset is self.train.dataset

    @cached_property
    def evaluated(self) -> Examples:
        return self.eval.spread(self.most_evaluated)

    @cached_property
    def train_sample(self) -> Examples:
        """A few fixed training examples, to be measured as the eval data is."""
        return self.train.spread(max(int(SAMPLE_TOKENS / self.train.lengths.mean()), 8))

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.train.lengths, self.train.scored, self.train.corpus.kind.documents)

    def overlap(self) -> int:
        """How many evaluation records are training records too."""
        return int(np.isin(self.eval.record_digests(), self.train.record_digests()).sum())


def find_corpora(
    args: DataArguments, kind: RecordKind | None
) -> tuple[Corpus | None, Corpus | None]:
    """The training files and the evaluation files, where each is named.

    With no `kind`, each holds pairs if its first record is one.
    """
    columns = Columns.named_in(args)
    if args.split and not args.train:
        raise UserError("--data.split is for --data.train; for --data.eval use --data.eval_split")

    def corpus(names: list[str], selection: Selection, limit: int | None) -> Corpus:
        sources = [find_source(name, selection) for name in names]
        found = Corpus(sources, columns, kind or CHATS_OR_TEXT, limit, selection.role == "train")
        return replace(found, kind=PAIRS) if not kind and found.starts_with_pair() else found

    train = evaluation = None
    if args.train:
        train = corpus(args.train, Selection("train", args.split, args.config), args.max_examples)
    if names := args.eval or (args.eval_split and args.train):
        evaluation = corpus(names, Selection("eval", args.eval_split, args.config), None)
    return train, evaluation


def load_examples(
    corpus: Corpus, tokenizer: PreTrainedTokenizerFast, seq_len: int, special_tokens_in_text: bool
) -> Examples:
    dataset, tally = tokenize(corpus, tokenizer, seq_len, special_tokens_in_text)
    examples = Examples(dataset, np.arange(len(dataset)), corpus, tally)
    if examples.counts["dropped"] and not len(examples):
        raise UserError(
            f"{corpus.files[0]} has nothing left to score: no record fits --data.seq_len "
            f"{seq_len}. Its longest conversation needs {examples.counts['longest']}"
        )
    if not len(examples):
        raise UserError(f"{corpus.files[0]} is empty")
    used = {name.removeprefix(IN_MESSAGE) for kind, name in examples.tally.of() if kind == USED}
    for kind in ("system", "reasoning") if corpus.for_training else ():
        if (name := getattr(corpus.columns, kind)) and name not in used:
            raise UserError(f"--data.{kind}_field is {name!r}, but no chat has such a field")
    return examples


def choose_held_out(examples: Examples, fraction: float | None, scored: int) -> Indices:
    """Rows for evaluation: each text file's tail, and whole records with all of their copies.

    With no `fraction`, no more are held out than will be `scored`.
    """
    share = USUAL_FRACTION if fraction is None else fraction
    unit_of, group, key = _units(examples, share)
    rank, size = _ranks(group, key)
    # The small groups give one share together, from their tails, and so rarely a whole one.
    small = size < OWN_SHARE
    order = np.argsort(np.argsort(((rank + 0.5) / size)[small], kind="stable"))
    rank[small], size[small] = order, len(order)
    least = np.where(small, small.all(), True) & (share > 0)
    chosen = np.flatnonzero(rank < np.clip(np.round(size * share), least, size - 1))
    if fraction is None:
        chosen = chosen[np.argsort((rank / size)[chosen], kind="stable")]
        counts = np.bincount(unit_of)[chosen]
        fitting = counts <= scored
        fitting &= np.cumsum(counts * fitting) <= scored
        chosen = chosen[fitting] if fitting.any() else chosen[:1]
    return examples.rows[np.isin(unit_of, chosen)]


def _units(examples: Examples, share: float) -> tuple[Indices, Indices, NDArray[np.uint64]]:
    """Each example's unit: a window, or a record and its copies. Each unit's group and key."""
    running, sources = examples.column("running_text"), examples.source_numbers
    record = np.cumsum(examples.column("opens_record"))
    # A record that is more than its source's share gives its tail, as a text file does.
    held = share * np.bincount(sources)[sources]
    long = np.bincount(record)[record] >= np.maximum(held, OWN_SHARE)
    texts = np.where(long, len(examples.corpus.files) + record, examples.column("file"))
    running = running | long
    windows, records = np.flatnonzero(running)[::-1], np.flatnonzero(~running)
    # Digests are hashes: a choice that is random, but the same for any seed or file order.
    digests = examples.column("digest")[records]
    digests, firsts, copies = np.unique(digests, return_index=True, return_inverse=True)
    unit_of = np.empty(len(examples), np.int64)
    unit_of[records], unit_of[windows] = copies, len(digests) + np.arange(len(windows))
    groups = -1 - sources[records[firsts]], texts[windows]
    keys = digests, np.arange(len(windows), dtype=np.uint64)
    return unit_of, np.concatenate(groups), np.concatenate(keys)


def _ranks(group: Indices, key: NDArray[np.uint64]) -> tuple[Indices, Indices]:
    """Each unit's place in its group, by key, and the size of that group."""
    _, number, sizes = np.unique(group, return_inverse=True, return_counts=True)
    place = np.argsort(np.lexsort((key, number)))
    return place - (np.cumsum(sizes) - sizes)[number], sizes[number]
