"""A model that exists: in a folder, on the hub, or as a bare state dict."""

import difflib
import json
import os
import re
import shutil
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from config.arguments import ModelArguments
from config.errors import UserError, first_line
from model.config import LlamaConfig
from model.formats.config_json import read_config
from model.formats.tensors import EMBEDDING, StoredTensors
from model.weights import Stored

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class ModelSource:
    """Files are fetched as they are needed, so a refusal comes before any large download."""

    def __init__(self, name: str, args: ModelArguments) -> None:
        self.name = os.path.expanduser(name)
        self.is_state_dict = os.path.isfile(self.name)
        if not os.path.exists(self.name) and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise UserError(f"--model.source {name} does not exist")
        if self.name.lower().endswith(".gguf"):
            raise UserError(
                f"--model.source {name} is for llama.cpp; name the run that it came from"
            )
        self.config = self._read_config(args)
        self.stored_rope = self.config.rope_theta, self.config.rope_scaling
        self.config = self.config.with_rope(args)
        self.config.check_agrees(args)

    @property
    def is_transformers_folder(self) -> bool:
        return not self.is_state_dict

    @property
    def tokenizer_name(self) -> str | None:
        names = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model")
        return self.name if any(self._file(name) for name in names) else None

    @property
    def stop_ids(self) -> list[int]:
        ids = self._json("generation_config.json").get("eos_token_id")
        ids = self._json("config.json").get("eos_token_id") if ids is None else ids
        return [ids] if isinstance(ids, int) else ids or []

    def tensors(self) -> Stored:
        self._stored.check(self.config)
        return self._stored

    def link_into(self, folder: Path) -> None:
        """Give the weight files a second name, under which they outlive the first."""
        index = (self._file(f"{name}.index.json") for name in WEIGHT_FILES)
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
            if whole := self._file(name):
                return StoredTensors([whole], self.name)
            if shards := sorted(
                set(self._json(f"{name}.index.json").get("weight_map", {}).values())
            ):
                files = {shard: self._file(shard) for shard in shards}
                if missing := [shard for shard, file in files.items() if not file]:
                    raise UserError(f"--model.source {self.name} lacks its shard {missing[0]}")
                return StoredTensors(filter(None, files.values()), self.name)
        raise UserError(f"--model.source {self.name} has no weights ({' or '.join(WEIGHT_FILES)})")

    def _read_config(self, args: ModelArguments) -> LlamaConfig:
        if self.is_state_dict:
            return self._config_from_options(args)
        if raw := self._json("config.json"):
            return read_config(raw, self.name)
        raise UserError(f"--model.source {self.name} has no config.json, and no checkpoint")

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

    def _json(self, name: str) -> dict[str, Any]:
        file = self._file(name)
        try:
            return json.loads(file.read_text(encoding="utf-8-sig")) if file else {}
        except (OSError, ValueError) as error:
            raise UserError(f"{file} cannot be read: {error}") from error

    def _file(self, name: str) -> Path | None:
        if os.path.exists(self.name):
            path = Path(self.name, name)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, name))
        except (EntryNotFoundError, OSError, ValueError) as error:
            # Offline, a file that the cache lacks looks the same as one that the model lacks.
            absent = isinstance(error, EntryNotFoundError)
            if absent and not (
                name == "config.json" and isinstance(error, LocalEntryNotFoundError)
            ):
                return None
            beside = map(str, Path(self.name).parent.glob("*/"))
            if close := difflib.get_close_matches(self.name, list(beside), n=1, cutoff=0.8):
                raise UserError(
                    f"--model.source {self.name} does not exist; did you mean {close[0]}?"
                ) from error
            raise UserError(
                f"--model.source {self.name} is no local path, and the hub did not give it: "
                f"{first_line(error)} A gated model needs `hf auth login`."
            ) from error
