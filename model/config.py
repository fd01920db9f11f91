"""The numbers that define a LLaMA."""

from dataclasses import dataclass, field, replace
from typing import Any

from config.arguments import ModelArguments
from config.defaults import with_shape
from config.errors import UserError

SHAPE = ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim", "tie_embeddings")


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
    # Where LLaMA's relatives differ from it.
    family: str = "llama"
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: int | None = None  # Of sliding attention. No sequence may be longer.
    window_settings: dict[str, Any] = field(default_factory=dict)  # As config.json had them.
    reward: bool = False  # A scalar head, in place of the one over tokens.

    @classmethod
    def from_arguments(cls, args: ModelArguments, vocab_size: int, context: int) -> "LlamaConfig":
        shape = {name: getattr(with_shape(args), name) for name in (*SHAPE, "rope_theta")}
        config = cls(vocab_size, context, head_dim=shape["dim"] // shape["n_heads"], **shape)
        return replace(config.with_rope(args), context=context)

    @property
    def usable_context(self) -> int:
        return min(self.context, self.window or self.context)

    def with_rope(self, args: ModelArguments) -> "LlamaConfig":
        """The factor replaces any earlier one, so that a resume does not stretch twice."""
        config = replace(self, rope_theta=args.rope_theta or self.rope_theta)
        if not args.rope_factor:
            return config
        if self.rope_scaling.get("rope_type") == "llama3":
            raise UserError(
                f"--model.rope_factor cannot be laid over the llama3 scaling of {args.source}; "
                "use --model.rope_theta"
            )
        context = round(self.context * args.rope_factor / self.rope_scaling.get("factor", 1))
        scaling = {"rope_type": "linear", "factor": args.rope_factor}
        return replace(config, context=context, rope_scaling=scaling)

    def check_length(self, tokens: int, option: str) -> None:
        if self.window and tokens > self.window:
            raise UserError(
                f"{option} makes sequences of {tokens} tokens, but the model has a sliding window "
                f"of {self.window}, and attention beyond it is not supported; keep within it"
            )

    def refuse_beyond_llama(self, option: str) -> None:
        """For a format that knows LLaMA itself and none of its relatives."""
        extras = {
            "a reward head": self.reward,
            "biases": self.qkv_bias or self.o_bias or self.mlp_bias,
            "norms on queries and keys": self.qk_norm,
            "a sliding window": self.window,
        }
        if found := [what for what, there in extras.items() if there]:
            raise UserError(f"{option} cannot hold a model with {' or '.join(found)}")

    def check_agrees(self, args: ModelArguments) -> None:
        """A shape option cannot change a model that exists, and must not seem to."""
        for name in SHAPE:
            asked, found = getattr(args, name), getattr(self, name)
            if asked is not None and asked != found:
                raise UserError(
                    f"--model.{name} is {asked}, but {args.source} has {found}; "
                    "leave out the option, or --model.source"
                )
