"""What a command trains, on what, and for how long. No weight is loaded to find out."""

from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerFast

from config.arguments import RunArguments
from config.defaults import default_seq_len, fill_from_data
from config.errors import UserError
from config.logs import log
from data.examples import Examples, Indices
from data.splits import Splits, choose_held_out, find_corpora, load_examples
from model.config import LlamaConfig
from model.formats.adapter import AdapterSource
from model.formats.source import ModelSource
from model.freezing import choose_frozen
from model.llama import Llama
from model.lora import add_adapters
from model.weights import EMBEDDING, HEAD, empty_model
from trainer.loading import NewTokens, fit_config, vocabulary_size
from trainer.migrations import held_out_rows
from trainer.starting import Origin
from trainer.state import RunRecord


@dataclass(frozen=True)
class Workload:
    tokenizer: PreTrainedTokenizerFast
    new_tokens: NewTokens
    chats: bool
    data: Splits
    held_out: Indices
    config: LlamaConfig
    steps: int

    @classmethod
    def read(cls, args: RunArguments, origin: Origin, earlier: RunRecord | None) -> "Workload":
        """Completes the arguments that depend on the data."""
        corpus, eval_corpus = find_corpora(args.data, pairs=args.task != "lm")
        assert corpus
        chats = corpus.has_chats() or bool(eval_corpus and eval_corpus.has_chats())
        args.data.seq_len = args.data.seq_len or default_seq_len(chats, origin.context)
        tokenizer, new_tokens = origin.tokenizer(corpus, chats)
        examples, held_out = load_examples(corpus, tokenizer, args.data), np.zeros(0, np.int64)
        if eval_corpus:
            data = Splits(examples, load_examples(eval_corpus, tokenizer, args.data))
        else:
            held_out = rows_to_hold_out(examples, args, earlier)
            data = Splits.holding_out(examples, held_out)
        data = replace(data, eval=data.eval.spread(args.train.eval_examples))
        config = fit_config(args, origin.source, vocabulary_size(tokenizer))
        steps = fill_from_data(args, len(data.train), config.dim)
        return cls(tokenizer, new_tokens, chats, data, held_out, config, steps)


def rows_to_hold_out(examples: Examples, args: RunArguments, earlier: RunRecord | None) -> Indices:
    if earlier and len(rows := held_out_rows(earlier, examples)) < len(examples):
        return rows[rows < len(examples)]
    rows = choose_held_out(examples, args.data.eval_fraction, args.train.eval_examples)
    if args.data.eval_fraction != 0 and not len(rows):
        raise UserError(
            f"{examples.corpus.files[0]} is too small to hold a part out; give --data.eval, "
            "--data.eval_fraction 0, or for text a shorter --data.seq_len"
        )
    return rows


@dataclass(frozen=True)
class Skeleton:
    """A model on the meta device, and which of its parameters the run changes."""

    model: Llama
    saved: list[str]  # Those that the model file holds.
    frozen: set[str]  # Those of them that the --freeze options choose.
    trained: set[str]  # Those that are trained at any step.

    @classmethod
    def build(
        cls, args: RunArguments, config: LlamaConfig, source: ModelSource | None, new: NewTokens
    ) -> "Skeleton":
        model, until = empty_model(config), args.freeze.until_step
        if args.lora.rank:
            had_them = isinstance(source, AdapterSource) and source.has_embeddings
            if new.unused and not (had_them or args.lora.train_embeddings):
                log.info("The embeddings are trained too, to learn %s", " ".join(new.unused))
            add_adapters(model, args.lora, args.lora.train_embeddings or any(new) or had_them)
        if config.reward and args.freeze.head and not (source and source.config.reward):
            raise UserError(
                "--freeze.head would keep a new reward head at zero, so nothing could learn"
            )
        saved = [name for name, p in model.named_parameters() if p.requires_grad]
        frozen = choose_frozen(model, args.freeze)
        if until and not frozen:
            raise UserError(
                "--freeze.until_step is given, but no other --freeze option freezes anything"
            )
        if new.added and not until and frozen & {EMBEDDING, HEAD}:
            raise UserError(
                "tokens are added, so the --freeze options must let embeddings and head train"
            )
        head = EMBEDDING if config.tie_embeddings else HEAD
        if new.unused and not until and not config.reward and head in frozen:
            raise UserError(
                f"the model has not learnt the chat template's {' '.join(new.unused)}, so the "
                "--freeze options must let its head train; or use --data.chat_template builtin"
            )
        return cls(model, saved, frozen, set(saved) - (set() if until else frozen))
