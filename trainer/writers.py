"""Writing a model so that other programs can load it, prompt it and stop it."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from config.arguments import LoraArguments
from config.files import RUN_FILE
from model.config import LlamaConfig
from model.formats.adapter import BASE_FOLDER, AdapterSource, write_adapter
from model.formats.config_json import config_as_json, write_config
from model.formats.source import ModelSource
from model.formats.tensors import write_tensors
from model.weights import shapes_of
from trainer.checkpoint import STATE_FILE
from trainer.loading import stop_ids

Tensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class ModelWriter:
    """A transformers model."""

    config: LlamaConfig
    tokenizer: PreTrainedTokenizerFast
    stop_ids: list[int]
    sampling: dict[str, Any]

    @staticmethod
    def of(
        config: LlamaConfig,
        tokenizer: PreTrainedTokenizerFast,
        source: ModelSource | None,
        chats: bool,
    ) -> "ModelWriter":
        stops = stop_ids(tokenizer, source, chats)
        return ModelWriter(config, tokenizer, stops, source.sampling if source else {})

    def prepare(self, resuming: bool) -> None:
        """Write what all of a run's checkpoints share."""

    def write(self, folder: Path, weights: Tensors, dtype: torch.dtype) -> None:
        self.write_tokenizer(folder)
        write_config(folder, self.config, dtype, self._token_ids())
        self._write_generation_config(folder)
        write_tensors(folder, shapes_of(self.config), weights, dtype)

    def _write_generation_config(self, folder: Path) -> None:
        if not self.config.reward:
            text = json.dumps(self.sampling | self._token_ids(), indent=2)
            (folder / "generation_config.json").write_text(text + "\n")

    def _token_ids(self) -> dict[str, Any]:
        return {
            "bos_token_id": self.tokenizer.bos_token_id,
            "eos_token_id": self.stop_ids if len(self.stop_ids) > 1 else self.stop_ids[0],
            "pad_token_id": self.tokenizer.pad_token_id,
        }

    def write_tokenizer(self, folder: Path) -> None:
        if self.config.reward and self.tokenizer.pad_token_id in (None, *self.stop_ids):
            # transformers reads the reward at the last token that is not padding, so a stop
            # token must not pass for padding.
            added = self.tokenizer.added_tokens_decoder.items()
            spare = (t.content for index, t in added if t.special and index not in self.stop_ids)
            self.tokenizer.pad_token = next(spare, None)
        try:
            self.tokenizer.save_pretrained(folder)
        except Exception as error:  # tokenizers reports a full disk as a bare Exception.
            raise OSError(str(error)) from error


@dataclass(frozen=True)
class AdapterWriter(ModelWriter):
    """A peft adapter, which names its base."""

    args: LoraArguments
    base: ModelSource
    hashes: dict[str, str]
    kept_at: Path | None  # Where the run keeps the base, if it does.

    @classmethod
    def over(
        cls, source: ModelSource, whole: ModelWriter, args: LoraArguments, run: Path
    ) -> "AdapterWriter":
        base, config = source.base if isinstance(source, AdapterSource) else source, whole.config
        # Another run may prune its checkpoint; and peft needs a folder with the right rope in it.
        in_a_run = Path(base.name, STATE_FILE).exists() or Path(base.name, "..", RUN_FILE).exists()
        own_rope = (config.rope_theta, config.rope_scaling) != base.stored_rope
        kept_at = (
            run / BASE_FOLDER if in_a_run or own_rope or not base.is_transformers_folder else None
        )
        hashes = {
            "fingerprint": base.tensors().fingerprint(),
            "checksum": base.tensors().checksum(),
        }
        facts = args, base, hashes, kept_at
        return cls(config, whole.tokenizer, whole.stop_ids, whole.sampling, *facts)

    def prepare(self, resuming: bool) -> None:
        if not self.kept_at or (resuming and self.kept_at.exists()):
            return
        draft = self.kept_at.with_name(f".partial-{BASE_FOLDER}")
        draft.mkdir()
        self.base.link_into(draft)
        own = self.base.config
        config = replace(self.config, vocab_size=own.vocab_size, reward=own.reward)
        write_config(draft, config, torch.float32, self._token_ids())
        self._write_generation_config(draft)
        shutil.rmtree(self.kept_at, ignore_errors=True)  # Of a start that saved nothing.
        draft.rename(self.kept_at)

    def write(self, folder: Path, weights: Tensors, dtype: torch.dtype) -> None:
        self.write_tokenizer(folder)
        self._write_generation_config(folder)
        record = {
            **self.hashes,
            "in_run": bool(self.kept_at),
            "config": config_as_json(self.config, dtype, self._token_ids()),
        }
        tensors = ((name, tensor.to(dtype)) for name, tensor in weights)
        write_adapter(
            folder, tensors, self.args, self.config, str(self.kept_at or self.base.name), record
        )
