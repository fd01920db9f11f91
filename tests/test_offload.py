"""--optim.offload changes where the moments lie, and nothing else."""

import errno
import os

import pytest
import torch
from helpers import assert_same_curves, assert_same_weights, call, ok, plan, refused, tiny_run

from optim import offload


@pytest.mark.parametrize(
    "method", ["", "--optim.name muon", "--freeze.layers [0] --freeze.until_step 5"]
)
def test_a_run_is_the_same_with_it_and_resumes_with_or_without(
    tmp_path, chats, monkeypatch, method
):
    monkeypatch.setattr(offload, "STEP_VALUES", 4000)
    plain, mixed = (
        tiny_run(chats, tmp_path / name, "--train.max_steps 8", method) for name in "ab"
    )
    ok(plain)
    assert "moments on disk" in ok(mixed, "--optim.offload --train.stop_at_step 2").err
    ok(mixed, "--train.stop_at_step 4")
    ok(mixed, "--optim.offload")
    assert_same_curves(tmp_path / "b", tmp_path / "a")
    assert_same_weights(tmp_path / "b", tmp_path / "a")
    assert sorted(os.listdir(tmp_path / "b")) == sorted(os.listdir(tmp_path / "a"))


def test_the_moments_are_the_files_content(tmp_path):
    weight = torch.nn.Parameter(torch.ones(3, 5))
    stepper = offload.Offload(torch.optim.AdamW([weight], betas=(0.5, 0.75), fused=True), tmp_path)
    weight.grad = torch.full((3, 5), 4.0)
    stepper.step()
    assert memoryview(stepper.mapped).cast("f").tolist() == [2.0] * 15 + [4.0] * 15


def test_it_is_refused_where_it_would_do_nothing(tmp_path, chats):
    assert "plain PyTorch" in refused(tiny_run(chats, tmp_path, "--optim.offload --deepspeed"))
    assert "zero2_offload" in refused("plan --optim.offload --memory_gb 80")


def test_a_full_disk_is_named_before_the_first_step(tmp_path, chats, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    result = call(tiny_run(chats, tmp_path, "--optim.offload"))
    assert result.code == 1 and "--optim.offload" in result.err and "No space" in result.err


def test_plan_offers_it_only_when_nothing_else_fits():
    flags = "--model.dim 2048 --model.n_layers 16 --data.seq_len 256 --hardware cpu --memory_gb"
    assert "offload" not in plan(flags, 32)["cheapest"]["flags"]
    cheapest = plan(flags, 16)["cheapest"]
    assert "--optim.offload true" in cheapest["flags"]
