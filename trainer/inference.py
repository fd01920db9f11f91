"""A model outside its run, as the verbs need it: to generate with, or to measure on some data."""

from collections.abc import Callable
from dataclasses import replace

import torch
from transformers import PreTrainedTokenizerFast

from config.arguments import RunArguments, TrainArguments
from config.checks import check_data
from config.defaults import default_seq_len
from config.errors import UserError
from config.logs import log
from config.verbs import SamplingArguments
from data.examples import Examples
from data.records.corpus import Corpus
from data.records.schemas import RecordKind
from data.splits import find_corpora, load_examples
from data.statistics import lost_records
from model.formats.source import ModelSource
from model.generation.decoding import TokenSource
from model.generation.generator import Generator
from model.llama import Llama
from model.vocabulary import Vocabulary, served_vocabulary, trained_vocabulary
from model.weights import DTYPES, shapes_of
from parallel.ranks import alone
from parallel.runner import ModelRunner
from runs.checkpoint import Checkpoint
from runs.sources import find_checkpoint, open_source
from trainer.data import HOLDING_OUT, load_splits
from trainer.planning.hardware import Machine
from trainer.planning.layouts import measuring_batch_size


def open_generator(
    args: RunArguments, own: SamplingArguments, raw: bool = False
) -> tuple[Generator, Callable[..., TokenSource]]:
    """And a way to load its weights, so that a faulty prompt can be refused before that."""
    source = open_source(args.model)
    source.require_head(reward=False)
    vocabulary = trained_vocabulary(args.data, source, raw)
    own = replace(own, system=args.data.system) if own.system is None else own
    generator = Generator(source.config, vocabulary, own, args.data.special_tokens_in_text)

    def load(slots: int = 32) -> TokenSource:
        device, stops = alone().device, vocabulary.stop_ids
        model = _load(args, source, _dtype(args.train))
        return TokenSource(model, source.config.n_layers, device, stops, vocabulary.size, slots)

    return generator, load


def open_examples(
    args: RunArguments, source: ModelSource, kind: RecordKind | None, seq_len: int | None
) -> tuple[Examples, Vocabulary, int]:
    """The --data.eval, or else what is held out of the --data.train; and their length limit."""
    check_data(args)
    checkpoint = find_checkpoint(source.name)
    if checkpoint and checkpoint.run.shards and "data.stream" not in args.given:
        args = args.with_settings({"data.stream": True})
    data, config = args.data, source.config
    train, named = find_corpora(data, kind, bool(args.train.eval_metric))
    if named and not train:  # With no training data, the limit can only mean the eval data.
        named = replace(named, max_records=data.max_examples)
    if not (corpus := named or train):
        raise UserError("--data.eval is missing: name the data to measure")
    vocabulary = served_vocabulary(data, source, train, corpus.has_chats())
    seq_len = seq_len or (checkpoint.run.settings["data.seq_len"] if checkpoint else None)
    seq_len = seq_len or default_seq_len(
        corpus.has_only_text() and not config.reward, config.usable_context
    )
    config.check_length(seq_len, "--data.seq_len")

    if named:
        examples = load_examples(named, vocabulary.tokenizer, seq_len, data.special_tokens_in_text)
    else:
        examples = _held_out(args, corpus, vocabulary.tokenizer, seq_len, checkpoint)
    if "train.eval_examples" in args.given:
        examples = examples.spread(args.train.eval_examples)
    if not len(examples):
        raise UserError("--data.eval is missing, and nothing of --data.train is held out")
    for note in lost_records(examples, "eval data"):
        log.warning("%s", note)
    return examples, vocabulary, seq_len


def load_runner(args: RunArguments, source: ModelSource, examples: Examples) -> ModelRunner:
    ranks, dtype = alone(), _dtype(args.train)
    model = _load(args, source, torch.float32, None if dtype == torch.float32 else dtype)
    size = args.train.micro_batch_size or measuring_batch_size(examples.lengths, ranks.device.type)
    return ModelRunner(model, ranks, size)


def _load(
    args: RunArguments, source: ModelSource, dtype: torch.dtype, half: torch.dtype | None = None
) -> Llama:
    """A 4-bit model is faster unpacked, so it stays packed only if it is large or was asked to."""
    size = dtype.itemsize * sum(shape.numel() for shape in shapes_of(source.config).values())
    unpacked = not args.model.quantize and size < Machine.of(alone()).memory / 2
    return source.load(alone().device, dtype, half, unpacked)


def _dtype(args: TrainArguments) -> torch.dtype:
    return DTYPES[Machine.of(alone()).precision(args.precision)]


def _held_out(
    args: RunArguments,
    corpus: Corpus,
    tokenizer: PreTrainedTokenizerFast,
    seq_len: int,
    checkpoint: Checkpoint | None,
) -> Examples:
    """If these are the model's own training examples, the ones that it has never seen."""
    if run := checkpoint and checkpoint.run:
        own = args.with_settings({key: run.settings[key] for key in HOLDING_OUT})
        splits = load_splits(own, corpus, None, tokenizer, seq_len, run)
        if len(splits.eval) and splits.fingerprint == run.data_fingerprint["train"]:
            return splits.eval
        log.warning("the model's run held out none of this data, so may have trained on all of it")
    return load_splits(args, corpus, None, tokenizer, seq_len, None).eval
