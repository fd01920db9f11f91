"""What `evaluate` and `score` share: a model, and the examples to run it on."""

from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerFast

from config.arguments import RunArguments
from config.defaults import default_seq_len
from config.errors import UserError
from config.logs import log
from data.examples import Examples
from data.splits import Splits, find_corpora, load_examples
from data.summary import losses_to_length
from model.formats.source import ModelSource
from model.llama import Llama
from trainer.fitting import measuring_batch_size
from trainer.hardware import DTYPES, choose_precision
from trainer.loading import find_checkpoint, load_model, tokenizer_for_use
from trainer.migrations import held_out_rows
from trainer.ranks import Ranks, alone
from trainer.state import RunRecord
from trainer.workload import rows_to_hold_out


class Bench(NamedTuple):
    model: Llama
    examples: Examples
    micro_batch_size: int
    ranks: Ranks


def set_up(
    args: RunArguments, source: ModelSource, pairs: bool | None
) -> tuple[Bench, PreTrainedTokenizerFast]:
    train, named = find_corpora(args.data, pairs)
    if named and not train:  # With no training data, the limit can only mean the eval data.
        named = replace(named, max_records=args.data.max_examples)
    if not (corpus := named or train):
        raise UserError("--data.eval is missing: name the data to measure")
    chats, config = corpus.has_chats(), source.config
    tokenizer = tokenizer_for_use(args.data, source, train, chats)
    checkpoint = find_checkpoint(source.name)
    if not args.data.seq_len:
        trained_at = checkpoint.run.settings["data.seq_len"] if checkpoint else None
        args.data.seq_len = trained_at or default_seq_len(
            chats or config.reward, config.usable_context
        )
    config.check_length(args.data.seq_len, "--data.seq_len")

    examples = load_examples(corpus, tokenizer, args.data)
    if not named:
        examples = _held_out(examples, args, checkpoint.run if checkpoint else None)
    if "train.eval_examples" in args.given:
        examples = examples.spread(args.train.eval_examples)
    if not len(examples):
        raise UserError("--data.eval is missing, and --data.eval_fraction 0 holds nothing out")
    for note in losses_to_length(examples, "eval data"):
        log.warning("%s", note)

    ranks = alone()
    args.train.precision = choose_precision(args.train.precision, ranks.device)
    model = load_model(source, ranks.device, torch.float32)
    model.autocast_dtype = None if args.train.precision == "fp32" else DTYPES[args.train.precision]
    size = args.train.micro_batch_size or measuring_batch_size(examples.lengths, ranks.device.type)
    return Bench(model, examples, size, ranks), tokenizer


def _held_out(examples: Examples, args: RunArguments, run: RunRecord | None) -> Examples:
    """If these are the model's own training examples, the ones that it has never seen."""
    if run:
        own = Splits.holding_out(examples, held_out_rows(run, examples))
        if len(own.eval) and own.train.fingerprint() == run.data_fingerprint["train"]:
            return own.eval
    return Splits.holding_out(examples, rows_to_hold_out(examples, args, None)).eval
