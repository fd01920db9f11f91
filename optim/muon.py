"""The optimizers: AdamW, and Muon for some parameter groups with AdamW for the others.

Under ZeRO, Muon is handed flat slices whose gradients the engine has already unscaled, clipped and
checked, just as for AdamW. Momentum is element-wise, so it stays sliced. Only the orthogonalisation
needs whole matrices, and the ranks share those out.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optim.parts import Part

COEFFICIENTS = 3.4445, -4.7750, 2.0315  # Of the quintic iteration, from Muon's authors.
BATCH_VALUES = 2**26


def orthogonalise(matrices: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each of [matrices, rows, columns] near 1, by Newton-Schulz."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)).to(dtype)
    a, b, c = COEFFICIENTS
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class AdamW(torch.optim.AdamW):
    """The fused kernel divides by the one and skips on the other, with no wait for the device."""

    grad_scale: Tensor
    found_inf: Tensor


class Muon(AdamW):
    dtype = torch.float32  # Of the iteration.
    _parts: dict[Tensor, list[Part]] | None = None
    _device: torch.device | None = None

    def share_out(self, parts: Iterable[Part], device: torch.device) -> None:
        """Say which parameters lie in each flat buffer. Ranks exchange tensors on `device`."""
        self._parts, self._device = defaultdict(list), device
        for part in parts:
            self._parts[part.flat].append(part)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        # As the fused AdamW, obey the skip and the scale that the plain trainer sets.
        if not getattr(self, "found_inf", False):
            for group in (group for group in groups if "muon_steps" in group and group["params"]):
                self._update(group, getattr(self, "grad_scale", None))
        self.param_groups = [group for group in groups if "muon_steps" not in group]
        super().step()
        self.param_groups = groups

    def _update(self, group: dict[str, Any], scale: Tensor | None) -> None:
        by_shape: dict[torch.Size, list[Part]] = defaultdict(list)
        for flat in group["params"]:
            state = self.state[flat]
            gradient = flat.grad if scale is None else flat.grad.div_(scale)
            if not state:
                state |= {"step": flat.new_zeros(()), "momentum": torch.zeros_like(flat)}
            state["step"] += 1
            state["momentum"].lerp_(gradient, 1 - group["muon_momentum"])
            gradient.lerp_(state["momentum"], group["muon_momentum"])  # Nesterov's direction.
            flat.mul_(1 - group["lr"] * group["weight_decay"])
            whole = [Part(flat.shape, flat, 0, 0, flat.numel())]
            for part in self._parts[flat] if self._parts else whole:
                by_shape[part.shape].append(part)

        ranks = dist.get_world_size() if self._parts else 1
        for shape, parts in by_shape.items():
            # This gives the update AdamW's typical size, so that one rate can serve both.
            rate = group["lr"] * 0.2 * max(shape) ** 0.5
            count = max(BATCH_VALUES // shape.numel(), min(ranks, 8))
            for batch in (parts[start : start + count] for start in range(0, len(parts), count)):
                updates = self._orthogonal(batch, group["muon_steps"], ranks)
                for part, update in zip(batch, updates, strict=True):
                    own = part.in_whole(update).to(part.flat.device)
                    part.in_buffer(part.flat).sub_(own, alpha=rate)

    def _orthogonal(self, parts: list[Part], steps: int, ranks: int) -> Tensor:
        device = self._device or parts[0].flat.device
        stack = torch.zeros(len(parts), *parts[0].shape, device=device)
        for part, matrix in zip(parts, stack, strict=True):
            assert part.flat.grad is not None
            part.in_whole(matrix).copy_(part.in_buffer(part.flat.grad))
        if ranks == 1:
            return orthogonalise(stack, steps, self.dtype)
        dist.all_reduce(stack)
        mine = slice(dist.get_rank(), None, ranks)
        done = orthogonalise(stack[mine], steps, self.dtype)
        stack.zero_()[mine] = done
        dist.all_reduce(stack)
        return stack
