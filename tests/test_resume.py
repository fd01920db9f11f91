"""A command against a run that exists: changes, damage, branches and smaller saves."""

import json
import shutil
from collections import namedtuple

import pytest
import torch
from helpers import (
    assert_same_curves,
    assert_same_weights,
    chat_records,
    contents,
    metrics,
    ok,
    refused,
    saved_steps,
    state,
    tiny_run,
    weights,
    write_jsonl,
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, chats):
    folder = tmp_path_factory.mktemp("unbroken")
    ok(tiny_run(chats, folder, "--train.keep_last 9"))
    return folder


@pytest.fixture
def stopped(tmp_path, chats):
    """A run with checkpoints at steps 10 and 12."""
    ok(tiny_run(chats, tmp_path / "run", "--train.stop_at_step 12 --train.micro_batch_size 6"))
    return tmp_path / "run"


@pytest.mark.parametrize(
    "change, named",
    [
        ("--optim.lr 1e-3", "--optim.lr was 0.003 and is now 0.001"),
        ("--seed 1", "--seed"),
        ("--model.dim 64", "--model.dim"),
        ("--train.batch_size 3", "--train.batch_size"),
        ("--optim.schedule linear", "--optim.schedule"),
        ("--optim.warmup_steps 5", "--optim.warmup_steps"),
        ("--data.seq_len 60", "--data.seq_len"),
        ("--data.max_examples 30", "--data.max_examples"),
        ("--train.eval_examples 2", "--train.eval_examples"),
        ("--train.max_steps 15", "not shrink"),
    ],
)
def test_a_change_that_alters_the_result_is_refused_by_name(stopped, chats, change, named):
    before = contents(stopped)
    message = refused(tiny_run(chats, stopped, change))
    assert named in message and f"--model.source {stopped}/step-000012" in message
    assert contents(stopped) == before


def test_edited_data_is_refused_and_moved_data_is_not(stopped, chats, tmp_path, unbroken):
    records = chat_records(45)
    moved = write_jsonl(tmp_path / "moved.jsonl", records)
    records[7]["messages"][1]["content"] += "!"
    edited = write_jsonl(tmp_path / "edited.jsonl", records)
    assert "content of --data." in refused(tiny_run(edited, stopped))
    shutil.move(stopped, tmp_path / "elsewhere")
    ok(tiny_run(moved, tmp_path / "elsewhere"))
    assert_same_weights(tmp_path / "elsewhere", unbroken)


def test_a_run_outlives_its_source_but_takes_no_other(tmp_path, chats, unbroken):
    first, copy = tmp_path / "first", tmp_path / "copy"
    shutil.copytree(unbroken / "latest", first)
    shutil.copytree(first, copy)

    def tune(source, *flags):
        return tiny_run(chats, tmp_path / "run", "--model.source", source, *flags)

    ok(tune(first, "--train.stop_at_step 2"))
    assert "--model.source was" in refused(tune(min(unbroken.glob("step-*"))))
    assert "--model.source was" in refused(tiny_run(chats, tmp_path / "run"))
    shutil.rmtree(first)
    ok(tune(first, "--train.stop_at_step 4"))
    ok(tune(copy))
    assert saved_steps(tmp_path / "run")[-1] == 20


def test_intervals_may_change_and_the_micro_batch_size_is_reused(tmp_path, chats):
    ok(tiny_run(chats, tmp_path, "--train.stop_at_step 3 --train.micro_batch_size 2"))
    result = ok(
        tiny_run(
            chats, tmp_path, "--train.eval_every 7 --train.precision bf16 --train.stop_at_step 4"
        )
    )
    assert "--train.eval_every was 5 and is now 7" in result.err
    assert "fp32) to plain PyTorch on 1 rank (cpu, bf16)" in result.err
    ok(tiny_run(chats, tmp_path / ".b", "--train.stop_at_step 3 --train.micro_batch_size 2"))
    assert "micro-batch 2" in ok(tiny_run(chats, tmp_path / ".b")).err


def test_a_longer_run_lays_the_schedule_over_the_new_length(stopped, chats, tmp_path):
    old_rate = metrics(stopped)[-1]["lr"]
    result = ok(tiny_run(chats, stopped, "--train.max_steps 40"))
    ok(tiny_run(chats, tmp_path / "long", "--train.max_steps 40 --optim.warmup_steps 2"))
    rates = [line["lr"] for line in metrics(stopped)[13:]]
    assert rates == [line["lr"] for line in metrics(tmp_path / "long")[13:]]
    assert rates[0] > old_rate
    assert "from 20 to 40 steps" in result.err and f"{rates[0]:.3g} after" in result.err
    assert "already finished" in ok(tiny_run(chats, stopped, "--train.max_steps 40")).err


def test_a_run_branches_from_an_earlier_checkpoint(tmp_path, chats, unbroken):
    before, (chosen,) = contents(unbroken), unbroken.glob("step-000010*")
    command = tiny_run(chats, tmp_path, "--resume_from", chosen)
    assert "--seed" in refused(command, "--seed 5")
    ok(command, "--train.stop_at_step 13")
    assert "step-000013" in ok(command).err
    assert_same_curves(tmp_path, unbroken)
    assert_same_weights(tmp_path, unbroken)
    assert "new --output_dir" in refused(tiny_run(chats, unbroken, "--resume_from", chosen))
    assert contents(unbroken) == before


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda c: (c / "checkpoint.pt").write_bytes(
        (c / "checkpoint.pt").read_bytes()[:999]
    ),
    "flipped": lambda c: flip(c / "model.safetensors", -100),
    "missing": lambda c: (c / "tokenizer.json").unlink(),
    "no state": lambda c: (c / "state.json").unlink(),
    "wrong step": lambda c: flip(
        c / "state.json", (c / "state.json").read_text().index('"step": 1') + 9
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_run_goes_on(stopped, chats, unbroken, damage):
    DAMAGE[damage](stopped / "step-000012")
    with (stopped / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "epo')
    result = ok(tiny_run(chats, stopped))
    assert "is damaged" in result.err and "step-000010" in result.err
    assert "is damaged" in (stopped / "train.log").read_text()
    assert (stopped / "damaged-step-000012/config.json").exists()
    assert_same_curves(stopped, unbroken)
    assert_same_weights(stopped, unbroken)


def test_damaged_weights_are_not_used_as_a_source(stopped):
    flip(stopped / "best/model.safetensors", -100)
    assert "fails its checksum" in refused("generate --prompt a --model.source", stopped)


def test_a_newer_format_is_refused_not_set_aside(stopped, chats):
    path = stopped / "step-000012/state.json"
    path.write_text(json.dumps(state(path.parent) | {"format_version": 99}))
    assert "upgrade" in refused(tiny_run(chats, stopped))
    assert path.exists()


def test_a_renamed_checkpoint_is_never_pruned(stopped, chats):
    (stopped / "step-000012").rename(stopped / "keeper")
    assert "keeper" in ok(tiny_run(chats, stopped)).err
    assert state(stopped / "keeper")["step"] == 12


def test_saves_by_epoch_and_by_the_clock(tmp_path, chats):
    flags = "--train.eval_every 0 --train.keep_last 99"
    ok(tiny_run(chats, tmp_path / "epochs", flags, "--train.save_every_epochs 1"))
    assert saved_steps(tmp_path / "epochs") == [7, 14, 20]
    ok(
        tiny_run(
            chats, tmp_path / "clock", flags, "--train.max_steps 3 --train.save_every_minutes 1e-9"
        )
    )
    assert saved_steps(tmp_path / "clock") == [1, 2, 3]


def test_model_only_checkpoints_are_small_and_say_that_they_cannot_resume(
    tmp_path, chats, unbroken
):
    command = tiny_run(chats, tmp_path, "--train.save model --train.save_dtype bf16")
    ok(command)
    assert not (tmp_path / "latest/checkpoint.pt").exists()
    expected = {name: w.bfloat16() for name, w in weights(unbroken / "latest").items()}
    torch.testing.assert_close(weights(tmp_path / "latest"), expected, rtol=0, atol=0)
    assert "already finished" in ok(command).err
    assert "cannot be resumed" in refused(command, "--train.max_steps 30")


def test_a_run_with_no_saves_keeps_its_history(tmp_path, chats, unbroken):
    command = tiny_run(chats, tmp_path, "--train.save none")
    assert "No checkpoint was saved" in ok(command).err
    assert saved_steps(tmp_path) == []
    assert "already finished" in ok(command).err
    assert "--seed" in refused(command, "--seed 1")
    assert_same_curves(tmp_path, unbroken)


def test_a_disk_with_no_room_is_found_before_the_first_step(tmp_path, chats, unbroken, monkeypatch):
    one = sum(path.stat().st_size for path in (unbroken / "latest").iterdir())
    usage = namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(3 * one))
    assert "room for 4 more checkpoints" in refused(tiny_run(chats, tmp_path / "run"))
    ok(tiny_run(chats, tmp_path / "run", "--train.keep_last 1"))


def test_a_branch_from_the_last_step_must_be_made_longer(tmp_path, chats, unbroken):
    command = tiny_run(chats, tmp_path, "--resume_from", unbroken / "latest")
    assert "no step to train" in refused(command)
    ok(command, "--train.max_steps 22")
    assert saved_steps(tmp_path)[-1] == 22


def test_tokens_cannot_be_added_to_a_run_under_way(stopped, chats):
    assert "--data.add_tokens" in refused(tiny_run(chats, stopped, "--data.add_tokens <|a|>"))


def test_a_source_that_was_replaced_is_noticed_and_one_that_is_gone_is_not_needed(
    tmp_path, chats, unbroken, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    torch.save(weights(unbroken / "latest"), "weights.pt")
    command = tiny_run(chats, "run", "--data.tokenizer bytes --model.source weights.pt")
    ok(command, "--train.stop_at_step 1")
    torch.save(weights(min(unbroken.glob("step-*"))), "weights.pt")
    assert "weights of --model.source have changed" in refused(command)
    (tmp_path / "weights.pt").unlink()
    assert "step-000001" in ok(command).err


def test_a_finished_run_loses_nothing_to_a_repeated_command(chats, unbroken):
    before = contents(unbroken)
    assert "already finished" in ok(tiny_run(chats, unbroken)).err
    assert contents(unbroken) == before


def test_a_copy_that_followed_the_links_gets_them_back(stopped, tmp_path):
    shutil.copytree(stopped, tmp_path / "copy")
    ok("train --config", stopped / "config.yaml", "--output_dir", tmp_path / "copy")
    assert state(tmp_path / "copy/best")["step"] == state(tmp_path / "copy/latest")["step"] == 20
