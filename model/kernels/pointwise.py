"""Faster forms of the norm and the gate, for a CPU in fp32.

There, torch builds them out of small steps and keeps each step's result. A GPU has a fused norm,
and compiling fuses both, so those take the plain formulas.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if is_by_hand(x) and torch.is_grad_enabled():
        return RootMeanSquareNorm.apply(x, weight, eps)
    if is_by_hand(x):
        return (x * _norm_scale(x, eps)).mul_(weight)
    return functional.rms_norm(x, x.shape[-1:], weight, eps).type_as(x)


def _norm_scale(x: Tensor, eps: float) -> Tensor:
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
    return squares.div_(x.shape[-1]).add_(eps).rsqrt_()


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    by_hand = is_by_hand(gate) and torch.is_grad_enabled()
    return Gate.apply(gate, up) if by_hand else functional.silu(gate) * up


def lookup(ids: Tensor, table: Tensor) -> Tensor:
    """Rows of a table. In half precision, a CPU would round each row's gradient at every token."""
    learns = table.requires_grad and torch.is_grad_enabled()
    if not table.is_cpu or table.dtype == torch.float32 or not learns:
        return functional.embedding(ids, table)
    distinct, rows = ids.unique(return_inverse=True)
    return functional.embedding(rows, functional.embedding(distinct, table).float()).type_as(table)


def is_by_hand(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()


class RootMeanSquareNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _norm_scale(x, eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, scale), (grad,) = ctx.saved_tensors, grad_outputs
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, x.shape[-1:], torch.zeros_like(scale), scale, weight, None, wanted
        )
        # That is a layer norm's gradient at mean 0. It took off the mean's term, which we lack.
        grad_x.addcmul_(scale, grad @ weight[:, None], value=1 / len(weight))
        return grad_x, grad_weight, None


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor]:
        (gate, up), (grad,) = ctx.saved_tensors, grad_outputs
        grad_gate = grad * up
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, functional.silu(gate).mul_(grad)
