"""Writing a model so that other programs can load it, prompt it and stop it."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config.files import RUN_FILE, STATE_FILE, drafted, remove
from data.checksums import OutputFolder
from model.build import ModelSpec
from model.config import LlamaConfig
from model.formats.adapter import BASE_FOLDER, AdapterSource, write_adapter
from model.formats.config_json import config_as_json, write_config
from model.formats.meta import MetaSource
from model.formats.source import ModelSource
from model.formats.tensors import share_out, write_tensors
from model.vocabulary import Vocabulary
from model.weights import shapes_of

Tensors = Iterable[tuple[str, Tensor]]


class ModelWriter:
    """A transformers model."""

    def __init__(
        self, config: LlamaConfig, vocabulary: Vocabulary, source: ModelSource | None
    ) -> None:
        self.config, self.vocabulary, self.shapes = config, vocabulary, shapes_of(config)
        self.sampling = source.sampling if source else {}

    def prepare(self, resuming: bool) -> None:
        """Write what all of a run's checkpoints share."""

    def shares(self, ranks: int) -> list[list[str]]:
        """The weights that `write` must be given on each of the first few ranks."""
        return share_out(self.shapes, ranks)

    def share_bytes(self, rank: int, ranks: int) -> int:
        own = self.shares(ranks)[rank : rank + 1]
        return sum(4 * self.shapes[name].numel() for names in own for name in names)

    def write(self, folder: OutputFolder, weights: Tensors, dtype: torch.dtype) -> None:
        if folder.rank == 0:
            self.write_tokenizer(folder.path)
            write_config(folder.path, self.config, dtype, self._token_ids())
            self._write_generation_config(folder.path)
        write_tensors(folder, self.shapes, weights, dtype)

    def _write_generation_config(self, folder: Path) -> None:
        if not self.config.reward:
            text = json.dumps(self.sampling | self._token_ids(), indent=2)
            (folder / "generation_config.json").write_text(text + "\n")

    def _token_ids(self) -> dict[str, Any]:
        tokenizer, stops = self.vocabulary.tokenizer, self.vocabulary.stop_ids
        return {
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": stops if len(stops) > 1 else stops[0],
            "pad_token_id": tokenizer.pad_token_id,
        }

    def write_tokenizer(self, folder: Path) -> None:
        tokenizer, stops = self.vocabulary.tokenizer, self.vocabulary.stop_ids
        if self.config.reward and tokenizer.pad_token_id in (None, *stops):
            # transformers reads the reward at the last token that is not padding, so a stop
            # token must not pass for padding.
            added = tokenizer.added_tokens_decoder.items()
            spare = (token.content for i, token in added if token.special and i not in stops)
            tokenizer.pad_token = next(spare, None)
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # tokenizers reports a full disk as a bare Exception.
            raise OSError(str(error)) from error


class AdapterWriter(ModelWriter):
    """A peft adapter, which names its base."""

    def __init__(self, spec: ModelSpec, vocabulary: Vocabulary, run: Path) -> None:
        super().__init__(spec.config, vocabulary, source := spec.source)
        assert source
        self.base = base = source.base if isinstance(source, AdapterSource) else source
        self.args, self.saved, stored = spec.lora, spec.saved, base.tensors()
        self.tokens, self.shapes = spec.token_ids, spec.shapes
        self.record = {"fingerprint": stored.fingerprint(), "checksum": stored.checksum()}
        self.record["quantize"] = "nf4" if base.quantized else "none"
        # Another run may prune its checkpoint; and peft needs a folder with the right rope in it.
        in_a_run = Path(base.name, STATE_FILE).exists() or Path(base.name, "..", RUN_FILE).exists()
        own_rope = (spec.config.rope_theta, spec.config.rope_scaling) != base.stored_rope
        keeps_it = in_a_run or own_rope or base.is_state_dict or isinstance(base, MetaSource)
        self.kept_at = run / BASE_FOLDER if keeps_it else None

    def prepare(self, resuming: bool) -> None:
        if not self.kept_at or (resuming and self.kept_at.exists()):
            return
        own = self.base.config
        config = replace(self.config, vocab_size=own.vocab_size, reward=own.reward)
        with drafted(self.kept_at) as draft:
            draft.mkdir()
            self.base.link_into(draft)
            write_config(draft, config, torch.float32, self._token_ids() | self.base.stored_as)
            self._write_generation_config(draft)
            remove(self.kept_at)  # Of a start that saved nothing.

    def shares(self, ranks: int) -> list[list[str]]:
        return [self.saved]  # peft reads one file.

    def write(self, folder: OutputFolder, weights: Tensors, dtype: torch.dtype) -> None:
        if folder.rank:
            return
        self.write_tokenizer(folder.path)
        self._write_generation_config(folder.path)
        config = config_as_json(self.config, dtype, self._token_ids())
        record = self.record | {"in_run": bool(self.kept_at), "config": config}
        tensors = ((name, tensor.to(dtype)) for name, tensor in weights)
        base = str(self.kept_at or self.base.name), None if self.kept_at else self.base.files.commit
        write_adapter(folder.path, tensors, self.args, self.config, base, self.tokens, record)
