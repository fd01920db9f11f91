"""The plain path: against a textbook loop, and what it leaves in the run folder."""

import json
import math
import os
import pty
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import (
    ROOT,
    assert_same_curves,
    assert_same_weights,
    chat_records,
    evaluate,
    metrics,
    ok,
    refused,
    saved_steps,
    state,
    tiny_run,
    weights,
    write_jsonl,
)
from hypothesis import given
from hypothesis import strategies as st
from references import load, summed_loss, transformers_loss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import pipeline

from data.tokens.lengths import Example
from parallel.ranks import Ranks
from parallel.runner import ModelRunner
from trainer.sft import SFTrainer


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("eval") / "eval.jsonl", chat_records(7, seed=1))


@pytest.fixture(scope="module")
def finished(tmp_path_factory, chats, held_out):
    folder = tmp_path_factory.mktemp("finished") / "run"
    result = ok(tiny_run(chats, folder, "--data.eval", held_out, "--model.tie_embeddings"))
    return folder, result


def test_training_matches_a_textbook_loop_on_transformers_model(tmp_path, finished):
    source, records = finished[0] / "best", chat_records(6, seed=2)
    data = write_jsonl(tmp_path / "six.jsonl", records)
    flags = "--train.max_steps 5 --train.micro_batch_size 4 --data.eval_fraction 0"
    adam = "--optim.betas [0.8,0.9] --optim.weight_decay 0.5 --optim.grad_clip 0.5"
    recipe = "--optim.schedule linear --optim.warmup_steps 0"
    ok(tiny_run(data, tmp_path / "run", flags, adam, recipe, "--model.source", source))

    model, tokenizer = load(source)
    named = dict(model.named_parameters())
    matrices = [p for name, p in named.items() if "proj" in name]
    others = [p for name, p in named.items() if "proj" not in name]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9))
    for done, line in enumerate(metrics(tmp_path / "run")[1:]):
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * (1 - done / 5)
        total, count = summed_loss(model, tokenizer, records)
        (total / count).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.5
        expected = (total.item() / count, norm.item())
        assert (line["train_loss"], line["grad_norm"]) == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(weights(tmp_path / "run/latest"), named, rtol=0, atol=1e-4)


def test_transformers_and_evaluate_reproduce_the_logged_eval_loss(finished, held_out):
    folder, _ = finished
    logged = min(line["eval_loss"] for line in metrics(folder)[1:] if "eval_loss" in line)
    loss, tokens = transformers_loss(folder / "best", chat_records(7, seed=1))
    assert loss == pytest.approx(logged, abs=1e-5)
    expected = {"loss": loss, "tokens": tokens, "perplexity": math.exp(loss)}
    found = evaluate(folder, "--data.eval", held_out)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_a_tied_head_stays_tied(finished):
    model, _ = load(finished[0] / "best")
    assert model.config.tie_word_embeddings
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_run_folder_is_as_documented(finished):
    folder, result = finished
    lines = metrics(folder)
    assert [line["step"] for line in lines] == list(range(21))
    keys = {"step", "epoch", "tokens", "lr", "train_loss", "grad_norm", "tokens_per_second"}
    assert all(line.keys() >= keys for line in lines[1:])

    evaluated = [line for line in lines if "eval_loss" in line]
    losses = pd.read_pickle(folder / "losses.pkl")
    assert list(losses.columns) == ["step", "epoch", "train", "eval"]
    assert losses["step"].tolist() == [0, 5, 10, 15, 20]
    assert losses["eval"].tolist() == [line["eval_loss"] for line in evaluated]
    assert losses["train"].is_monotonic_decreasing

    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("eval_loss")] == pytest.approx(
        losses["eval"].tolist()
    )
    assert os.readlink(folder / "latest") == f"step-000020_loss-{lines[-1]['eval_loss']:.4f}"
    assert saved_steps(folder) == [15, 20]

    saved = torch.load(folder / "latest/checkpoint.pt", weights_only=True)
    assert (saved["step"], saved["loss"]) == (20, lines[-1]["eval_loss"])
    torch.testing.assert_close(saved["model_state_dict"], weights(folder / "latest"))
    assert saved["lr_scheduler_state_dict"]["last_epoch"] == 20
    assert result.out == ""
    for said in ("parameters, 100.0% trainable", "plain PyTorch", "tokens/s", "Best checkpoint"):
        assert said in result.err and said in (folder / "train.log").read_text()


def test_config_yaml_repeats_the_run(finished, tmp_path):
    folder, _ = finished
    assert yaml.safe_load((folder / "config.yaml").read_text())["optim"]["warmup_steps"] == 2
    ok("train --config", folder / "config.yaml", "--output_dir", tmp_path)
    assert_same_curves(tmp_path, folder)
    assert "already finished" in ok("train --config", folder / "config.yaml").err


@pytest.mark.parametrize("stop", [7, 10])
def test_a_stopped_run_resumes_bit_identically(tmp_path, chats, held_out, finished, stop):
    command = tiny_run(chats, tmp_path, "--data.eval", held_out, "--model.tie_embeddings")
    ok(command, "--train.stop_at_step", stop)
    assert saved_steps(tmp_path)[-1] == stop
    assert ("_loss-" in os.readlink(tmp_path / "latest")) == (stop == 10)
    assert "leave out --train.stop_at_step" in ok(command, "--train.stop_at_step", stop).err
    ok(command)
    assert_same_curves(tmp_path, finished[0])
    assert_same_weights(tmp_path, finished[0])
    assert pd.read_pickle(tmp_path / "losses.pkl").equals(
        pd.read_pickle(finished[0] / "losses.pkl")
    )
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train_loss")] == list(range(1, 21))


def test_pruning_spares_the_best_and_the_latest_across_a_resume(tmp_path):
    def chat(reply):
        return [{"prompt": str(n), "response": reply} for n in range(6)]

    # Learning one reply makes the other ever less likely.
    data = write_jsonl(tmp_path / "a.jsonl", chat("aaaaaaaa"))
    other = write_jsonl(tmp_path / "b.jsonl", chat("b" * 200))
    flags = "--train.max_steps 11 --train.eval_every 1 --train.save_every 1 --train.keep_last 1"
    command = tiny_run(data, tmp_path / "run", flags, "--optim.lr 1e-2 --data.eval", other)
    ok(command, "--train.stop_at_step 10")
    result = ok(command)
    lines = metrics(tmp_path / "run")
    best = min(lines[1:], key=lambda line: line["eval_loss"])["step"]
    assert best < 10
    assert saved_steps(tmp_path / "run") == [best, 11]
    assert state(tmp_path / "run/best")["step"] == best
    beaten = lines[best]["eval_loss"] < lines[0]["eval_loss"]
    assert ("no checkpoint beat the start" in result.err) != beaten

    stopping = tiny_run(
        data,
        tmp_path / "early",
        flags,
        "--optim.lr 1e-2 --train.early_stopping 2 --data.eval",
        other,
    )
    ok(stopping)
    assert metrics(tmp_path / "early")[-1]["step"] == best + 2
    assert "already finished" in ok(stopping).err


def test_every_row_is_seen_once_an_epoch_with_the_short_step(tmp_path):
    data = write_jsonl(tmp_path / "nine.jsonl", chat_records(9))
    flags = (
        "--train.max_steps null --train.epochs 3 --train.batch_size 4 --train.micro_batch_size 2"
    )
    result = ok(tiny_run(data, tmp_path / "run", flags, "--data.eval_fraction 0"))
    lines = metrics(tmp_path / "run")
    assert (lines[-1]["step"], lines[-1]["epoch"]) == (9, 3)
    assert f"9 examples, {lines[-1]['tokens'] // 3:,} tokens" in result.err
    assert os.readlink(tmp_path / "run/best") == "step-000009"


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 4), st.integers(1, 5))
def test_sharding_gives_each_example_to_one_micro_batch(examples, batch_size, ranks, micro):
    step = [Example(np.zeros(7), n % 7 + 1, []) for n in range(min(examples, batch_size))]
    runners = (ModelRunner(None, Ranks(rank, ranks, "cpu"), micro) for rank in range(ranks))
    shards = [[shard for shard, _ in runner.micro_batches(step, batch_size)] for runner in runners]
    assert {len(own) for own in shards} == {math.ceil(batch_size / (ranks * micro))}
    assert max(len(shard) for own in shards for shard in own) <= micro
    assert sorted(i for own in shards for shard in own for i in shard) == list(range(len(step)))


def test_an_overfitted_model_gives_its_answer_and_stops(tmp_path):
    answers = {"short?": "yes", "long?": "not at all"}
    data = write_jsonl(
        tmp_path / "two.jsonl", [{"prompt": q, "completion": a} for q, a in answers.items()]
    )
    flags = "--train.max_steps 150 --train.eval_every 0 --data.eval_fraction 0 --optim.lr 1e-2"
    result = ok(tiny_run(data, tmp_path / "run", flags, "--train.sample_prompt short?"))
    assert result.out == "yes\n"
    elsewhere = pipeline("text-generation", str(tmp_path / "run/best"))
    for question, answer in answers.items():
        reply = ok(
            "generate --temperature 0 --prompt", question, "--model.source", tmp_path / "run"
        )
        assert reply.out == answer + "\n"
        chat = elsewhere([{"role": "user", "content": question}], do_sample=False)
        assert chat[0]["generated_text"][-1]["content"] == answer


def test_a_new_model_and_a_pretrained_one_get_different_rates(tmp_path, chats, finished):
    def rate(name, *flags):
        ok("train --train.max_steps 1 --data.train", chats, "--output_dir", tmp_path / name, *flags)
        return json.loads((tmp_path / name / "run.json").read_text())["settings"]["optim.lr"]

    assert rate("new", "--model.dim 32") > 10 * rate("tuned", "--model.source", finished[0])


@pytest.mark.parametrize("name", ["config.yaml", "run.json"])
def test_a_folder_with_other_files_is_left_alone(tmp_path, chats, name):
    (tmp_path / name).write_text("{}")
    assert "not a run folder" in refused(tiny_run(chats, tmp_path))
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [(name, "{}")]


def test_a_refused_command_leaves_no_folder(tmp_path):
    assert "names no data file" in refused(tiny_run(tmp_path / "none.txt", tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_a_terminal_gets_a_bar(tmp_path, chats):
    ours, theirs = pty.openpty()
    environment = os.environ | {"COLUMNS": "120", "LINES": "30", "TQDM_MININTERVAL": "0"}
    subprocess.run(["stty", "cols", "120", "rows", "30"], stdin=theirs, check=True)
    command = [sys.executable, ROOT / "cli.py", *tiny_run(chats, tmp_path, "--train.max_steps 3")]
    subprocess.run(command, stderr=theirs, env=environment, check=True, timeout=120)
    shown = os.read(ours, 2**16).decode()
    assert "\r2/3 |" in shown and "tokens/s" in shown and "left" in shown


def test_the_next_batch_is_collated_during_this_step(tmp_path, chats, monkeypatch):
    collated, ahead, original = threading.Semaphore(0), [], SFTrainer.train_step

    def collate(runner, examples, collate=ModelRunner.collate):
        if threading.current_thread() is not threading.main_thread():
            collated.release()
        return collate(runner, examples)

    def train_step(trainer, step):
        ahead.append(collated.acquire(timeout=30))
        return original(trainer, step)

    monkeypatch.setattr(ModelRunner, "collate", collate)
    monkeypatch.setattr(SFTrainer, "train_step", train_step)
    ok(tiny_run(chats, tmp_path, "--train.max_steps 3"))
    assert ahead == [True] * 3
