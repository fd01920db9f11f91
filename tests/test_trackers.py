"""W&B offline, and a real MLflow store."""

import json

import faults
import pytest
from helpers import chat_records, free_port, metrics, ok, refused, tiny_run, write_jsonl

RUN = "--train.max_steps 60 --train.eval_every 20 --optim.lr 1e-2 --train.report_to wandb MLflow"


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.chdir(tmp_path)


def wandb_history(folder):
    """The runs' ids, and their losses, from the files that `wandb sync` would send."""
    from wandb.proto.wandb_internal_pb2 import Record

    ids, losses = set(), []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, wandb_records(file.read_bytes())):
            ids |= {record.run.run_id} - {""}
            row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
            losses += [(row["_step"], row["train_loss"])] if "train_loss" in row else []
    return ids, losses


def wandb_records(data):
    """LevelDB's log: blocks of 32 KiB, of pieces with a checksum, a length and a kind."""
    at, record = 7, b""
    while (at := at + (-at % 2**15) * (-at % 2**15 < 7)) + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield record
            record = b""


@pytest.mark.long
def test_each_holds_one_unbroken_curve_after_a_resume_and_rollbacks(tmp_path):
    from mlflow import MlflowClient

    data = write_jsonl(tmp_path / "a.jsonl", chat_records(510))
    command = tiny_run(data, run := tmp_path / "run", RUN)
    with faults.ruinous_update(lambda number, _: number == 35):
        ok(command, "--train.stop_at_step 25")
        assert "leaves out steps" in ok(command).err
    expected = [(line["step"], line["train_loss"]) for line in metrics(run) if "train_loss" in line]
    assert len(expected) == 60 - 3

    client = MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("llamatrain").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "train_loss")
    assert sorted((point.step, point.value) for point in history) == expected
    assert (tracked.info.status, tracked.data.params["optim.lr"]) == ("FINISHED", "0.01")
    ids, losses = wandb_history(run)
    assert len(ids) == 1 and losses == expected


@pytest.mark.long
def test_a_tracker_that_is_down_stops_nothing_and_catches_up(tmp_path, chats, monkeypatch):
    command = tiny_run(chats, tmp_path / "run", "--train.report_to mlflow")
    with monkeypatch.context() as down:
        down.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
        assert "mlflow may lack" in ok(command, "--train.stop_at_step 10").err
    ok(command)
    from mlflow import MlflowClient

    name = json.loads((tmp_path / "run/mlflow.json").read_text())["id"]
    assert len(MlflowClient().get_metric_history(name, "train_loss")) == 20


def test_nothing_is_sent_unless_it_is_asked_for(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "run", "--train.max_steps 1"))
    assert not [path for path in tmp_path.rglob("*") if path.stem in ("wandb", "mlflow")]
    assert "takes wandb and mlflow" in refused(tiny_run(chats, tmp_path, "--train.report_to comet"))
