"""The sinks that every run has: its files, and the terminal."""

import logging
import pickle
import sys
import textwrap
import time
from pathlib import Path

import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tqdm import tqdm

from config.files import replace_file
from config.logs import log
from runs.metrics import (
    METRICS_FILE,
    Metrics,
    append_metrics,
    losses_by_source,
    numbers_of,
    read_metrics,
    replace_metrics,
)
from runs.sinks.base import Sink
from runs.sinks.run_log import RECORDED

LOSSES = {"step": "step", "epoch": "epoch", "train": "sample_loss", "eval": "eval_loss"}
EVALUATION = {
    "eval_loss": "eval loss {eval_loss:.4f}",
    "eval_perplexity": "perplexity {eval_perplexity:.4g}, {eval_bits_per_byte:.3f} bits a byte",
    "eval_score": "score {eval_score:.4g} ({eval_cut_short:.0%} cut short)",
    "eval_accuracy": "accuracy {eval_accuracy:.1%}, margin {eval_margin:.3f}",
    "sample_loss": "training sample {sample_loss:.4f}",
}
TEXT = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))


class MetricsFile(Sink):
    """It goes first, since the other files are made from it at a rewind."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def rewind(self, step: int) -> None:
        replace_metrics(self.folder, read_metrics(self.folder, step) if step else [])

    def log(self, line: Metrics) -> None:
        append_metrics(self.folder / METRICS_FILE, [line])


class LossHistory(Sink):
    """losses.pkl: a pickled DataFrame with a row for each evaluation."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.evaluations = folder, list[Metrics]()

    def rewind(self, step: int) -> None:
        self.evaluations = [line for line in read_metrics(self.folder) if "sample_loss" in line]
        self._write()

    def log(self, line: Metrics) -> None:
        if "sample_loss" in line:
            self.evaluations.append(line)
            self._write()

    def _write(self) -> None:
        rows = [list(map(line.get, LOSSES.values())) for line in self.evaluations]
        frame = pd.DataFrame(rows, columns=list(LOSSES), dtype=float)
        replace_file(self.folder / "losses.pkl", pickle.dumps(frame.astype({"step": int})))


class TensorBoard(Sink):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.writer: EventFileWriter | None = None

    def rewind(self, step: int) -> None:
        self.close()
        for stale in self.folder.glob("tensorboard/events.out.tfevents.*.llamatrain"):
            stale.unlink()
        self.writer = EventFileWriter(f"{self.folder}/tensorboard", filename_suffix=".llamatrain")
        for line in read_metrics(self.folder):
            self.writer.add_event(_as_event(line))

    def log(self, line: Metrics) -> None:
        assert self.writer
        self.writer.add_event(_as_event(line))
        self.writer.flush()  # Or a kill would lose lines, and a full disk go unnoticed.

    def close(self) -> None:
        if self.writer:
            self.writer.close()


class Terminal(Sink):
    """A bar on a terminal, and plain lines anywhere else and in the log."""

    def __init__(self, steps: int) -> None:
        self.steps, self.bar = steps, tqdm(disable=True)

    def rewind(self, step: int) -> None:
        self.close()
        self.first, self.began = step, time.monotonic()
        self.bar = tqdm(
            initial=step,
            total=self.steps,
            disable=not sys.stderr.isatty(),
            bar_format="{n}/{total} |{bar}| {desc}, {remaining} left",
            dynamic_ncols=True,
            leave=False,
        )

    def advance(self, line: Metrics) -> None:
        if "train_loss" in line:
            self.bar.set_description_str(_training(line), refresh=False)
        self.bar.update()

    def log(self, line: Metrics) -> None:
        step = f"step {line['step']}/{self.steps}"
        if "train_loss" in line:
            pace = (time.monotonic() - self.began) / max(line["step"] - self.first, 1)
            left = tqdm.format_interval(pace * (self.steps - line["step"]))
            level = logging.INFO if self.bar.disable else logging.DEBUG
            log.log(level, "%s: %s, %s left", step, _training(line), left)
        if "skipped_records" in line:
            places = line["skipped_records"]
            log.warning(
                "%s is skipped: its loss or gradient is not finite. It read %s%s",
                *(step, "; ".join(places[:8]), "; and more" if len(places) > 8 else ""),
                extra=RECORDED,
            )
        if "left_out_records" in line:
            places = "; ".join(line["left_out_records"])
            log.warning("%s is left out. It holds %s", step, places, extra=RECORDED)
        if "sample_loss" in line:
            log.info("%s: %s", step, _evaluation(line))
        if sources := losses_by_source(line):
            log.info("  %s", ", ".join(f"{name} {loss:.4f}" for name, loss in sources.items()))
        for sample in line.get("samples", []):
            log.info("  %r -> %r", sample["prompt"], sample["reply"])

    def close(self) -> None:
        self.bar.close()


def _training(line: Metrics) -> str:
    if "reward" in line:  # Its loss reads near zero.
        return (
            "reward {reward:.4g}, reply length {reply_length:.0f}, {cut_short:.0%} cut short, "
            "{no_signal:.0%} of groups with no signal, lr {lr:.2e}"
        ).format(**line)
    speed = line["tokens_per_second"]
    share = f" ({line['mfu']:.0%} of peak)" if "mfu" in line else ""
    return f"loss {line['train_loss']:.4f}, lr {line['lr']:.2e}, {speed:,.0f} tokens/s{share}"


def _evaluation(line: Metrics) -> str:
    parts = [form.format(**line) for key, form in EVALUATION.items() if key in line]
    only_scored = "eval_score" in line and "eval_loss" not in line
    return ", ".join(parts[:-1] if only_scored else parts)


def _as_event(line: Metrics) -> Event:
    numbers = numbers_of(line)
    values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
    for number, sample in enumerate(line.get("samples", []), 1):
        # TensorBoard reads text as Markdown, but for an indented block.
        text = textwrap.indent("{prompt}\n---\n{reply}".format(**sample), "    ", lambda _: True)
        tensor = TensorProto(dtype="DT_STRING", string_val=[text.encode()])
        values.append(Summary.Value(tag=f"sample/{number}", metadata=TEXT, tensor=tensor))
    return Event(wall_time=time.time(), step=line["step"], summary=Summary(value=values))
