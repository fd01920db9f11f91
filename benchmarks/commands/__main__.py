"""Every verb and every task as a whole process, on a small and a large input.

python -m benchmarks.commands --chats FILE --pairs FILE
"""

import argparse
import json
import re
import sys
import tempfile
from itertools import cycle
from pathlib import Path

from openpyxl import Workbook

from benchmarks.measure import measure
from benchmarks.works import SMOLLM
from data.records.readers import read_records
from runs.metrics import read_metrics

SOURCE = f"--model.source {SMOLLM}"
SHORT = "--data.eval_fraction 0 --train.batch_size 4 --train.log_every 1 --train.save none"
PAIRS = f"{SOURCE} --data.train PAIRS --data.seq_len 512 --data.max_examples"
TASKS = {
    "lm": f"{SOURCE} --data.train CHATS --data.max_examples",
    "reward": f"--task reward {PAIRS}",
    "dpo": f"--task dpo {PAIRS}",
    "kto": f"--task kto {SOURCE} --data.train LABELLED --data.max_examples",
    "distill": "--config smollm2-distill --data.train CHATS --data.max_examples",
    "grpo": f"--task grpo {SOURCE} --grpo.reward ROOT/long.py:length --grpo.group_size 4 "
    "--grpo.max_new_tokens 24 --data.train CHATS --data.max_examples",
}
ASKING = f"generate {SOURCE} --temperature 0"
VERBS = {
    "inspect, 1 record": f"inspect {SOURCE} --data.train ONE",
    "inspect, 50,000, new": f"inspect {SOURCE} --data.train MANY",
    "inspect, 50,000, cached": f"inspect {SOURCE} --data.train MANY",
    "inspect, 50,000 in .xlsx, new": f"inspect {SOURCE} --data.train BOOK",
    "plan, 135M": f"plan {SOURCE} --data.train CHATS",
    "plan, 70B": "plan --config llama2-70b --devices 64 --memory_gb 80",
    "evaluate, 1": f"evaluate {SOURCE} --data.eval ONE",
    "evaluate, 100": f"evaluate {SOURCE} --data.eval CHATS --data.max_examples 100",
    "generate, 1 token": f"{ASKING} --prompt Hello --max_new_tokens 1",
    "generate, 64 x 32 tokens": f"{ASKING} --prompts SOME --max_new_tokens 32",
    "generate, the same in 4 bits": f"{ASKING} --prompts SOME --max_new_tokens 32 "
    "--model.quantize nf4",
    "chat, to its prompt": f"chat {SOURCE}",
    "score, 1": "score --model.source ROOT/reward-4 --data.eval ONE",
    "score, 64": "score --model.source ROOT/reward-4 --data.eval SOME",
    "export, hf": f"export {SOURCE} --to ROOT/hf",
    "export, gguf q8_0": f"export {SOURCE} --format gguf --dtype q8_0 --to ROOT/m.gguf",
    "report, 1 run": "report ROOT/lm-4",
    "report, 6 runs": f"report {' '.join(f'ROOT/{task}-4' for task in TASKS)} --to ROOT/all.html",
}


def write_inputs(chats: Path, pairs: Path, root: Path) -> dict[str, str]:
    records = [dict(record.columns) for record in read_records(chats)]
    asked = [{"prompt": r["Question"], "completion": r["Best Answer"]} for r in records]
    wrong = [{"completion": r["Incorrect Answers"], "label": False} for r in records]
    many = [r | {"prompt": f"{n}. {r['prompt']}"} for n, r in zip(range(50_000), cycle(asked))]
    labelled = [r | (wrong[n] if n % 2 else {"label": True}) for n, r in enumerate(asked)]
    files = {
        "CHATS": asked,
        "ONE": asked[:1],
        "SOME": asked[:64],
        "MANY": many,
        "LABELLED": labelled,
    }
    for name, rows in files.items():
        (root / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in [["prompt", "completion"], *([*r.values()] for r in many)]:
        sheet.append(row)
    book.save(root / "book.xlsx")
    (root / "long.py").write_text("def length(completions): return list(map(len, completions))")
    places = {name: str(root / f"{name}.jsonl") for name in files}
    return places | {"PAIRS": str(pairs), "BOOK": str(root / "book.xlsx"), "ROOT": str(root)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=Path, required=True, help="TruthfulQA.csv")
    parser.add_argument("--pairs", type=Path, required=True, help="preference pairs")
    parser.add_argument("--only", default="", help="a pattern for the rows' names")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        places = write_inputs(args.chats, args.pairs, root)
        commands = {
            f"{task}-{count}": f"train {SHORT} {flags} {count} --train.epochs 1 --output_dir "
            f"ROOT/{task}-{count}" + " --train.save model" * (task == "reward")
            for task, flags in TASKS.items()
            for count in (4, 24)
        }
        floor = min(measure([sys.executable, "-c", "import torch"]).seconds for _ in range(3))
        print(f"import torch: {floor:.1f} s\n\n| Command | Seconds | In steps | Tokens/s | GB |")
        for name, command in (commands | VERBS).items():
            if not re.search(args.only, name):
                continue
            words = re.sub("|".join(places), lambda found: places[found[0]], command).split()
            done, lines = measure([sys.executable, "cli.py", *words]), read_metrics(root / name)
            counts = [b["tokens"] - a["tokens"] for a, b in zip(lines, lines[1:], strict=False)]
            speeds = [line["tokens_per_second"] for line in lines[1:]]
            stepping = sum(n / speed for n, speed in zip(counts, speeds, strict=True) if n)
            steps = f"{stepping:.1f} | {sum(counts) / stepping:,.0f}" if stepping else " | "
            print(
                f"| {name} | {done.seconds:.1f} | {steps} | {done.resident / 1e9:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
