"""The process that sends a run's metrics to a tracker. It reads settled steps on its input."""

import json
import os
import re
import secrets
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from more_itertools import chunked
from xxhash import xxh3_64_hexdigest

from config.errors import first_line
from config.files import RUN_FILE, replace_file
from runs.metrics import Metrics, numbers_of, read_metrics

PAUSE, PAUSE_IF_DOWN = 3, 30
STATUS = {
    "finished": "FINISHED",
    "stopped early": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
}
QUIET = {
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class WandB:
    def __init__(self, folder: Path, settings: dict[str, Any], known: dict[str, Any]) -> None:
        import wandb

        self.id = known.get("id") or secrets.token_hex(8)
        only_metrics: Any = {"x_disable_stats": True, "x_disable_meta": True, "disable_git": True}
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "llamatrain"),
            name=os.environ.get("WANDB_NAME", folder.name),
            id=self.id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", folder),
            settings=wandb.Settings(console="off", init_timeout=20, **only_metrics),
        )
        self.run.config.update(settings, allow_val_change=True)
        self.sent = known.get("sent", -1) if self.run.offline else self.run.step - 1

    def send(self, lines: list[Metrics]) -> None:
        for line in lines:
            self.run.log(numbers_of(line), step=line["step"], commit=True)

    def finish(self, status: str) -> None:
        self.run.finish(exit_code=int(status == "FAILED"))


class MLflow:
    def __init__(self, folder: Path, settings: dict[str, Any], known: dict[str, Any]) -> None:
        import mlflow

        self.client, self.entities = mlflow.MlflowClient(), mlflow.entities
        given = {key: value for key, value in settings.items() if value is not None}
        store = xxh3_64_hexdigest(mlflow.get_tracking_uri().encode())  # That may hold a password.
        if known.get("store") != store:
            if not os.environ.keys() & {"MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"}:
                mlflow.set_experiment("llamatrain")
            with mlflow.start_run(run_name=folder.name) as run:
                mlflow.log_params(given)
            known |= {"id": run.info.run_id, "store": store}
        self.id = known["id"]
        for key, first in self.client.get_run(self.id).data.params.items():
            if str(given.get(key)) != first:  # A parameter cannot change.
                self.client.set_tag(self.id, key, given.get(key))
        self.client.update_run(self.id, "RUNNING")
        self.sent = max(
            (m.step for m in self.client.get_metric_history(self.id, "tokens")), default=-1
        )

    def send(self, lines: list[Metrics]) -> None:
        now = round(1000 * time.time())
        for some in chunked(lines, 10):  # A request takes 1,000 values.
            metrics = [
                self.entities.Metric(re.sub(r"[^\w./ -]", "_", key), value, now, line["step"])
                for line in some
                for key, value in numbers_of(line).items()
            ]
            self.client.log_batch(self.id, metrics)

    def finish(self, status: str) -> None:
        self.client.set_terminated(self.id, status)


CLIENTS: dict[str, type[WandB | MLflow]] = {"wandb": WandB, "mlflow": MLflow}


def main() -> None:
    name, folder = sys.argv[1], Path(sys.argv[2])
    os.environ.update(QUIET | os.environ)
    settled, ended = [-1], threading.Event()

    def listen() -> None:
        for text in sys.stdin:
            settled[0] = int(text)
        ended.set()

    threading.Thread(target=listen, daemon=True).start()
    with FileLock(folder / f".{name}.lock"):  # A killed command's client may still be sending.
        sys.exit(not _follow(name, folder, settled, ended))


def _follow(name: str, folder: Path, settled: list[int], ended: threading.Event) -> bool:
    """Whether all was sent in the end."""
    run, file = json.loads((folder / RUN_FILE).read_bytes()), folder / f"{name}.json"
    client, warned = None, False
    known = {"run": run["id"]}
    with suppress(OSError, ValueError, KeyError):
        known = stored if (stored := json.loads(file.read_bytes()))["run"] == run["id"] else known
    while True:
        last, step, began = ended.is_set(), settled[0], time.monotonic()
        try:
            client = client or CLIENTS[name](folder, run["settings"], known)
            known["id"] = client.id
            replace_file(file, json.dumps(known).encode())
            if lines := [x for x in read_metrics(folder, step) if x["step"] > client.sent]:
                client.send(lines)
                known["sent"] = client.sent = lines[-1]["step"]
                replace_file(file, json.dumps(known).encode())
            if last:
                ending = json.loads((folder / RUN_FILE).read_bytes()).get("ending", {})
                client.finish(STATUS.get(ending.get("kind"), "KILLED"))
                return True
        except Exception as error:  # Each client has many of its own.
            if not warned:
                print(f"warning: {name} is not reached: {first_line(error)}", file=sys.stderr)
            client, warned = None, True
            if last:
                return False
        patience = min(10 * (time.monotonic() - began), 60)  # A slow tracker is asked less often.
        ended.wait(max(PAUSE if client else PAUSE_IF_DOWN, patience))
