"""A stream's start, resume and memory as its corpus grows, and its speed beside the cache's.

python -m benchmarks.streaming --text FILE.jsonl
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import pyarrow
import torch

from benchmarks.measure import ROOT
from data.files.stamps import stamps_of, told_apart
from data.files.text import Bookmark, read_blocks
from runs.checkpoint import Checkpoint
from runs.metrics import read_metrics

MODEL = (
    "--model.dim 288 --model.n_layers 6 --model.n_heads 6 --model.tie_embeddings "
    "--data.seq_len 256 --train.log_every 1 --train.eval_every 0 --train.max_steps 100000"
)
FRAMES, FRAME_DOCUMENTS = 200, 250


def write_corpus(folder: Path, texts: list[str], size: float, shard_size: float) -> None:
    """Shards of zstd frames, drawn from a pool so that making 10 GB takes no hour."""
    rng = random.Random(0)

    def frame() -> bytes:
        lines = (
            json.dumps({"text": text}) + "\n" for text in rng.choices(texts, k=FRAME_DOCUMENTS)
        )
        return pyarrow.compress("".join(lines).encode(), "zstd", asbytes=True)

    frames = [frame() for _ in range(FRAMES)]
    folder.mkdir()
    for number in range(round(size / shard_size)):
        with (folder / f"{number:05}.jsonl.zst").open("wb") as file:
            while file.tell() < shard_size:
                file.write(rng.choice(frames))


def train(flags: list[str], run: Path, until: int) -> tuple[float, int]:
    """The seconds until the first step has ended, and the peak of anonymous memory."""
    command = [sys.executable, "train.py", *flags, "--output_dir", str(run)]
    first = 1 + max((line["step"] for line in read_metrics(run)), default=0)
    began, seconds, peak = time.perf_counter(), 0.0, 0
    job = psutil.Popen(
        [*command, "--train.stop_at_step", str(until)], cwd=ROOT, stderr=subprocess.DEVNULL
    )
    while job.poll() is None:
        peak = max(peak, (usage := job.memory_info()).rss - usage.shared)
        if not seconds and any(line["step"] == first for line in read_metrics(run)):
            seconds = time.perf_counter() - began
        time.sleep(0.1)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)
    return seconds, peak


def move_deep(checkpoint: Path, corpus: Path, share: float) -> None:
    """Put the bookmarks of all open shards so far in, where weeks of training would take them."""
    files = sorted(corpus.iterdir())
    by_stamp = dict(zip(told_apart(stamps_of(files)), files, strict=True))
    found = Checkpoint.open(checkpoint)
    for shard in found.state.loader["places"][0]["shards"]:
        file, mark = by_stamp[shard[0]], Bookmark()
        end = share * sum(map(len, read_blocks(file)))
        for block in read_blocks(file, mark):
            if mark.characters > end and "\n" in block:
                mark.characters += block.index("\n") + 1
                break
            mark.characters += len(block)
        shard[1] = asdict(replace(mark, records=1))
    found.write_state(checkpoint)


def speed(run: Path) -> float:
    """Tokens a second over the steps after the second, with all waits for data."""
    lines = read_metrics(run)
    tokens = [b["tokens"] - a["tokens"] for a, b in zip(lines[2:], lines[3:], strict=False)]
    return statistics.harmonic_mean([line["tokens_per_second"] for line in lines[3:]], tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="JSONL to draw from; default: Python's docs")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[1, 10])
    parser.add_argument("--shard_megabytes", type=float, default=64)
    parser.add_argument("--steps", type=int, default=110, help="for the speed")
    args = parser.parse_args()
    lines = args.text.read_bytes().splitlines() if args.text else []
    texts = [json.loads(line)["text"] for line in lines] or list(topics.values())

    with tempfile.TemporaryDirectory() as name:
        os.environ["HF_DATASETS_CACHE"] = name
        corpus, run = Path(name, "corpus"), Path(name, "run")
        flags = [*MODEL.split(), "--data.tokenizer", args.tokenizer, "--data.train", str(corpus)]
        print(
            "| Shards | To the first step | Memory | A resume, 90% into every open shard | Memory |"
        )
        for size in args.gigabytes:
            write_corpus(corpus, texts, size * 1e9, args.shard_megabytes * 1e6)
            start = train([*flags, "--data.stream"], run, 3)
            move_deep((run / "latest").resolve(), corpus, 0.9)
            both = start, train([*flags, "--data.stream"], run, 6)
            cells = (f"{seconds:.1f} s | {peak / 1e9:.2f} GB" for seconds, peak in both)
            print(f"| {size:g} GB | {' | '.join(cells)} |", flush=True)
            shutil.rmtree(corpus)
            shutil.rmtree(run)

        # One frame is a window and an epoch, so the stream tokenizes as much as it trains on.
        write_corpus(corpus, texts, 1, 1)
        os.environ["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // 2, 1))

        def timed(stream: str) -> float:
            own = [*flags, "--train.eval_examples", "8", "--data.stream", stream]
            train(own, Path(name, stream), args.steps)
            return speed(Path(name, stream))

        with ThreadPoolExecutor() as threads:  # At the same time, since a machine's speed drifts.
            cached, streamed = threads.map(timed, ("false", "true"))
        print(f"Tokens/s: {cached:,.0f} cached, {streamed:,.0f} streamed ({streamed / cached:.0%})")


if __name__ == "__main__":
    main()
