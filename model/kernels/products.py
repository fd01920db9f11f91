"""A linear layer's matrix products, for a weight in any form in which it is kept.

One that is kept in fewer bits than it is computed with is unpacked some rows at a time.
"""

import math
import os
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from model.kernels.four_bit import Packed
from model.kernels.pointwise import is_by_hand

Matrix = Tensor | Packed
# On AMD's CPUs, torch's products (MKL) leave AVX-512 unused, and its convolutions (oneDNN) use it.
CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
CONVOLVES = "AMD" in CPU.get("cpu_name", "") and CPU.get("avx512_f", False)
LEAST_ROWS, LEAST_PRODUCTS = 64, 2**23  # Below these, a convolution gains nothing.
FEW_ROWS, LEAST_WEIGHTS = 128, 2**14
DILATION = [2, 2]  # It changes no 1 x 1 kernel, but makes torch choose oneDNN on one thread too.
if CONVOLVES:  # Each count of tokens has kernels of its own, and the usual 1,024 take 0.8 GB.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
SLICE_VALUES = {"cpu": 2**21, "cuda": 2**26}
# Added tokens can leave a vocabulary of any size, for which a GPU has only slow kernels.
ALIGNMENT = {"cpu": 1, "cuda": 64}


def computed_as(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def linear(x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
    autocast = torch.is_autocast_enabled(x.device.type)
    if isinstance(weight, Packed) or (weight.dtype != x.dtype and not autocast):
        product = Frozen.apply(x.to(computed_as(x)), weight)
    elif _has_few_rows(x, weight):
        product = _of_few_rows(x, weight)
    elif _convolves(x, weight):
        product = Convolution.apply(x, weight)
    else:
        return functional.linear(x, weight, bias)
    return product if bias is None else product + bias.type_as(product)


def project(x: Tensor, weight: Matrix, out: Tensor) -> Tensor:
    """x @ weight.T into `out`. This and the next two take no part in autograd."""
    for rows, part in _slices(weight, x):
        if _has_few_rows(x, part) or _convolves(x, part):
            out[:, rows] = linear(x, part, None)
        else:
            torch.mm(x, part.T, out=out[:, rows])
    return out


def project_back(grad: Tensor, weight: Matrix) -> Tensor:
    """grad @ weight. Slices are summed in fp32."""
    total = None
    for rows, part in _slices(weight, grad):
        own = grad[:, rows]
        own = _convolve_back(own, None, part, True)[0] if _convolves(own, part) else own @ part
        total = own if total is None else total.float().add_(own)
    assert total is not None
    return total


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """total += grad.T @ x, where the total is fp32."""
    for rows in _spans(total, x, in_slices=_convolves(x, total)):
        own, left = total[rows], grad[:, rows]
        if _convolves(x, own):
            own += _convolve_back(left, x, own, False)[1]
        elif x.dtype == own.dtype:
            own.addmm_(left.T, x)
        elif own.is_cuda:
            torch.addmm(own, left.T, x, out_dtype=own.dtype, out=own)
        else:
            own += left.T @ x


def _slices(weight: Matrix, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Rows of the weight, in the type of `x`."""
    if isinstance(weight, Packed):
        return ((rows, weight.unpack(rows, x.dtype)) for rows in _spans(weight, x, True))
    in_slices = weight.dtype != x.dtype or _convolves(x, weight)  # That copies its weight.
    return ((rows, weight[rows].to(x.dtype)) for rows in _spans(weight, x, in_slices))


def _spans(weight: Matrix, x: Tensor, in_slices: bool) -> Iterator[slice]:
    (count, width), device = weight.shape, x.device.type
    step = 64 * max(SLICE_VALUES[device] // (64 * width), 8) if in_slices else count
    edges = {*range(0, count, step), count - count % ALIGNMENT[device], count}
    return (slice(*span) for span in pairwise(sorted(edges)))


def _gains(x: Tensor, weight: Tensor) -> bool:
    plain = is_by_hand(x) and not torch.is_autocast_enabled("cpu")
    return plain and weight.numel() >= LEAST_WEIGHTS


def _has_few_rows(x: Tensor, weight: Tensor) -> bool:
    return _gains(x, weight) and 0 < len(x) < FEW_ROWS and not torch.is_grad_enabled()


def _convolves(x: Tensor, weight: Tensor) -> bool:
    gains = CONVOLVES and _gains(x, weight)
    return gains and len(x) >= max(LEAST_ROWS, LEAST_PRODUCTS / weight.numel())


def _of_few_rows(x: Tensor, weight: Tensor) -> Tensor:
    """As in generation. The weight goes on the left, where it is read once and not repacked."""
    if CONVOLVES and len(x) > 2:
        image = functional.conv2d(_as_image(weight), x[..., None, None], dilation=DILATION)
        return image[0, :, 0].contiguous()
    parts = math.gcd(len(weight), torch.get_num_threads())  # Or one thread would read all of it.
    columns = torch.bmm(weight.view(parts, -1, weight.shape[1]), x.T.expand(parts, -1, -1))
    return columns.view(-1, len(x)).T.contiguous()


class Frozen(torch.autograd.Function):
    """The backward pass unpacks the weight again, so no whole copy of it is ever kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Matrix) -> Tensor:
        ctx.weight = weight
        return project(x, weight, x.new_empty(len(x), len(weight)))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        return project_back(grad_outputs[0], ctx.weight).type_as(grad_outputs[0]), None


class Convolution(torch.autograd.Function):
    """x @ weight.T, where the tokens are an image of one row.

    As a column, a count of tokens with no small factors would be three times as slow.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _as_rows(functional.conv2d(_as_image(x), weight[..., None, None], dilation=DILATION))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return _convolve_back(grad_outputs[0], x, weight, ctx.needs_input_grad[0])


def _convolve_back(grad: Tensor, x: Tensor | None, weight: Tensor, wants_x: bool) -> Any:
    """The gradient of x, if it is wanted, and that of the weight, if x is given."""
    shaped = grad.new_empty(len(grad), weight.shape[1]) if x is None else x
    inputs = _as_image(grad), _as_image(shaped), weight[..., None, None]
    geometry = [1, 1], [0, 0], DILATION, False, [0, 0], 1
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
        *inputs, None, *geometry, [wants_x, x is not None, False]
    )
    return _as_rows(grad_x) if wants_x else None, None if x is None else grad_weight.flatten(1)


def _as_image(x: Tensor) -> Tensor:
    return x.contiguous()[None, None].permute(0, 3, 1, 2)  # [1, dim, 1, tokens], channels last


def _as_rows(image: Tensor) -> Tensor:
    return image[0, :, 0].T.detach()
