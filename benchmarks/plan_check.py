"""`plan`'s peak memory beside the measured one, for whole runs with evaluation and a save."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.inputs import TEXT, make_inputs
from benchmarks.measure import launcher, measure
from benchmarks.works import SMOLLM, WORKS

TUNING = f"--model.source {SMOLLM} --data.train CHATS"
NEW = "--data.train TEXT --model.dim 512 --model.n_layers 8 --model.n_heads 8"
SET_UPS = {
    "SmolLM2, 4 chats a pass": (1, f"{TUNING} --train.batch_size 4"),
    "SmolLM2, LoRA, 2 chats a pass": (
        1,
        f"{TUNING} --lora.rank 8 --train.batch_size 4 --train.micro_batch_size 2",
    ),
    "SmolLM2, last 4 layers": (1, f"{TUNING} --freeze.all_but_last 4"),
    "SmolLM2, moments on disk": (1, f"{TUNING} --train.batch_size 2 --optim.offload"),
    "SmolLM2, DPO, 4 pairs a pass": (
        1,
        f"--model.source {SMOLLM} --data.train PAIRS --task dpo --train.batch_size 4",
    ),
    "26M, Muon": (1, f"{NEW} --optim.name muon --data.seq_len 256"),
    "26M, context 4,096, recomputed": (
        1,
        f"{NEW} --data.seq_len 4096 --train.batch_size 1 --model.activation_checkpointing",
    ),
    "26M, ZeRO-1 on 2 ranks": (2, f"{NEW} --data.seq_len 256"),
    "26M, ZeRO-2 on 2 ranks": (2, f"{NEW} --data.seq_len 256 --deepspeed_config zero2"),
    "26M, ZeRO-3 on 2 ranks": (2, f"{NEW} --data.seq_len 128 --deepspeed_config zero3"),
    "26M, tensor parallel on 2 ranks": (2, f"{NEW} --data.seq_len 128 --parallel.tensor 2"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSON Lines with question and answer")
    parser.add_argument("--only", default="", help="a part of the set-ups' names")
    args = parser.parse_args()
    print("| Set-up | Planned | Measured | Error |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        Path(root, "text.txt").write_text(TEXT[:24_000])
        paths = {"TEXT": str(Path(root, "text.txt"))}
        for key, work in (("CHATS", WORKS["finetune"]), ("PAIRS", WORKS["dpo"])):
            paths[key] = str(make_inputs(work, 4, args.data, Path(tempfile.mkdtemp(dir=root))).ours)
        for name, (ranks, flags) in SET_UPS.items():
            if args.only not in name:
                continue
            words = [paths.get(word, word) for word in f"{flags} --train.max_steps 4".split()]
            plan = measure(
                [sys.executable, "cli.py", "plan", "--json", f"--devices={ranks}", *words]
            )
            planned = json.loads(plan.output)["peak_bytes"]
            with tempfile.TemporaryDirectory() as run:
                peak = measure(
                    [*launcher(ranks), "train.py", *words, "--output_dir", run]
                ).largest_resident
            sizes = f"{planned / 1e9:.2f} GB | {peak / 1e9:.2f} GB"
            print(f"| {name} | {sizes} | {planned / peak - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
