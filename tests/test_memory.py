"""Allocations that fail in the middle of a step."""

import json

import faults
import pytest
import torch
from helpers import (
    REWARDS,
    ROOT,
    assert_same_curves,
    assert_same_weights,
    call,
    data_for,
    launcher,
    metrics,
    ok,
    on_ranks,
    started,
    state,
    tiny_run,
    words,
    zero_file,
)

from model.llama import Decoder
from parallel.runner import ModelRunner

GRPO = (
    f"--task grpo --grpo.reward {REWARDS}:always_a_signal --grpo.max_new_tokens 4 --grpo.updates 2"
)
SHORT = "--train.max_steps 6 --optim.lr 1e-4"


@pytest.fixture(scope="module")
def base(tmp_path_factory, chats):
    folder = tmp_path_factory.mktemp("base")
    ok(tiny_run(chats, folder))
    return folder


@pytest.mark.parametrize(
    "flags", ["", "--data.stream", "--task kto", f"{GRPO} --grpo.group_size 2"]
)
def test_the_step_is_taken_again_in_smaller_parts(tmp_path, chats, base, flags):
    data = data_for(flags, tmp_path, chats) if "kto" in flags else chats
    flags = words(SHORT, flags, "--model.source", base)
    ok(tiny_run(data, tmp_path / "calm", flags))
    with faults.memory_for(100, from_step=4):
        said = ok(tiny_run(data, tmp_path / "run", flags)).err
    assert "out of memory, so the run goes on with --train.micro_batch_size" in said
    assert_same_weights(tmp_path / "run", tmp_path / "calm", 1e-6)
    assert_same_curves(tmp_path / "run", tmp_path / "calm", 1e-4)


def test_the_reference_of_dpo_is_measured_in_smaller_parts(tmp_path, chats, base, monkeypatch):
    def per_document(runner, *args, original=ModelRunner.per_document):
        torch.empty(2**50 * (runner.micro_batch_size > 2))
        return original(runner, *args)

    monkeypatch.setattr(ModelRunner, "per_document", per_document)
    pairs = data_for("--task dpo", tmp_path, chats)
    said = ok(tiny_run(pairs, tmp_path / "run", SHORT, "--task dpo --model.source", base)).err
    assert "goes on with --train.micro_batch_size 2" in said


def test_recomputing_is_the_last_resort_and_a_resume_starts_with_it(tmp_path, chats):
    with faults.memory_for(1):
        said = ok(tiny_run(chats, tmp_path, "--train.stop_at_step 2")).err
        assert "micro_batch_size 1 and --model.activation_checkpointing" in said
        assert "warning: out of memory" not in ok(tiny_run(chats, tmp_path)).err
    assert state(tmp_path / "latest")["settings"]["model.activation_checkpointing"]
    with faults.memory_for(0):
        result = call(tiny_run(chats, tmp_path, "--train.max_steps 21"))
    assert result.code == 1 and "out of memory. These options help" in result.err


def test_the_largest_batch_is_tried_before_the_first_step(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "calm", SHORT))
    with faults.rehearsed():
        ok(tiny_run(chats, tmp_path / "tried", SHORT))
        with faults.memory_for(600):
            said = ok(tiny_run(chats, tmp_path / "tight", SHORT)).err
    assert said.index("out of memory") < said.index("step 0/")
    assert_same_weights(tmp_path / "tried", tmp_path / "calm")
    assert_same_weights(tmp_path / "tight", tmp_path / "calm", 1e-6)


@pytest.mark.long
def test_the_batch_that_is_compiled_first_shrinks_too(tmp_path, chats, monkeypatch):
    def forward(decoder, ids, *more, original=Decoder.forward):
        torch.empty(2**50 * (torch.is_grad_enabled() and len(ids) > 300))
        return original(decoder, ids, *more)

    ok(tiny_run(chats, tmp_path / "calm", SHORT))
    monkeypatch.setattr(Decoder, "forward", forward)
    said = ok(tiny_run(chats, tmp_path / "tight", SHORT, "--train.compile")).err
    assert said.index("out of memory") < said.index("step 0/")
    assert_same_curves(tmp_path / "tight", tmp_path / "calm", 1e-4)


@pytest.mark.long
def test_that_trial_changes_no_run_on_ranks(tmp_path, chats, base):
    layouts = {name: zero_file(tmp_path, name) for name in ("zero0", "zero1", "zero2", "zero3")}
    layouts |= {"dpo": "--task dpo --parallel.sequence 2", "split": "--parallel.tensor 2"}
    jobs = {
        f"{name}-{fault}": (
            tiny_run(data_for(str(flags), tmp_path, chats), tmp_path / f"{name}-{fault}", flags)
            + words(SHORT, "--train.micro_batch_size 2 --model.source", base),
            fault and [fault],
        )
        for name, flags in layouts.items()
        for fault in (None, "rehearsed")
    }
    assert {r.code for results in on_ranks(2, tmp_path, jobs).values() for r in results} == {0}
    for name in layouts:
        assert_same_weights(tmp_path / f"{name}-rehearsed", tmp_path / f"{name}-None")


@pytest.mark.long
def test_ranks_go_on_in_smaller_parts_when_the_command_is_repeated(tmp_path, chats):
    fault = json.dumps(["memory_for", 150, 3, 1])
    flags = tiny_run(chats, tmp_path / "run", SHORT, "--train.save_every 2")
    codes = []
    while 0 not in codes and len(codes) < 4:
        command = [*launcher("torchrun", 2), ROOT / "tests/faulty_main.py", fault, *flags]
        with started(command, tmp_path / "out.log") as job:
            codes.append(job.wait(120))
    assert codes[0] and not codes[-1] and metrics(tmp_path / "run")[-1]["step"] == 6
    assert "rank 1 is out of memory. Repeat the command" in (tmp_path / "out.log").read_text()
    ok(tiny_run(chats, tmp_path / "calm", SHORT))
    assert_same_weights(tmp_path / "run", tmp_path / "calm", 1e-6)
