"""The language-model head, which never holds all logits at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from model.kernels.products import (
    ALIGNMENT,
    add_weight_gradient,
    computed_as,
    linear,
    project,
    project_back,
)

# Logits in one chunk: enough rows for an efficient matrix product, and no more.
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}
FROZEN_CHUNK_LOGITS = 2**26  # With no gradient of the weight to add up, fewer rows will do.


def chunk_rows(vocab_size: int, device: str, trained: bool = True) -> int:
    logits = CHUNK_LOGITS[device] if trained else min(CHUNK_LOGITS[device], FROZEN_CHUNK_LOGITS)
    rows = max(logits // vocab_size, 1)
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
    token_ids: Tensor  # Of the tokens that have rows of their own.


class SoftTargets(NamedTuple):
    """In place of ids: a row for each scored token, and what to make of logits and such rows."""

    rows: Tensor
    differentiate: Callable[[Tensor, Tensor], Tensor]


class TokenTable(nn.Module):
    """A row for each token. In a frozen table, new tokens have trained rows that replace theirs."""

    def __init__(self, vocab_size: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, dim))
        self.token_rows: nn.Parameter | None = None
        self.token_ids = torch.zeros(0, dtype=torch.int64, device="cpu")  # Sorted.
        self.own = slice(None)  # Those of them in this rank's part of the vocabulary.

    def new_tokens(self) -> tuple[Tensor, Tensor]:
        self.token_ids = self.token_ids.to(self.weight.device)
        rows = self.weight[:0].detach() if self.token_rows is None else self.token_rows
        return self.token_ids[self.own], rows[self.own]


class Head(TokenTable):
    """The loss runs inside this module's forward because that is when ZeRO-3 gathers its weight."""

    def __init__(self, dim: int, vocab_size: int) -> None:
        super().__init__(vocab_size, dim)
        self.softmax: Callable[[Tensor, Tensor], Tensor] = softmax_in_place
        self.differentiate: Callable[[Tensor, Tensor], Tensor] = self._differentiate

    def forward(
        self, hidden: Tensor, targets: Tensor | SoftTargets | None = None, each: bool = False
    ) -> Tensor:
        """The summed loss of `targets`, or `each` one's log-probability; with none, the logits."""
        ids, rows = self.new_tokens()
        if targets is None:
            logits = linear(hidden, self.weight, None)
            return logits.index_copy(1, ids, hidden @ rows.T) if len(ids) else logits
        if not isinstance(targets, SoftTargets):
            targets = SoftTargets(targets, self.differentiate)
        kernels = Kernels(computed_as(hidden), targets.differentiate, ids)
        inputs = hidden, self.weight, rows, targets.rows, kernels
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
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        scores, *ctx.gradients = _in_chunks(inputs, ctx.needs_input_grad[:3])
        return -scores.sum()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if g is None else g.mul_(grad_outputs[0]) for g in gradients), None, None


class LogProbabilities(torch.autograd.Function):
    """Each token's factor is known only later, so the backward pass computes the logits again."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs[:-1])
        ctx.kernels = inputs[-1]
        return _in_chunks(inputs, (False, False, False))[0]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted = (*ctx.saved_tensors, ctx.kernels), ctx.needs_input_grad[:3]
        return *_in_chunks(inputs, wanted, -grad_outputs[0])[1:], None, None


def _in_chunks(
    inputs: tuple[Any, ...], wanted: tuple[bool, ...], factors: Tensor | None = None
) -> tuple[Any, ...]:
    """The targets' log-probabilities and, where `wanted`, the gradients of the first three inputs
    for the sum of the tokens' losses, each times its factor. All are fp32."""
    hidden, weight, token_rows, targets, (dtype, differentiate, token_ids) = inputs
    grad_hidden, grad_weight, grad_rows = (
        torch.zeros_like(x, dtype=torch.float32) if on else None
        for x, on in zip(inputs, wanted, strict=False)
    )
    hidden, token_rows, vocabulary = hidden.to(dtype), token_rows.to(dtype), len(weight)
    weight = weight.to(dtype) if wanted[1] else weight
    log_probabilities = hidden.new_empty(len(hidden), 1, dtype=torch.float32)
    rows = chunk_rows(vocabulary, hidden.device.type, wanted[1])
    # Rows a multiple of 4 KiB apart would compete for the same lines of a CPU's cache.
    spare = -vocabulary % ALIGNMENT[hidden.device.type] + 16 * hidden.is_cpu
    buffer = hidden.new_empty(min(rows, len(hidden)), vocabulary + spare)
    for start in range(0, len(hidden), rows):
        span = slice(start, start + rows)
        chunk = hidden[span]
        spaced = buffer[: len(chunk)]
        logits = project(chunk, weight, spaced[:, :vocabulary])  # [rows, vocabulary]
        logits[:, token_ids] = chunk @ token_rows.T
        spaced[:, vocabulary:] = -torch.inf
        log_probabilities[span] = differentiate(spaced, targets[span, None])
        grad_logits, grad_new = logits, logits[:, token_ids]  # They were turned into that in place.
        grad_logits[:, token_ids] = 0
        weighted = chunk if factors is None else (chunk * factors[span, None]).type_as(chunk)
        if grad_hidden is not None:
            grad_hidden[span] = project_back(grad_logits, weight) + grad_new @ token_rows
        if grad_weight is not None:
            add_weight_gradient(grad_weight, grad_logits, weighted)
        if grad_rows is not None:
            grad_rows += grad_new.T @ weighted
    if grad_hidden is not None and factors is not None:
        grad_hidden *= factors[:, None]
    return log_probabilities[:, 0], grad_hidden, grad_weight, grad_rows
