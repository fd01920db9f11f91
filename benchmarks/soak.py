"""Kill runs again and again, and check that each ends as one that was never killed.

python -m benchmarks.soak --kills 300
"""

import argparse
import multiprocessing
import os
import random
import socket
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

from safetensors.numpy import load_file

import train
from config.process import exit_without_teardown
from runs.metrics import read_metrics
from runs.run_file import read_run_file

RUN = (
    "--model.dim 64 --model.n_layers 2 --train.precision fp32 --train.max_steps 1000000 "
    "--optim.schedule constant --optim.warmup_steps 0 --optim.lr 3e-4 --train.log_every 1 "
    "--train.eval_every 7 --train.eval_examples 8 --train.save_every 2 --train.rollbacks 1000"
)
CACHED = "--data.train python-reference --data.max_examples 200 --data.seq_len"
WORKS = {
    "cached": f"{CACHED} 32",
    "stream": "--data.train python-reference python-reference --data.weights 2 1 --data.stream "
    "--data.seq_len 32",
    "grpo": f"{CACHED} 128 --task grpo --grpo.reward {__file__}:vowels --grpo.group_size 3 "
    "--grpo.max_new_tokens 4 --grpo.updates 2 --train.batch_size 2 --optim.lr 1e-5",
    "rollback": f"{CACHED} 32",
}
# A DeepSpeed file and a count of ranks. A run that has several takes one at each start.
PLAIN = "null", 1
LAYOUTS = {
    "plain": [PLAIN],
    "zero2": [("zero2", 2)],
    "moving": [PLAIN, ("zero1", 2), ("zero2", 2), ("zero3", 2), ("zero0", 2)],
}
RUINED_EVERY, ROUNDING = 40, 1e-4
# Ranks are forked from a process that has done the imports, which take most of a start.
PRELOADED = ["trainer.deepspeed", "trainer.claim", "runs.sinks.local", "torch._dynamo"]
SERVER = multiprocessing.get_context("forkserver")


def vowels(completions: list[str], completion_ids: list[list[int]]) -> list[float]:
    both = zip(completions, completion_ids, strict=True)
    return [sum(map(text.count, "aeiou")) + ids[0] / 300 for text, ids in both]


def rank_main(flags: list[str], environment: dict[str, str], ruins: bool, log: Path) -> None:
    from trainer.sft import SFTrainer

    def train_step(trainer: SFTrainer, step: Any, original: Any = SFTrainer.train_step) -> Any:
        if ruins and trainer.state.step % RUINED_EVERY == 19:  # Whenever it is run.
            for group in trainer.optimizer.param_groups:
                group["lr"] = 0.5
        return original(trainer, step)

    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    with patch.object(SFTrainer, "train_step", train_step):
        train.main(flags)
    exit_without_teardown(0)


def start(work: str, layout: tuple[str, int], folder: Path, *more: object) -> list[Any]:
    (config, count), ranks = layout, []
    source = ["--model.source", folder.parent / "source"] * (work == "grpo")
    words = *RUN.split(), *WORKS[work].split(), *source, "--deepspeed_config", config, *more
    flags = list(map(str, (*words, "--output_dir", folder)))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    for rank in map(str, range(count)):
        own = job | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": str(count)}
        how = flags, own if count > 1 else {}, work == "rollback", folder.with_suffix(".log")
        ranks.append(SERVER.Process(target=rank_main, args=how))
        ranks[-1].start()
    return ranks


def finish(ranks: list[Any]) -> None:
    for rank in ranks:
        rank.join()
        if rank.exitcode:
            raise SystemExit(f"a run failed, with code {rank.exitcode}")


def kill_once(ranks: list[Any], folder: Path, rng: random.Random) -> None:
    """Kill the whole job: during its start, at any moment of training, or just into a save."""
    leftovers = set(folder.glob(".partial-*step-*"))
    if (moment := rng.random()) < 0.1:
        time.sleep(rng.uniform(0, 1))
    else:
        while ranks[0].is_alive() and set(folder.glob(".partial-*step-*")) <= leftovers:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.04 if moment < 0.4 else 0.4))
    if not all(rank.is_alive() for rank in ranks):
        raise SystemExit(f"a restart ended by itself; see {folder.with_suffix('.log')}")
    for rank in ranks:
        rank.kill()
    for rank in ranks:
        rank.join()


def difference(run: Path, twin: Path) -> float:
    """The largest, of any weight and of any loss."""
    ours, theirs = (load_file(folder / "latest/model.safetensors") for folder in (run, twin))
    gaps = [float(abs(ours[name] - values).max()) for name, values in theirs.items()]
    for a, b in zip(read_metrics(run), read_metrics(twin), strict=True):
        if (a["step"], a["tokens"], a.keys()) != (b["step"], b["tokens"], b.keys()):
            return float("inf")
        gaps += [abs(a[key] - b[key]) for key in a if key.endswith(("loss", "reward"))]
    return max(gaps)


def soak(work: str, layouts: str, kills: int, root: Path, rng: random.Random) -> str:
    run, twin, choices = (
        root / f"{work}-{layouts}",
        root / f"{work}-{layouts}-twin",
        LAYOUTS[layouts],
    )
    inside_saves = 0
    for _ in range(kills):
        kill_once(start(work, rng.choice(choices), run), run, rng)
        inside_saves += any(run.glob(".partial-*step-*"))
    reached = max((line["step"] for line in read_metrics(run)), default=0)
    last = (reached // RUINED_EVERY + 1) * RUINED_EVERY + 5  # Clear of a spike.
    for folder in (run, twin):
        finish(start(work, choices[0], folder, "--train.stop_at_step", last))
    gap, rollbacks = difference(run, twin), len((read_run_file(run) or {})["rollbacks"])
    if gap > ROUNDING * (len(choices) > 1) or any(run.glob("damaged-*")):
        raise SystemExit(f"{run} differs from its unbroken twin, by {gap:.2g}")
    found = f"within {gap:.0e}" if gap else "identical"
    return f"| {work} | {layouts} | {kills} | {inside_saves} | {last} | {rollbacks} | {found} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300, help="shared out among the runs")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="default: a new temporary one")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    SERVER.set_forkserver_preload(PRELOADED)
    root, rng = args.folder or Path(tempfile.mkdtemp(prefix="soak-")), random.Random(args.seed)
    root.mkdir(exist_ok=True)
    finish(start("cached", PLAIN, root / "source", "--train.stop_at_step", 14))
    runs = list(product(args.works, args.layouts))
    print("| Work | Layouts | Kills | Inside saves | Steps | Rollbacks | Against its twin |")
    for work, layouts in runs:
        print(soak(work, layouts, args.kills // len(runs), root, rng), flush=True)


if __name__ == "__main__":
    main()
