"""Weight files: safetensors, whole or in shards, and torch.save state dicts."""

import json
import math
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from more_itertools import constrained_batches
from safetensors import SafetensorError, safe_open
from torch import Tensor

from config.errors import UserError, first_line
from data.checksums import OutputFolder, in_shares
from data.loader import balanced_shards
from model.config import LlamaConfig
from model.kernels.four_bit import Packed
from model.weights import EMBEDDING, HEAD, shapes_of

SHARD_BYTES = 5 * 10**9
LEAST_SHARE = 2**26  # Values. A smaller model is written by fewer ranks.
WRAPPERS = re.compile(r"\b(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
FOUR_BIT = ".quant_state.bitsandbytes__"
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


class StoredTensors:
    """The tensors of some files by name. None is read until it is asked for."""

    def __init__(self, files: Iterable[Path], source: str) -> None:
        self.source, self.files = source, list(files)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._hashes: dict[object, str] = {}
        self.packed: dict[str, Callable[[], Packed]] = {}  # What was published in 4 bits.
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

        for key in [key for key in self.shapes if FOUR_BIT in key]:
            self._add_packed(key)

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
        wanted = {name: tuple(shape) for name, shape in shapes_of(config).items()}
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
        return self._hash(_sample)

    def checksum(self) -> str:
        """Of every value, in whatever files and type they are stored."""
        return self._hash(_checksum)

    def _hash(self, of_tensor: Callable[[Tensor], bytes]) -> str:
        if of_tensor not in self._hashes:
            sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
            found = in_shares(self.files, sizes, lambda name: of_tensor(self(name).flatten()))
            joined = b"".join(found[name] for name in sorted(found))
            self._hashes[of_tensor] = xxhash.xxh3_128_hexdigest(joined)
        return self._hashes[of_tensor]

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

    def _add_packed(self, key: str) -> None:
        """bitsandbytes stores a matrix as its codes and, below that name, the rest."""
        name, shape = key.partition(FOUR_BIT)[0], json.loads(bytes(self._readers[key]()))["shape"]
        parts = {k: self._readers.pop(k) for k in list(self.shapes) if k.startswith(f"{name}.")}
        if not (codes := self._readers.get(name)) or f"{name}.absmax" not in parts:
            raise UserError(f"{self.source} lacks a part of the quantized {name}")
        self.packed[name] = lambda: Packed.published(codes(), {k: r() for k, r in parts.items()})
        self.shapes = {k: found for k, found in self.shapes.items() if k not in parts}
        self._add(name, shape, lambda: self.packed[name]().unpack())

    def _add(self, key: str, shape: Iterable[int], read: Callable[[], Tensor]) -> None:
        name = WRAPPERS.sub("", key)
        self.shapes[name], self._readers[name] = tuple(shape), read


def _sample(values: Tensor) -> bytes:
    return values[:: max(len(values) // 61, 1)].float().numpy().tobytes()


def _checksum(values: Tensor) -> bytes:
    digest = xxhash.xxh3_128()
    for block in values.split(2**20):
        digest.update(block.float().numpy())
    return digest.digest()


def _read_one(file: Path, key: str) -> Tensor:
    # Opened anew each time, so that the pages already read leave this process's memory.
    with safe_open(file, "pt") as stored:
        return stored.get_tensor(key)


def share_out(shapes: Mapping[str, Sequence[int]], ranks: int) -> list[list[str]]:
    """Which tensors each of the first few ranks reads or writes. They go through them in step, so
    those at one place in the lists are alike in size."""
    names, sizes = list(shapes), np.array([math.prod(shape) for shape in shapes.values()])
    if (count := min(ranks, sizes.sum() // LEAST_SHARE, len(names))) <= 1:
        return [names]
    return [[names[index] for index in shard] for shard in balanced_shards(sizes, count)]


def write_tensors(
    folder: OutputFolder,
    shapes: Mapping[str, Sequence[int]],
    tensors: Iterable[tuple[str, Tensor]],
    dtype: torch.dtype,
) -> None:
    """Write model.safetensors, or indexed shards. `tensors` is this rank's share, in its order.

    The library's writer needs a whole file's tensors in memory, and this one needs one.
    """
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    shards = [
        (rank, names)
        for rank, share in enumerate(share_out(shapes, folder.ranks))
        for names in constrained_batches(share, SHARD_BYTES, None, sizes.__getitem__, False)
    ]
    stream, weight_map = iter(tensors), dict[str, str]()
    for number, (rank, names) in enumerate(shards, 1):
        part = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        weight_map |= dict.fromkeys(names, f"model{part}.safetensors")
        if rank != folder.rank:
            continue
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        for name, span in zip(
            names, pairwise([0, *accumulate(sizes[n] for n in names)]), strict=True
        ):
            header[name] = {"dtype": CODES[dtype], "shape": [*shapes[name]], "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with folder.open(weight_map[names[0]]) as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for expected in names:
                name, tensor = next(stream)
                assert (name, tensor.shape) == (expected, tuple(shapes[name]))
                file.write(tensor.detach().to("cpu", dtype).contiguous().view(torch.uint8).numpy())
    if len(shards) > 1 and folder.rank == 0:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder.path / "model.safetensors.index.json").write_text(
            json.dumps(index, indent=2) + "\n"
        )
