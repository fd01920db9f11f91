"""The training and the evaluation examples of a command."""

from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerFast

from config.arguments import DataArguments
from config.errors import UserError
from data.cache import tokenize
from data.corpus import Corpus
from data.examples import Examples
from data.schemas import Fields
from data.sources import Selection, find_files


@dataclass(frozen=True)
class Splits:
    train: Examples
    eval: Examples  # May be empty.

    def overlap(self) -> int:
        """How many evaluation records are training records too."""
        return int(np.isin(self.eval.record_digests(), self.train.record_digests()).sum())


def find_corpora(
    args: DataArguments, pairs: bool | None = False
) -> tuple[Corpus | None, Corpus | None]:
    """The training files and the evaluation files, where each is named.

    With `pairs` None, each holds pairs if its first record is one.
    """
    fields = Fields(args.text_field, args.messages_field, args.prompt_field, args.response_field)
    if sum(map(bool, (fields.text, fields.messages, fields.prompt or fields.response))) > 1:
        raise UserError(
            "give only one of --data.text_field, --data.messages_field, "
            "and --data.prompt_field with --data.response_field"
        )
    if args.split and not args.train:
        raise UserError("--data.split is for --data.train; for --data.eval use --data.eval_split")

    def corpus(sources: list[str], selection: Selection, limit: int | None) -> Corpus:
        found = Corpus(find_files(sources, selection), fields, limit)
        return replace(found, pairs=found.starts_with_pair() if pairs is None else pairs)

    train = evaluation = None
    if args.train:
        train = corpus(args.train, Selection("train", args.split, args.config), args.max_examples)
    if sources := args.eval or (args.eval_split and args.train):
        evaluation = corpus(sources, Selection("eval", args.eval_split, args.config), None)
    return train, evaluation


def load_examples(
    corpus: Corpus, tokenizer: PreTrainedTokenizerFast, args: DataArguments
) -> Examples:
    assert args.seq_len
    examples = tokenize(corpus, tokenizer, args.seq_len, args.special_tokens_in_text)
    if examples.counts["dropped"] and not len(examples):
        raise UserError(
            f"{corpus.files[0]} has nothing left to score: no record fits --data.seq_len "
            f"{args.seq_len}. Its longest conversation needs {examples.counts['longest']}"
        )
    if not len(examples):
        raise UserError(f"{corpus.files[0]} is empty")
    return examples


def load_splits(
    train: Corpus,
    evaluation: Corpus | None,
    tokenizer: PreTrainedTokenizerFast,
    args: DataArguments,
) -> Splits:
    examples = load_examples(train, tokenizer, args)
    if evaluation:
        return Splits(examples, load_examples(evaluation, tokenizer, args))
    return hold_out(examples, args.eval_fraction)


def hold_out(examples: Examples, fraction: float, insist: bool = True) -> Splits:
    """Hold out the tail of running text, and whole records, each with all of its copies."""
    running, digests = examples.column("running_text"), examples.column("digest")
    windows, records = np.flatnonzero(running), np.unique(digests[~running])

    def share(count: int) -> int:
        return min(max(round(count * fraction), 1), count - 1) if fraction and count else 0

    # Digests are sorted hashes: a choice that is random, but the same for any seed or file order.
    held = ~running & np.isin(digests, records[: share(len(records))])
    held[windows[len(windows) - share(len(windows)) :]] = True
    if insist and fraction and not held.any():
        raise UserError(
            f"{examples.files[0]} is too small to hold a part out; give --data.eval, "
            "--data.eval_fraction 0, or for text a shorter --data.seq_len"
        )
    return Splits(examples.select(~held), examples.select(held))
