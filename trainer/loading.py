"""Opening a model with its tokenizer: what training and the verbs share."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerFast

from config.arguments import DataArguments, ModelArguments, RunArguments
from config.errors import UserError
from config.logs import log
from data.chat_template import end_of_turn, learnt_tokens, prepare_tokenizer, template_tokens
from data.corpus import Corpus
from data.tokenizer import check_extends, load_tokenizer
from model.config import LlamaConfig
from model.formats.adapter import ADAPTER_CONFIG, AdapterSource
from model.formats.meta import PARAMS, MetaSource
from model.formats.source import ModelFiles, ModelSource
from model.llama import Llama
from model.weights import empty_model, fill
from trainer.checkpoint import STATE_FILE, Checkpoint, best_of
from trainer.store import find_checkpoints


class NewTokens(NamedTuple):
    """Tokens whose rows the source has not learnt."""

    added: range = range(0)  # Its tokenizer lacks them, though it may have spare rows.
    unused: Collection[str] = ()  # The template's, where it was never trained on chats with them.


def find_checkpoint(name: str) -> Checkpoint | None:
    """The checkpoint that a name stands for: itself, or a run folder's best."""
    path = Path(name).expanduser()
    if (path / "config.json").is_file() or (path / ADAPTER_CONFIG).is_file():
        return Checkpoint.open(path) if (path / STATE_FILE).is_file() else None
    if not path.is_dir():
        return None
    found = find_checkpoints(path)
    for fault in found.damaged.values():
        log.warning("%s", fault)
    return best_of(found.own)


def open_source(args: ModelArguments) -> ModelSource:
    if not args.source:
        raise UserError(
            "--model.source is missing: name a run folder, a model folder or a hub model"
        )
    if checkpoint := find_checkpoint(args.source):
        checkpoint.verify([name for name in checkpoint.files if name.endswith(".safetensors")])
        log.info("Checkpoint: %s, of step %d", checkpoint.path.resolve(), checkpoint.state.step)
    return open_folder(str(checkpoint.path) if checkpoint else args.source, args)


def open_folder(name: str, args: ModelArguments) -> ModelSource:
    files = ModelFiles(name)
    # A model on the hub is not asked for more files than it takes to tell what it is.
    if (files.is_local or not files.find("config.json")) and files.find(ADAPTER_CONFIG):
        return AdapterSource(files, args, lambda base: open_source(ModelArguments(source=base)))
    is_meta = files.is_local and files.find(PARAMS) and not files.find("config.json")
    return (MetaSource if is_meta else ModelSource)(files, args)


def open_tokenizer(
    args: DataArguments, source: ModelSource | None, corpus: Corpus | None, chats: bool
) -> tuple[PreTrainedTokenizerFast, NewTokens]:
    own = load_tokenizer(name) if source and (name := source.tokenizer_name) else None
    if args.tokenizer or not source:
        tokenizer = load_tokenizer(args.tokenizer or "bytes", corpus)
    elif own is None:
        raise UserError(f"--model.source {source.name} has no tokenizer; give --data.tokenizer")
    else:
        tokenizer = own
    if own is not None and own is not tokenizer:
        tokenizer = tokenizer if check_extends(tokenizer, own) else own
    if not source:
        prepare_tokenizer(tokenizer, args, chats)
        return tokenizer, NewTokens()
    own = tokenizer if own is None else own
    known = min(vocabulary_size(own), source.config.vocab_size)
    learnt = learnt_tokens(own, source.stop_ids) if chats else set()
    prepare_tokenizer(tokenizer, args, chats)
    unused = sorted(template_tokens(tokenizer) - learnt) if chats else []
    return tokenizer, NewTokens(range(known, vocabulary_size(tokenizer)), unused)


def tokenizer_for_use(
    args: DataArguments, source: ModelSource, corpus: Corpus | None = None, chats: bool = False
) -> PreTrainedTokenizerFast:
    """For a model that is not about to be trained."""
    tokenizer, new = open_tokenizer(args, source, corpus, chats)
    if new.added:
        raise UserError(
            f"the tokenizer has {new.added.stop:,} tokens, but {source.name} has only "
            f"{new.added.start:,}; check --data.tokenizer and --data.chat_template"
        )
    return tokenizer


def vocabulary_size(tokenizer: PreTrainedTokenizerFast) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def fit_config(args: RunArguments, source: ModelSource | None, tokens: int) -> LlamaConfig:
    """The model to train: the source's, grown to hold `tokens` and `seq_len`, or a new one."""
    seq_len, reward = args.data.seq_len or 0, args.task == "reward"
    if source is None:
        return replace(LlamaConfig.from_arguments(args.model, tokens, seq_len), reward=reward)
    config = source.config
    if not reward:
        require_head(source, reward=False)
    config.check_length(seq_len, "--data.seq_len")
    if 0 < config.context < seq_len and not args.model.rope_theta:
        log.warning(
            "--data.seq_len %d is beyond the model's context of %d; "
            "--model.rope_factor or a larger --model.rope_theta makes that easier to learn",
            *(seq_len, config.context),
        )
    tokens, context = max(tokens, config.vocab_size), max(seq_len, config.context)
    return replace(config, vocab_size=tokens, context=context, reward=reward)


def require_head(source: ModelSource, reward: bool) -> None:
    if source.config.reward != reward:
        kind = "a language model; train one with --task reward" if reward else "a reward model"
        raise UserError(f"--model.source {source.name} is {kind}")


def load_model(source: ModelSource, device: torch.device, dtype: torch.dtype) -> Llama:
    """A model for use, not for training."""
    stored = source.tensors()
    return fill(empty_model(source.config), lambda name, _: stored(name), device, dtype).eval()


def stop_ids(
    tokenizer: PreTrainedTokenizerFast, source: ModelSource | None, chats: bool
) -> list[int]:
    """The tokens that end generation: the end of a turn, of a text, and the source's own."""
    end = end_of_turn(tokenizer) if chats else None
    ours = [tokenizer.get_vocab()[token] for token in (end, tokenizer.eos_token) if token]
    inherited = source.stop_ids if source and source.tokenizer_name else []
    return list(dict.fromkeys([*ours, *inherited]))
