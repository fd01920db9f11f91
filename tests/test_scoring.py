"""Scoring functions, and --train.eval_metric."""

import json

import pytest
from helpers import (
    CALL,
    CASES,
    REWARDS,
    Q,
    call,
    evaluate,
    labelled_records,
    metrics,
    ok,
    pair_records,
    refused,
    saved_steps,
    state,
    tiny_run,
    turn,
    write_jsonl,
)

from tasks.scoring.functions import MATCHES

SUMS = CASES / "sums.jsonl"


@pytest.mark.parametrize(
    "name, reply, answer, right",
    [
        ("number", "17 + 25 = 42.", "#### 42", True),
        ("number", "It costs $1,234.50!", "1234.5", True),
        ("number", "42, or is it 43", "42", False),
        ("number", "so x = -3", "3", False),
        ("number", "that is 5-3", "3", True),
        ("number", "1,2,3", "3", True),
        ("number", "about .5", "0.50", True),
        ("number", "no idea", "0", False),
        ("exact", " Paris\n", "Paris", True),
        ("exact", "Paris.", "Paris", False),
        ("contains", "It is PARIS, France", "Paris", True),
        ("contains", "Lyon", "Paris", False),
    ],
)
def test_a_built_in_function(name, reply, answer, right):
    assert MATCHES[name](reply, answer) == right


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sums")
    flags = "--train.max_steps 60 --train.eval_every 10 --optim.lr 1e-2 --train.sample_tokens 9"
    ok(
        tiny_run(
            SUMS,
            folder,
            flags,
            "--data.eval",
            SUMS,
            "--train.eval_metric number --train.best_by score",
        )
    )
    return folder


def test_the_score_is_that_of_the_replies_that_generate_gives(run):
    out = ok(
        "generate --temperature 0 --max_new_tokens 20 --model.source", run, "--prompts", SUMS
    ).out
    lines = list(map(json.loads, out.splitlines()))
    assert not any(line["cut_short"] for line in lines)
    expected = sum(line["reply"] == line["answer"] for line in lines) / len(lines)
    assert 0 < expected == evaluate(run, "--train.eval_metric exact --data.eval", SUMS)["score"]
    scores = [line["eval_score"] for line in metrics(run) if "eval_score" in line]
    assert state(run / "best")["eval_score"] == max(scores) == expected


def test_a_users_function_gets_the_columns_as_they_are_spelled(run, tmp_path):
    rows = [{"prompt": "a", "response": "b", "Level": level} for level in (1, 2, 6)]
    flags = "--train.eval_metric", f"{REWARDS}:by_column", "--data.eval"
    assert evaluate(run, *flags, write_jsonl(tmp_path / "a.jsonl", rows))["score"] == 3


def test_early_stopping_follows_the_score(tmp_path):
    flags = "--train.best_by score --train.early_stopping 2 --train.eval_every 1"
    said = ok(tiny_run(SUMS, tmp_path, flags, "--train.eval_metric", f"{REWARDS}:constant")).err
    assert saved_steps(tmp_path) == [1, 3] and "no checkpoint beat the start" in said


def test_a_wrong_count_is_named(run, tmp_path):
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "a", "response": "b", "fault": "count"}] * 2
    )
    result = call(
        "evaluate --model.source",
        run,
        "--data.eval",
        data,
        "--train.eval_metric",
        f"{REWARDS}:faulty",
    )
    assert result.code == 1 and "gave 1 scores for the 2 replies" in result.err


@pytest.mark.parametrize(
    "name, said",
    [
        ("exakt", "exact, contains"),
        (f"{REWARDS}:nope", "no function nope"),
        ("no.py:f", "cannot be run"),
    ],
)
def test_a_wrong_name_is_refused_before_anything_is_written(tmp_path, name, said, monkeypatch):
    monkeypatch.setattr("data.model_hub._fetch", lambda *_: None)
    assert said in refused(tiny_run(SUMS, tmp_path / "run", "--train.eval_metric", [name]))
    assert not (tmp_path / "run").exists()


def test_a_runs_folder_never_causes_its_file_to_be_run(tmp_path):
    script, trace = tmp_path / "mine.py", tmp_path / "ran"
    script.write_text(
        f"open({str(trace)!r}, 'w')\ndef f(completions): return [0] * len(completions)"
    )
    command = tiny_run(SUMS, tmp_path / "run", "--train.sample_tokens 1 --train.stop_at_step 1")
    ok(command, "--train.eval_metric", f"{script}:f")
    trace.unlink()
    evaluate(tmp_path / "run", "--data.eval", SUMS)
    ok("report", tmp_path / "run")
    assert "--train.eval_metric was" in refused(command)
    assert not trace.exists()


def test_an_evaluation_that_a_fault_ended_is_made_up(tmp_path):
    script = tmp_path / "mine.py"
    text = "calls = []\ndef f(completions):\n calls.append(1)\n return [{}] * len(completions)"
    flags = "--train.max_steps 4 --train.eval_every 2 --train.best_by score --train.eval_metric"
    command = tiny_run(SUMS, tmp_path / "run", flags, f"{script}:f")
    script.write_text(text.format("len(calls) if len(calls) < 3 else oops"))
    assert call(command).code == 1
    script.write_text(text.format("7"))
    ok(command)
    lines = metrics(tmp_path / "run")
    assert [line.get("eval_score") for line in lines] == [1, None, 2, None, 7]
    assert "train_loss" in lines[-1] and state(tmp_path / "run/best")["step"] == 4
    assert "already finished" in ok(command).err


def test_neither_an_empty_nor_a_bad_reply_is_an_answer(run, tmp_path):
    calling = {"messages": [Q, turn("assistant", "", tool_calls=[{"function": CALL}])]}
    data = write_jsonl(tmp_path / "calls.jsonl", [calling])
    assert "has no answer" in refused(
        "evaluate --train.eval_metric contains --model.source", run, "--data.eval", data
    )
    data = write_jsonl(tmp_path / "labelled.jsonl", labelled_records(pair_records(8)))
    flags = "--task kto --train.max_steps 1 --train.eval_metric exact --train.sample_tokens 1"
    ok(tiny_run(data, tmp_path / "kto", flags, "--model.source", run, "--data.eval", data))
    assert [one["answer"][-3:] for one in metrics(tmp_path / "kto")[0]["eval_replies"]] == [
        "yes"
    ] * 4
