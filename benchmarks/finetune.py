"""Fine-tuning speed and memory on a CPU in fp32: train.py and TRL in turn, on the same records.

python -m benchmarks.finetune --data FILE
"""

import argparse
import json
import sys
import tempfile
from itertools import islice, pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks.measure import measure

BATCH, RATE = 8, 1e-4
Steps = list[dict[str, float]]
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "TRL, micro-batch 1": {
        "gradient_checkpointing": False,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": BATCH,
    },
    "TRL, micro-batch 2": {
        "gradient_checkpointing": False,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": BATCH // 2,
    },
    "TRL, defaults": {},
}


def run_ours(model: str, data: Path) -> tuple[Steps, int]:
    with tempfile.TemporaryDirectory() as folder:
        flags = (
            f"--train.batch_size {BATCH} --optim.lr {RATE} --optim.schedule constant "
            "--optim.warmup_steps 0 --data.eval_fraction 0 --train.precision fp32 "
            "--train.log_every 1 --train.save none"
        )
        paths = ["--model.source", model, "--data.train", str(data), "--output_dir", folder]
        peak = measure([sys.executable, "train.py", *flags.split(), *paths]).resident
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    steps = []
    for before, line in pairwise(lines):
        tokens = line["tokens"] - before["tokens"]
        seconds = tokens / line["tokens_per_second"]
        steps.append({"tokens": tokens, "seconds": seconds, "loss": line["train_loss"]})
    return steps, peak


def run_trl(model: str, data: Path, settings: dict[str, Any]) -> tuple[Steps, int]:
    common = {"model": model, "data": str(data), "learning_rate": RATE, "bf16": False}
    argument = json.dumps(common | {"use_cpu": True} | settings)
    result = measure([sys.executable, "-m", "benchmarks.trl_peer", argument])
    lines = (line for line in result.output.splitlines() if line.startswith("STEP "))
    return [json.loads(line.removeprefix("STEP ")) for line in lines], result.resident


def speed(steps: Steps) -> float:
    """Real tokens a second, after a first step that warms up."""
    return sum(step["tokens"] for step in steps[1:]) / sum(step["seconds"] for step in steps[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines: question, answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=TRL_SETTINGS, default=list(TRL_SETTINGS))
    args = parser.parse_args()

    results: dict[str, list[tuple[Steps, int]]] = {name: [] for name in ["llamatrain", *args.peers]}
    with tempfile.TemporaryDirectory() as folder, args.data.open("rb") as source:
        data = Path(folder, "records.jsonl")
        data.write_bytes(b"".join(islice(source, BATCH * args.steps)))
        for _ in range(args.repeats):
            results["llamatrain"].append(run_ours(args.model, data))
            for name in args.peers:
                results[name].append(run_trl(args.model, data, TRL_SETTINGS[name]))

    ours = median(speed(steps) for steps, _ in results["llamatrain"])
    print("| Trainer | Tokens/s (each run) | Ours over it | Peak memory | Tokens | Mean loss |")
    for name, runs in results.items():
        speeds, first = [speed(steps) for steps, _ in runs], runs[0][0]
        print(
            f"| {name} | {median(speeds):.0f} ({', '.join(f'{each:.0f}' for each in speeds)}) "
            f"| {ours / median(speeds):.2f} | {median(peak for _, peak in runs) / 1e9:.1f} GB "
            f"| {sum(s['tokens'] for s in first):.0f} | {mean(s['loss'] for s in first):.3f} |"
        )


if __name__ == "__main__":
    main()
