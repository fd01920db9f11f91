"""A ZeRO-3 rank's peak anonymous memory for a 400M model, above that of a tiny model's run."""

import tempfile
from pathlib import Path

from benchmarks.inputs import TEXT
from benchmarks.measure import launcher, measure

TINY = "--model.dim 32 --model.n_layers 2"
LARGE = "--model.dim 1280 --model.n_layers 20 --model.n_heads 20"


def peak(ranks: int, flags: str, run: Path) -> float:
    """Of the rank that needs most, through its start, its steps and a save."""
    common = "--deepspeed_config zero3 --data.seq_len 16 --train.batch_size 4 --train.keep_last 1"
    paths = ["--data.train", str(run.parent / "text.txt"), "--output_dir", str(run)]
    words = f"{common} --data.eval_fraction 0 {flags}".split()
    return measure([*launcher(ranks), "train.py", *words, *paths]).largest_anonymous / 1e9


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "text.txt").write_text(TEXT[: 8 * 16 - 1])
        base = {ranks: peak(ranks, TINY, root / f"tiny{ranks}") for ranks in (1, 4)}
        print(f"A tiny model's run takes {base[1]:.2f} GB on 1 rank and {base[4]:.2f} GB on 4.\n")
        print("| Run | Ranks | Above a tiny model's | Of the first row |\n|---|---|---|---|")
        cases = {
            "new model": (1, f"{LARGE} --train.max_steps 2", "one"),
            "new model, sharded": (4, f"{LARGE} --train.max_steps 2", "four"),
            "resumed on the same layout": (4, f"{LARGE} --train.max_steps 4", "four"),
            "resumed from one rank": (4, f"{LARGE} --train.max_steps 4", "one"),
            "from a saved model": (
                4,
                f"--model.source {root / 'four'} --train.max_steps 2",
                "tuned",
            ),
        }
        first = 0.0
        for name, (ranks, flags, run) in cases.items():
            above = peak(ranks, flags, root / run) - base[ranks]
            first = first or above
            print(f"| {name} | {ranks} | {above:.2f} GB | {above / first:.0%} |", flush=True)


if __name__ == "__main__":
    main()
