"""Speed and memory of train.py and its peers: in turn, in separate processes, on like steps."""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from subprocess import CalledProcessError
from typing import Any, NamedTuple

import torch

from benchmarks.inputs import Inputs, make_inputs
from benchmarks.measure import Measured, measure
from benchmarks.works import GPU_WORKS, WORKS, Entrant, Work
from commands.plan import plan
from config.parsing import parse_arguments
from config.verbs import PlanArguments
from model.kernels.products import linear

WARM_UP = 2  # Steps in which code is compiled and the heap grows.
# TRL also scores the line break after a reply, and draws its own LoRA matrices.
LOSS_TOLERANCE = 0.05
TASKS = {"pairs": "dpo", "labelled": "kto", "prompts": "grpo"}


class Run(NamedTuple):
    steps: list[dict[str, Any]]  # Each with seconds and loss; ours with tokens and flops too.
    process: Measured

    @property
    def seconds(self) -> float:
        return sum(step["seconds"] for step in self.steps[WARM_UP:])

    @property
    def peak_gb(self) -> float:
        return self.steps[-1].get("peak_gb", self.process.resident / 1e9)

    @property
    def start_up(self) -> float:
        """All that the process does outside its steps."""
        return self.process.seconds - sum(step["seconds"] for step in self.steps)

    @property
    def warm_up(self) -> float:
        """How much longer the first steps take than later ones."""
        later = self.seconds / (len(self.steps) - WARM_UP)
        return sum(step["seconds"] - later for step in self.steps[:WARM_UP])


def our_flags(work: Work, entrant: Entrant, inputs: Inputs, folder: str) -> list[str]:
    flags = (
        f"--train.batch_size {work.batch_size} --data.seq_len {work.seq_len} --optim.lr {work.lr} "
        f"--train.precision {work.precision} --lora.rank {work.lora_rank} "
        f"--task {TASKS.get(work.kind, 'lm')} --optim.schedule constant "
        "--optim.warmup_steps 0 --optim.weight_decay 0 --optim.betas [0.9,0.999] "
        f"--data.eval_fraction 0 --train.log_every 1 --train.save none {entrant.flags}"
        + " --model.quantize nf4"
        * work.quantized
    )
    paths = "--model.source", inputs.model, "--data.train", str(inputs.ours), "--output_dir", folder
    return [*flags.split(), *paths]


def planned_gb(flags: list[str]) -> float:
    return plan(*parse_arguments(flags, "plan", "", PlanArguments))["peak_bytes"] / 1e9


def run_ours(work: Work, entrant: Entrant, inputs: Inputs, folder: str) -> Run:
    command = [sys.executable, "train.py", *our_flags(work, entrant, inputs, folder)]
    process = measure(command, os.environ | entrant.environment)
    steps = []
    for before, line in pairwise(
        map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    ):
        tokens = line["tokens"] - before["tokens"]
        seconds = tokens / line["tokens_per_second"]
        own = {"tokens": tokens, "seconds": seconds, "flops": 1e12 * line["tflops"] * seconds}
        steps.append(line | own | {"loss": line["train_loss"]})
    return Run(steps, process)


def run_peer(work: Work, entrant: Entrant, inputs: Inputs, folder: str) -> Run:
    settings = entrant.settings | {
        "kind": work.kind,
        "model": inputs.model,
        "data": str(inputs.theirs),
        "lora_rank": work.lora_rank,
        "quantized": work.quantized,
        "output_dir": folder,
        "learning_rate": work.lr,
        "bf16": work.precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
    }
    command = [sys.executable, "-m", "benchmarks.peer", json.dumps(settings)]
    process = measure(command, os.environ | entrant.environment)
    return Run([*map(json.loads, re.findall(r"STEP (.*)", process.output))], process)


def ceiling(work: Work) -> float:
    """FLOP/s of a large matrix product, over several in a row."""
    device, size, count = ("cuda", 8192, 300) if torch.cuda.is_available() else ("cpu", 2048, 10)
    size = min(size, 8 * work.shape["hidden_size"]) if work.shape else size
    dtype = torch.bfloat16 if work.precision == "bf16" else torch.float32
    left, right, product = torch.randn(3, size, size, dtype=dtype, device=device)
    linear(left, right, None).sum().item()
    began = time.perf_counter()
    for _ in range(count):
        product = linear(left, right, None)  # The fastest form that we know.
    product[0, 0].item()
    return count * 2 * size**3 / (time.perf_counter() - began)


def compare(
    work: Work, only: str, steps: int, root: Path, repeats: int = 1, data: Path | None = None
) -> bool:
    """Print one work's table. Returns whether all ran, and their losses agree."""
    entrants = [e for e in work.entrants if e is work.entrants[0] or re.search(only, e.name)]
    runs: dict[str, list[Run]] = {entrant.name: [] for entrant in entrants}
    ceilings = []  # The best counts: a reading on a busy machine would flatter every trainer.
    inputs = make_inputs(work, steps, data, root)
    for entrant in entrants * repeats:
        ceilings.append(ceiling(work))
        torch.cuda.empty_cache()
        run = run_peer if entrant.flags is None else run_ours
        try:
            done = run(work, entrant, inputs, tempfile.mkdtemp(dir=root))
        except CalledProcessError:
            if run is run_ours:
                raise
            print(f"{entrant.name} failed, and this run of it is left out.")
            continue
        runs[entrant.name].append(done)
        print(f"{entrant.name}: {done.seconds:.1f} s, {done.peak_gb:.2f} GB", file=sys.stderr)
    planned = planned_gb(our_flags(work, entrants[0], inputs, str(root / "planned")))
    error = planned / runs[entrants[0].name][0].peak_gb - 1
    print(f"\n{work.about}. Ceiling: {max(ceilings) / 1e9:,.0f} GFLOP/s.")
    print(f"plan gives {planned:.2f} GB for the first row: {error:+.0%}.\n")
    finished = {name: own for name, own in runs.items() if own}
    return print_table(finished, max(ceilings)) and len(finished) == len(runs)


def print_table(runs: dict[str, list[Run]], ceiling: float) -> bool:
    ours, agree = next(iter(runs.values())), True
    tokens, flops = (sum(s[key] for s in ours[0].steps[WARM_UP:]) for key in ("tokens", "flops"))
    shown = "reward" if "reward" in ours[0].steps[0] else "loss"  # Each draws its own replies.
    print(
        "| Trainer | Tokens/s (each run) | First row over it | Of the ceiling | Peak memory "
        f"| Start-up | Compiling, warm-up | Mean {shown} |\n" + "|---" * 8 + "|"
    )
    for name, own in runs.items():
        seconds = median(run.seconds for run in own)
        each = ", ".join(f"{tokens / run.seconds:,.0f}" for run in own)
        loss, expected = (mean(step[shown] for step in r[0].steps) for r in (own, ours))
        agree &= shown == "reward" or abs(loss / expected - 1) < LOSS_TOLERANCE
        print(
            f"| {name} | {tokens / seconds:,.0f} ({each}) "
            f"| {seconds / median(run.seconds for run in ours):.2f} "
            f"| {flops / seconds / ceiling:.0%} | {median(run.peak_gb for run in own):.2f} GB "
            f"| {median(run.start_up for run in own):.0f} s "
            f"| {own[0].warm_up:.0f} s | {loss:.3f} |",
            flush=True,
        )
    return agree


def main() -> None:
    works, usual = WORKS | GPU_WORKS, GPU_WORKS if torch.cuda.is_available() else WORKS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSON Lines with question and answer")
    parser.add_argument("--works", nargs="+", choices=works, default=usual)
    parser.add_argument("--only", default="", help="a pattern for the trainers after the first")
    parser.add_argument("--steps", type=int, default=4, help=f"timed, after {WARM_UP} that are not")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        how = args.only, WARM_UP + args.steps, Path(root), args.repeats, args.data
        agreed = [compare(works[name], *how) for name in args.works]
    if not all(agreed):
        raise SystemExit(
            f"A peer failed, or the mean losses differ by more than {LOSS_TOLERANCE:.0%}."
        )


if __name__ == "__main__":
    main()
