"""Signals to real jobs."""

import json
import math
import os
import signal
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest
from helpers import (
    REWARDS,
    ROOT,
    assert_same_curves,
    call,
    launcher,
    metrics,
    ok,
    refused,
    saved_steps,
    started,
    tiny_run,
    wait_until,
)

from data.order.steps import Order
from runs.store import CheckpointStore
from trainer.evaluation import Evaluator
from trainer.guards.stalls import Watchdog

ENDLESS = (
    "--train.max_steps 1000000 --train.eval_every 0 --train.save_every 0 --optim.warmup_steps 5"
)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def training(kind, chats, folder, *flags, program=("cli.py",)):
    """A job that is well into its run: its top process, and all the processes below."""
    command = [*launcher(kind, 2), *program, *tiny_run(chats, folder / "run", ENDLESS, *flags)]
    with started(command, folder / "out.log") as job:
        wait_until(lambda: job.poll() is not None or "step 3/" in (folder / "out.log").read_text())
        assert job.poll() is None, (folder / "out.log").read_text()
        below = psutil.Process(job.pid).children(recursive=True)
        try:
            yield job, below
        finally:
            for process in filter(is_alive, below):
                process.kill()


def assert_stopped_cleanly(job, below, chats, folder):
    assert job.wait(90) != 0
    wait_until(lambda: not any(map(is_alive, below)), 90)
    (step,) = saved_steps(folder / "run")
    assert metrics(folder / "run")[-1]["step"] == step
    assert f"Stopped at step {step}" in (folder / "run/train.log").read_text()
    for name in ("run", "unbroken"):
        ok(tiny_run(chats, folder / name, ENDLESS, "--train.stop_at_step", step + 2))
    assert_same_curves(folder / "run", folder / "unbroken", 1e-3)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_exits_with_its_number(tmp_path, chats, number):
    with training("python", chats, tmp_path) as (job, below):
        job.send_signal(number)
        assert_stopped_cleanly(job, below, chats, tmp_path)
    assert job.returncode == 128 + number
    assert list(tmp_path.glob("*/report.html"))
    assert "Traceback" not in (tmp_path / "out.log").read_text()


@pytest.mark.parametrize(
    "kind, target, number",
    [
        ("deepspeed", "top", signal.SIGTERM),
        ("deepspeed", "node", signal.SIGTERM),
        ("deepspeed", "rank", signal.SIGUSR1),
        ("deepspeed", "group", signal.SIGINT),
        ("torchrun", "top", signal.SIGTERM),
    ],
)
def test_a_signal_to_any_part_of_a_job_stops_all_ranks_at_one_step(
    tmp_path, chats, kind, target, number
):
    with training(kind, chats, tmp_path) as (job, below):
        pids = {"top": job.pid, "node": below[0].pid, "rank": below[-1].pid, "group": -job.pid}
        os.kill(pids[target], number)
        assert_stopped_cleanly(job, below, chats, tmp_path)


def test_a_live_job_holds_its_folder_and_a_second_ctrl_c_frees_it_at_once(tmp_path, chats):
    command = tiny_run(chats, tmp_path / "run", ENDLESS, "--train.stop_at_step 2")
    with training("python", chats, tmp_path) as (job, _):
        assert "another job is running" in refused(command)
        # The save blocks on this pipe, as it might on a slow disk.
        os.mkfifo(tmp_path / "run/pipe")
        (tmp_path / "run/pipe").replace(tmp_path / "run/metrics.jsonl")
        job.send_signal(signal.SIGINT)
        wait_until(lambda: "second Ctrl-C" in (tmp_path / "out.log").read_text())
        job.send_signal(signal.SIGINT)
        assert job.wait(30) == 130
    (tmp_path / "run/metrics.jsonl").unlink()
    assert saved_steps(tmp_path / "run") == []
    ok(command)


def test_a_time_limit_saves_and_exits_124(tmp_path, chats):
    result = call(tiny_run(chats, tmp_path, "--train.time_limit_minutes 1e-9"))
    assert (result.code, saved_steps(tmp_path)) == (124, [1])
    assert "Repeat the command" in result.err


def test_ctrl_c_saves_even_when_it_ends_the_reader_of_the_log(tmp_path, chats):
    command = [*launcher("python", 1), "cli.py", *tiny_run(chats, tmp_path, ENDLESS)]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as job:
        next(line for line in job.stderr if "step 3/" in line)
        job.stderr.close()
        job.send_signal(signal.SIGINT)
    assert job.returncode != 0
    assert saved_steps(tmp_path) == [metrics(tmp_path)[-1]["step"]]


def ranks_of(processes):
    found = {p.environ().get("RANK"): p for p in processes if is_alive(p)}
    return [found["0"], found["1"]]


@pytest.mark.long
@pytest.mark.parametrize("kind, late", [("torchrun", 0), ("deepspeed", 1)])
def test_a_stopped_rank_ends_the_job_which_then_resumes(tmp_path, chats, kind, late):
    flags = "--train.hang_minutes 0.1 --train.save_every 5"
    with training(kind, chats, tmp_path, flags) as (job, below):
        wait_until(lambda: (tmp_path / "run/latest").exists())
        ranks_of(below)[late].suspend()
        assert job.wait(6 + 60) != 0
        wait_until(lambda: not any(map(is_alive, below)), 5)
    said = (tmp_path / "run/train.log").read_text()
    assert f"stalled: rank {late} (process" in said and f"stack of rank {1 - late}" in said
    step = saved_steps(tmp_path / "run")[-1]
    again = tiny_run(chats, tmp_path / "run", ENDLESS, flags, "--train.stop_at_step", step + 1)
    assert f"step-{step:06}" in ok(again).err


@pytest.mark.long
@pytest.mark.parametrize("kind, late", [("python", 0), ("torchrun", 1)])
def test_a_step_that_never_ends_is_a_stall(tmp_path, chats, kind, late):
    program = "tests/faulty_main.py", json.dumps(["hung_step", late, 5])
    with training(kind, chats, tmp_path, "--train.hang_minutes 0.05", program=program) as (job, _):
        assert job.wait(60) != 0
    (line, *_) = (x for x in (tmp_path / "out.log").read_text().splitlines() if "stalled" in x)
    assert f"rank {late} " in line and f"rank {1 - late} " not in line
    assert "time.sleep" in (tmp_path / "out.log").read_text()


def test_slow_saves_evaluations_and_reads_are_no_stall(tmp_path, chats, monkeypatch):
    def slowly(function):
        return lambda *args: time.sleep(0.8) or function(*args)

    for owner, name in ((CheckpointStore, "save"), (Evaluator, "__call__"), (Order, "__next__")):
        monkeypatch.setattr(owner, name, slowly(getattr(owner, name)))
    monkeypatch.setattr("trainer.guards.stalls.TICK", 0.05)
    monkeypatch.setattr(Watchdog, "_end", lambda *_: (tmp_path / "ended").touch())
    flags = "--train.max_steps 2 --train.save_every 1 --train.hang_minutes 0.01"
    ok(tiny_run(chats, tmp_path / "run", flags))
    assert not (tmp_path / "ended").exists()


def test_a_resume_whose_first_step_samples_nothing_has_no_stall(tmp_path, chats, monkeypatch):
    ok(tiny_run(chats, tmp_path / "base", "--train.max_steps 1"))
    flags = (
        f"--task grpo --grpo.reward {REWARDS}:always_a_signal --grpo.max_new_tokens 4 "
        "--grpo.updates 2 --train.max_steps 3 --model.source"
    )
    command, limits = tiny_run(chats, tmp_path / "run", flags, tmp_path / "base"), []
    ok(command, "--train.stop_at_step 1")

    def timing_step(watchdog, original=Watchdog.timing_step):
        limits.append(watchdog._limits()[0])
        return original(watchdog)

    monkeypatch.setattr(Watchdog, "timing_step", timing_step)
    ok(command, "--train.max_steps 4")
    assert [*map(math.isfinite, limits)] == [False, False, True]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["deepspeed", "torchrun"])
def test_a_second_ctrl_c_works_within_a_collective_call(tmp_path, chats, kind):
    with training(kind, chats, tmp_path) as (job, below):
        waiting, stopped = ranks_of(below)
        stopped.suspend()
        for _ in range(2):
            time.sleep(1.5)
            os.killpg(job.pid, signal.SIGINT)
        wait_until(lambda: not any(map(is_alive, (waiting, stopped))), 15)
