"""A loss that jumps and does not come back, and the rollback that mends it.

The verdict rests on the losses and the train state alone, so it is the same on any layout, after
any kill, and wherever checkpoints fell.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from config.errors import DivergedError
from config.logs import log, near
from runs.endings import Rollback
from runs.folder import RunFolder
from runs.metrics import Metrics
from runs.sinks.run_log import RECORDED
from runs.state import LEAD, TrainState
from trainer.guards.numbers import has_diverged

REMEMBERED, LEVEL_OF = 24, 7  # Steps that give the loss's noise, and its level.
LEAST_JUMP, LEAST_SHARE, NOISES = 0.3, 0.2, 4  # A jump is above all of these.
AT_ONCE = 3  # Times as much, where no later step can bear it out.
GRACE = 5  # Steps in which the loss finds its level, at the start or on a new course.
MOST_APART = 128  # Steps between two probes.
NOT_FINITE = 1e30  # JSON has no such number.


class Spike(NamedTuple):
    step: int  # The first whose loss was up.
    first: int  # The first that may have led to it.
    before: float | None  # The loss of fixed examples.
    after: float | None  # None if it is not finite.


@dataclass(frozen=True)
class SpikeGuard:
    """The steps' losses raise a suspicion. A probe, which is the loss of a few fixed examples at
    fixed steps, tells hard data from ruined weights."""

    patience: int
    sample_loss: Callable[[], float]
    probe: Callable[[], float]

    def __call__(self, state: TrainState, line: Metrics, now: bool) -> Spike | None:
        """Judge a step that has been counted. With `now`, there is no later one to wait for."""
        has_stayed, sample = len(state.jumped_losses) >= self.patience, line.get("sample_loss")
        looks_bad = state.jumped_at or (sample is not None and _has_jumped(state, sample))
        if (has_stayed or (now and looks_bad)) and (spike := self._verdict(state, sample)):
            return spike
        if has_stayed:  # It was the data, so these are part of the level.
            usable = (loss for loss in state.jumped_losses if loss < NOT_FINITE)
            state.recent_losses = (*state.recent_losses, *usable)[-REMEMBERED:]
            state.jumped_losses, state.jumped_at = (), None
        if state.jumped_at == state.step - 1:  # Ruined weights soon learn a part of it again.
            state.probe_at_jump = min(NOT_FINITE, self.probe()) if state.probes else None
        elif not state.jumped_at:
            state.probe_at_jump = None
        if _is_probed(state) and not (now or state.jumped_at):
            state.probes = (*state.probes, (state.step, min(NOT_FINITE, self.probe())))[-2:]
        return None

    def change_length(self, state: TrainState, rollbacks: list[Rollback]) -> None:
        """A new schedule is a new course, unless the weights are in doubt. Then the next steps
        must be judged by the last ones."""
        in_doubt = state.jumped_at or any(event.step > state.step for event in rollbacks)
        earlier = [loss for at, loss in state.probes if at <= state.step - LEAD]
        if earlier and not in_doubt:
            in_doubt = not self.probe() <= earlier[-1] + _least_jump(earlier[-1])
        if not in_doubt:
            state.change_course()

    def _verdict(self, state: TrainState, sample: float | None) -> Spike | None:
        step = state.jumped_at or state.step + 1
        first = max(step - LEAD, state.floor_step + 1)
        if earlier := [loss for at, loss in state.probes if at < first]:
            before, after = earlier[-1], max(self.probe(), state.probe_at_jump or 0)
            least = _least_jump(before)
            if len(state.jumped_losses) < self.patience:
                least *= AT_ONCE
            elif state.recent_losses:  # Half of what the steps' losses rose by, at least.
                least = max(least, (median(state.jumped_losses) - _level(state)) / 2)
            if not after <= before + least:
                return Spike(step, first, before, after if after < NOT_FINITE else None)
        if has_diverged(sample := self.sample_loss() if sample is None else sample, state):
            return Spike(
                step, first, state.start_sample_loss, sample if sample < NOT_FINITE else None
            )
        return None


def count_loss(state: TrainState, loss: float) -> None:
    """A loss that has jumped is back once it has come down half way."""
    if _has_jumped(state, loss, 0.5 if state.jumped_at else 1):
        state.jumped_at = state.jumped_at or state.step
        state.jumped_losses = (*state.jumped_losses, min(NOT_FINITE, loss))
    else:  # Those that came back are part of its noise.
        finite = (loss for loss in (*state.jumped_losses, loss) if loss < NOT_FINITE)
        state.recent_losses = (*state.recent_losses, *finite)[-REMEMBERED:]
        state.jumped_losses, state.jumped_at = (), None


def _least_jump(loss: float) -> float:
    return max(LEAST_JUMP, LEAST_SHARE * loss)


def _level(state: TrainState) -> float:
    """A median lags behind a loss that falls steadily, so then the last loss stands for it."""
    recent = state.recent_losses[-LEVEL_OF:]
    is_falling = all(before > after for before, after in pairwise(recent))
    return recent[-1] if is_falling else median(recent)


def _has_jumped(state: TrainState, loss: float, share: float = 1) -> bool:
    """GRPO does not aim to lower its loss, so there it need only be a number."""
    is_judged = state.start_sample_loss is not None and state.step > state.course_step + GRACE
    if not (is_judged and state.recent_losses):
        return has_diverged(loss, state)
    noise = median([abs(b - a) for a, b in pairwise(state.recent_losses)] or [0])
    jump = max(_least_jump(_level(state)), NOISES * noise)
    return loss > _level(state) + share * jump or has_diverged(loss, state)


def _is_probed(state: TrainState) -> bool:
    """At 2, 4, 6, 8, 12, 16, 24, 32, 48 steps and so on, as the loss falls ever more slowly."""
    steps = state.step - state.course_step
    apart = min(max(2 ** (steps.bit_length() - 2), 2), MOST_APART)
    return state.start_sample_loss is not None and steps % apart == 0


def roll_back(run: RunFolder, spike: Spike, most: int) -> None:
    """Leave the folder as if the run had been killed before the spike, with a record of it.

    Checkpoints go first. After a kill between the two, the run just meets the spike once more.
    """
    store, earlier = run.checkpoints, run.rollbacks
    again = any(abs(spike.step - event.step) <= LEAD + 1 for event in earlier)
    left_out = list(range(spike.first, spike.step + 1)) if again else []
    event = Rollback(spike.step, spike.before, spike.after, 0, left_out)
    if len(earlier) >= most:
        store.discard(max(spike.step - 1, spike.first))
        sound = store.last_resumable and near(store.last_resumable.path)
        raise DivergedError(
            f"the run has diverged: {event.cause}, and --train.rollbacks {most} allows no more "
            "rollbacks. The ruined weights are not kept. Use a lower --optim.lr or more "
            "--optim.warmup_steps, and a new --output_dir"
            + f"; --resume_from {sound} keeps what was learnt"
            * bool(sound)
        )
    store.discard(spike.first)
    event = event._replace(back_to=store.last_resumable.state.step if store.last_resumable else 0)
    log.warning("Rollback %d of at most %d: %s", len(earlier) + 1, most, event, extra=RECORDED)
    run.roll_back(event)
