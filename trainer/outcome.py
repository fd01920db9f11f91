"""What the ranks agree on after a step."""

import math
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from parallel.ranks import Ranks
from trainer.signals import STOPS, Stop


class Outcome(NamedTuple):
    means: dict[str, float]  # The task's. There are none if the step was left out.
    grad_norm: float = 0.0
    stop: Stop | None = None
    overdue: bool = False  # For a checkpoint, by the clock.
    saving: bool = True  # A rank may still be writing one.

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


def agree(
    ranks: Ranks, sums: dict[str, Tensor], grad_norm: Tensor, divisor: int, votes: list[bool]
) -> Outcome:
    """Sum the metrics and the `votes` (overdue, saving, each of STOPS) in one message."""
    cast = torch.tensor(votes).to(ranks.device, non_blocking=True)
    shares = ranks.without_repeats(torch.stack([*sums.values()]).float()) / divisor
    agreed = torch.cat([grad_norm[None], ranks.sum(torch.cat([cast, shares]))])
    norm, overdue, saving, *rest = agreed.tolist()  # The step's one wait for the device.
    stop, means = next(compress(STOPS, rest), None), zip(sums, rest[len(STOPS) :], strict=True)
    return Outcome(dict(means), norm, stop, bool(overdue), bool(saving))
