"""Two launchers as two nodes, over loopback; and the tasks of srun and mpirun."""

import os
import signal
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from helpers import (
    ROOT,
    assert_same_curves,
    free_port,
    metrics,
    ok,
    refused,
    saved_steps,
    started,
    tiny_run,
    wait_until,
    words,
)

from config.launchers import adopt_launcher

STEPS = "--train.max_steps 60 --train.eval_every 0 --optim.lr 3e-4"


@contextmanager
def two_nodes(kind, folder, command):
    meeting = f"--master_addr 127.0.0.1 --master_port {free_port()}"
    (folder / "hosts").write_text("first slots=1\nsecond slots=1\n")
    launchers = {
        "deepspeed": ("-m deepspeed.launcher.runner --no_ssh --hostfile", folder / "hosts"),
        "torchrun": ("-m torch.distributed.run --nnodes 2 --nproc_per_node 1",),
    }
    with ExitStack() as stack:
        nodes = []
        for node in range(2):
            home = folder / f"node{node}"
            home.mkdir(exist_ok=True)
            line = words(
                [sys.executable],
                *launchers[kind],
                meeting,
                "--node_rank",
                node,
                ROOT / "cli.py",
                command,
            )
            nodes.append(stack.enter_context(started(line, home / "log", cwd=home)))
        yield nodes


def test_two_nodes_train_stop_and_resume(tmp_path, chats):
    run = tmp_path / "run"
    with two_nodes("deepspeed", tmp_path, tiny_run(chats, run, STEPS)) as nodes:
        wait_until(
            lambda: (
                (run / "metrics.jsonl").exists()
                and b"train_loss" in (run / "metrics.jsonl").read_bytes()
            )
        )
        (launcher,) = psutil.Process(nodes[1].pid).children()
        launcher.children()[0].send_signal(signal.SIGUSR1)
        assert all(node.wait(100) for node in nodes)
    assert saved_steps(run)[-1] == metrics(run)[-1]["step"] < 60
    with two_nodes("torchrun", tmp_path, tiny_run(chats, run, STEPS)) as nodes:
        assert [node.wait(200) for node in nodes] == [0, 0]

    ok(tiny_run(chats, tmp_path / "plain", STEPS))
    assert_same_curves(run, tmp_path / "plain", 1e-4)
    first, second = ((tmp_path / f"node{node}/log").read_text() for node in range(2))
    assert "Resuming from" in first and "tokens/s" in first and "tokens/s" not in second


def srun(rank, nodes="localhost", tasks=2):
    names = "PROCID", "LOCALID", "STEP_NUM_TASKS", "STEP_NODELIST", "JOB_ID", "STEP_ID"
    values = rank, rank, tasks, nodes, os.getpid(), 0
    return {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)}


def mpirun(rank, local_size=2):
    values = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": 2, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize("task", [srun, pytest.param(mpirun, marks=pytest.mark.long)])
def test_the_tasks_of_srun_and_mpirun_are_one_job(tmp_path, chats, task):
    command = [sys.executable, "cli.py", *tiny_run(chats, tmp_path / "run")]
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(started(command, tmp_path / f"{n}.log", env=os.environ | task(n)))
            for n in range(2)
        ]
        assert [rank.wait(200) for rank in ranks] == [0, 0], (tmp_path / "0.log").read_text()
    assert "on 2 ranks" in (tmp_path / "0.log").read_text()
    assert "tokens/s" not in (tmp_path / "1.log").read_text()
    ok(tiny_run(chats, tmp_path / "plain"))
    assert_same_curves(tmp_path / "run", tmp_path / "plain", 1e-4)


@pytest.mark.parametrize(
    "given, address",
    [
        (srun(1, "gpu[007-012,019],big3"), "gpu007"),
        (srun(1, "a1,rack[1-2]-n[01-04]"), "a1"),
        (srun(1, "rack[1-2]-n[01-04]"), "rack1-n01"),
        (srun(1) | {"MASTER_ADDR": "mine"}, "mine"),
        (mpirun(1, local_size=1) | {"SLURM_JOB_NODELIST": "n[3-4]"}, "n3"),
        (srun(0, tasks=1), None),
        (srun(0) | {"SLURM_PTY_PORT": "4000"}, None),  # A shell under srun --pty.
        ({"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "8"}, None),  # sbatch's.
        (srun(1) | {"LOCAL_RANK": "3", "WORLD_SIZE": "8"}, None),  # torchrun under srun.
    ],
)
def test_the_first_node_is_where_the_ranks_meet(monkeypatch, given, address):
    monkeypatch.setattr(os, "environ", environment := dict(given))
    adopt_launcher()
    assert environment.get("MASTER_ADDR") == address
    assert environment["RANK"] == "1" if address else environment == given


def test_mpirun_on_several_nodes_is_asked_for_the_first(monkeypatch, tmp_path, chats):
    monkeypatch.setattr(os, "environ", os.environ | mpirun(0, local_size=1))
    assert "-x MASTER_ADDR" in refused(tiny_run(chats, tmp_path))
