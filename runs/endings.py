"""How a run ended, what it warned of and where it was rolled back, as run.json records them."""

import logging
from typing import Any, NamedTuple

from config.errors import DivergedError, LlamatrainError, first_line

MOST_WARNINGS = 30


class Ending(NamedTuple):
    kind: str  # finished, stopped early, paused, interrupted, diverged or failed
    why: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Ending":
        if isinstance(error, KeyboardInterrupt):
            return cls("interrupted", "Ctrl-C")
        why = str(error) if isinstance(error, LlamatrainError) else first_line(error)
        return cls("diverged" if isinstance(error, DivergedError) else "failed", why)


class Warnings(logging.Handler):
    """The distinct ones, over all of a run's commands. A step's own is in its line of metrics."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.said: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and not hasattr(record, "is_recorded"):
            self.add([record.getMessage()])

    def add(self, messages: list[str]) -> None:
        self.said = list(dict.fromkeys([*self.said, *messages]))[-MOST_WARNINGS:]


RECORDED = {"is_recorded": True}  # The `extra` of a warning that the run keeps in another way.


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
