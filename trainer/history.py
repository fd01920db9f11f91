"""metrics.jsonl, the run's record. losses.pkl and TensorBoard's file are views made from it."""

import json
import math
import pickle
import textwrap
import time
from io import BytesIO
from pathlib import Path
from typing import Any

import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

from config.files import replace_file, sync

Metrics = dict[str, Any]
METRICS_FILE, DISCARDED_FILE = "metrics.jsonl", "metrics.discarded.jsonl"
TEXT = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))


def read_metrics(folder: Path) -> list[Metrics]:
    path = folder / METRICS_FILE
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        try:
            lines.append(json.loads(text))
        except ValueError:  # A line that a kill cut short.
            continue
    return lines


class History:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.events = folder / "tensorboard" / f"events.out.tfevents.{int(time.time())}.llamatrain"
        self.evaluations: list[Metrics] = []

    def restart_with(self, lines: list[Metrics]) -> None:
        """Make these the history. The steps that are about to be repeated go to another file."""
        last = lines[-1]["step"] if lines else -1
        if discarded := [line for line in read_metrics(self.folder) if line["step"] > last]:
            with (self.folder / DISCARDED_FILE).open("ab") as file:
                file.write(b"".join(map(_as_json, discarded)))
        replace_file(self.folder / METRICS_FILE, b"".join(map(_as_json, lines)))
        for stale in self.events.parent.glob("events.out.tfevents.*.llamatrain"):
            stale.unlink()
        self.events.parent.mkdir(exist_ok=True)
        header = Event(wall_time=time.time(), file_version="brain.Event:2")
        self.events.write_bytes(_as_records([header, *map(_as_event, lines)]))
        self.evaluations = [line for line in lines if "sample_loss" in line]
        self._write_losses()

    def append(self, line: Metrics) -> None:
        with (self.folder / METRICS_FILE).open("ab") as file:
            file.write(_as_json(line))
        with self.events.open("ab") as file:
            file.write(_as_records([_as_event(line)]))
        if "sample_loss" in line:
            self.evaluations.append(line)
            self._write_losses()

    def flush(self) -> None:
        sync(self.folder / METRICS_FILE)

    def _write_losses(self) -> None:
        rows = [
            (e["step"], e["epoch"], e["sample_loss"], e.get("eval_loss")) for e in self.evaluations
        ]
        frame = pd.DataFrame(rows, columns=["step", "epoch", "train", "eval"], dtype=float)
        replace_file(self.folder / "losses.pkl", pickle.dumps(frame.astype({"step": int})))


def _as_json(line: Metrics) -> bytes:
    """JSON has no NaN, so a number that is not finite is null."""
    plain = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()
    }
    return json.dumps(plain).encode() + b"\n"


def _as_event(line: Metrics) -> Event:
    numbers = {k: v for k, v in line.items() if k != "step" and isinstance(v, int | float)}
    values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
    for number, sample in enumerate(line.get("samples", []), 1):
        # TensorBoard reads text as Markdown, but for an indented block.
        text = textwrap.indent(
            f"{sample['prompt']}\n---\n{sample['reply']}", "    ", lambda _: True
        )
        tensor = TensorProto(dtype="DT_STRING", string_val=[text.encode()])
        values.append(Summary.Value(tag=f"sample/{number}", metadata=TEXT, tensor=tensor))
    return Event(wall_time=time.time(), step=line["step"], summary=Summary(value=values))


def _as_records(events: list[Event]) -> bytes:
    """Not through SummaryWriter, whose thread would hide a full disk and lose lines in a kill."""
    buffer = BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
