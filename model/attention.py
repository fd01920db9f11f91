"""Causal attention within each document.

It takes q, k and v as [tokens, heads, head_dim], and the head counts from those shapes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from model.kernels.pointwise import lookup

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass
class WithinDocuments:
    """Causal attention over documents laid end to end."""

    lengths: Sequence[int]
    boundaries: Tensor  # [documents + 1], int32, on the device

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        equal = len(set(self.lengths)) == 1
        # Full windows may get cuDNN's faster kernel, which is built anew for each shape.
        if _has_flash_kernel(q) and not (equal and self.lengths[0] % 256 == 0):
            varlen, grouped = _varlen_attention()
            if (group := q.shape[1] // k.shape[1]) > 1 and not grouped:
                k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
            ends, longest = self.boundaries, max(self.lengths)
            return varlen(q, k, v, ends, ends, longest, longest, window_size=(-1, 0), **grouped)
        if equal:
            rows = (x.unflatten(0, (len(self.lengths), -1)) for x in (q, k, v))
            return _attend(*rows).flatten(0, 1)
        documents = zip(*(x[None].split(list(self.lengths), 1) for x in (q, k, v)), strict=True)
        return torch.cat([_attend(*document) for document in documents], 1).squeeze(0)


def over_shared(attend: Attend, computed: Tensor, rows: Tensor) -> Attend:
    """Where only some tokens are `computed`, attention still sees whole documents."""

    def spread(x: Tensor) -> Tensor:
        # This backward pass sums in fp32, which that of index_select does not.
        return lookup(rows, x.flatten(1)).unflatten(1, x.shape[1:])

    return lambda q, k, v: attend(spread(q), spread(k), spread(v)).index_select(0, computed)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention on [documents, tokens, heads, head_dim]."""
    group = q.shape[2] // k.shape[2]
    if q.is_cpu and group > 1 and len(q) == 1:
        # The backward pass has one task for each key head, too few for the cores. As views, each
        # query head gets a key head of its own.
        q = q[0].unflatten(1, (-1, group)).transpose(0, 1)  # [kv_heads, tokens, group, head_dim]
        k, v = (x.transpose(0, 2).expand_as(q) for x in (k, v))
        return _attend(q, k, v).transpose(0, 1).flatten(1, 2)[None]
    if q.is_cuda and group > 1 and not _has_flash_kernel(q):
        # With grouped queries, CUDA would fall back to a kernel of quadratic memory.
        k, v, group = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2), 1
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=group > 1)
    return out.transpose(1, 2)


@cache
def _varlen_attention() -> tuple[Any, dict[str, bool]]:
    """And a switch, which torch 2.11 lacks, without which each query head needs its own keys."""
    from torch.nn.attention.varlen import varlen_attn  # It takes a second to import.

    switch = {"enable_gqa"} & {*signature(varlen_attn).parameters}
    return varlen_attn, dict.fromkeys(switch, True)


def _has_flash_kernel(q: Tensor) -> bool:
    fits = q.is_cuda and q.dtype != torch.float32 and q.shape[-1] in range(8, 129, 8)
    return fits and torch.cuda.get_device_capability(q.device) >= (8, 0)
