"""KTO against TRL's trainer, and the records that it reads."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from helpers import (
    A,
    Q,
    assert_same_curves,
    inspect,
    labelled_records,
    metrics,
    ok,
    pair_records,
    refused,
    tiny_run,
    turn,
    weights,
    write_jsonl,
    write_table,
)
from references import load
from trl import KTOConfig, KTOTrainer

from data.order.table import shuffled


@pytest.fixture(scope="module")
def base(tmp_path_factory, chats):
    folder = tmp_path_factory.mktemp("base")
    ok(tiny_run(chats, folder, "--optim.lr 1e-2"))
    return folder


def kto_run(folder, base, records, *flags):
    data = write_jsonl(folder.with_suffix(".jsonl"), records)
    return tiny_run(data, folder, "--task kto --model.source", base, *flags)


def test_each_step_matches_trl(tmp_path, base):
    # More good than bad, so that all replies gain and the KL term is above zero.
    records = labelled_records(pair_records(40))
    records = [r for number, r in enumerate(records) if r["label"] or number < 4]
    held_out = labelled_records(pair_records(12, seed=1))
    longest = max(len(row["input_ids"]) for row in inspect_kto(tmp_path, records + held_out))
    flags = [
        "--train.max_steps 8 --train.eval_every 0 --optim.lr 1e-3 --optim.weight_decay 0",
        "--optim.schedule constant --optim.warmup_steps 0 --kto.beta 0.3",
        f"--kto.undesirable_weight 1.5 --data.seq_len {longest} --data.eval",
        write_jsonl(tmp_path / "eval.jsonl", held_out),
    ]
    assert "labelled good and 2 bad" in ok(kto_run(tmp_path / "run", base, records, *flags)).err
    _, *ours = metrics(tmp_path / "run")

    # TRL shuffles once. Undo that, so that both see the same steps.
    order = shuffled(len(records), 0, 0)[np.argsort(np.random.default_rng(0).permutation(22))]
    config = KTOConfig(
        tmp_path / "trl",
        **{"use_cpu": True, "bf16": False, "report_to": "none", "seed": 0, "logging_steps": 1},
        **{"max_steps": 8, "per_device_train_batch_size": 6, "per_device_eval_batch_size": 6},
        **{"learning_rate": 1e-3, "lr_scheduler_type": "constant", "adam_beta2": 0.95},
        **{"beta": 0.3, "undesirable_weight": 1.5, "max_length": longest, "save_strategy": "no"},
    )
    (model, tokenizer), (reference, _) = load(base / "best"), load(base / "best")
    model.model.embed_tokens.padding_idx = None  # It is the end of turn, whose row we train.
    data = Dataset.from_list(records).select(order), Dataset.from_list(held_out)
    trainer = KTOTrainer(model, reference, config, None, *data, processing_class=tokenizer)
    trainer.train()
    for line, theirs in zip(ours, trainer.state.log_history[:8], strict=True):
        expected = theirs["loss"], theirs["kl"], theirs["grad_norm"]
        assert line["train_loss"] == pytest.approx(theirs["loss"], abs=1e-4)
        assert (line["kl"], line["grad_norm"]) == pytest.approx(expected[1:], abs=1e-3)
    assert max(line["kl"] for line in ours) > 0.5
    assert ours[-1]["eval_loss"] == pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-4)
    trained = dict(model.named_parameters())
    torch.testing.assert_close(weights(tmp_path / "run/latest"), trained, rtol=0, atol=1e-3)


def test_a_made_up_preference_is_learnt_across_a_resume(tmp_path, base):
    held_out = write_jsonl(tmp_path / "eval.jsonl", labelled_records(pair_records(40, seed=1)))
    flags = ["--train.max_steps 60 --train.eval_every 0 --data.eval", held_out]
    whole, parts = (
        kto_run(tmp_path / name, base, labelled_records(pair_records(200)), *flags)
        for name in ("whole", "parts")
    )
    ok(whole)
    assert "Measuring" in ok(parts, "--train.stop_at_step 9").err
    assert "Measuring" not in ok(parts).err
    assert_same_curves(tmp_path / "parts", tmp_path / "whole")
    first, *_, last = metrics(tmp_path / "whole")
    assert first["eval_loss"] == pytest.approx(0.5, abs=1e-5)
    assert last["eval_accuracy"] >= 0.9


def inspect_kto(folder, records):
    return inspect(write_jsonl(folder / "inspected.jsonl", records), "--task kto")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q?", "completion": "A.", "label": False},
        {"prompt": [Q], "completion": [A], "label": 0},
        {"messages": [Q, A], "label": False},
        {"instruction": "Q?", "input": "", "output": "A.", "kto_tag": False},
        {
            "conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "A."}],
            "kto_tag": "False",
        },
    ],
)
def test_every_form_of_a_labelled_reply_gives_the_same_example(tmp_path, record):
    (row,) = inspect_kto(tmp_path, [record])
    assert row["text"] == "<s><|user|>\nQ?\n<|assistant|>\nA.</s>\n"
    assert (row["targets"], row["label"]) == (["A.</s>\n"], False)
    assert inspect(write_table(tmp_path / "a.csv", [record]), "--task kto") == [row]


def test_a_label_is_about_the_last_reply(tmp_path):
    (row,) = inspect_kto(
        tmp_path, [{"messages": [Q, turn("assistant", "B."), Q, A], "label": True}]
    )
    assert (row["targets"], row["label"]) == (["A.</s>\n"], True)


@pytest.mark.parametrize(
    "record, flags, named",
    [
        ({"messages": [Q, A]}, "", "the columns are ['messages']"),
        ({"messages": [Q, A], "label": 3}, "", "true or false"),
        ({"messages": [Q, A], "label": True, "kto_tag": False}, "", "true or false"),
        ({"text": "A.", "label": True}, "", "needs a prompt"),
        ({"prompt": "Q?", "chosen": "A.", "rejected": "B."}, "", "--task dpo"),
        ({"messages": [Q, A], "label": True}, "--train.batch_size 1", "--train.batch_size"),
        ({"messages": [Q, A], "label": True}, "--dpo.beta 1", "without --task dpo"),
    ],
)
def test_what_kto_cannot_train_is_refused(tmp_path, base, record, flags, named):
    assert named in refused(kto_run(tmp_path / "run", base, [record], flags))
