"""LLaMA-2 on documents laid end to end: there is no batch axis and no padding.

Parameters carry transformers' names and layout, so weights load and save with no conversion.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from data.batch import Batch
from model.attention import Attend, WithinDocuments, over_shared
from model.config import LlamaConfig
from model.head import Head, SoftTargets, TokenTable
from model.kernels.pointwise import lookup, rms_norm, swiglu
from model.kernels.products import linear
from model.rotary import Rotary, Rotation, rotate

Output = Literal[
    "loss", "log_probabilities", "token_log_probabilities", "rewards", "hidden", "logits"
]


class Embedding(TokenTable):
    def forward(self, ids: Tensor) -> Tensor:
        x, (new, rows) = lookup(ids, self.weight), self.new_tokens()
        if not len(new):
            return x + rows.sum() if rows.requires_grad else x  # All ranks need a gradient.
        slots = torch.searchsorted(new, ids).clamp(max=len(new) - 1)
        return lookup(slots, rows).where((new[slots] == ids)[:, None], x)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        # Under autocast, Qwen3's queries and keys must stay in the type of the values.
        return rms_norm(x, self.weight.type_as(x), self.eps)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_dim, self.rotate = config.head_dim, rotate
        queries, keys = config.n_heads * config.head_dim, config.n_kv_heads * config.head_dim
        self.q_proj = Linear(config.dim, queries, config.qkv_bias)
        self.k_proj = Linear(config.dim, keys, config.qkv_bias)
        self.v_proj = Linear(config.dim, keys, config.qkv_bias)
        self.o_proj = Linear(queries, config.dim, config.o_bias)
        self.q_norm, self.k_norm = (
            RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
            for _ in "qk"
        )

    def forward(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, each [tokens, heads, head_dim]. The block attends, and applies `o_proj`."""
        q, k, v = (
            project(x).unflatten(1, (-1, self.head_dim))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        return self.rotate(self.q_norm(q), rotation), self.rotate(self.k_norm(k), rotation), v


class FeedForward(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.dim, config.ffn_dim, config.mlp_bias)
        self.up_proj = Linear(config.dim, config.ffn_dim, config.mlp_bias)
        self.down_proj = Linear(config.ffn_dim, config.dim, config.mlp_bias)
        self.swiglu = swiglu

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.swiglu(self.gate_proj(x), self.up_proj(x)))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend, rows: Tensor | None) -> Tensor:
        attended = attend(*self.before_attention(x, rotation)).flatten(1)
        if rows is not None:
            x, attended = x.index_select(0, rows), attended.index_select(0, rows)
        return self.after_attention(x, attended)

    # These halves treat each token alone, so they compile once for all lengths.

    def before_attention(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        return self.self_attn(self.input_layernorm(x), rotation)

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.self_attn.o_proj(attended)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.recompute = False  # Set for activation checkpointing.
        self.dtype = torch.float32  # Of the residual stream.
        self.rotary = Rotary(config)
        self.embed_tokens = Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.dim, config.norm_eps)

    def forward(
        self, ids: Tensor, positions: Tensor, attends: Sequence[Attend], rows: Tensor | None = None
    ) -> Tensor:
        """The hidden states of `rows`, or of all tokens. The last block skips the rest."""
        x = self.embed_tokens(ids).to(self.dtype)  # [tokens, dim]
        rotation = self.rotary(positions)
        for block, attend in zip(self.layers, attends, strict=True):
            inputs = x, rotation, attend, rows if block is self.layers[-1] else None
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(block, *inputs, use_reentrant=False)
            else:
                x = block(*inputs)
        # The norm would turn states that overflow it into zeros, and ruined weights into a loss
        # that looks sound. This makes it NaN.
        return self.norm(x) + 0 * torch.linalg.vector_norm(x.detach(), dtype=torch.float32)


class Llama(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        # Set to compute in half precision on fp32 weights.
        self.autocast_dtype: torch.dtype | None = None
        self.quantized = False
        # Sequence parallelism replaces these two.
        self.across_ranks: Callable[[WithinDocuments], Attend] = lambda attend: attend
        self.sum_over_ranks: Callable[[Tensor], Tensor] = lambda sums: sums
        self.model = Decoder(config)
        if config.reward:
            self.score = nn.Linear(config.dim, 1, bias=False)
        else:
            self.lm_head = Head(config.dim, config.vocab_size)
        self.tie_head()

    def tie_head(self) -> None:
        if self.config.tie_embeddings and not self.config.reward:
            self.lm_head.weight = self.model.embed_tokens.weight
            self.lm_head.token_rows = self.model.embed_tokens.token_rows

    def forward(
        self,
        batch: Batch,
        output: Output,
        caches: Sequence[Attend] = (),
        temperature: float = 1,
        soft: SoftTargets | None = None,
    ) -> Tensor:
        """One of:

        loss                     [], summed over the scored tokens, or over `soft` targets
        log_probabilities        [documents], of each one's scored tokens
        token_log_probabilities  [scored], at a `temperature`
        rewards                  [documents], from a reward model, at each one's last token
        hidden                   [scored, dim]
        logits                   [scored, vocabulary], for generation, which brings its `caches`
        """
        device, dtype = batch.input_ids.device.type, self.autocast_dtype
        with torch.autocast(device, dtype, enabled=bool(dtype)):
            if output == "logits":
                hidden = self.model(batch.input_ids, batch.positions, caches, batch.scored)
                return self.lm_head(hidden)
            ends = batch.boundaries[1:].long() - batch.offset
            if output == "rewards":
                rows = (ends - 1).clamp(0, len(batch.input_ids) - 1)
                rewards = self.score(self._hidden(batch, rows))[:, 0].float()
                # Under sequence parallelism, a document may end among another rank's tokens.
                return self.sum_over_ranks(rewards * (rows == ends - 1))
            hidden = self._hidden(batch, batch.scored)  # [scored, dim]
            if output == "hidden":
                return hidden
            if output == "token_log_probabilities":
                return self.lm_head(hidden / temperature, batch.targets, True)
            each = output == "log_probabilities"
            scores = self.lm_head(hidden, soft or batch.targets, each)
        if each:  # From [scored] to [documents].
            owners = torch.searchsorted(ends, batch.scored, right=True)
            sums = scores.new_zeros(len(ends), dtype=torch.float64)
            scores = sums.index_add(0, owners, scores.double())
        return self.sum_over_ranks(scores)

    def _hidden(self, batch: Batch, wanted: Tensor) -> Tensor:
        """The last hidden states of the `wanted` tokens."""
        ids, positions = batch.input_ids, batch.positions
        attend = self.across_ranks(WithinDocuments(batch.lengths, batch.boundaries))
        if batch.shared:  # A beginning that documents share is computed once.
            computed, rows = batch.shared  # The tokens to run, and each token's row among them.
            ids, positions, wanted = ids[computed], positions[computed], rows[wanted]
            attend = over_shared(attend, computed, rows)
        return self.model(ids, positions, [attend] * self.config.n_layers, wanted)
