"""What a run folder says about its run. It is only read, so the run may be under way."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from config.errors import UserError
from config.files import RUN_FILE
from runs.checkpoint import Checkpoint, best_of
from runs.metrics import Metrics, read_metrics
from runs.run_file import read_run_file
from runs.store import find_checkpoints

MOST_SAMPLES = 12


@dataclass(frozen=True)
class Run:
    name: str
    record: dict[str, Any]  # run.json
    lines: list[Metrics]
    best: Checkpoint | None

    @classmethod
    def read(cls, folder: Path, name: str) -> "Run":
        if not (record := read_run_file(folder)):
            raise UserError(f"{folder} is no run folder: its {RUN_FILE} cannot be read")
        return cls(name, record, read_metrics(folder), best_of(find_checkpoints(folder).own))

    @property
    def step(self) -> int:
        return self.lines[-1]["step"] if self.lines else 0

    def curve(self, key: str) -> list[tuple[float, float]]:
        return [(line["step"], line[key]) for line in self.lines if line.get(key) is not None]

    def line_of_best(self) -> Metrics:
        """With no checkpoint, the last evaluation stands in."""
        evaluated = [line for line in self.lines if "sample_loss" in line]
        chosen = [line for line in evaluated if self.best and line["step"] == self.best.state.step]
        return (chosen or evaluated or [{}])[-1]

    def samples(self) -> dict[str, list[tuple[int, str]]]:
        """Each prompt's replies by step: the last, the best's, and others evenly spaced."""
        lines, best = [line for line in self.lines if "samples" in line], self.line_of_best()
        spaced = {line["step"] for line in lines[:: -max(math.ceil(len(lines) / MOST_SAMPLES), 1)]}
        found: dict[str, list[tuple[int, str]]] = {}
        for line in (line for line in lines if line["step"] in spaced or line is best):
            for sample in line["samples"]:
                found.setdefault(sample["prompt"], []).append((line["step"], sample["reply"]))
        return found
