"""What a checkpoint's state.json says: which run it belongs to, and how far that had come."""

import base64
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION = 4
LEAD = 2  # The steps before a jump of the loss that may have led to it.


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
    task_fingerprint: str  # Of a teacher.
    id: str  # Its checkpoints have the same.
    given: list[str]  # The options that its first command set. The others keep their values.
    held_out: str | None  # Rows, or a stream's keys, as `pack_rows` writes them.
    sources: dict[str, int]  # Where rows are held out: each source's fingerprint, and its rows.
    shards: str  # A stream's stamps, packed too.
    sample: int  # The characters that a stream reads of each source before it starts.
    origin: list[float]  # The step and the epoch from which epochs are counted in today's steps.
    architecture: dict[str, Any]  # What a config.json says and no weight's shape does.
    commit: str | None  # What a source's name on the hub stood for.
    system: str  # The default prompt that its saved template adds.

    @property
    def best_by(self) -> str:
        return self.settings.get("train.best_by", "loss")

    @property
    def stamps(self) -> set[int]:
        return set(unpack_rows(self.shards).tolist() if self.shards else ())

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
    start_sample_loss: float | None = 0.0  # None where the run does not aim to lower it.
    best_eval_loss: float | None = None
    eval_score: float | None = None
    start_eval_score: float | None = None
    best_eval_score: float | None = None
    stale_evals: int = 0  # Since the best.
    skipped_steps: int = 0
    bad_streak: int = 0
    loss_scale: float | None = None
    steps_at_scale: int = 0
    overflows: int = 0  # Since the loss scale last grew.
    has_new_data: bool = False  # Set at a branch, until the losses to start from are measured.
    unevaluated: dict[str, Any] = field(default_factory=dict)  # A step's line, until it is scored.
    loader: dict[str, Any] = field(default_factory=dict)  # Its place in the data.
    recent_losses: tuple[float, ...] = ()
    jumped_losses: tuple[float, ...] = ()  # Those since `jumped_at`, all far above the recent ones.
    jumped_at: int | None = None
    probes: tuple[tuple[int, float], ...] = ()  # The last two, each after its step.
    probe_at_jump: float | None = None
    floor_step: int = 0  # No rollback goes behind it.
    course_step: int = 0  # After which the loss has had to find its level anew.
    left_out_steps: int = 0

    @property
    def settled_step(self) -> int:
        """No rollback can undo the steps up to this one."""
        return max((self.jumped_at or self.step + 1) - LEAD - 1, self.floor_step)

    def change_course(self) -> None:
        """From here on the run has other data, another schedule, or more weights to train."""
        self.floor_step = self.course_step = self.step
        self.recent_losses, self.jumped_losses, self.jumped_at, self.probes = (), (), None, ()

    def shortfall(self, by: str) -> float | None:
        return shortfall(self.eval_loss, self.eval_score, by)

    def best_shortfall(self, by: str) -> float | None:
        return shortfall(self.best_eval_loss, self.best_eval_score, by)

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "TrainState":
        """A field that is newer than the file has its default."""
        return cls(**{name: raw[name] for name in cls.__dataclass_fields__ if name in raw})


def shortfall(loss: float | None, score: float | None, by: str) -> float | None:
    """What the best checkpoint has least of: its loss, or minus its score."""
    return loss if by == "loss" else score and -score


def pack_rows(rows: NDArray[np.int64]) -> str:
    gaps = np.diff(rows, prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(gaps.tobytes())).decode()


def unpack_rows(packed: str) -> NDArray[np.int64]:
    return np.frombuffer(zlib.decompress(base64.b64decode(packed)), "<i8").cumsum()
