"""The language-model head, which never holds all logits at once."""

from typing import Any

import torch
from torch import Tensor, nn

# Logits in one chunk: enough rows for an efficient matrix product, and no more.
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**27}


class Head(nn.Linear):
    """The loss runs inside this module's forward because that is when ZeRO-3 gathers its weight."""

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        """The summed cross-entropy of `targets`; without targets, the logits."""
        if targets is None:
            return super().forward(hidden)
        return ChunkedCrossEntropy.apply(hidden, self.weight, targets, torch.is_grad_enabled())


class ChunkedCrossEntropy(torch.autograd.Function):
    """A sum's gradient is known up to one factor, so each chunk's is formed while its logits
    are at hand. They are then neither stored nor computed again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, train: bool) -> Tensor:
        device = hidden.device.type
        autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else weight.dtype
        ctx.dtypes = hidden.dtype, weight.dtype
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        grad_hidden = grad_weight = None
        if train and ctx.needs_input_grad[0]:
            grad_hidden = torch.empty_like(hidden)
        if train and ctx.needs_input_grad[1]:
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)

        rows = max(CHUNK_LOGITS[device] // len(weight), 1)
        buffer = hidden.new_empty(min(rows, len(hidden)), len(weight))
        loss = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), rows):
            chunk, wanted = hidden[start : start + rows], targets[start : start + rows, None]
            logits = torch.mm(chunk, weight.T, out=buffer[: len(chunk)])  # [rows, vocabulary]
            scores = logits.float()
            torch.log_softmax(scores, -1, out=scores)
            log_probabilities = scores.gather(1, wanted)
            loss -= log_probabilities.sum()
            if not train:
                continue
            # The gradient of the logits is softmax - one_hot.
            scores.exp_().scatter_(1, wanted, log_probabilities.expm1())
            grad_logits = logits.copy_(scores)
            if grad_hidden is not None:
                torch.mm(grad_logits, weight, out=grad_hidden[start : start + rows])
            if grad_weight is not None and dtype == torch.float32:
                grad_weight.addmm_(grad_logits.T, chunk)
            elif grad_weight is not None:
                grad_weight += grad_logits.T @ chunk
        ctx.gradients = grad_hidden, grad_weight
        return loss

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (factor,) = grad_outputs
        gradients, ctx.gradients = ctx.gradients, None
        scaled = (
            None if grad is None else grad.float().mul_(factor).to(dtype)
            for grad, dtype in zip(gradients, ctx.dtypes, strict=True)
        )
        return *scaled, None, None
