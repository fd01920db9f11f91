"""Each rank's bytes: sent in a step, and read and written at a start, a save and a resume.

Linux only. The counts are the kernel's, so they include what DeepSpeed and gloo do.
"""

import argparse
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.inputs import TEXT
from benchmarks.measure import launcher, measure

COLUMNS = {
    "Start: read": ("fresh", "start", "read"),
    "Start: sent": ("fresh", "start", "sent"),
    "Step: sent": ("fresh", "step", "sent"),
    "With 4 micro-batches": ("resumed", "step", "sent"),
    "Save: written": ("fresh", "save", "written"),
    "Save: read": ("fresh", "save", "read"),
    "Resume: read": ("resumed", "start", "read"),
    "Resume: distinct": ("resumed", "start", "distinct"),
}


def count(ranks: int, flags: str, root: Path) -> tuple[list[dict[str, Any]], str]:
    """Each rank's counts by phase, and the layout."""
    common = "--data.seq_len 16 --data.eval_fraction 0 --train.keep_last 1 --train.eval_every 0"
    paths = "--data.train", str(root / "text.txt"), "--output_dir", str(root / "run")
    words = f"{common} --train.batch_size {4 * ranks} {flags}".split()
    output = measure([*launcher(ranks), "-m", "benchmarks.traffic.rank", *words, *paths]).output
    layout = json.loads((root / "run/run.json").read_text())["layout"]
    stage = f"ZeRO-{layout['zero']['stage']}" if layout["zero"] else "plain"
    return [json.loads(line) for line in re.findall(r"COUNTS (.*?) END", output)], stage


def row(ranks: int, config: str, root: Path) -> dict[str, Any]:
    """The most that any rank has in each column, with the checkpoint's size."""
    flags = f"--model.source {root / 'source'} --deepspeed_config {config} --train.max_steps 2"
    fresh, stage = count(ranks, f"{flags} --train.micro_batch_size 4 --train.stop_at_step 1", root)
    size = sum(file.stat().st_size for file in (root / "run/latest").resolve().rglob("*"))
    runs = {"fresh": fresh, "resumed": count(ranks, f"{flags} --train.micro_batch_size 1", root)[0]}
    shutil.rmtree(root / "run")
    most = {
        title: max(rank[phase][kind] for rank in runs[run])
        for title, (run, phase, kind) in COLUMNS.items()
    }
    return {"Layout": f"{stage}{' by default' * (config == 'auto')}", "Checkpoint": size} | most


def make_source(dim: int, layers: int, root: Path) -> None:
    """A checkpoint of one rank: one file, which is checksummed when it is read."""
    (root / "text.txt").write_text(TEXT[: 32 * 16 - 1])
    shape = f"--model.dim {dim} --model.n_layers {layers} --model.n_heads {dim // 64}"
    count(1, f"{shape} --train.max_steps 1 --train.save model", root)
    (root / "run").rename(root / "source")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dim", type=int, default=1280, help="1280 makes 395M parameters")
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--configs", nargs="+", default=["auto", "zero3"])
    args = parser.parse_args()
    titles = ["Layout", "Ranks", "Checkpoint", *COLUMNS]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    with tempfile.TemporaryDirectory() as folder:
        make_source(args.dim, args.layers, Path(folder))
        for config in args.configs:
            for ranks in args.ranks:
                layout, *sizes = row(ranks, config, Path(folder)).values()
                cells = " | ".join(f"{size / 1e9:.2f}" for size in sizes)
                print(f"| {layout} | {ranks} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
