"""metrics.jsonl, the run's record."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from config.files import replace_file

Metrics = dict[str, Any]
METRICS_FILE, DISCARDED_FILE = "metrics.jsonl", "metrics.discarded.jsonl"


def read_metrics(folder: Path, last: float = math.inf) -> list[Metrics]:
    path = folder / METRICS_FILE
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, KeyError, TypeError):  # A line that a kill cut short.
            if (line := json.loads(text))["step"] <= last:
                lines.append(line)
    return lines


def numbers_of(line: Metrics) -> dict[str, float]:
    return {k: v for k, v in line.items() if k != "step" and isinstance(v, int | float)}


def losses_by_source(line: Metrics) -> dict[str, float]:
    return {k.partition("/")[2]: v for k, v in line.items() if k.startswith("eval_loss/")}


def last_logged_step(folder: Path) -> int:
    return max((line["step"] for line in read_metrics(folder)), default=0)


def append_metrics(path: Path, lines: list[Metrics]) -> None:
    with path.open("ab") as file:
        file.write(b"".join(map(_as_json, lines)))


def replace_metrics(folder: Path, lines: list[Metrics]) -> None:
    """Lines of later steps are about to be made again, and are kept in another file."""
    last = lines[-1]["step"] if lines else -1
    if discarded := [line for line in read_metrics(folder) if line["step"] > last]:
        append_metrics(folder / DISCARDED_FILE, discarded)
    replace_file(folder / METRICS_FILE, b"".join(map(_as_json, lines)))


def _as_json(line: Metrics) -> bytes:
    """JSON has no NaN, so a number that is not finite is null."""
    plain = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()
    }
    return json.dumps(plain).encode() + b"\n"
