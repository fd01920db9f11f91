"""Records that are tokenized already."""

import pytest
import torch
from helpers import (
    CASES,
    evaluate,
    inspect,
    ok,
    refused,
    targets,
    tiny_run,
    write_jsonl,
    write_table,
)
from transformers import AutoModelForCausalLM

ROWS = [
    {"input_ids": [256, 65, 66, 67, 68, 257], "labels": [-100, -100, 66, -100, 68, 257]},
    {"input_ids": [70, 71, 72, 0], "labels": [70, 71, 72, 0], "attention_mask": [1, 1, 1, 0]},
    {"input_ids": [0, 0, 80, 81], "attention_mask": [0, 0, 1, 1]},
]


def test_the_loss_is_that_of_transformers(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "run", "--train.max_steps 3"))
    model, total, count = AutoModelForCausalLM.from_pretrained(tmp_path / "run/best"), 0, 0
    for row in ROWS:
        real = torch.tensor(row.get("attention_mask", [1] * len(row["input_ids"]))).bool()
        ids, labels = (
            torch.tensor(row.get(key, row["input_ids"]))[real] for key in ("input_ids", "labels")
        )
        scored = int((labels[1:] != -100).sum())
        total += model(ids[None], labels=labels[None]).loss.item() * scored
        count += scored
    found = evaluate(tmp_path / "run", "--data.eval", write_jsonl(tmp_path / "ids.jsonl", ROWS))
    assert (found["tokens"], found["loss"]) == (count, pytest.approx(total / count, abs=1e-5))


def test_ids_are_trained_as_they_are(tmp_path):
    assert inspect(CASES / "pretokenized.jsonl")[0]["input_ids"] == [10, 11, 12, 13]
    assert targets(write_table(tmp_path / "ids.csv", ROWS[:1])) == [["B", "D</s>"]]
    long = write_jsonl(tmp_path / "long.jsonl", [{"input_ids": [97.0, *b"bcdefgh"]}])
    assert targets(long, "--data.seq_len 3") == [["bcd"], ["efg"], ["h"]]
    assert targets(long, "--data.seq_len 3 --data.stream") == [["bcd"], ["efg"], ["h"]]


def test_text_wins_over_bare_ids_and_a_row_with_no_label_is_counted(tmp_path):
    rows = [{"text": "hi", "input_ids": [9999]}, {"input_ids": [1, 2], "labels": [1, -100]}]
    path = write_jsonl(tmp_path / "ids.jsonl", rows)
    assert targets(path) == [["hi</s>"]]
    assert "1 with no label" in ok("inspect --data.train", path).out


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"input_ids": [1, 258]}, "has 258, but the tokenizer's ids run from 0 to 257"),
        ({"input_ids": [1, -100]}, "has -100"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [[1, 2]]}, "whole numbers"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "do not shift"),
        ({"input_ids": [1, 2, 3], "labels": [1, 2]}, "has 2 numbers"),
        ({"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}, "loss_mask"),
    ],
)
def test_a_wrong_row_is_named(tmp_path, row, cause):
    message = refused("inspect --data.train", write_jsonl(tmp_path / "ids.jsonl", [ROWS[0], row]))
    assert "line 2" in message and cause in message
