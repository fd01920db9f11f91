"""Schedules: pure functions from an update's number, from 1, to a share of the peak."""

import math
from collections.abc import Callable

import torch
from torch.optim.lr_scheduler import LambdaLR

from config.arguments import OptimArguments
from config.defaults import Rates
from config.errors import UserError

Schedule = Callable[[int], float]


def build_schedule(args: OptimArguments, rates: Rates) -> Schedule:
    if args.schedule == "deepspeed":
        return _deepspeed_schedule(args, rates)
    steps, warmup, floor = rates.steps, rates.warmup_steps, args.min_lr_ratio
    decay = (rates.decay_steps or 0) if args.schedule in ("wsd", "noam") else steps - warmup

    def share(update: int) -> float:
        if update <= warmup:
            return update / warmup
        if args.schedule == "constant":
            return 1.0
        # Counted in finished updates, so that the last update is still above the floor.
        left = min(max(steps - update + 1, 0) / max(decay, 1), 1.0)
        if args.schedule == "cosine":
            left = (1 - math.cos(math.pi * left)) / 2
        height = max(math.sqrt(warmup / update), floor) if args.schedule == "noam" else 1.0
        return height if args.schedule == "noam" and not decay else floor + (height - floor) * left

    return share


def build_scheduler(optimizer: torch.optim.Optimizer, schedule: Schedule, done: int) -> LambdaLR:
    """A scheduler whose next update is the one after `done`."""
    return LambdaLR(optimizer, lambda finished: schedule(finished + 1), last_epoch=done - 1)


def _deepspeed_schedule(args: OptimArguments, rates: Rates) -> Schedule:
    """Read the rates off DeepSpeed's own scheduler, so that its block means the same anywhere."""
    from config.deepspeed_import import deepspeed

    assert args.deepspeed_scheduler
    peak, kind = rates.peak, args.deepspeed_scheduler["type"]
    filled: dict[str, float | None] = {"warmup_num_steps": rates.warmup_steps}
    if kind != "WarmupCosineLR":
        filled |= {"warmup_min_lr": 0.0, "warmup_max_lr": peak}
    if kind != "WarmupLR":
        filled["total_num_steps"] = rates.steps
    given = {k: v for k, v in args.deepspeed_scheduler.get("params", {}).items() if v != "auto"}

    probe = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=peak)
    try:
        scheduler = getattr(deepspeed.runtime.lr_schedules, kind)(probe, **filled | given)
    except ValueError as error:
        raise UserError(f"the DeepSpeed file's scheduler block is refused: {error}") from error
    first = probe.param_groups[0]["lr"]

    def share(update: int) -> float:
        # The engine steps its scheduler after each update, to iteration 0 after the first.
        scheduler.step(max(update - 2, 0))
        rate = first if update == 1 else probe.param_groups[0]["lr"]
        return rate / peak if peak else 0.0

    return share
