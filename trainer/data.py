"""A command's data: its tokenizer, its examples, and which of them are held out."""

import os
from dataclasses import replace

import numpy as np
from transformers import PreTrainedTokenizerFast

from config.arguments import RunArguments
from config.defaults import default_seq_len
from config.errors import UserError
from config.logs import log
from data.examples import Examples
from data.held_out import choose_held_out, choose_in_stream, keeping_earlier
from data.records.corpus import Corpus
from data.records.schemas import RecordKind
from data.splits import Splits, check_examples, find_corpora, load_examples
from data.stream import Stream, open_stream
from data.tokens.encoding import Encoder
from data.tokens.system_prompt import stays_text, without_system
from model.formats.source import ModelSource
from model.vocabulary import Vocabulary, open_vocabulary
from runs.folder import RunFolder
from runs.migrations import held_out_rows
from runs.sources import find_checkpoint
from runs.state import RunRecord, unpack_rows

HOLDING_OUT = ("data.eval_fraction", "train.eval_examples")


def load_data(
    args: RunArguments,
    kind: RecordKind | None,
    source: ModelSource | None,
    run: RunFolder | None = None,
    loaded: Splits | None = None,
) -> tuple[Vocabulary, Splits]:
    """A `run` under way keeps its tokenizer and its split, and data that it has `loaded`."""
    data, start = args.data, run and run.checkpoints.start
    corpus: Corpus | None
    if loaded:  # Its files may have changed since.
        corpus = loaded.train.corpus
        eval_corpus = None if loaded.is_held_out else loaded.eval.corpus
    else:
        corpus, eval_corpus = find_corpora(data, kind, bool(args.train.eval_metric))
    if not corpus:
        raise UserError("--data.train is missing: name a file, a folder or a hub data set")
    corpora = [corpus, *filter(None, [eval_corpus])]
    chats, text = any(map(Corpus.has_chats, corpora)), all(map(Corpus.has_only_text, corpora))
    seq_len = data.seq_len or default_seq_len(text, source.config.usable_context if source else 0)
    if start and start.run.settings["data.tokenizer"] == data.tokenizer:
        data = replace(data, tokenizer=None)  # It is in the checkpoint.
    elif os.path.isabs(name := data.tokenizer or "") and (checkpoint := find_checkpoint(name)):
        data = replace(data, tokenizer=str(checkpoint.path))  # A run folder, such as a teacher's.
    vocabulary = open_vocabulary(data, source, corpus, chats)
    if start:  # What had to be learnt was decided when the run began.
        own = without_system(vocabulary.tokenizer, start.run.system)
        vocabulary = replace(vocabulary, tokenizer=own, unused=())
    if loaded:
        return vocabulary, loaded
    earlier = run.earlier if run else None
    serves = not run or _may_save_system(run)
    splits = load_splits(args, corpus, eval_corpus, vocabulary.tokenizer, seq_len, earlier, serves)
    for member in splits.members:
        if not member.examples and (splits.weights or splits.stream):
            raise UserError(f"{member.name} gives no example to train on; leave it out")
    return vocabulary, splits


def load_splits(
    args: RunArguments,
    corpus: Corpus,
    eval_corpus: Corpus | None,
    tokenizer: PreTrainedTokenizerFast,
    seq_len: int,
    earlier: RunRecord | None,
    serves: bool = False,
) -> Splits:
    """If it `serves`, a system prompt that all training chats share becomes the default."""
    data, most, stream = args.data, args.train.eval_examples, None

    def load(corpus: Corpus) -> Examples:
        return load_examples(corpus, tokenizer, seq_len, data.special_tokens_in_text)

    if corpus.is_stream:
        encoder = Encoder(tokenizer, data.special_tokens_in_text)
        wanted, least = 0 if eval_corpus else most, earlier.sample if earlier else 0
        stream, examples = open_stream(corpus, encoder, seq_len, wanted, least)
        check_examples(examples, seq_len)
    else:
        examples = load(corpus)
    system = _shared_system(examples, stream, tokenizer) if serves else ""
    if eval_corpus:
        named = replace(eval_corpus.columns, default_system=data.system or system)
        evaluation = load(replace(eval_corpus, columns=named))
    elif stream:
        kept = _kept_in_stream(args, earlier)
        keys = choose_in_stream(stream, examples, data.eval_fraction, most, kept)
        stream, rows = stream.without(examples, keys), np.flatnonzero(examples.are_among(keys))
        examples, evaluation = examples.split_off(rows)
    else:
        rows = _held_out(examples, data.eval_fraction, most, earlier)
        examples, evaluation = examples.split_off(rows)
    how = data.weights, stream, data.shift_windows, system
    return Splits(examples, evaluation, seq_len, most, *how)


def _may_save_system(run: RunFolder) -> bool:
    """A run that began with no default system prompt gets none halfway."""
    if run.is_new_branch or not (earlier := run.earlier):
        return True
    return bool(earlier.system or earlier.settings["resume_from"])


def _shared_system(
    examples: Examples, stream: Stream | None, tokenizer: PreTrainedTokenizerFast
) -> str:
    system = examples.tally.shared_system
    if stream and not stream.is_counted and system != examples.corpus.columns.default_system:
        return ""  # Only the start of it has been seen.
    if not stays_text(tokenizer, system):
        log.warning("the system prompt spells a special token, so it is not made the default")
        return ""
    return system


def _kept_in_stream(args: RunArguments, earlier: RunRecord | None) -> np.ndarray:
    now = args.settings()
    if earlier and earlier.shards and all(earlier.settings[k] == now[k] for k in HOLDING_OUT):
        return unpack_rows(earlier.held_out or "")
    return np.zeros(0, np.int64)


def _held_out(
    examples: Examples, fraction: float | None, most: int, earlier: RunRecord | None
) -> np.ndarray:
    if not earlier or earlier.shards or earlier.settings["data.eval_fraction"] != fraction:
        return choose_held_out(examples, fraction, most)
    rows = held_out_rows(earlier, examples)
    same = examples.split_off(rows)[0].fingerprint() == earlier.data_fingerprint["train"]
    if same and (len(rows) or fraction == 0):
        return rows
    ends = np.cumsum([0, *earlier.sources.values()])
    by_source = {
        fingerprint: rows[(start <= rows) & (rows < end)] - start
        for fingerprint, start, end in zip(earlier.sources, ends, ends[1:], strict=False)
    }
    return keeping_earlier(examples, choose_held_out(examples, fraction, most), by_source)
