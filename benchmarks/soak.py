"""Kill a run again and again, and check that it ends bit-identical to one that was never killed.

python -m benchmarks.soak --kills 100
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

TRAIN = str(Path(__file__).parent.parent / "train.py")
RUN = (
    "--data.seq_len 32 --model.dim 64 --model.n_layers 2 --train.precision fp32 "
    "--train.log_every 1 --train.eval_every 3 --train.save_every 2"
)
CACHED = "--data.train python-reference --data.max_examples 200"
STREAM = "--data.train python-reference python-reference --data.weights 2 1 --data.stream"
STEPS_PER_KILL = 8  # More than one life gets through, so that the run outlasts the kills.


def command(path: str, folder: Path, steps: int) -> list[str]:
    path, _, streamed = path.partition("-")
    flags = [TRAIN, *RUN.split(), *(STREAM if streamed else CACHED).split()]
    flags += ["--train.max_steps", str(steps), "--output_dir", str(folder)]
    if path == "plain":
        return [sys.executable, *flags]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc_per_node 2 --master_port {port}"
    return [sys.executable, *launcher.split(), *flags, "--deepspeed_config", path]


def kill_once(job: subprocess.Popen[bytes], folder: Path, rng: random.Random) -> None:
    """Kill the whole job: during its start, at any moment of training, or just into a save."""

    def wait_for_save() -> None:
        leftovers = {(p, p.stat().st_mtime_ns) for p in folder.glob(".partial-*")}
        while job.poll() is None:
            with suppress(FileNotFoundError):
                if {(p, p.stat().st_mtime_ns) for p in folder.glob(".partial-*")} - leftovers:
                    return
            time.sleep(0.002)

    moment = rng.random()
    if moment < 0.1:
        time.sleep(rng.uniform(0, 3))
    else:
        wait_for_save()
        time.sleep(rng.uniform(0, 0.04 if moment < 0.4 else 0.25))
    if job.poll() is not None:
        raise SystemExit(f"a restart ended by itself, with code {job.returncode}")
    victims = psutil.Process(job.pid).children(recursive=True)
    for process in [*victims, job]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()
    psutil.wait_procs(victims, timeout=2)


def outcome(folder: Path) -> tuple[bytes, list[dict[str, float]]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    history = [
        {k: v for k, v in line.items() if k not in ("tokens_per_second", "tflops")}
        for line in lines
    ]
    return (folder / "latest/model.safetensors").read_bytes(), history


def soak(path: str, kills: int, root: Path, rng: random.Random) -> str:
    steps, killed, unbroken = STEPS_PER_KILL * (kills + 4), root / path, root / f"{path}-unbroken"
    inside_saves = 0
    with (root / f"{path}.log").open("w") as log:
        for _ in range(kills):
            kill_once(subprocess.Popen(command(path, killed, steps), stderr=log), killed, rng)
            inside_saves += any(killed.glob(".partial-*"))
        for folder in (killed, unbroken):
            subprocess.run(command(path, folder, steps), stderr=log, check=True)
    if outcome(killed) != outcome(unbroken) or any(killed.glob("damaged-*")):
        raise SystemExit(f"{path}: the killed run differs from the unbroken one; see {root}")
    return f"{path}: {kills} kills, {inside_saves} inside saves; weights and history are identical"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="shared out among the paths")
    parser.add_argument(
        "--paths", nargs="+", default=["plain", "zero2", "plain-stream", "zero2-stream"]
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="default: a new temporary one")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    root, rng = args.folder or Path(tempfile.mkdtemp(prefix="soak-")), random.Random(args.seed)
    for path in args.paths:
        print(soak(path, args.kills // len(args.paths), root, rng), flush=True)


if __name__ == "__main__":
    main()
