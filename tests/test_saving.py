"""Checkpoints that are written while the loop goes on."""

import threading
from unittest.mock import patch

import faults
import pytest
import torch
from helpers import call, metrics, ok, saved_steps, tiny_run, weights

from runs.store import CheckpointStore
from trainer.saving import Saver
from trainer.sft import SFTrainer


@pytest.mark.parametrize("room, lasts", [(2**40, 6), (0, 4)], ids=["copied", "lent"])
def test_a_slow_write_holds_the_weights_of_its_own_step(tmp_path, chats, room, lasts):
    """It is held up until a later step begins, which the loop must reach beside it."""
    ok(tiny_run(chats, tmp_path / "paused", "--train.stop_at_step 3"))
    later, save, train_step = threading.Event(), CheckpointStore.save, SFTrainer.train_step

    def slow(store, state, snapshot):
        assert state.step != 3 or later.wait(30)
        save(store, state, snapshot)

    def step(trainer, batches):
        if trainer.state.step + 1 == lasts:
            later.set()
        return train_step(trainer, batches)

    with (
        patch.object(CheckpointStore, "save", slow),
        patch.object(SFTrainer, "train_step", step),
        patch("trainer.saving.free_memory", lambda _: room),
        patch("trainer.saving.WRITE_SPEED", 1),
    ):
        flags = "--train.save_every 3 --train.keep_last 9 --train.eval_every 0"
        ok(tiny_run(chats, tmp_path / "run", flags, "--train.stop_at_step 7"))
    assert saved_steps(tmp_path / "run") == [3, 6, 7]
    both = [tmp_path / name / "step-000003" for name in ("run", "paused")]
    torch.testing.assert_close(*map(weights, both), rtol=0, atol=0)
    states = (torch.load(path / "checkpoint.pt")["optimizer_state_dict"]["state"] for path in both)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_write_that_fails_ends_the_run_before_the_next(tmp_path, chats):
    with patch("runs.store.torch_save", side_effect=OSError(5, "Input/output error")):
        result = call(
            tiny_run(
                chats,
                tmp_path,
                "--train.max_steps 5000 --train.eval_every 0 --train.save_every 100",
            )
        )
    assert result.code == 1 and "Input/output error" in result.err
    assert saved_steps(tmp_path) == [] and metrics(tmp_path)[-1]["step"] < 200


@pytest.mark.parametrize("long", [False, True], ids=["fast disk", "slow disk"])
@pytest.mark.parametrize("fault", ["spike", "overflow"])
def test_a_failed_run_keeps_the_same_checkpoints_on_any_disk(tmp_path, chats, fault, long):
    """Step 12 is saved while step 8 is the last that no rollback can undo."""
    flags = "--train.save_every 4 --train.keep_last 1 --train.eval_every 0 --train.rollbacks 0"
    ruin = faults.scrambled_head(14) if fault == "spike" else faults.infinite_gradient(0, [14, 15])
    with patch.object(Saver, "is_busy", long), ruin:
        most_bad = 8 if fault == "spike" else 2
        result = call(tiny_run(chats, tmp_path, flags, "--train.max_bad_steps", most_bad))
    assert result.code == 1 and "--optim.lr" in result.err
    assert saved_steps(tmp_path) == [12]
