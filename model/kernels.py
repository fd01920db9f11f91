"""Faster forms of the norm, the gate and the linear layers, for a CPU in fp32.

There, torch builds the first two out of small steps and keeps each step's result. A GPU has a fused
norm, and compiling fuses both, so those take the plain formulas.
"""

import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# On AMD's CPUs, torch's products (MKL) leave AVX-512 unused, and its convolutions (oneDNN) use it.
CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
CONVOLVES = "AMD" in CPU.get("cpu_name", "") and CPU.get("avx512_f", False)
LEAST_ROWS, LEAST_PRODUCTS = 64, 2**23  # Below these, a convolution gains nothing.
FEW_ROWS, LEAST_WEIGHTS = 128, 2**14
DILATION = [2, 2]  # It changes no 1 x 1 kernel, but makes torch choose oneDNN on one thread too.
if CONVOLVES:  # Each count of tokens has kernels of its own, and the usual 1,024 take 0.8 GB.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _by_hand(x) or torch.is_autocast_enabled("cpu") or weight.numel() < LEAST_WEIGHTS:
        return functional.linear(x, weight, bias)
    if 0 < len(x) < FEW_ROWS and not torch.is_grad_enabled():
        product = _of_few_rows(x, weight)
    elif CONVOLVES and len(x) >= max(LEAST_ROWS, LEAST_PRODUCTS / weight.numel()):
        product = Convolution.apply(x, weight)
    else:
        return functional.linear(x, weight, bias)
    return product if bias is None else product + bias


def _of_few_rows(x: Tensor, weight: Tensor) -> Tensor:
    """As in generation. The weight goes on the left, where it is read once and not repacked."""
    if CONVOLVES and len(x) > 2:
        image = functional.conv2d(_as_image(weight), x[..., None, None], dilation=DILATION)
        return image[0, :, 0].contiguous()
    parts = math.gcd(len(weight), torch.get_num_threads())  # Or one thread would read all of it.
    columns = torch.bmm(weight.view(parts, -1, weight.shape[1]), x.T.expand(parts, -1, -1))
    return columns.view(-1, len(x)).T.contiguous()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if _by_hand(x) and torch.is_grad_enabled():
        return RootMeanSquareNorm.apply(x, weight, eps)
    if _by_hand(x):
        return (x * _norm_scale(x, eps)).mul_(weight)
    return functional.rms_norm(x, x.shape[-1:], weight, eps).type_as(x)


def _norm_scale(x: Tensor, eps: float) -> Tensor:
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
    return squares.div_(x.shape[-1]).add_(eps).rsqrt_()


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    by_hand = _by_hand(gate) and torch.is_grad_enabled()
    return Gate.apply(gate, up) if by_hand else functional.silu(gate) * up


def lookup(ids: Tensor, table: Tensor) -> Tensor:
    """Rows of a table. In half precision, a CPU would round each row's gradient at every token."""
    if not table.is_cpu or table.dtype == torch.float32 or not torch.is_grad_enabled():
        return functional.embedding(ids, table)
    distinct, rows = ids.unique(return_inverse=True)
    return functional.embedding(rows, functional.embedding(distinct, table).float()).type_as(table)


def _by_hand(x: Tensor) -> bool:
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
        return (
            grad_x.addcmul_(scale, grad @ weight[:, None], value=1 / len(weight)),
            grad_weight,
            None,
        )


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


class Convolution(torch.autograd.Function):
    """x @ weight.T, where the tokens are an image of one row.

    As a column, a count of tokens with no small factors would be three times as slow.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _as_rows(functional.conv2d(_as_image(x), weight[..., None, None], dilation=DILATION))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (grad,) = ctx.saved_tensors, grad_outputs
        x = grad.new_empty(len(grad), weight.shape[1]) if x is None else x  # Only its shape counts.
        inputs = _as_image(grad), _as_image(x), weight[..., None, None]
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
            *inputs,
            None,
            [1, 1],
            [0, 0],
            DILATION,
            False,
            [0, 0],
            1,
            [*ctx.needs_input_grad, False],
        )
        wants_x, wants_weight = ctx.needs_input_grad
        grad_weight = grad_weight.flatten(1) if wants_weight else None
        return _as_rows(grad_x) if wants_x else None, grad_weight


def _as_image(x: Tensor) -> Tensor:
    return x.contiguous()[None, None].permute(0, 3, 1, 2)  # [1, dim, 1, tokens], channels last


def _as_rows(image: Tensor) -> Tensor:
    return image[0, :, 0].T.detach()
