"""What a checkpoint's state.json says: which run it belongs to, and how far that had come."""

from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Layout:
    """How the work is spread. It changes speed and memory, never the result."""

    ranks: int
    device: str
    precision: str
    zero: dict[str, Any] | None  # The zero_optimization block; None in plain PyTorch.
    tensor: int = 1
    sequence: int = 1

    @property
    def stage(self) -> int | None:
        return None if self.zero is None else self.zero.get("stage", 0)

    def __str__(self) -> str:
        engine = "plain PyTorch" if self.stage is None else f"DeepSpeed ZeRO-{self.stage}"
        ranks = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"
        degrees = {"tensor": self.tensor, "sequence": self.sequence}
        split = "".join(f", {kind} parallel {n}" for kind, n in degrees.items() if n > 1)
        return f"{engine} on {ranks} ({self.device}, {self.precision}{split})"


@dataclass(frozen=True)
class RunRecord:
    """What a run is. A later command must agree with it to continue it."""

    settings: dict[str, Any]
    steps: int
    layout: Layout
    data_fingerprint: dict[str, str]  # Of the train and the eval examples.
    source_fingerprint: str | None

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "RunRecord":
        values = {name: raw[name] for name in cls.__dataclass_fields__}
        values["layout"] = Layout(**raw["layout"])
        return cls(**values)


@dataclass
class TrainState:
    """With the weights and the optimizer's moments, all that a resume needs."""

    step: int = 0
    epoch: float = 0.0
    tokens: int = 0
    train_loss: float | None = None  # Of this step.
    eval_loss: float | None = None  # At this step, if it was measured.
    start_eval_loss: float | None = None
    start_sample_loss: float = 0.0
    best_eval_loss: float | None = None
    stale_evals: int = 0  # Since the best.
    skipped_steps: int = 0
    bad_streak: int = 0
    loss_scale: float | None = None
    steps_at_scale: int = 0

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "TrainState":
        return cls(**{name: raw[name] for name in cls.__dataclass_fields__})
