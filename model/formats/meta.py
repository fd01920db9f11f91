"""Meta's original format: params.json, and consolidated.NN.pth for each tensor-parallel rank."""

import re
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from sentencepiece import SentencePieceProcessor
from torch import Tensor

from config.arguments import ModelArguments
from config.errors import UserError
from data.checksums import OutputFolder
from model.config import LlamaConfig
from model.formats.source import ModelSource
from model.formats.tensors import StoredTensors, write_tensors
from model.rotary import from_interleaved
from model.weights import EMBEDDING, HEAD, split_axis

PARAMS = "params.json"
WHOLE = {
    "tok_embeddings.weight": EMBEDDING,
    "norm.weight": "model.norm.weight",
    "output.weight": HEAD,
}
IN_BLOCKS = {
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
# What use_scaled_rope means in Meta's code.
SCALED_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def names_of(layers: int) -> dict[str, str]:
    """Our name for each of Meta's."""
    return WHOLE | {
        f"layers.{layer}.{theirs}.weight": f"model.layers.{layer}.{ours}.weight"
        for layer in range(layers)
        for theirs, ours in IN_BLOCKS.items()
    }


class MetaTensors(StoredTensors):
    """The shards as one model, in our names and our rotary layout."""

    def __init__(
        self, files: list[Path], source: str, dim: int, layers: int, head_dim: int
    ) -> None:
        super().__init__([], source)
        self.files, self._head_dim = files, head_dim
        self._shards = [StoredTensors([file], source) for file in files]
        first, names = self._shards[0].shapes, names_of(layers)
        for file, shard in zip(files, self._shards, strict=True):
            if shard.shapes != first:
                raise UserError(f"{file} does not hold the same tensors as {files[0].name}")
        for key, shape in first.items():
            if key.endswith("rope.freqs"):
                continue
            if not (name := names.get(key)):
                raise UserError(f"{files[0]} holds {key}, for which no split axis is known")
            # LLaMA 1 and 2 cut the embeddings by width, and LLaMA 3 by tokens.
            axis = 1 if name == EMBEDDING and shape[1] != dim else split_axis(name)
            whole = (n * len(files) if index == axis else n for index, n in enumerate(shape))
            self._add(name, whole, partial(self._read, key, axis))

    @property
    def dtype(self) -> torch.dtype:
        """One that holds every tensor exactly."""
        first = self._shards[0]
        kinds = {first(key).dtype for key in first.shapes if not key.endswith("rope.freqs")}
        return kinds.pop() if len(kinds) == 1 else torch.float32

    def _read(self, key: str, axis: int | None) -> Tensor:
        slices = [shard(key) for shard in self._shards]
        whole = slices[0] if axis is None else torch.cat(slices, axis)
        return from_interleaved(whole, self._head_dim) if is_rotated(key) else whole


class MetaSource(ModelSource):
    @property
    def tokenizer_name(self) -> str | None:
        if self.files.find("tokenizer.json"):
            return self.name
        # Meta's download puts it above the models. LLaMA 3's is no SentencePiece model.
        for folder in (Path(self.name), Path(self.name).resolve().parent):
            file = str(folder / "tokenizer.model")
            with suppress(OSError, RuntimeError):
                if len(SentencePieceProcessor(file)) == self.config.vocab_size:
                    return file
        return None

    def link_into(self, folder: Path) -> None:
        stored = self._stored
        tensors = ((name, stored(name)) for name in stored.shapes)
        write_tensors(OutputFolder(folder), stored.shapes, tensors, stored.dtype)

    @cached_property
    def _params(self) -> dict[str, Any]:
        params = {key: value for key, value in self.files.json(PARAMS).items() if value is not None}
        for key in ("n_kv_heads", "rope_theta", "rope_scaling_factor", "norm_eps", "max_seq_len"):
            if not isinstance(params.get(key, 0), int | float):
                raise UserError(
                    f"{key} in {self.name}/{PARAMS} is {params[key]!r}, but must be a number"
                )
        for key in ("dim", "n_layers", "n_heads"):
            if not isinstance(params.get(key), int):
                raise UserError(f"--model.source {self.name} has no {key} in its {PARAMS}")
        return {"head_dim": params["dim"] // params["n_heads"]} | params

    @cached_property
    def _stored(self) -> MetaTensors:
        files = sorted(Path(self.name).glob("consolidated.[0-9]*.pth"))
        for index in range(max(len(files), 1)):
            if Path(self.name, name := f"consolidated.{index:02d}.pth") not in files:
                raise UserError(f"--model.source {self.name} has a {PARAMS}, but lacks {name}")
        params = self._params
        return MetaTensors(files, self.name, params["dim"], params["n_layers"], params["head_dim"])

    def _read_config(self, args: ModelArguments) -> LlamaConfig:
        params, shapes = self._params, self._stored.shapes
        gate = "model.layers.0.mlp.gate_proj.weight"
        queries = "model.layers.0.self_attn.q_proj.weight"
        if missing := {HEAD, gate, queries} - shapes.keys():
            raise UserError(f"--model.source {self.name} lacks {min(missing)}")
        if (rows := shapes[queries][0]) != (needed := params["n_heads"] * params["head_dim"]):
            raise UserError(
                f"the shards of {self.name} hold {rows} rows of queries, and its {PARAMS} "
                f"needs {needed}; is a shard missing?"
            )
        factor = {"factor": float(params.get("rope_scaling_factor", SCALED_ROPE["factor"]))}
        scaling = SCALED_ROPE | factor if params.get("use_scaled_rope") else {}
        return LlamaConfig(
            vocab_size=shapes[HEAD][0],
            context=params.get("max_seq_len", 131072 if scaling else 4096),
            dim=params["dim"],
            n_layers=params["n_layers"],
            n_heads=params["n_heads"],
            n_kv_heads=params.get("n_kv_heads") or params["n_heads"],
            head_dim=params["head_dim"],
            ffn_dim=shapes[gate][0],
            tie_embeddings=False,
            rope_theta=float(params.get("rope_theta", 10000)),
            rope_scaling=scaling,
            norm_eps=params.get("norm_eps", 1e-5),
            window=params.get("sliding_window"),
        )


def is_rotated(key: str) -> bool:
    return bool(re.search(r"\.w[qk]\.", key))
