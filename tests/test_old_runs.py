"""Runs that earlier versions stopped at step 2. Their files must never be written again."""

import os
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import (
    ROOT,
    assert_same_curves,
    assert_same_weights,
    contents,
    evaluate,
    metrics,
    ok,
    refused,
    state,
    words,
)
from safetensors.torch import load_file

from data.checksums import digests
from runs.checkpoint import Checkpoint

FIXTURES = ROOT / "tests/fixtures"
TRAIN = (
    "train --model.dim 4 --model.n_layers 1 --model.n_heads 1 --model.ffn_dim 4 "
    "--model.tie_embeddings --train.max_steps 4 --train.log_every 1 --train.precision fp32"
)
TEXTS = "--data.seq_len 16 --data.train", FIXTURES / "web.txt", FIXTURES / "domain.txt"


@pytest.fixture
def old(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / "old", symlinks=True)


@pytest.mark.parametrize(
    "name", ["v1-plain", "v1-zero2", "v1-zero3", "v2-plain", "v2-zero1", "v2-zero3"]
)
def test_checkpoints_of_each_path_resume(tmp_path, old, name):
    command = TRAIN, "--data.train", FIXTURES / "chats.jsonl", "--output_dir"
    assert "step-000002" in ok(*command, old(name)).err
    ok(*command, tmp_path / "new", "--optim.schedule noam --train.eval_every 50")  # Their defaults.
    assert_same_curves(tmp_path / "old", tmp_path / "new", 1e-5)
    assert_same_weights(tmp_path / "old", tmp_path / "new", 1e-5)


def test_a_run_keeps_its_split_and_the_defaults_that_it_started_with(tmp_path, old):
    """The split by source and the defaults of a DeepSpeed file's optimizer are newer than it."""
    run = old("v1-texts")
    command = words(TRAIN, *TEXTS, "--deepspeed_config", FIXTURES / "ds.json", "--output_dir")
    assert "another run" in refused(command, run, "--data.eval_fraction 0.3")
    ok(command, run, "--train.stop_at_step 3")
    ok(command, run)
    assert_same_curves(run, FIXTURES / "v1-texts-unbroken", 1e-5)
    assert state(run / "latest")["format_version"] == 4
    assert evaluate(run, *TEXTS)["loss"] == pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-5)

    ok(command, tmp_path / "new")
    assert metrics(tmp_path / "new")[0]["eval_loss"] != metrics(run)[0]["eval_loss"]


def test_a_run_whose_records_are_now_read_differently_goes_on_as_a_branch(tmp_path, old):
    run, branch = old("v1-dpo"), tmp_path / "branch"
    command = words(
        *(TRAIN, "--task dpo --optim.lr 0.01 --data.train", FIXTURES / "pairs.jsonl"),
        *("--model.source", FIXTURES / "v1-plain/step-000002", "--output_dir"),
    )
    before = contents(run)
    message = refused(command, run)
    assert "pairs.jsonl, line 4 on, have a stop token" in message
    assert f"--resume_from {run}/step-000002" in message

    for flags in ("--train.stop_at_step 3", ""):
        ok(command, branch, "--resume_from", run / "step-000002", flags)
    assert contents(run) == before
    assert [line["step"] for line in metrics(branch)] == [0, 1, 2, 3, 4]
    ok(command, tmp_path / "new")  # The reference is still the source, not step 2.
    ours, new = (load_file(f / "latest/reference.safetensors") for f in (branch, tmp_path / "new"))
    used = torch.isin(ours["checksums"].long(), new["checksums"].long())
    torch.testing.assert_close(ours["log_probabilities"][used], new["log_probabilities"])
    moments = torch.load(branch / "latest/checkpoint.pt")["optimizer_state_dict"]["state"]
    assert {int(each["step"]) for each in moments.values()} == {4}


def test_other_data_is_not_blamed_on_the_version(old):
    other = "--data.train", FIXTURES / "web.txt", "--data.seq_len 8192"
    assert "holds another run" in refused(TRAIN, *other, "--output_dir", old("v1-plain"))


@pytest.mark.parametrize("name, flag", [("v3-mixture", ""), ("v3-stream", "--data.stream")])
def test_a_mixture_goes_on_in_the_order_that_it_began_in(old, name, flag):
    run = old(name)
    ok(TRAIN, *TEXTS, "--data.weights 2 1 --train.eval_every 0", flag, "--output_dir", run)
    assert_same_curves(run, FIXTURES / f"{name}-unbroken", 1e-5)


def test_a_run_keeps_one_copy_of_its_default_system_prompt(old):
    run, chats = old("v4-system"), FIXTURES / "chats.jsonl"
    ok(TRAIN, "--train.eval_every 0 --data.system Brief. --data.train", chats, "--output_dir", run)
    assert_same_curves(run, FIXTURES / "v4-system-unbroken", 1e-5)
    assert (run / "latest/chat_template.jinja").read_text().count("Brief.") == 1


@pytest.mark.parametrize("name", ["v2-plain", "v2-zero1"])
def test_a_checkpoint_from_elsewhere_runs_no_code(tmp_path, old, name):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (path,) = old(name).glob("step-*")
    checkpoint = Checkpoint.open(path)
    names = [name for name in checkpoint.files if name.endswith(".pt")]
    for file in names:
        torch.save({"optimizer_state_dict": MakesFolder()}, path / file)
    sound = dict(zip(names, digests([path / file for file in names]), strict=True))
    replace(checkpoint, files=checkpoint.files | sound).write_state(path)
    command = TRAIN, "--data.train", FIXTURES / "chats.jsonl", "--output_dir", path.parent
    assert "could run code" in refused(*command)
    assert not (tmp_path / "made").exists()
