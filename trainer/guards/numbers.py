"""What bad numbers lead to: a skipped update, a lower loss scale, the end of the run."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from config.errors import DivergedError
from config.logs import log
from data.loader import Step
from runs.metrics import Metrics
from runs.sinks.run_log import RECORDED
from runs.state import TrainState
from trainer.outcome import Outcome


@dataclass(frozen=True)
class LossScaling:
    """fp16's dynamic loss scale, one rule for both paths. The names are a DeepSpeed file's."""

    loss_scale: float = 0  # Above 0, the scale is fixed.
    initial_scale_power: float = 16
    loss_scale_window: float = 1000
    hysteresis: float = 1
    consecutive_hysteresis: bool = False
    min_loss_scale: float = 1

    def start(self, state: TrainState, precision: str) -> None:
        scale = self.loss_scale or state.loss_scale or 2.0**self.initial_scale_power
        state.loss_scale = scale if precision == "fp16" else None

    def adjust(self, state: TrainState, overflowed: bool) -> None:
        if self.loss_scale or state.loss_scale is None:
            return
        if overflowed:
            state.overflows, state.steps_at_scale = state.overflows + 1, 0
            if state.overflows >= self.hysteresis:
                state.loss_scale = max(state.loss_scale / 2, self.min_loss_scale)
            return
        state.steps_at_scale = state.steps_at_scale + 1
        if self.consecutive_hysteresis:
            state.overflows = 0
        if state.steps_at_scale >= self.loss_scale_window:
            state.loss_scale, state.steps_at_scale, state.overflows = state.loss_scale * 2, 0, 0


def has_diverged(loss: float, state: TrainState) -> bool:
    """Far worse than the untrained model was on the training data, or no number at all."""
    if (start := state.start_sample_loss) is None:
        return not math.isfinite(loss)
    return not loss <= max(1.5 * start, start + 2)


def was_hardly_trained(state: TrainState) -> bool:
    """Most updates were skipped. In fp16 a run may need its first steps to find its scale."""
    lost = state.skipped_steps + state.left_out_steps
    return lost >= (state.step if state.loss_scale else state.step // 2 + 1)


def count_outcome(state: TrainState, outcome: Outcome, step: Step, scaling: LossScaling) -> Metrics:
    """What the step adds to its line of metrics."""
    means, places = dict(outcome.means), [example.place for example in step.examples]
    if not means:
        state.train_loss, state.left_out_steps = None, state.left_out_steps + 1
        return {"left_out_records": list(dict.fromkeys(places))}
    loss = means.pop("loss")
    state.train_loss = loss if math.isfinite(loss) else None
    line: Metrics = {"train_loss": loss, **means, **step.metrics, "grad_norm": outcome.grad_norm}
    if outcome.skipped:
        state.skipped_steps += 1
        line |= {"skipped_steps": state.skipped_steps, "skipped_records": places}
    if state.loss_scale:
        line["loss_scale"] = state.loss_scale
        scaling.adjust(state, overflowed=outcome.skipped)
    return line


def count_step(state: TrainState, line: Metrics, skipped: bool, most_bad: int) -> None:
    if (loss := line.get("train_loss")) is None:
        return
    state.bad_streak = state.bad_streak + 1 if skipped or has_diverged(loss, state) else 0
    if state.bad_streak >= most_bad:
        raise failure(state, loss, skipped)


def is_worth_saving(
    state: TrainState, line: Metrics, sample_loss: Callable[[], float], last: bool
) -> bool:
    """A bad step may be one odd batch, so a fixed sample of the training data decides."""
    if last and was_hardly_trained(state):
        raise failure(state, math.nan, skipped=True)
    if state.floor_step == state.step:  # It has been judged, and what follows starts from it.
        return True
    if state.left_out_steps == state.step:  # These are the first weights still.
        return False
    if "sample_loss" not in line and not state.bad_streak:
        return True
    if diverged := has_diverged(loss := line.get("sample_loss") or sample_loss(), state):
        log.warning(
            "step %d is not saved: its loss of %.3g has diverged", state.step, loss, extra=RECORDED
        )
    return not diverged


def count_evaluation(state: TrainState, line: Metrics, by: str, frozen_until: int) -> None:
    """Note whether the model is the best so far. The `line` is the step's, with its evaluation."""
    if state.step == 0:
        has_only_a_score = by == "score" and "eval_loss" not in line  # As under GRPO.
        state.start_sample_loss = None if has_only_a_score else line["sample_loss"]
    if not line.keys() & {"eval_loss", "eval_score"}:
        return
    if math.isfinite(line.get("eval_loss", 0)) and not has_diverged(line["sample_loss"], state):
        state.eval_loss, state.eval_score = line.get("eval_loss"), line.get("eval_score")
    now, best = state.shortfall(by), state.best_shortfall(by)
    if state.step == 0:
        state.start_eval_loss, state.start_eval_score = state.eval_loss, state.eval_score
    elif now is not None and (best is None or now < best):
        state.best_eval_loss, state.best_eval_score = state.eval_loss, state.eval_score
        state.stale_evals = 0
    elif state.step > frozen_until:  # Stop early only once all weights are released.
        was_updated = "train_loss" in line and "skipped_steps" not in line
        state.stale_evals += was_updated


def start_again(state: TrainState, line: Metrics) -> None:
    """A branch's data may be harder than any before, which is no divergence."""
    if state.start_eval_score is None:
        state.start_eval_score = line.get("eval_score")
    if state.start_sample_loss is not None:
        state.start_sample_loss = max(state.start_sample_loss, line["sample_loss"])
    state.start_eval_loss = state.start_eval_loss or line.get("eval_loss")
    state.has_new_data = False


def failure(state: TrainState, loss: float, skipped: bool) -> DivergedError:
    if skipped and state.left_out_steps > state.skipped_steps:
        what = f"the run has diverged so often that {state.left_out_steps} steps were left out"
    elif skipped or not math.isfinite(loss):
        what = f"the loss or its gradient is not finite ({state.skipped_steps} updates skipped)"
    else:
        what = f"the loss has diverged, from {state.start_sample_loss:.3g} to {loss:.3g}"
    return DivergedError(
        f"at step {state.step} {what}. These weights are not saved, and the earlier checkpoints "
        "are whole. Start a new run with a lower --optim.lr or more --optim.warmup_steps"
        + (", or in bf16 or fp32" if state.loss_scale else "")
    )
