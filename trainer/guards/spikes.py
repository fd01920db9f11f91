"""A loss that jumps and does not come back, and the rollback that mends it.

The verdict rests on the losses and the train state alone, so it is the same on any layout, after
any kill, and wherever checkpoints fell.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from config.errors import DivergedError
from config.logs import log, near
from runs.endings import RECORDED, Rollback
from runs.folder import RunFolder
from runs.metrics import Metrics
from runs.state import LEAD, TrainState
from trainer.guards.numbers import has_diverged

REMEMBERED, LEVEL_OF = 24, 7  # Steps that give the loss's noise, and its level.
LEAST_JUMP, LEAST_SHARE, NOISES = 0.3, 0.2, 4  # A jump is above all of these.
NOT_FINITE = 1e30  # JSON has no such number.


class Spike(NamedTuple):
    step: int  # The first whose loss was up.
    first: int  # The first that may have led to it.
    level: float | None
    loss: float | None  # On the fixed sample. None if it is not finite.


@dataclass(frozen=True)
class SpikeGuard:
    """The steps' losses raise a suspicion. A fixed sample tells hard data from ruined weights."""

    patience: int
    in_order: bool  # The data is not shuffled as a whole, so its own level may change.
    sample_loss: Callable[[], float]

    def __call__(self, state: TrainState, line: Metrics, now: bool, leaving: bool) -> Spike | None:
        """Judge a step that has been counted. With `now`, there is no later one to wait for."""
        has_stayed, sample = len(state.jumped_losses) >= self.patience, line.get("sample_loss")
        if leaving and (state.jumped_at or sample is not None):  # Such weights cannot be saved.
            sample = self.sample_loss() if sample is None else sample
            now = now or has_diverged(sample, state)
        if sample is None and (has_stayed or (now and state.jumped_at)):
            sample = self.sample_loss()
        if sample is None:
            return None
        if (has_stayed or now) and self._is_ruined(state, sample, has_stayed):
            step = state.jumped_at or state.step + 1
            first, loss = max(step - LEAD, state.floor_step + 1), sample
            return Spike(step, first, _level(state), loss if math.isfinite(loss) else None)
        if has_stayed:  # It was the data, so this is the new level.
            state.recent_losses = tuple(loss for loss in state.jumped_losses if loss < NOT_FINITE)
            state.jumped_losses, state.jumped_at = (), None
        if not (state.jumped_at or _has_jumped(state, sample)):
            state.usual_sample_loss = sample
        return None

    def _is_ruined(self, state: TrainState, sample: float, has_stayed: bool) -> bool:
        level, start = _level(state), state.start_sample_loss
        if has_diverged(sample, state) or level is None or start is None:
            return has_diverged(sample, state)
        usual = state.usual_sample_loss
        is_worse = sample > (0.8 * start if usual is None else usual + LEAST_JUMP)
        if not has_stayed:
            return usual is not None and is_worse and _has_jumped(state, sample)
        is_up = sample > (level + min(state.jumped_losses)) / 2
        return is_up and (is_worse or not self.in_order)


def _level(state: TrainState) -> float | None:
    return median(state.recent_losses[-LEVEL_OF:]) if state.recent_losses else None


def _has_jumped(state: TrainState, loss: float, share: float = 1) -> bool:
    """GRPO does not aim to lower its loss, so there it need only be a number."""
    level, is_judged = _level(state), state.start_sample_loss is not None
    if level is None or not is_judged or state.step <= state.grace_until:
        return has_diverged(loss, state)
    noise = median([abs(b - a) for a, b in pairwise(state.recent_losses)] or [0])
    jump = max(LEAST_JUMP, LEAST_SHARE * level, NOISES * noise)
    return loss > level + share * jump or has_diverged(loss, state)


def count_loss(state: TrainState, loss: float) -> None:
    """A loss that has jumped is back once it has come down half way."""
    if _has_jumped(state, loss, 0.5 if state.jumped_at else 1):
        state.jumped_at = state.jumped_at or state.step
        state.jumped_losses = (*state.jumped_losses, loss if math.isfinite(loss) else NOT_FINITE)
    else:
        state.recent_losses = (*state.recent_losses, loss)[-REMEMBERED:]
        state.jumped_losses, state.jumped_at = (), None


def roll_back(run: RunFolder, spike: Spike, most: int) -> None:
    """Leave the folder as if the run had been killed before the spike, with a record of it.

    Checkpoints go first. After a kill between the two, the run just meets the spike once more.
    """
    store, earlier = run.checkpoints, run.rollbacks
    again = any(abs(spike.step - event.step) <= LEAD + 1 for event in earlier)
    left_out = list(range(spike.first, spike.step + 1)) if again else []
    event = Rollback(spike.step, spike.level, spike.loss, 0, left_out)
    if len(earlier) >= most:
        store.discard(max(spike.step - 1, spike.first))
        sound = store.latest and store.latest.resumable and near(store.latest.path)
        raise DivergedError(
            f"the run has diverged: {event.cause}, and --train.rollbacks {most} allows no more "
            "rollbacks. The ruined weights are not kept. Use a lower --optim.lr or more "
            "--optim.warmup_steps, and a new --output_dir"
            + f"; --resume_from {sound} keeps what was learnt"
            * bool(sound)
        )
    store.discard(spike.first)
    while store.latest and not store.latest.resumable:
        store.discard(store.latest.state.step)
    event = event._replace(back_to=store.latest.state.step if store.latest else 0)
    log.warning("Rollback %d of at most %d: %s", len(earlier) + 1, most, event, extra=RECORDED)
    run.roll_back(event)
