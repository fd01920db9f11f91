"""A model that exists: in a folder, on the hub, or as a bare state dict."""

import difflib
import json
import os
import shutil
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from config.arguments import ModelArguments
from config.errors import UserError
from data.model_hub import HUB_NAME, HubFiles
from model.config import LlamaConfig
from model.formats.config_json import is_four_bit, read_config
from model.formats.tensors import StoredTensors
from model.kernels.four_bit import Packed
from model.llama import Llama
from model.quantizing import AsQuantized, FourBit
from model.weights import EMBEDDING, Stored, empty_model, fill, is_block_matrix, shapes_of

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
NO_SAMPLING_SETTINGS = ("_token_id", "transformers_version", "_from_model_config")


class ModelFiles:
    """A model's folder, here or on the hub. Files are fetched as they are needed, so a refusal
    comes before any large download."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = os.path.expanduser(name)
        self.is_local = os.path.exists(self.name)
        self._hub = HubFiles(self.name, revision)
        if not self.is_local and not HUB_NAME.fullmatch(name):
            raise UserError(f"--model.source {name} does not exist")

    def find(self, name: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            return self._hub.find(name)
        except UserError as error:
            raise self.not_found(str(error)) from error

    @property
    def commit(self) -> str | None:
        """What a hub name stood for."""
        return self._hub.commit

    def json(self, name: str) -> dict[str, Any]:
        file = self.find(name)
        try:
            return {**json.loads(file.read_text(encoding="utf-8-sig"))} if file else {}
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{file} cannot be read: {error}") from error

    def not_found(self, reason: str) -> UserError:
        beside = map(str, Path(self.name).parent.glob("*/"))
        if close := difflib.get_close_matches(self.name, list(beside), n=1, cutoff=0.8):
            return UserError(f"--model.source {self.name} does not exist; did you mean {close[0]}?")
        return UserError(f"--model.source {self.name} is no local path, and {reason}")


class ModelSource:
    def __init__(self, files: ModelFiles, args: ModelArguments) -> None:
        self.files, self.name = files, files.name
        self.is_state_dict = os.path.isfile(self.name)
        if self.name.lower().endswith(".gguf"):
            raise UserError(
                f"--model.source {self.name} is for llama.cpp; name the run that it came from"
            )
        self.config = self._read_config(args)
        self.stored_rope = self.config.rope_theta, self.config.rope_scaling
        self.config = self.config.with_rope(args)
        self.config.check_agrees(args)
        self.quantized = self._is_quantized(args.quantize)

    @property
    def tokenizer_name(self) -> str | None:
        names = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model")
        pinned = self.name + (f"@{self.files.commit}" if self.files.commit else "")
        return pinned if any(self.files.find(name) for name in names) else None

    @property
    def stored_as(self) -> dict[str, Any]:
        """What config.json says of the weights' type."""
        raw = self.files.json("config.json")
        dtype = raw.get("dtype") or raw.get("torch_dtype") or "float32"
        packed = {key: raw[key] for key in ["quantization_config"] * is_four_bit(raw)}
        return {"dtype": dtype, "torch_dtype": dtype, **packed}

    @property
    def is_packed(self) -> bool:
        """Whether it was published in 4 bits."""
        return "quantization_config" in self.stored_as

    @property
    def belongs_in_four_bits(self) -> bool:
        """Whether it is the model that its makers meant, once it is quantized."""
        return self.is_packed

    @property
    def stop_ids(self) -> list[int]:
        ids = self.files.json("generation_config.json").get("eos_token_id")
        ids = self.files.json("config.json").get("eos_token_id") if ids is None else ids
        return [ids] if isinstance(ids, int) else ids or []

    @property
    def sampling(self) -> dict[str, Any]:
        """How its makers want it to generate."""
        settings = self.files.json("generation_config.json")
        return {k: v for k, v in settings.items() if not k.endswith(NO_SAMPLING_SETTINGS)}

    def tensors(self) -> Stored:
        """With the values that a run computes with, but none of them packed."""
        self._stored.check(self.config)
        return AsQuantized(self._stored) if self.quantized and not self.is_packed else self._stored

    def four_bit(self) -> FourBit:
        """What was published in 4 bits is taken as it is, with any layers that were left out."""

        def packed(name: str, device: torch.device) -> Packed:
            if self.is_packed:
                return self._stored.packed[name]().to(device)
            return Packed.of(self._stored(name), device)

        names = filter(is_block_matrix, shapes_of(self.config)) if self.quantized else ()
        return FourBit({n for n in names if not self.is_packed or n in self._stored.packed}, packed)

    def load(
        self,
        device: torch.device,
        dtype: torch.dtype,
        autocast: torch.dtype | None = None,
        unpacked: bool = False,
    ) -> Llama:
        """A model for use, not for training. If `unpacked`, 4-bit weights take their full size."""
        stored, model = self.tensors(), empty_model(self.config).requires_grad_(False)
        model.autocast_dtype = autocast
        four_bit = self.four_bit()
        fill(
            model if unpacked else four_bit.swap_into(model), lambda n, _: stored(n), device, dtype
        )
        four_bit.fill(model, device)
        return model.eval()

    def require_head(self, reward: bool) -> None:
        if self.config.reward != reward:
            kind = "a language model; train one with --task reward" if reward else "a reward model"
            raise UserError(f"--model.source {self.name} is {kind}")

    def link_into(self, folder: Path) -> None:
        """Give the weight files a second name, under which they outlive the first."""
        index = (self.files.find(f"{name}.index.json") for name in WEIGHT_FILES)
        for file in [*self._stored.files, *filter(None, index)]:
            usual = WEIGHT_FILES[file.suffix != ".safetensors"]
            link = folder / (usual if self.is_state_dict else file.name)
            if file.suffix == ".safetensors":  # torch.save would write through a link.
                with suppress(OSError):  # Another file system.
                    link.hardlink_to(file.resolve())
            if not link.exists():
                shutil.copyfile(file, link)

    @cached_property
    def _stored(self) -> StoredTensors:
        if self.is_state_dict:
            return StoredTensors([Path(self.name)], self.name)
        for name in WEIGHT_FILES:
            if whole := self.files.find(name):
                return StoredTensors([whole], self.name)
            index = self.files.json(f"{name}.index.json")
            if shards := sorted(set(index.get("weight_map", {}).values())):
                files = {shard: self.files.find(shard) for shard in shards}
                if missing := [shard for shard, file in files.items() if not file]:
                    raise UserError(f"--model.source {self.name} lacks its shard {missing[0]}")
                return StoredTensors(filter(None, files.values()), self.name)
        raise UserError(f"--model.source {self.name} has no weights ({' or '.join(WEIGHT_FILES)})")

    def _read_config(self, args: ModelArguments) -> LlamaConfig:
        if self.is_state_dict:
            return self._config_from_options(args)
        if raw := self.files.json("config.json"):
            return read_config(raw, self.name)
        if not self.files.is_local:
            raise self.files.not_found("neither the hub nor its cache has such a model")
        raise UserError(f"--model.source {self.name} has no config.json, and no checkpoint")

    def _is_quantized(self, asked: str | None) -> bool:
        return asked == "nf4" if asked else self.is_packed

    def _config_from_options(self, args: ModelArguments) -> LlamaConfig:
        if EMBEDDING not in self._stored.shapes:
            raise UserError(f"--model.source {self.name} has no {EMBEDDING}")
        # No tensor's shape shows the head count, and a wrong one would load without complaint.
        if not (args.dim and args.n_layers and args.n_heads):
            raise UserError(
                f"--model.source {self.name} holds weights only; give its shape with "
                "--model.dim, --model.n_layers and --model.n_heads, or name its folder"
            )
        return LlamaConfig.from_arguments(args, self._stored.shapes[EMBEDDING][0], context=0)
