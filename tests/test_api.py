"""api.py, called here and, from an installed wheel, in a real notebook kernel."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from helpers import assert_same_weights, chat_records, installed, ok, wait_until, write_jsonl
from jupyter_client import KernelManager

import api

pytestmark = pytest.mark.long  # Each call is a process.
MODEL = {"dim": 32, "n_layers": 1, "n_heads": 2}
RECORDS = chat_records(20)


def test_each_kind_of_data_trains_as_a_file_does_and_the_verbs_follow(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    flags = "--model.dim 32 --model.n_layers 1 --model.n_heads 2 --optim.betas [0.8,0.9]"
    ok("train", flags, "--data.train", file, "--output_dir", tmp_path / "cli")
    options = {"model": MODEL, "optim": {"betas": (0.8, 0.9)}, "output_dir": tmp_path / "run"}
    # Each call goes on from the one before, which it could not on other examples.
    api.train(data={"train": pd.DataFrame(RECORDS)}, train={"stop_at_step": 1}, **options)
    api.train(data={"train": Dataset.from_list(RECORDS)}, train={"stop_at_step": 2}, **options)
    run = api.train(data={"train": RECORDS}, **options)
    assert_same_weights(run.path, tmp_path / "cli")
    assert list(run.metrics["step"]) == [0, 1, 2, 3] and run.best.name.startswith("step-")

    source = {"source": run}
    found = api.evaluate(
        model=source,
        data={"eval": RECORDS[:3]},
        train={"eval_metric": lambda completions: [0.25] * len(completions)},
    )
    assert found["score"] == 0.25 and found["loss"] > 0
    how = {"model": source, "temperature": 0, "max_new_tokens": 5}
    replies = api.generate(prompts=pd.Series(["dog", None, " ", "-cat"], index=[7, 7, 2, 0]), **how)
    assert api.generate(prompt="-cat", **how) == replies["reply"][0]
    assert [*replies["prompt"].fillna("").items()] == [(7, "dog"), (7, ""), (2, ""), (0, "-cat")]
    assert (api.export(model=source, to=tmp_path / "out") / "model.safetensors").exists()


def test_cells_keep_their_spelling(tmp_path):
    frame = pd.DataFrame({"price": [19.99, 1.5], "count": [42, None], "reply": "ok"})
    frame["day"] = pd.to_datetime(["2024-03-05", None])
    call = {"name": "f", "arguments": {"unit": None}}
    rows = [json.loads(x) for x in api._data_file(frame, "data.train").read_text().splitlines()]
    assert (
        json.dumps(rows[0]) == '{"price": 19.99, "count": 42, "reply": "ok", "day": "2024-03-05"}'
    )
    assert (rows[1]["count"], rows[1]["day"]) == (None, None)
    assert json.loads(api._data_file([{"call": call}], "data.train").read_text()) == {"call": call}
    with pytest.raises(api.UserError, match="row 1: .* bytes"):
        api._data_file([{"text": b"bytes"}], "data.train")


def test_a_frame_is_read_as_it_is_shown():
    frame = pd.DataFrame({"system": ["Hi", "Ho"], "huge": [1e20, None], "fine": [True, False]})
    frame["share"], frame["gappy"] = np.float32([0.1, 2.7]), pd.array([0.3, None], "Float32")
    frame["month"], frame["size"] = (
        pd.period_range("2024-03", periods=2, freq="M"),
        pd.cut([1, 9], [0, 5, 10]),
    )
    lines = api._data_file(frame.set_index("system"), "data.train").read_text().splitlines()
    shown = {"system": "Hi", "huge": 1e20, "fine": True, "share": 0.1, "gappy": 0.3}
    assert json.loads(lines[0]) == shown | {"month": "2024-03", "size": "(0, 5]"}


@pytest.mark.parametrize(
    "old, new", [("= 3", "= 300"), ("-abs", "abs"), ("/ 10", "/ 20"), ("", "")]
)
def test_a_function_that_has_changed_is_told(tmp_path, recwarn, old, new):
    cell = "N = 3\ndef reward(completions): return [-abs(len(c) - N) / 10 for c in completions]"
    for code in (cell, "\n\n" + cell.replace(old, new)):
        exec(code, scope := {})
        api._function_file(scope["reward"], f"train {tmp_path}")
    assert any("reward has changed" in str(warning.message) for warning in recwarn) == (old != new)


def test_a_mistake_raises_the_command_lines_message(tmp_path):
    with pytest.raises(api.UserError, match="here it is --optim.lr"):
        api.train(learning_rate=1)
    with pytest.raises(api.UserError, match="line 2: response is empty"):
        frame = pd.DataFrame({"prompt": ["a", "b"], "response": ["c", None]})
        api.train(data={"train": frame}, output_dir=tmp_path, ranks=2)


CELLS = """
import config, data, pandas as pd
from llamatrain.api import train
frame = pd.DataFrame({"prompt": [f"{n}?" for n in range(40)], "response": "yes"})
how = dict(data={"train": frame}, model={"dim": 32, "n_layers": 1}, output_dir="out", ranks=2)
how["optim"] = {"warmup_steps": 5}
length = {"max_steps": 10**6, "log_every": 1}
---
train(train=length, **how)
---
step = int(pd.read_json("out/latest/state.json", typ="series")["step"])
run = train(train=length | {"stop_at_step": step + 2}, **how)
assert list(run.metrics["step"]) == list(range(step + 3))
---
def reward(completions, **_):
    return [config.BONUS + len(set(text)) / 100 for text in completions]
grpo = {"reward": reward, "max_new_tokens": 4, "group_size": 2}
options = dict(task="grpo", data={"train": frame}, train={"max_steps": 2}, output_dir="rl")
tuned = train(grpo=grpo, model={"source": run.best}, **options)
assert tuned.metrics["reward"].dropna().between(7, 8).all() and data.MINE
"""


def test_a_notebook_trains_on_two_ranks_is_interrupted_and_goes_on(tmp_path, monkeypatch):
    python, work = installed(tmp_path) / "bin/python", tmp_path / "work"
    work.mkdir()
    (work / "config.py").write_text("BONUS = 7")
    (work / "data.py").write_text("MINE = True")
    manager = KernelManager()
    manager.kernel_spec.argv[0] = str(python)
    manager.start_kernel(cwd=str(work), env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    client, outcomes = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(60)
        for number, cell in enumerate(CELLS.split("---")):
            sent = client.execute(cell, stop_on_error=False)
            if number == 1:
                log = work / "out/train.log"
                wait_until(lambda: log.exists() and "step 3/" in log.read_text())  # noqa: B023
                manager.interrupt_kernel()
            while (reply := client.get_shell_msg(timeout=200))["parent_header"]["msg_id"] != sent:
                pass
            outcomes.append(reply["content"].get("ename", "") + reply["content"].get("evalue", ""))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert outcomes == ["", "KeyboardInterrupt", "", ""]
    assert "ZeRO-1 on 2 ranks" in (work / "out/train.log").read_text()
