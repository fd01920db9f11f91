"""Tensor and sequence parallelism, laid over a model from outside.

A rank's weights are cut before they are loaded, so none ever holds the whole model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from model.attention import Attend, WithinDocuments
from model.head import TokenTable
from model.llama import Llama
from model.weights import TOKEN_ROWS, split_axis
from parallel.ranks import Ranks
from parallel.zero import DistributedAttention, mark_as_split


class Mesh:
    """This rank's process groups, under the names that DeepSpeed asks a model-parallel unit for.

    Sequence peers hold the same weights and other tokens, so to ZeRO they are data ranks.
    """

    def __init__(self, ranks: Ranks) -> None:
        grid = torch.arange(ranks.size).view(-1, ranks.sequence, ranks.tensor)
        self.slice = ranks.slice
        self.tensor = _own_group(grid.flatten(0, 1))
        self.sequence = _own_group(grid.mT.flatten(0, 1)) if ranks.sequence > 1 else None
        self.zero = _own_group(grid.flatten(0, 1).T)

    def get_data_parallel_group(self) -> Any:
        return self.zero

    def get_data_parallel_rank(self) -> int:
        return dist.get_rank(self.zero)

    def get_data_parallel_world_size(self) -> int:
        return dist.get_world_size(self.zero)

    def get_model_parallel_group(self) -> Any:
        return self.tensor

    def get_model_parallel_rank(self) -> int:
        return self.slice.index

    def get_model_parallel_world_size(self) -> int:
        return self.slice.count


def split_tensors(model: Llama, mesh: Mesh) -> None:
    """Make a model whose weights are slices compute as a whole one."""
    group, span = mesh.tensor, mesh.slice.span(model.config.vocab_size)
    enter, leave = partial(_sum_gradient, group), partial(_sum_output, group)
    for block in model.model.layers:
        for name in ("input_layernorm", "post_attention_layernorm"):
            block.get_submodule(name).register_forward_hook(enter)
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            block.get_submodule(name).register_forward_hook(leave)
    for name, parameter in model.named_parameters():
        mark_as_split(parameter, split_axis(name) is not None)
        between = ".self_attn." in name or ".mlp." in name or name.endswith(TOKEN_ROWS)
        if between and split_axis(name) is None and parameter.requires_grad:
            parameter.register_hook(partial(_summed, group))  # It saw only this rank's part.

    for table in (module for module in model.modules() if isinstance(module, TokenTable)):
        table.token_ids = table.token_ids - span[0]
        table.own = slice(*torch.searchsorted(table.token_ids, torch.tensor([0, span[1]])).tolist())
    embedding: Any = model.model.embed_tokens
    embedding.forward = partial(_embed_own, embedding.forward, span)
    embedding.register_forward_hook(leave)
    if not model.config.reward:
        model.model.norm.register_forward_hook(enter)
        model.lm_head.differentiate = partial(_differentiate, group, span)
        model.lm_head.register_forward_hook(partial(_join_logits, mesh))


def split_sequences(model: Llama, mesh: Mesh) -> None:
    """Ulysses: a rank has some tokens and all heads, but in attention all tokens and some heads."""

    def across_ranks(within: WithinDocuments) -> Attend:
        tokens = sum(within.lengths)

        def attend(*inputs: Tensor) -> Tensor:  # The tokens that even out the ranks are left out.
            attended = within(*(x[0, :tokens] for x in inputs))
            return functional.pad(attended, (0, 0, 0, 0, 0, inputs[0].shape[1] - tokens))[None]

        ulysses = DistributedAttention(attend, mesh.sequence, scatter_idx=2, gather_idx=1)
        return lambda q, k, v: ulysses(q[None], k[None], v[None], batch_dim_idx=0)[0]

    model.across_ranks = across_ranks
    model.sum_over_ranks = lambda sums: SumOverRanks.apply(sums, mesh.sequence, False)


def _own_group(members: Tensor) -> Any:
    if len(members) == 1:
        return dist.group.WORLD
    return dist.new_subgroups_by_enumeration(members.tolist())[0]


class SumOverRanks(torch.autograd.Function):
    """Sums the values, or `backwards` their gradient. Without gradients, DeepSpeed's own would
    build a kernel with nvcc."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any, backwards: bool) -> Tensor:
        ctx.group, ctx.backwards = group, backwards
        return values if backwards else _summed(group, values)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, None]:
        (grad,) = grad_outputs
        return _summed(ctx.group, grad) if ctx.backwards else grad, None, None


def _sum_gradient(group: Any, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return SumOverRanks.apply(output, group, True)


def _sum_output(group: Any, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return SumOverRanks.apply(output, group, False)


def _summed(group: Any, values: Tensor) -> Tensor:
    values = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(values, group=group)
    return values


def _own_ids(ids: Tensor, span: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Ids counted from this rank's first, with 0 for other ranks' ids; and which are its own."""
    start, length = span
    own = (start <= ids) & (ids < start + length)
    return (ids - start) * own, own


def _embed_own(embed: Callable[[Tensor], Tensor], span: tuple[int, int], ids: Tensor) -> Tensor:
    ids, own = _own_ids(ids, span)
    return embed(ids) * own[:, None]


def _differentiate(group: Any, span: tuple[int, int], logits: Tensor, ids: Tensor) -> Tensor:
    """As `Head.differentiate`, on this rank's part of the vocabulary."""
    ids, own = _own_ids(ids, span)
    scores = logits.float()
    scores[:, span[1] :] = -torch.inf
    peak = scores.amax(1, keepdim=True)
    dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    picked = scores.sub_(peak).gather(1, ids).where(own, 0)
    picked, total = _summed(group, torch.stack([picked, scores.exp_().sum(1, keepdim=True)]))
    logits.copy_(scores.div_(total).scatter_add_(1, ids, -own.float()))
    return picked - total.log()


def _join_logits(mesh: Mesh, head: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    if len(inputs) > 1:  # With targets, the head gives scores, which are whole already.
        return output
    slices = [torch.empty_like(output) for _ in range(mesh.slice.count)]
    dist.all_gather(slices, output, mesh.tensor)
    return torch.cat(slices, 1)
