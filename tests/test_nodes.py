"""Two launchers as two nodes, over loopback."""

import signal
import sys
from contextlib import ExitStack, contextmanager

import psutil
from helpers import (
    ROOT,
    assert_same_curves,
    free_port,
    metrics,
    ok,
    saved_steps,
    started,
    tiny_run,
    wait_until,
    words,
)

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
