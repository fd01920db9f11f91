"""Weight files: safetensors, whole or in shards, and torch.save state dicts."""

import json
import pickle
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from config.errors import UserError, first_line
from model.config import LlamaConfig
from model.weights import empty_model

SHARD_BYTES = 5 * 10**9
WRAPPERS = re.compile(r"\b(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class StoredTensors:
    """The tensors of some files by name. None is read until it is asked for."""

    def __init__(self, files: Iterable[Path], source: str) -> None:
        self.source, self.files = source, list(files)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[], Tensor]] = {}
        for file in self.files:
            try:
                (self._add_safetensors if file.suffix == ".safetensors" else self._add_pickle)(file)
            except pickle.UnpicklingError as error:
                raise UserError(
                    f"{file} is no state dict of plain tensors; it is not opened, "
                    "since anything else in it could run code"
                ) from error
            except (OSError, EOFError, RuntimeError, SafetensorError) as error:
                raise UserError(f"{file} cannot be read: {first_line(error)}") from error

    def __contains__(self, name: str) -> bool:
        return name in self.shapes or (name == EMBEDDING and HEAD in self.shapes)

    def __call__(self, name: str) -> Tensor:
        # A tied model may be stored under either of its two names.
        tensor = self._readers[HEAD if name == EMBEDDING and name not in self.shapes else name]()
        if tensor.dtype not in FLOATS:
            raise UserError(f"{self.source} is quantized: {name} is {tensor.dtype}")
        return tensor

    def check(self, config: LlamaConfig) -> None:
        """Refuse weights that are not exactly those of `config`."""
        wanted = {name: tuple(p.shape) for name, p in empty_model(config).named_parameters()}
        found = {name: s for name, s in self.shapes.items() if not name.endswith(".inv_freq")}
        if config.tie_embeddings and HEAD in found:
            found.setdefault(EMBEDDING, found.pop(HEAD))
            if not torch.equal(self(HEAD), self(EMBEDDING)):
                raise UserError(f"{self.source} is said to be tied, but has a {HEAD} of its own")
        faults = [f"{name} is missing" for name in wanted if name not in found]
        faults += [f"{name} is unexpected" for name in found if name not in wanted]
        faults += [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in wanted.items()
            if found.get(name, shape) != shape
        ]
        if faults:
            more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise UserError(
                f"the weights of --model.source {self.source} do not fit its shape: "
                f"{'; '.join(faults[:3])}{more}"
            )

    def fingerprint(self) -> str:
        """Tells models apart by a few values from all over each tensor, wherever the files lie."""
        digest = xxhash.xxh3_128()
        for name in sorted(self.shapes):
            values = self(name).flatten()
            digest.update(values[:: max(len(values) // 61, 1)].float().numpy().tobytes())
        return digest.hexdigest()

    def _add_safetensors(self, file: Path) -> None:
        with safe_open(file, "pt") as stored:
            for key in stored.keys():  # noqa: SIM118 (not a dict)
                self._add(key, stored.get_slice(key).get_shape(), partial(_read_one, file, key))

    def _add_pickle(self, file: Path) -> None:
        state = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        if isinstance(state, dict):
            state = state.get("model_state_dict", state.get("state_dict", state))
        if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
            raise UserError(f"{file} is no state dict: it must map names to tensors")
        for key, tensor in state.items():
            self._add(key, tensor.shape, tensor.detach)

    def _add(self, key: str, shape: Iterable[int], read: Callable[[], Tensor]) -> None:
        name = WRAPPERS.sub("", key)
        self.shapes[name], self._readers[name] = tuple(shape), read


def _read_one(file: Path, key: str) -> Tensor:
    # Opened anew each time, so that the pages already read leave this process's memory.
    with safe_open(file, "pt") as stored:
        return stored.get_tensor(key)


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> None:
    """Write model.safetensors, or indexed shards, holding one shard in memory at a time."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = held = 0

    def flush() -> None:
        path = folder / f"shard-{len(shards)}"
        save_file(pending, path, metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", path)  # safetensors ignores the umask.
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        tensor = tensor.detach().to("cpu", dtype).contiguous()
        if pending and held + tensor.nbytes > SHARD_BYTES:
            flush()
            held = 0
        pending[name] = tensor
        held, total = held + tensor.nbytes, total + tensor.nbytes
    flush()

    if len(shards) == 1:
        (folder / "shard-0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / f"shard-{index}").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index_json = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index_json, indent=2) + "\n")
