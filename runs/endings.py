"""How a run ended and where it was rolled back, as run.json records them."""

from typing import Any, NamedTuple

from config.errors import DivergedError, LlamatrainError, first_line
from runs.state import TrainState


class Ending(NamedTuple):
    kind: str  # finished, stopped early, paused, interrupted, diverged or failed
    why: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Ending":
        if isinstance(error, KeyboardInterrupt):
            return cls("interrupted", "Ctrl-C")
        why = str(error) if isinstance(error, LlamatrainError) else first_line(error)
        return cls("diverged" if isinstance(error, DivergedError) else "failed", why)

    @classmethod
    def of_finished(cls, state: TrainState, steps: int) -> "Ending":
        why = f"{state.stale_evals} evaluations in a row gave no new best (--train.early_stopping)"
        return cls("stopped early", why) if state.step < steps else cls("finished")


class Rollback(NamedTuple):
    step: int  # At which the loss jumped.
    before: float | None  # The loss of fixed examples.
    after: float | None
    back_to: int
    left_out: list[int]  # Steps that are not trained from now on.

    @property
    def cause(self) -> str:
        was = "" if self.before is None else f" from {self.before:.3g}"
        now = "no finite number" if self.after is None else f"{self.after:.3g}"
        return f"at step {self.step} the loss jumped{was} and stayed up, at {now}"

    def __str__(self) -> str:
        back = f"step {self.back_to}" if self.back_to else "its start"
        if not self.left_out:
            return f"{self.cause}. The run goes back to {back}"
        steps = f"steps {self.left_out[0]} to {self.left_out[-1]}"
        return f"{self.cause}, as before. The run goes back to {back}, and leaves out {steps}"


def rollbacks_in(record: dict[str, Any]) -> list[Rollback]:
    return [Rollback(**event) for event in record.get("rollbacks", [])]
