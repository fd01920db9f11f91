"""Bad numbers on the plain path."""

import faults
import pytest
import torch
from helpers import assert_same_curves, call, metrics, ok, saved_steps, tiny_run, weights

from trainer.sft import SFTrainer

FP16 = "--train.precision fp16 --train.max_steps 8"


def test_a_diverged_run_fails_and_saves_nothing(tmp_path, chats):
    result = call(tiny_run(chats, tmp_path, "--optim.lr 50 --train.save_every 2"))
    assert result.code == 1 and "diverged" in result.err and "--optim.lr" in result.err
    assert saved_steps(tmp_path) == []


def test_diverged_weights_displace_no_good_checkpoint(tmp_path, chats):
    flags = "--train.save_every 2 --train.keep_last 1 --train.max_bad_steps 5 --train.rollbacks 0"
    with faults.scrambled_head(7):
        result = call(tiny_run(chats, tmp_path, flags))
    assert result.code == 1 and "diverged: at step 8 the loss jumped" in result.err
    assert saved_steps(tmp_path) == [5, 6]


def test_a_loss_that_is_not_finite_skips_the_update(tmp_path, chats, monkeypatch):
    original = SFTrainer.train_step

    def train_step(trainer, step):
        extra = torch.inf if trainer.state.step == 2 else 0.0
        with trainer.model.register_forward_hook(lambda module, inputs, loss: loss + extra):
            return original(trainer, step)

    with faults.infinite_gradient(0, [3]):
        ok(tiny_run(chats, tmp_path / "gradient"))
    monkeypatch.setattr(SFTrainer, "train_step", train_step)
    assert "1 of 20 updates were skipped" in ok(tiny_run(chats, tmp_path / "loss")).err
    assert metrics(tmp_path / "loss")[3]["train_loss"] is None
    torch.testing.assert_close(
        weights(tmp_path / "loss/latest"), weights(tmp_path / "gradient/latest")
    )


def test_fp16_scales_the_loss_and_halves_the_scale_on_overflow(tmp_path, chats):
    with faults.infinite_gradient(0, [3]):
        ok(tiny_run(chats, tmp_path / "full", "--train.max_steps 8"))
        ok(tiny_run(chats, tmp_path / "half", FP16, "--train.stop_at_step 4"))
        ok(tiny_run(chats, tmp_path / "half", FP16))
    assert_same_curves(tmp_path / "half", tmp_path / "full", 1e-2)
    assert [line["loss_scale"] for line in metrics(tmp_path / "half")[1:]] == [2**16] * 3 + [
        2**15
    ] * 5


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**50), lambda: bytearray(2**50)])
def test_running_out_of_memory_says_which_options_help(tmp_path, chats, monkeypatch, allocate):
    monkeypatch.setattr(SFTrainer, "update", lambda trainer: allocate())
    result = call(tiny_run(chats, tmp_path))
    assert result.code == 1 and "--train.micro_batch_size" in result.err


@pytest.mark.parametrize("steps", [1, 15])
def test_weights_that_overflow_the_norms_are_no_result(tmp_path, chats, steps):
    flags = "--optim.lr 1e4 --train.rollbacks 2 --train.max_steps", steps, "--data.train", chats
    assert call("train", *flags, "--output_dir", tmp_path).code == 1
    assert saved_steps(tmp_path) == []


def test_a_run_that_skipped_most_of_its_updates_fails(tmp_path, chats):
    with faults.infinite_gradient(0, [2, 3, 4]):
        assert call(tiny_run(chats, tmp_path, "--train.max_steps 4")).code == 1
