"""Opening a model with its tokenizer: what training and the verbs share."""

from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerFast

from config.arguments import DataArguments, ModelArguments, RunArguments
from config.errors import UserError
from config.logs import log
from data.chat_template import end_of_turn, prepare_tokenizer
from data.corpus import Corpus
from data.tokenizer import check_extends, load_tokenizer
from model.config import LlamaConfig
from model.formats.adapter import ADAPTER_CONFIG, AdapterSource
from model.formats.meta import PARAMS, MetaSource
from model.formats.source import ModelSource
from model.llama import Llama
from model.weights import empty_model, fill
from trainer.checkpoint import STATE_FILE, Checkpoint, best_of
from trainer.store import readable_checkpoints


def find_checkpoint(name: str) -> Checkpoint | None:
    """The checkpoint that a name stands for: itself, or a run folder's best."""
    path = Path(name).expanduser()
    if (path / "config.json").is_file() or (path / ADAPTER_CONFIG).is_file():
        return Checkpoint.open(path) if (path / STATE_FILE).is_file() else None
    return best_of(readable_checkpoints(path)) if path.is_dir() else None


def open_source(args: ModelArguments) -> ModelSource:
    if not args.source:
        raise UserError(
            "--model.source is missing: name a run folder, a model folder or a hub model"
        )
    if checkpoint := find_checkpoint(args.source):
        checkpoint.verify([name for name in checkpoint.files if name.endswith(".safetensors")])
    return open_folder(str(checkpoint.path) if checkpoint else args.source, args)


def open_folder(name: str, args: ModelArguments) -> ModelSource:
    def has(file: str) -> bool:
        return Path(name, file).expanduser().is_file()

    if has(ADAPTER_CONFIG):
        return AdapterSource(name, args, lambda base: open_source(ModelArguments(source=base)))
    return (MetaSource if has(PARAMS) and not has("config.json") else ModelSource)(name, args)


def open_tokenizer(
    args: DataArguments, source: ModelSource | None, corpus: Corpus | None, chats: bool
) -> PreTrainedTokenizerFast:
    own = load_tokenizer(name) if source and (name := source.tokenizer_name) else None
    if args.tokenizer or not source:
        tokenizer = load_tokenizer(args.tokenizer or "bytes", corpus)
    elif own is None:
        raise UserError(f"--model.source {source.name} has no tokenizer; give --data.tokenizer")
    else:
        tokenizer = own
    if own is not None and own is not tokenizer:
        tokenizer = tokenizer if check_extends(tokenizer, own) else own
    prepare_tokenizer(tokenizer, args, chats)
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


def check_vocabulary(source: ModelSource, tokenizer: PreTrainedTokenizerFast) -> None:
    if (tokens := vocabulary_size(tokenizer)) > source.config.vocab_size:
        raise UserError(
            f"the tokenizer has {tokens:,} tokens, but {source.name} has only "
            f"{source.config.vocab_size:,}; check --data.tokenizer and --data.chat_template"
        )


def load_model(
    source: ModelSource,
    tokenizer: PreTrainedTokenizerFast,
    device: torch.device,
    dtype: torch.dtype,
) -> Llama:
    """A model for use, not for training."""
    check_vocabulary(source, tokenizer)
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
