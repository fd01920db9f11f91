"""Several runs in a few lines of text, from the best on."""

import math

from config.scoring import SCORED_BY
from runs.report.page import ReportedRun, differing

LOSS_SCALED_BY = ("dpo.beta", "kto.beta", "kto.desirable_weight", "kto.undesirable_weight")


def ranking(runs: list[ReportedRun]) -> str:
    by_score = all(run.record["settings"].get("train.best_by") == "score" for run in runs)
    by = "score" if by_score else "loss"
    given = {key for run in runs for key in run.record["given"]}  # The others follow from these.
    settings = {key: values for key, values in differing(runs).items() if key in given}
    best = [run.line_of_best().get(f"eval_{by}") for run in runs]

    def shortfall(index: int) -> float:
        return math.inf if (value := best[index]) is None else -value if by_score else value

    rows = [["", "Run", f"Best eval {by}", "Final", "Ending", *settings]]
    for place, index in enumerate(sorted(range(len(runs)), key=shortfall), 1):
        run = runs[index]
        numbers = ("-" if x is None else f"{x:.4f}" for x in (best[index], run.final(f"eval_{by}")))
        own = (_as_text(values[index]) for values in settings.values())
        rows.append([f"{place}.", _as_text(run.name), *numbers, run.ending.kind, *own])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len({run.record["data_fingerprint"]["eval"] for run in runs}) > 1:
        lines.append(
            "These runs were measured on different examples or tokens, so may not compare."
        )
    scale = ("task", *(SCORED_BY if by_score else LOSS_SCALED_BY))
    if keys := [f"--{key}" for key in differing(runs) if key in scale]:
        lines.append(f"These runs differ in {', '.join(keys)}, so their numbers may not compare.")
    return "\n".join(lines)


def _as_text(value: object) -> str:
    items = value if isinstance(value, list) else ["-" if value is None else value]
    text = " ".join(map(str, items))
    return repr(text if len(text) <= 40 else "..." + text[-37:])[1:-1]
