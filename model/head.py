"""The language-model head, which never holds all logits at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from model.kernels import linear

# Logits in one chunk: enough rows for an efficient matrix product, and no more.
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}
# Added tokens can leave a vocabulary of any size, for which a GPU has only slow kernels.
ALIGNMENT = {"cpu": 1, "cuda": 64}


def chunk_rows(vocab_size: int, device: str) -> int:
    rows = max(CHUNK_LOGITS[device] // vocab_size, 1)
    return rows - rows % 128 or rows


def softmax_in_place(logits: Tensor, ids: Tensor) -> Tensor:
    """Turn logits into probabilities, and return the logarithm of those of `ids`, in fp32."""
    scores = logits.float()
    torch.log_softmax(scores, -1, out=scores)
    picked = scores.gather(1, ids)
    logits.copy_(scores.exp_())
    return picked


class Kernels(NamedTuple):
    dtype: torch.dtype  # Of the matrix products.
    differentiate: Callable[[Tensor, Tensor], Tensor]


class SoftTargets(NamedTuple):
    """In place of ids: a row for each scored token, and what to make of logits and such rows."""

    rows: Tensor
    differentiate: Callable[[Tensor, Tensor], Tensor]


class Head(nn.Linear):
    """The loss runs inside this module's forward because that is when ZeRO-3 gathers its weight."""

    def __init__(self, dim: int, vocab_size: int) -> None:
        super().__init__(dim, vocab_size, bias=False)
        self.softmax: Callable[[Tensor, Tensor], Tensor] = softmax_in_place
        self.differentiate: Callable[[Tensor, Tensor], Tensor] = self._differentiate

    def forward(
        self, hidden: Tensor, targets: Tensor | SoftTargets | None = None, each: bool = False
    ) -> Tensor:
        """The summed loss of `targets`, or `each` one's log-probability; with none, the logits."""
        if targets is None:
            return linear(hidden, self.weight, None)
        device = hidden.device.type
        autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else self.weight.dtype
        soft = (
            targets
            if isinstance(targets, SoftTargets)
            else SoftTargets(targets, self.differentiate)
        )
        inputs = hidden, self.weight, soft.rows, Kernels(dtype, soft.differentiate)
        if each or not torch.is_grad_enabled():
            log_probabilities = LogProbabilities.apply(*inputs)
            return log_probabilities if each else -log_probabilities.sum()
        return SummedLoss.apply(*inputs)

    def _differentiate(self, logits: Tensor, ids: Tensor) -> Tensor:
        """Turn logits into their gradient, softmax - one_hot. Returns the log-probabilities."""
        picked = self.softmax(logits, ids)
        logits.scatter_(1, ids, picked.expm1().type_as(logits))
        return picked


class SummedLoss(torch.autograd.Function):
    """A sum's gradient is known up to one factor, so each chunk's is formed while its logits
    are at hand. They are then neither stored nor computed again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kernels: Kernels
    ) -> Tensor:
        scores, *ctx.gradients = _in_chunks(
            hidden, weight, targets, kernels, ctx.needs_input_grad[:2]
        )
        return -scores.sum()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if g is None else g.mul_(grad_outputs[0]) for g in gradients), None, None


class LogProbabilities(torch.autograd.Function):
    """Each token's factor is known only later, so the backward pass computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kernels: Kernels
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.kernels = kernels
        return _in_chunks(hidden, weight, targets, kernels, (False, False))[0]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        wanted, factors = ctx.needs_input_grad[:2], -grad_outputs[0]
        return *_in_chunks(hidden, weight, targets, ctx.kernels, wanted, factors)[1:], None, None


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    kernels: Kernels,
    wanted: tuple[bool, bool],
    factors: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The targets' log-probabilities and, where `wanted`, the gradients of `hidden` and `weight`
    for the sum of the tokens' losses, each times its factor. All three are fp32."""
    hidden, weight, vocabulary = hidden.to(kernels.dtype), weight.to(kernels.dtype), len(weight)
    if padding := -vocabulary % ALIGNMENT[hidden.device.type]:
        weight = nn.functional.pad(weight, (0, 0, 0, padding))
    grad_hidden = torch.empty_like(hidden, dtype=torch.float32) if wanted[0] else None
    grad_weight = torch.zeros_like(weight, dtype=torch.float32) if wanted[1] else None
    log_probabilities = hidden.new_empty(len(hidden), 1, dtype=torch.float32)
    rows = chunk_rows(len(weight), hidden.device.type)
    # Rows a multiple of 4 KiB apart would compete for the same lines of a CPU's cache.
    buffer = hidden.new_empty(min(rows, len(hidden)), len(weight) + 16 * hidden.is_cpu)
    for start in range(0, len(hidden), rows):
        span = slice(start, start + rows)
        chunk, ids = hidden[span], targets[span, None]
        spaced = buffer[: len(chunk)]
        logits = torch.mm(chunk, weight.T, out=spaced[:, : len(weight)])  # [rows, vocabulary]
        spaced[:, vocabulary:] = -torch.inf
        log_probabilities[span] = kernels.differentiate(spaced, ids)
        grad_logits = logits  # They were turned into that in place.
        if grad_hidden is not None:
            grad_hidden[span] = grad_logits @ weight
        if grad_weight is not None:
            weighted = chunk if factors is None else (chunk * factors[span, None]).type_as(chunk)
            _add_product(grad_weight, grad_logits.T, weighted)
    if grad_hidden is not None and factors is not None:
        grad_hidden *= factors[:, None]
    if grad_weight is not None and padding:
        grad_weight = grad_weight[:vocabulary]
    return log_probabilities[:, 0], grad_hidden, grad_weight


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right
