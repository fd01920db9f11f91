"""The record of a run's rollbacks, in run.json. It outlives the checkpoints that they undo."""

from typing import Any, NamedTuple


class Rollback(NamedTuple):
    step: int  # At which the loss jumped.
    level: float | None
    loss: float | None
    back_to: int
    left_out: list[int]  # Steps that are not trained from now on.

    @property
    def cause(self) -> str:
        was = "" if self.level is None else f" from {self.level:.3g}"
        now = "no finite number" if self.loss is None else f"{self.loss:.3g}"
        return f"at step {self.step} the loss jumped{was} and stayed up, at {now}"

    def __str__(self) -> str:
        back = f"step {self.back_to}" if self.back_to else "its start"
        if not self.left_out:
            return f"{self.cause}. The run goes back to {back}"
        steps = f"steps {self.left_out[0]} to {self.left_out[-1]}"
        return f"{self.cause}, as before. The run goes back to {back}, and leaves out {steps}"


def rollbacks_in(record: dict[str, Any]) -> list[Rollback]:
    return [Rollback(**event) for event in record.get("rollbacks", [])]
