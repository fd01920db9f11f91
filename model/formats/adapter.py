"""A peft LoRA adapter as a model: its base, with the adapter laid over it."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

from config.arguments import LoraArguments, ModelArguments
from config.errors import UserError
from model.config import LlamaConfig
from model.formats.config_json import read_config
from model.formats.source import ModelFiles, ModelSource
from model.formats.tensors import StoredTensors
from model.lora import LINEAR_LAYERS, lora_targets, peft_config
from model.quantizing import FourBit
from model.weights import EMBEDDING, HEAD, TOKEN_ROWS, LowRank, Stored, is_block_matrix, shapes_of

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_FILE, BASE_FOLDER = "base.json", "base"
PREFIX, PEFT_ROWS = "base_model.model.", "token_adapter.trainable_tokens_delta"
EMBEDDING_ROWS, HEAD_ROWS = (name.replace("weight", TOKEN_ROWS) for name in (EMBEDDING, HEAD))
# Variants that a plain merge would get wrong.
PER_LAYER = ("rank_pattern", "alpha_pattern", "layer_replication")
VARIANTS = ("use_dora", "use_rslora", "alora_invocation_tokens", *PER_LAYER)


@dataclass(frozen=True)
class Adapted:
    base: Stored
    adapter: StoredTensors
    scale: float
    tokens: dict[str, list[int]]  # For a table, the tokens whose rows the adapter holds.
    vocab_size: int
    merges: tuple[bool, bool] = True, True  # Into the blocks' matrices, and into the tables.

    def __contains__(self, name: str) -> bool:
        return _key(name) in self.adapter or name in self.base

    def __call__(self, name: str) -> Tensor:
        if _key(name) in self.adapter:
            return self.adapter(_key(name))
        base = self.base(name)
        if self.merges[0] and (update := self.update(name)):
            return base.float().addmm(update.up, update.down)
        if name in (EMBEDDING, HEAD) and len(base) < self.vocab_size:
            base = pad(base, (0, 0, 0, self.vocab_size - len(base)))
        if self.merges[1] and name in self.tokens:
            base = base.to(torch.float32, copy=True)
            base[self.tokens[name]] = self(name.replace("weight", TOKEN_ROWS)).float()
        return base

    def update(self, name: str) -> LowRank | None:
        a, b = (_key(name).replace(".weight", f".lora_{half}.weight") for half in "AB")
        if not is_block_matrix(name) or a not in self.adapter:
            return None
        return LowRank(self.adapter(a).float(), self.adapter(b).float() * self.scale)

    def fingerprint(self) -> str:
        return self.base.fingerprint() + self.adapter.fingerprint()

    def checksum(self) -> str:
        return self.base.checksum() + self.adapter.checksum()


class AdapterSource(ModelSource):
    def __init__(
        self,
        files: ModelFiles,
        args: ModelArguments,
        open_base: Callable[[ModelArguments], ModelSource],
    ) -> None:
        self._open_base = open_base
        super().__init__(files, args)

    @property
    def stop_ids(self) -> list[int]:
        return super().stop_ids or self.base.stop_ids

    @property
    def sampling(self) -> dict[str, Any]:
        return super().sampling or self.base.sampling

    @property
    def tokenizer_name(self) -> str | None:
        return super().tokenizer_name or self.base.tokenizer_name

    @property
    def has_embeddings(self) -> bool:
        return _key(EMBEDDING) in self._adapter()

    @property
    def stored_as(self) -> dict[str, Any]:
        return self.base.stored_as

    @property
    def belongs_in_four_bits(self) -> bool:
        """Of an adapter that was trained elsewhere, only the user can tell."""
        return self.files.json(BASE_FILE).get("quantize") != "none"

    @property
    def tokens(self) -> dict[str, list[int]]:
        """For the embeddings and the head, the tokens whose rows it holds."""
        listed = self._peft.get("trainable_token_indices") or {}
        by_module = listed if isinstance(listed, dict) else {"embed_tokens": listed}
        return {
            name: ids
            for module, ids in by_module.items()
            for name in (EMBEDDING, HEAD)
            if name.endswith(f"{module}.weight")
        }

    def four_bit(self) -> FourBit:
        return replace(self.base.four_bit(), update=lambda name: self._adapted.update(name))

    def tensors(self) -> Adapted:
        """With the adapter merged into the base as training saw it."""
        return self._adapted

    @cached_property
    def _adapted(self) -> Adapted:
        base, adapter = self.base.tensors(), self._adapter()
        recorded = self.files.json(BASE_FILE)
        if "fingerprint" in recorded and recorded["fingerprint"] != base.fingerprint():
            raise UserError(
                f"the adapter {self.name} was trained on another base than {self.base.name}; "
                "give its own with --model.base"
            )
        if "checksum" in recorded and recorded["checksum"] != base.checksum():
            raise UserError(
                f"{self.base.name}, the base of the adapter {self.name}, is damaged or was "
                "changed: it fails its checksum. Give a sound copy with --model.base"
            )
        shapes = {name: tuple(shape) for name, shape in shapes_of(self.config).items()}
        shapes.setdefault(HEAD, shapes[EMBEDDING])
        for name in [n for n in shapes if n.removesuffix(".weight").endswith(LINEAR_LAYERS)]:
            (rows, columns), rank = shapes[name], self._peft["r"]
            shapes[name.replace(".weight", ".lora_A.weight")] = rank, columns
            shapes[name.replace(".weight", ".lora_B.weight")] = rows, rank
        for name, ids in self.tokens.items():
            shapes[name.replace("weight", TOKEN_ROWS)] = len(ids), self.config.dim
        expected = {_key(name): shape for name, shape in shapes.items()}
        expected.setdefault(_key(HEAD_ROWS), expected.get(_key(EMBEDDING_ROWS), ()))
        for key, shape in adapter.shapes.items():
            if expected.get(key) != shape:
                raise UserError(
                    f"the adapter {self.name} holds {key} of shape {list(shape)}, "
                    f"which does not fit its base {self.base.name}"
                )
        scale = self._peft["lora_alpha"] / self._peft["r"]
        return Adapted(base, adapter, scale, self.tokens, self.config.vocab_size)

    def to_continue(self, args: LoraArguments, tables: bool) -> Stored:
        """Unmerged, for training the same adapter further; but for `tables` that are trained."""
        targets = {key.partition(".lora_")[0].rpartition(".")[2] for key in self._adapter().shapes}
        found = self._peft["r"], self._peft["lora_alpha"], sorted(targets & set(LINEAR_LAYERS))
        if found != (args.rank, args.alpha, lora_targets(args)):
            rank, alpha, names = found
            raise UserError(
                f"--model.source is an adapter with --lora.rank {rank} --lora.alpha {alpha:g} "
                f"--lora.targets {' '.join(names)}. Give the same to train it further; "
                "or first merge it, with `export`"
            )
        return replace(self.tensors(), merges=(False, tables))

    def _read_config(self, args: ModelArguments) -> LlamaConfig:
        self._peft, ours = self.files.json(ADAPTER_CONFIG), self.files.json(BASE_FILE)
        variants = [key for key in VARIANTS if self._peft.get(key)]
        # PiSSA and its like change the base as they start.
        if (start := self._peft.get("init_lora_weights", True)) not in (True, False, "gaussian"):
            variants.append(f"init_lora_weights {start}")
        if variants or self._peft.get("peft_type") != "LORA":
            kind = variants[0] if variants else self._peft.get("peft_type")
            raise UserError(f"the adapter {self.name} uses {kind}; only plain LoRA is supported")
        beside = Path(self.name).resolve().parent / BASE_FOLDER
        in_run = ours.get("in_run") and beside.is_dir()
        recorded = str(beside) if in_run else self._peft.get("base_model_name_or_path")
        quantize = args.quantize or ours.get("quantize")
        revision = None if args.base or in_run else self._peft.get("revision")
        base = ModelArguments(args.base or recorded or "", revision, quantize)
        try:
            self.base = self._open_base(base)
        except UserError as error:
            raise UserError(
                f"the base of the adapter {self.name} is not usable at {args.base or recorded}; "
                f"say where it is with --model.base ({error})"
            ) from error
        if ours:
            return read_config(ours["config"], self.name)
        # Trained elsewhere: peft unties a head that it trains, and may have grown the vocabulary.
        shapes, config = self._adapter().shapes, self.base.config
        whole = [shapes[_key(name)][0] for name in (EMBEDDING, HEAD) if _key(name) in shapes]
        if whole and (config.tie_embeddings or whole != [config.vocab_size] * len(whole)):
            raise UserError(
                f"the adapter {self.name} changes tied or grown embeddings; merge it with peft"
            )
        return replace(config, reward=config.reward or _key("score.weight") in shapes)

    def _is_quantized(self, asked: str | None) -> bool:
        return self.base.quantized

    def _adapter(self) -> StoredTensors:
        if not (file := self.files.find(ADAPTER_WEIGHTS) or self.files.find("adapter_model.bin")):
            raise UserError(f"the adapter {self.name} has no {ADAPTER_WEIGHTS}")
        return StoredTensors([file], self.name)


def write_adapter(
    folder: Path,
    tensors: Iterable[tuple[str, Tensor]],
    args: LoraArguments,
    config: LlamaConfig,
    base: tuple[str, str | None],
    tokens: list[int],
    record: dict[str, Any],
) -> None:
    """`base` is a name and a hub's commit. `record`, for base.json, has the base's hashes and the
    adapted model's config."""
    stored = {_key(name): tensor.detach().cpu().contiguous() for name, tensor in tensors}
    if _key(EMBEDDING) in stored and config.tie_embeddings and not config.reward:
        stored[_key(HEAD)] = stored[_key(EMBEDDING)].clone()  # peft loads the two separately.
    whole = [key.split(".")[-2] for key in stored if key.endswith(".weight") and "lora_" not in key]
    rows = {key.split(".")[-3]: tokens for key in stored if key.endswith(PEFT_ROWS)}
    peft = peft_config(
        args,
        task_type="SEQ_CLS" if config.reward else "CAUSAL_LM",
        modules_to_save=whole or None,
        trainable_token_indices=rows or None,
        base_model_name_or_path=base[0],
        revision=base[1],
    )
    peft.save_pretrained(folder)
    (folder / BASE_FILE).write_text(json.dumps(record, indent=2) + "\n")
    save_file(stored, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    (folder / ADAPTER_WEIGHTS).chmod((folder / BASE_FILE).stat().st_mode)


def _key(name: str) -> str:
    return PREFIX + name.replace(".default.", ".").replace(TOKEN_ROWS, PEFT_ROWS)
