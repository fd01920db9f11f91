"""The numbers that define a LLaMA."""

from dataclasses import dataclass, field
from typing import Any

from config.arguments import ModelArguments
from config.defaults import fill_shape
from config.errors import UserError

SHAPE = ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim", "tie_embeddings", "rope_theta")


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    context: int
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    ffn_dim: int
    tie_embeddings: bool
    rope_theta: float
    rope_scaling: dict[str, Any] = field(default_factory=dict)
    norm_eps: float = 1e-5
    attention_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def from_arguments(cls, args: ModelArguments, vocab_size: int, context: int) -> "LlamaConfig":
        fill_shape(args)
        shape = {name: getattr(args, name) for name in SHAPE}
        return cls(vocab_size, context, head_dim=shape["dim"] // shape["n_heads"], **shape)

    def check_agrees(self, args: ModelArguments) -> None:
        """A shape option cannot change a model that exists, and must not seem to."""
        for name in SHAPE:
            asked, found = getattr(args, name), getattr(self, name)
            if asked is not None and asked != found:
                raise UserError(
                    f"--model.{name} is {asked}, but {args.source} has {found}; "
                    "leave out the option, or --model.source"
                )
