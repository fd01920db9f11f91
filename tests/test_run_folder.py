"""A command touches only what the product made, and a refused one touches nothing."""

import json
import os
import shutil
import subprocess
import sys

import datasets
import pytest
import torch
from helpers import (
    ROOT,
    assert_same_weights,
    call,
    contents,
    metrics,
    ok,
    refused,
    saved_steps,
    state,
    tiny_run,
    weights,
    words,
)

from trainer.sft import SFTrainer


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, chats):
    folder = tmp_path_factory.mktemp("unbroken")
    ok(tiny_run(chats, folder))
    return folder


@pytest.fixture
def finished(tmp_path, unbroken):
    return shutil.copytree(unbroken, tmp_path / "run", symlinks=True)


@pytest.fixture
def stopped(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "run", "--train.stop_at_step 12"))
    return tmp_path / "run"


def add_users_files(folder):
    (folder / "tensorboard").mkdir(exist_ok=True)
    (folder / "tensorboard/events.out.tfevents.1.mine").write_text("mine")
    datasets.Dataset.from_list([{"text": "a"}]).save_to_disk(folder / "my-data")
    (folder / ".partial-notes").mkdir()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def zero_some(path):
    data = bytearray(path.read_bytes())
    data[-700:-600] = bytes(100)
    path.unlink()  # It may be a hard link.
    path.write_bytes(data)


def test_a_users_folder_with_a_copied_checkpoint_is_refused(tmp_path, chats, unbroken):
    shutil.copytree(unbroken / "latest", tmp_path / "step-000020")
    add_users_files(tmp_path)
    for name in ("config.yaml", "metrics.jsonl"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    assert "--resume_from" in refused(tiny_run(chats, tmp_path, "--train.max_steps 22"))
    assert contents(tmp_path) == before


def test_a_users_files_in_a_run_folder_stay(stopped, chats, tmp_path, unbroken):
    ok(tiny_run(chats, tmp_path / "other", "--seed 1 --train.max_steps 14"))
    before = contents(stopped)
    add_users_files(stopped)
    shutil.copytree(tmp_path / "other/latest", stopped / "step-000014")
    theirs = {path: value for path, value in contents(stopped).items() if path not in before}
    assert "another run's checkpoint" in ok(tiny_run(chats, stopped)).err
    assert theirs.items() <= contents(stopped).items()
    assert_same_weights(stopped, unbroken)


@pytest.mark.parametrize("place", ["", "new/parents/run"])
def test_a_refused_start_leaves_no_folder_and_takes_none(tmp_path, chats, place):
    refused(tiny_run(chats, tmp_path / place, "--data.text_field none"))
    assert tmp_path.is_dir() and contents(tmp_path) == {}


def test_a_refused_command_sets_no_checkpoint_aside(stopped, chats):
    zero_some(stopped / "latest/model.safetensors")
    (stopped / ".partial-step-000013").mkdir()
    (stopped / ".lock").unlink()
    before = contents(stopped)
    refused(tiny_run(chats, stopped, "--seed 1"))
    assert contents(stopped) == before


@pytest.mark.parametrize("move", [shutil.move, lambda a, b: shutil.copytree(a, b, symlinks=True)])
def test_the_folder_that_holds_a_config_is_the_run(stopped, tmp_path, unbroken, move):
    move(stopped, tmp_path / "b")
    before = contents(stopped)
    assert "step-000012" in ok("train --config", tmp_path / "b/config.yaml").err
    assert contents(stopped) == before
    assert_same_weights(tmp_path / "b", unbroken)


def test_weights_are_not_demoted_for_an_edited_side_file(finished, chats, tmp_path):
    edit(finished / "best/generation_config.json", temperature=0.3, do_sample=True)
    edit(finished / "best/tokenizer_config.json", model_max_length=99)
    before = contents(finished)
    refused(tiny_run(chats, finished, "--seed 1"))
    assert contents(finished) == before
    assert "already finished" in ok(tiny_run(chats, finished)).err
    assert "step-000020" in ok("export --model.source", finished, "--to", tmp_path / "out").err
    torch.testing.assert_close(weights(tmp_path / "out"), weights(finished / "latest"))
    assert state(finished / "latest")["step"] == 20


def test_an_edit_that_changes_the_model_is_refused_by_name(stopped, chats):
    edit(stopped / "latest/config.json", rms_norm_eps=0.1)
    message = refused(tiny_run(chats, stopped))
    assert "norm_eps was 1e-05" in message and "config.json was edited" in message


@pytest.mark.parametrize("verb", ["generate --prompt a --max_new_tokens 1", "evaluate", "inspect"])
def test_a_verb_says_which_checkpoint_it_took(unbroken, verb):
    log = ok(verb, "--config", unbroken / "config.yaml").err
    assert (unbroken / "best").resolve().name in log


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda c: zero_some(c / "model.safetensors")])
def test_a_finished_run_with_no_checkpoint_does_not_start_again(finished, chats, lose):
    for checkpoint in list(finished.glob("step-*")):
        lose(checkpoint)
    before = contents(finished)
    assert "has finished, but no sound checkpoint" in refused(tiny_run(chats, finished))
    assert contents(finished) == before


def test_a_run_that_has_to_start_again_keeps_its_history(stopped, chats):
    history = (stopped / "metrics.jsonl").read_text()
    for checkpoint in list(stopped.glob("step-*")):
        shutil.rmtree(checkpoint)
    assert "starts again" in ok(tiny_run(chats, stopped, "--train.stop_at_step 2")).err
    assert (stopped / "metrics.discarded.jsonl").read_text() == history


def test_a_job_whose_folder_is_renamed_spares_the_next_run(tmp_path, chats, finished, monkeypatch):
    original, before = SFTrainer.update, {}

    def update(trainer):
        if trainer.state.step == 7:
            (tmp_path / "live").rename(tmp_path / "renamed")
            before.update(contents(finished.rename(tmp_path / "live")))
        return original(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(SFTrainer, "update", update)
        result = call(tiny_run(chats, tmp_path / "live"))
    assert result.code == 1 and "was moved" in result.err
    assert contents(tmp_path / "live") == before
    assert "step-000005" in ok(tiny_run(chats, tmp_path / "renamed")).err


def test_a_damaged_base_of_an_adapter_is_refused(tmp_path, chats, unbroken):
    run = tmp_path / "lora"
    ok(tiny_run(chats, run, "--lora.rank 2 --train.max_steps 1 --model.source", unbroken))
    base = run / "base/model.safetensors"
    data = bytearray(base.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little") + 40  # Between the values of the fingerprint.
    data[start : start + 100] = bytes(100)
    base.unlink()
    base.write_bytes(data)
    assert "is damaged" in refused("export --model.source", run, "--to", tmp_path / "a/b")
    assert not (tmp_path / "a").exists()


def test_a_run_resumes_without_its_sources_weights(tmp_path, chats, unbroken):
    source = shutil.copytree(unbroken / "latest", tmp_path / "source")
    (source / "state.json").unlink()
    command = tiny_run(chats, tmp_path / "run", "--train.max_steps 2 --model.source", source)
    ok(command, "--train.stop_at_step 1")
    (source / "model.safetensors").unlink()
    ok(command)
    assert saved_steps(tmp_path / "run")[-1] == 2


def test_export_writes_into_the_folder_that_a_link_names(tmp_path, unbroken):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    ok("export --model.source", unbroken, "--to", tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "disk/config.json").exists()


def test_a_report_replaces_only_a_report(tmp_path, unbroken):
    (tmp_path / "index.html").write_text("mine")
    assert "is no report" in refused("report", unbroken, "--to", tmp_path / "index.html")
    for _ in range(2):
        ok("report", unbroken, "--to", tmp_path / "new.html")


def test_a_constant_rate_has_a_report_however_long_the_run(finished):
    line = metrics(finished)[-1]
    lines = (json.dumps(line | {"step": step, "lr": 1e-4}) for step in range(1, 5003))
    (finished / "metrics.jsonl").write_text("\n".join(lines))
    ok("report", finished)
    assert "0.0001" in (finished / "report.html").read_text()


def test_no_fault_of_the_report_fails_a_run(tmp_path, chats, monkeypatch):
    monkeypatch.setattr("runs.report.charts.Chart.add", lambda *_: 1 / 0)
    assert "report is not written" in ok(tiny_run(chats, tmp_path, "--train.max_steps 1")).err


@pytest.mark.parametrize("closed", [">&-", "> /dev/full"])
def test_a_closed_standard_output_fails_no_run(tmp_path, chats, closed):
    run = tiny_run(chats, tmp_path, "--train.max_steps 1 --train.sample_prompt a")
    command = words(["sh", "-c", f'exec "$@" {closed}', "sh", sys.executable], ROOT / "cli.py", run)
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True, env=os.environ, timeout=120)
    assert result.returncode == 0 and (tmp_path / "report.html").exists(), result.stderr


def test_a_finished_run_needs_only_its_weights(finished, chats):
    (finished / "latest/checkpoint.pt").unlink()
    before = contents(finished)
    assert "already finished" in ok(tiny_run(chats, finished)).err
    assert contents(finished).keys() == before.keys()


def test_a_users_folder_with_a_checkpoints_name_and_a_file_in_a_checkpoint_stay(stopped, chats):
    ok("export --model.source", stopped, "--to", stopped / "step-000100")
    (stopped / "latest/notes.txt").write_text("mine")
    ok(tiny_run(chats, stopped))
    assert (stopped / "step-000100/config.json").exists()
    assert (stopped / "step-000012/notes.txt").exists()


@pytest.mark.parametrize(
    "name, text", [("generation_config.json", "[]"), ("tokenizer_config.json", '{"eos_token": 1}')]
)
def test_a_side_file_that_makes_no_sense_is_refused(finished, name, text):
    (finished / "best" / name).write_text(text)
    assert "cannot be" in refused("generate --prompt a --model.source", finished)
