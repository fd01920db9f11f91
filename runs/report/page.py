"""One HTML file that needs no other, no script and no network."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment

from config.arguments import RunArguments
from config.errors import UserError
from config.files import RUN_FILE, replace_file
from runs.checkpoint import Checkpoint, best_of
from runs.endings import Ending, Rollback, rollbacks_in
from runs.metrics import Metrics, losses_by_source, read_metrics
from runs.report import charts
from runs.report.charts import Chart, Marker
from runs.run_file import read_run_file
from runs.state import TrainState
from runs.store import find_checkpoints

REPORT_FILE = "report.html"
SIGNATURE = " · llamatrain</title>".encode()
CURVES = {
    "eval_score": "Eval score",
    "reward": "Reward",
    "reply_length": "Reply length",
    "no_signal": "Share of groups with no signal",
    "eval_accuracy": "Eval accuracy",
    "eval_bits_per_byte": "Eval bits per byte",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_second": "Tokens per second",
}
MOST_SKIPS, MOST_SAMPLES = 200, 12


@dataclass(frozen=True)
class ReportedRun:
    """A run folder is only read, so its run may be under way."""

    name: str
    record: dict[str, Any]  # run.json
    lines: list[Metrics]
    best: Checkpoint | None

    @classmethod
    def read(cls, folder: Path, name: str) -> "ReportedRun":
        if not (record := read_run_file(folder)):
            raise UserError(f"{folder} is no run folder: its {RUN_FILE} cannot be read")
        return cls(name, record, read_metrics(folder), best_of(find_checkpoints(folder).own))

    @property
    def step(self) -> int:
        return self.lines[-1]["step"] if self.lines else 0

    @property
    def ending(self) -> Ending:
        unknown = {"kind": "not ended", "why": "it is under way, or was killed"}
        return Ending(**self.record.get("ending", unknown))

    @property
    def rollbacks(self) -> list[Rollback]:
        return rollbacks_in(self.record)

    def final(self, key: str) -> float | None:
        """At the last step, if it was measured there. A number that was not finite is NaN."""
        last = self.lines[-1] if self.lines else {}
        return math.nan if key in last and last[key] is None else last.get(key)

    def curve(self, key: str) -> list[tuple[float, float]]:
        return [(line["step"], line[key]) for line in self.lines if line.get(key) is not None]

    def start(self, key: str) -> float | None:
        """A branch's first lines are its parent's, which may be of other eval examples."""
        first = self.lines[0] if self.lines else {}
        return getattr(self.best.state, f"start_{key}") if self.best else first.get(key)

    def line_of_best(self) -> Metrics:
        """With no checkpoint that was measured, the best later evaluation stands in."""
        by = self.record["settings"].get("train.best_by", "loss")
        state, key = self.best.state if self.best else TrainState(), f"eval_{by}"
        evaluated = [line for line in self.lines if "sample_loss" in line]
        for line in (line for line in evaluated if line["step"] == state.step > 0):
            if key not in line or state.shortfall(by) is not None:
                return line
        later = [x for x in evaluated if x["step"] > state.step and x.get(key) is not None]
        return (min if by == "loss" else max)(later, key=lambda line: line[key], default={})

    def samples(self) -> dict[str, list[tuple[int, str]]]:
        """Each prompt's replies by step: the last, the best's, and others evenly spaced."""
        lines, best = [line for line in self.lines if "samples" in line], self.line_of_best()
        spaced = {line["step"] for line in lines[:: -max(math.ceil(len(lines) / MOST_SAMPLES), 1)]}
        found: dict[str, list[tuple[int, str]]] = {}
        for line in (line for line in lines if line["step"] in spaced or line is best):
            for sample in line["samples"]:
                found.setdefault(sample["prompt"], []).append((line["step"], sample["reply"]))
        return found


def write_report(folders: list[Path], target: Path) -> list[ReportedRun]:
    if target.exists() and SIGNATURE not in target.read_bytes():
        raise UserError(f"{target} exists, and is no report; name another file with --to")
    folders = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    common = Path(os.path.commonpath([folder.parent for folder in folders]))
    runs = [ReportedRun.read(folder, str(folder.relative_to(common))) for folder in folders]
    names = dict.fromkeys(n for run in runs for line in run.lines for n in losses_by_source(line))
    titles = {f"eval_loss/{name}": f"Eval loss of {name}" for name in names} | CURVES
    others = [Chart(title) for title in titles.values()]
    for index, run in enumerate(runs):
        for chart, key in zip(others, titles, strict=True):
            chart.add(run.curve(key), index)

    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        Path(__file__).with_name("page.jinja").read_text(encoding="utf-8")
    )
    is_grpo = all(run.record["settings"]["task"] == "grpo" for run in runs)  # Its loss is near 0.
    ordered = (*others, _losses(runs)) if is_grpo else (_losses(runs), *others)
    drawn = [chart for chart in ordered if chart.curves]
    page = template.render(
        runs=runs,
        charts=drawn,
        layout=charts,
        settings=settings_of(runs),
        differing=differing(runs),
    )
    replace_file(target, page.encode(errors="replace"))
    return runs


def settings_of(runs: list[ReportedRun]) -> dict[str, list[Any]]:
    each = [RunArguments().settings() | run.record["settings"] for run in runs]
    return {key: [settings.get(key) for settings in each] for key in each[0]}


def differing(runs: list[ReportedRun]) -> dict[str, list[Any]]:
    found = settings_of(runs).items()
    return {key: v for key, v in found if key != "output_dir" and v != v[:1] * len(v)}


def _losses(runs: list[ReportedRun]) -> Chart:
    chart = Chart("Loss")
    for index, run in enumerate(runs):
        chart.add(run.curve("train_loss"), index, "train")
        chart.add(run.curve("eval_loss"), index)
        for resume in run.record.get("resumes", []):
            title = f"resumed at step {resume['step']}: {resume['layout']}"
            chart.marks.append(Marker(resume["step"], None, index, "resume", title))
        for step, _ in run.curve("skipped_steps")[:MOST_SKIPS]:
            chart.marks.append(Marker(step, None, index, "skip", f"step {step} was skipped"))
        for event in run.rollbacks:
            chart.marks.append(Marker(event.step, None, index, "rollback", str(event)))
        if run.best and (loss := run.best.state.eval_loss) is not None:
            chart.marks.append(Marker(run.best.state.step, loss, index, "best", run.best.path.name))
    return chart
