"""One HTML file that needs no other, no script and no network."""

import os
from pathlib import Path

from jinja2 import Environment

from config.errors import UserError
from config.files import replace_file
from runs.report import charts
from runs.report.charts import Chart, Marker
from runs.report.runs import Run

REPORT_FILE = "report.html"
SIGNATURE = " · llamatrain</title>".encode()
CURVES = {
    "eval_accuracy": "Eval accuracy",
    "eval_bits_per_byte": "Eval bits per byte",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_second": "Tokens per second",
}
MOST_SKIPS = 200


def write_report(folders: list[Path], target: Path) -> None:
    if target.exists() and SIGNATURE not in target.read_bytes():
        raise UserError(f"{target} exists, and is no report; name another file with --to")
    folders = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    common = Path(os.path.commonpath([folder.parent for folder in folders]))
    runs = [Run.read(folder, str(folder.relative_to(common))) for folder in folders]
    others = [Chart(title) for title in CURVES.values()]
    for index, run in enumerate(runs):
        for chart, key in zip(others, CURVES, strict=True):
            chart.add(run.curve(key), index)

    keys = dict.fromkeys(key for run in runs for key in run.record["settings"])
    settings = {key: [run.record["settings"].get(key) for run in runs] for key in keys}
    differing = {k: v for k, v in settings.items() if k != "output_dir" and v != v[:1] * len(v)}
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        Path(__file__).with_name("page.jinja").read_text(encoding="utf-8")
    )
    drawn = [chart for chart in (_losses(runs), *others) if chart.curves]
    page = template.render(
        runs=runs, charts=drawn, layout=charts, settings=settings, differing=differing
    )
    replace_file(target, page.encode(errors="replace"))


def _losses(runs: list[Run]) -> Chart:
    chart = Chart("Loss")
    for index, run in enumerate(runs):
        chart.add(run.curve("train_loss"), index, "train")
        chart.add(run.curve("eval_loss"), index)
        for resume in run.record.get("resumes", []):
            title = f"resumed at step {resume['step']}: {resume['layout']}"
            chart.marks.append(Marker(resume["step"], None, index, "resume", title))
        for step, _ in run.curve("skipped_steps")[:MOST_SKIPS]:
            chart.marks.append(Marker(step, None, index, "skip", f"step {step} was skipped"))
        if run.best and (loss := run.best.state.eval_loss) is not None:
            chart.marks.append(Marker(run.best.state.step, loss, index, "best", run.best.path.name))
    return chart
