"""A work's model and data, with the same examples in the same steps for every trainer."""

import json
import random
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.works import SMOLLM, Work
from data.order.table import shuffled
from data.tokens.chat_template import BUILTIN
from data.tokens.tokenizer import load_tokenizer

TEXT = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore").decode()


class Inputs(NamedTuple):
    model: str
    ours: Path
    theirs: Path  # In the order in which llamatrain reads them.


def make_inputs(work: Work, steps: int, data: Path | None, folder: Path) -> Inputs:
    count = steps * work.batch_size
    if work.kind == "text":
        ours, records = folder / "text.txt", _windows(folder / "text.txt", count, work.seq_len)
    else:
        records = _records(work, count, data)
        ours = _write(folder / "records.jsonl", records)
    ordered = [records[index] for index in shuffled(count, seed=0, epoch=0)]
    if work.kind == "labelled":  # TRL shuffles these, whatever it is told.
        ordered = [ordered[i] for i in np.argsort(np.random.default_rng(42).permutation(count))]
    model = (
        _random_model(work, folder / f"model-{work.shape['hidden_size']}") if work.shape else SMOLLM
    )
    return Inputs(model, ours, _write(folder / "ordered.jsonl", ordered))


def _records(work: Work, count: int, data: Path | None) -> list[dict[str, Any]]:
    if work.kind == "prompts":
        return _sums(count)
    if data:
        with data.open(encoding="utf-8-sig") as file:
            found = [json.loads(line) for line in islice(file, count)]
        if len(found) < count:
            raise SystemExit(f"{data} has {len(found)} records, and {count} are needed")
    else:  # With GSM8K's lengths: about 225 tokens in the template, 58% of them scored.
        rng = random.Random(0)
        found = [
            {"question": _passage(rng, 270), "answer": _passage(rng, 540)} for _ in range(count)
        ]

    def turn(role: str, index: int, column: str) -> list[dict[str, str]]:
        return [{"role": role, "content": found[index][column]}]

    # A bad or a rejected answer is that to another question.
    if work.kind == "labelled":
        return [
            {"prompt": turn("user", index, "question"), "label": index % 2 == 0}
            | {"completion": turn("assistant", index - index % 2, "answer")}
            for index in range(count)
        ]
    replies = {"completion": 0} if work.kind == "chats" else {"chosen": 0, "rejected": -1}
    return [
        {"prompt": turn("user", index, "question")}
        | {name: turn("assistant", index + shift, "answer") for name, shift in replies.items()}
        for index in range(count)
    ]


def _sums(count: int) -> list[dict[str, Any]]:
    rng = random.Random(0)
    form = "A shelf holds {} books and {} more are added. How many books are on the shelf now?"
    return [
        {"prompt": [{"role": "user", "content": form.format(a, b)}], "answer": str(a + b)}
        for a, b in ((rng.randint(10, 49), rng.randint(10, 49)) for _ in range(count))
    ]


def _passage(rng: random.Random, mean: int) -> str:
    start = rng.randrange(len(TEXT) // 2)
    return TEXT[start : start + round(mean * rng.lognormvariate(-0.08, 0.4))].strip()


def _windows(path: Path, count: int, length: int) -> list[dict[str, Any]]:
    """Each token is a byte; the work does not depend on which ids are read."""
    text = (TEXT * (count * length // len(TEXT) + 1))[: count * length - 1]
    path.write_text(text)
    rows = np.array([256, *text.encode()]).reshape(count, length).tolist()
    return [{"input_ids": row, "labels": row} for row in rows]


def _random_model(work: Work, folder: Path) -> str:
    if folder.exists():  # Of an earlier work.
        return str(folder)
    tokens = {"bos_token_id": 256, "eos_token_id": 257, "max_position_embeddings": 8192}
    config = LlamaConfig(**(work.shape or {}), **tokens, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = BUILTIN.read_text()
    tokenizer.save_pretrained(folder)
    return str(folder)


def _write(path: Path, records: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
