"""A model with its tokenizer, in and out: what training and the verbs share."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from config.arguments import DataArguments, ModelArguments
from config.errors import UserError
from config.logs import log
from data.chat_template import end_of_turn, prepare_tokenizer
from data.corpus import Corpus
from data.tokenizer import check_extends, load_tokenizer
from model.config import LlamaConfig
from model.formats.config_json import write_config
from model.formats.source import ModelSource
from model.formats.tensors import write_tensors
from model.llama import Llama
from model.weights import empty_model, fill
from trainer.checkpoint import STATE_FILE, Checkpoint, best_of
from trainer.store import readable_checkpoints


def find_checkpoint(name: str) -> Checkpoint | None:
    """The checkpoint that a name stands for: itself, or a run folder's best."""
    path = Path(name).expanduser()
    if (path / STATE_FILE).is_file() and (path / "config.json").is_file():
        return Checkpoint.open(path)
    if path.is_dir() and not (path / "config.json").exists():
        return best_of(readable_checkpoints(path))
    return None


def open_source(args: ModelArguments) -> ModelSource:
    if not args.source:
        raise UserError(
            "--model.source is missing: name a run folder, a model folder or a hub model"
        )
    if checkpoint := find_checkpoint(args.source):
        checkpoint.verify([name for name in checkpoint.files if name.endswith(".safetensors")])
    return ModelSource(str(checkpoint.path) if checkpoint else args.source, args)


def open_tokenizer(
    args: DataArguments, source: ModelSource | None, corpus: Corpus | None, chats: bool
) -> PreTrainedTokenizerFast:
    own = load_tokenizer(source.name) if source and source.has_tokenizer else None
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


def fit_config(
    args: ModelArguments,
    source: ModelSource | None,
    tokenizer: PreTrainedTokenizerFast,
    seq_len: int,
) -> LlamaConfig:
    """The model to train: the source's, grown to hold the tokenizer and `seq_len`, or a new one."""
    tokens = vocabulary_size(tokenizer)
    if source is None:
        return LlamaConfig.from_arguments(args, tokens, seq_len)
    config = source.config
    if 0 < config.context < seq_len:
        log.warning(
            "--data.seq_len %d is beyond the %d positions that the source was trained for",
            *(seq_len, config.context),
        )
    return replace(
        config, vocab_size=max(tokens, config.vocab_size), context=max(seq_len, config.context)
    )


def load_model(
    source: ModelSource,
    tokenizer: PreTrainedTokenizerFast,
    device: torch.device,
    dtype: torch.dtype,
) -> Llama:
    """A model for use, not for training."""
    if (tokens := vocabulary_size(tokenizer)) > source.config.vocab_size:
        raise UserError(
            f"the tokenizer has {tokens:,} tokens, but {source.name} has only "
            f"{source.config.vocab_size:,}; check --data.tokenizer and --data.chat_template"
        )
    stored = source.tensors()
    return fill(empty_model(source.config), lambda name, _: stored(name), device, dtype).eval()


def stop_ids(
    tokenizer: PreTrainedTokenizerFast, source: ModelSource | None, chats: bool
) -> list[int]:
    """The tokens that end generation: the end of a turn, of a text, and the source's own."""
    end = end_of_turn(tokenizer) if chats else None
    ours = [tokenizer.get_vocab()[token] for token in (end, tokenizer.eos_token) if token]
    inherited = source.stop_ids if source and source.has_tokenizer else []
    return list(dict.fromkeys([*ours, *inherited]))


@dataclass(frozen=True)
class ModelWriter:
    """Writes a folder that transformers loads, with all that is needed to prompt and to stop it."""

    config: LlamaConfig
    tokenizer: PreTrainedTokenizerFast
    stop_ids: list[int]

    def write(
        self, folder: Path, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype
    ) -> None:
        token_ids = {
            "bos_token_id": self.tokenizer.bos_token_id,
            "eos_token_id": self.stop_ids if len(self.stop_ids) > 1 else self.stop_ids[0],
            "pad_token_id": self.tokenizer.pad_token_id,
        }
        write_config(folder, self.config, dtype, token_ids)
        try:
            self.tokenizer.save_pretrained(folder)
        except Exception as error:  # tokenizers reports a full disk as a bare Exception.
            raise OSError(str(error)) from error
        write_tensors(folder, weights, dtype)
