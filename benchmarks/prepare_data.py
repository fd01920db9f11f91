"""How preparing text grows with its size, beside the bare tokenizer's speed.

python -m benchmarks.prepare_data --text FILE
"""

import argparse
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from benchmarks.measure import measure


def write_corpus(path: Path, lines: list[str], size: int) -> None:
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < size:
            file.writelines(rng.choices(lines, k=100))


def bare_speed(tokenizer: str, path: Path) -> float:
    """Bytes a second: the Rust tokenizer on all cores, on text in memory, keeping nothing."""
    backend = AutoTokenizer.from_pretrained(tokenizer).backend_tokenizer
    text = path.read_text(encoding="utf-8")
    pieces = [text[start : start + 8192] for start in range(0, len(text), 8192)]
    began = time.perf_counter()
    for start in range(0, len(pieces), 256):
        backend.encode_batch_fast(pieces[start : start + 256], add_special_tokens=False)
    return path.stat().st_size / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, help="its lines are drawn from; default: Python's docs"
    )
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8") if args.text else "".join(topics.values())

    print("| Text | First start | Second start | Anonymous memory | Bare tokenizer | Our share |")
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "corpus.txt")
            write_corpus(path, text.splitlines(keepends=True), megabytes * 10**6)
            bare = bare_speed(args.tokenizer, path)
            flags = ["--data.train", str(path), "--data.tokenizer", args.tokenizer]
            command = [sys.executable, "cli.py", "inspect", *flags]
            environment = os.environ | {"HF_DATASETS_CACHE": folder}
            first, second = (measure(command, environment) for _ in range(2))
        whole, added = (
            megabytes * 1e6 / bare / s for s in (first.seconds, first.seconds - second.seconds)
        )
        print(
            f"| {megabytes} MB | {first.seconds:.1f} s | {second.seconds:.1f} s "
            f"| {first.anonymous / 1e9:.2f} GB | {bare / 1e6:.2f} MB/s "
            f"| {whole:.0%} as a whole process, {added:.0%} less a second start |"
        )


if __name__ == "__main__":
    main()
