"""A loss that jumps and stays up."""

import json
import shutil
import weakref
from unittest.mock import patch

import faults
import pytest
from helpers import (
    assert_same_curves,
    assert_same_weights,
    call,
    chat_records,
    metrics,
    ok,
    on_ranks,
    saved_steps,
    tiny_run,
    words,
    write_jsonl,
    zero_file,
)

from runs.folder import RunFolder
from runs.store import CheckpointStore
from tasks.distill import Distillation
from trainer.sft import SFTrainer

RUN = "--train.max_steps 80 --train.eval_every 20 --optim.lr 1e-2 --data.eval_fraction 0.05"
BAD = "line 100"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Enough for the run to meet no record twice."""
    return write_jsonl(tmp_path_factory.mktemp("data") / "many.jsonl", chat_records(510))


@pytest.fixture(scope="module")
def clean(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("clean")
    ok(tiny_run(data, folder, RUN))
    return folder


@pytest.fixture(scope="module")
def mended(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("mended")
    with faults.bad_record(BAD):
        ok(tiny_run(data, folder, RUN))
    return folder


def rollbacks(run):
    return json.loads((run / "run.json").read_text())["rollbacks"]


def left_out(run):
    return {x["step"]: x["left_out_records"] for x in metrics(run) if "left_out_records" in x}


@pytest.mark.parametrize(
    "step, flags, back_to",
    [
        (14, "", 0),  # While the loss still falls fast.
        (45, "", 40),
        (41, "--train.save_every 1 --train.keep_last 1", 39),
        (30, "--train.eval_every 0", 0),
        (45, "--train.save model", 0),
        (76, "", 60),
        (80, "", 60),
        (77, "--train.eval_every 0", 0),
    ],
)
def test_weights_that_are_ruined_once_end_as_if_unharmed(
    tmp_path, data, clean, step, flags, back_to
):
    with faults.ruined_once(step):
        said = ok(tiny_run(data, tmp_path, RUN, flags)).err
    assert [(e["step"], e["back_to"]) for e in rollbacks(tmp_path)] == [(step + 1, back_to)]
    assert_same_weights(tmp_path, clean)
    if "eval_every" not in flags:
        assert_same_curves(tmp_path, clean)
    for text in (said, *((tmp_path / n).read_text() for n in ("train.log", "report.html"))):
        assert f"at step {step + 1} the loss jumped" in text


def test_a_fault_that_comes_again_has_its_steps_left_out_and_named(data, clean, mended):
    first, second = rollbacks(mended)
    assert (first["left_out"], second["left_out"]) == ([], list(left_out(mended)))
    assert f"{data}, {BAD}" in sum(left_out(mended).values(), [])
    assert BAD in (mended / "train.log").read_text()
    assert BAD in (mended / "report.html").read_text()
    ends = [metrics(run)[-1]["eval_loss"] for run in (mended, clean)]
    assert ends[0] == pytest.approx(ends[1], rel=0.02)


def test_the_result_depends_on_no_checkpoint_and_no_pause(tmp_path, data, mended):
    command = tiny_run(data, tmp_path, RUN, "--train.save_every 1 --train.keep_last 1")
    jump = rollbacks(mended)[0]["step"]
    with faults.bad_record(BAD):
        for step in (jump - 1, jump, jump + 3):
            ok(command, "--train.stop_at_step", step)
        ok(command)
    assert_same_weights(tmp_path, mended)
    assert_same_curves(tmp_path, mended)
    assert saved_steps(tmp_path) == [80]


@pytest.mark.parametrize("owner, name", [(CheckpointStore, "discard"), (RunFolder, "note")])
@pytest.mark.parametrize("count", [1, 2])
def test_a_kill_within_a_rollback_changes_nothing(tmp_path, data, mended, owner, name, count):
    command, calls = tiny_run(data, tmp_path, RUN, "--train.save_every 3"), []

    def and_die(*args, original=getattr(owner, name), **more):  # noqa: B008
        calls.append(original(*args, **more))
        if len(calls) == count:
            raise KeyboardInterrupt

    with faults.bad_record(BAD):
        with patch.object(owner, name, and_die):
            assert call(command).code == 130
        ok(command)
    assert len(rollbacks(tmp_path)) == 2
    assert_same_weights(tmp_path, mended)
    assert_same_curves(tmp_path, mended)


def test_a_run_with_no_rollback_left_fails_and_keeps_its_sound_checkpoints(tmp_path, data):
    flags = "--train.rollbacks 0 --train.save_every 1 --train.keep_last 1"
    with faults.ruined_once(45):
        result = call(tiny_run(data, tmp_path, RUN, flags))
    assert result.code == 1 and "--optim.lr" in result.err and "--resume_from" in result.err
    assert saved_steps(tmp_path) == [40, 43, 44]


def test_a_branch_goes_back_no_further_than_its_start(tmp_path, data, clean):
    ok(tiny_run(data, tmp_path / "trunk", RUN, "--train.stop_at_step 30"))
    flags = "--train.save_every 1 --train.keep_last 1 --resume_from", tmp_path / "trunk/latest"
    ok(command := tiny_run(data, tmp_path / "b", RUN, *flags), "--train.stop_at_step 31")
    shutil.rmtree(tmp_path / "trunk")
    with faults.ruined_once(32):
        ok(command)
    assert [event["back_to"] for event in rollbacks(tmp_path / "b")] == [30]
    assert_same_weights(tmp_path / "b", clean)


def test_hard_batches_are_no_spike(tmp_path, data, clean):
    """Their losses are far up for longer than a spike may last, but the weights are sound."""
    original = SFTrainer.train_step

    def train_step(trainer, step):
        sums, norm = original(trainer, step)
        return {"loss": sums["loss"] * (4 if 30 <= trainer.state.step < 55 else 1)}, norm

    with patch.object(SFTrainer, "train_step", train_step):
        ok(tiny_run(data, tmp_path, RUN, "--train.max_bad_steps 26"))
    assert rollbacks(tmp_path) == []
    assert_same_weights(tmp_path, clean)


def test_single_examples_that_are_easy_or_hard_are_no_spike(tmp_path):
    easy = [{"prompt": "go", "response": "yes"}] * 120
    hard = [{"prompt": "go", "response": str(7**n)} for n in range(20, 100)]
    data = write_jsonl(tmp_path / "a.jsonl", easy + hard)
    ok(tiny_run(data, tmp_path / "run", "--train.batch_size 1 --train.max_steps 400"))
    assert rollbacks(tmp_path / "run") == []


def test_a_run_that_grows_within_a_jump_or_whose_file_is_edited_is_mended(tmp_path, data):
    own = shutil.copy(data, tmp_path / "own.jsonl")
    with faults.ruined_once(45):
        ok(tiny_run(own, tmp_path / "run", RUN, "--train.stop_at_step 48"))
    with faults.ruinous_update(lambda *_: own.write_text("") and False):
        ok(tiny_run(own, tmp_path / "run", RUN, "--train.max_steps 82"))
    assert (
        len(rollbacks(tmp_path / "run")) == 1 and metrics(tmp_path / "run")[-1]["eval_loss"] < 1.5
    )


def test_a_run_that_grows_just_after_its_ruin_is_mended(tmp_path, data):
    flags = RUN, "--train.keep_last 1"
    with faults.ruined_once(45):
        ok(tiny_run(data, tmp_path / "run", *flags, "--train.stop_at_step 45"))
    ok(tiny_run(data, tmp_path / "twin", *flags, "--train.stop_at_step 40"))
    for name in ("run", "twin"):
        ok(tiny_run(data, tmp_path / name, *flags, "--train.max_steps 90"))
    assert [event["back_to"] for event in rollbacks(tmp_path / "run")] == [40]
    assert_same_weights(tmp_path / "run", tmp_path / "twin")


def test_a_run_that_grows_just_after_lesser_harm_is_mended(tmp_path, data, clean):
    """Too little for a verdict at once, so the next steps must tell."""
    flags = RUN, "--task distill --distill.teacher", clean, "--train.max_steps 24"
    with faults.ruined_once(21):
        ok(tiny_run(data, tmp_path, *flags, "--train.stop_at_step 21"))
    with patch("trainer.guards.spikes.AT_ONCE", 100):
        ok(tiny_run(data, tmp_path, *flags, "--train.max_steps 32"))
    assert [event["step"] for event in rollbacks(tmp_path)] == [22]


def test_a_run_that_grows_at_a_fault_that_comes_again_leaves_it_out(tmp_path, data):
    with faults.ruinous_update(lambda number, _: number == 43):
        ok(tiny_run(data, tmp_path, RUN, "--train.stop_at_step 43"))
        ok(tiny_run(data, tmp_path, RUN, "--train.max_steps 90"))
    assert list(left_out(tmp_path)) == [42, 43, 44] and metrics(tmp_path)[-1]["eval_loss"] < 1.5


@pytest.mark.parametrize(
    "fault",
    [faults.ruinous_update(lambda n, _: n == 25), faults.infinite_gradient(0, range(9, 13))],
)
def test_steps_with_no_update_stop_no_run_early(tmp_path, data, fault):
    flags = "--train.max_steps 34 --train.eval_every 1 --train.early_stopping 3 --optim.lr 3e-3"
    with fault:
        ok(tiny_run(data, tmp_path, RUN, flags, "--train.max_bad_steps 8 --train.save none"))
    lines = metrics(tmp_path)
    assert sum("left_out_records" in line or "skipped_steps" in line for line in lines) >= 3
    assert lines[-1]["step"] == 34


def test_a_rollback_leaves_no_second_teacher_in_memory(tmp_path, data, clean):
    teachers, alive = [], []

    def prepare(task, *args, original=Distillation.prepare):
        alive.extend(teacher() is not None for teacher in teachers)
        original(task, *args)
        teachers.append(weakref.ref(task.teacher.lm_head.weight))

    flags = "--task distill --train.max_steps 30 --distill.teacher", clean
    with faults.ruined_once(30), patch.object(Distillation, "prepare", prepare):
        ok(tiny_run(data, tmp_path, RUN, *flags))
    assert alive == [False]


def test_checkpoints_of_the_model_alone_outlive_a_rollback(tmp_path, data):
    def when(number, _):
        if number == 2 and rollbacks(tmp_path):
            raise KeyboardInterrupt
        return number == 70

    with faults.ruinous_update(when):
        call(tiny_run(data, tmp_path, RUN, "--train.save model --train.keep_every 20"))
    assert saved_steps(tmp_path) == [20, 40, 60]


def test_other_data_at_a_branch_and_released_weights_are_no_spike(tmp_path, data, clean):
    digits = write_jsonl(tmp_path / "n.jsonl", [{"text": str(7**n)} for n in range(40, 140)])
    longer = "--train.max_steps 110 --resume_from", clean / "latest"
    ok(tiny_run(digits, tmp_path / "branch", RUN, *longer))
    releasing = "--freeze.all_but_last 1 --freeze.until_step 25 --model.source"
    ok(tiny_run(data, tmp_path / "released", RUN, releasing, clean, "--train.max_steps 50"))
    assert rollbacks(tmp_path / "branch") == rollbacks(tmp_path / "released") == []


@pytest.mark.long
def test_ranks_roll_back_as_one_process_does(tmp_path, data, mended):
    jobs = {}
    for name in ("zero2", "zero3"):
        flags = words(RUN, zero_file(tmp_path, name), "--train.save_every 7")
        faulty = {"clean": None, "once": ["ruined_once", 45], "again": ["bad_record", BAD]}
        for kind, fault in faulty.items():
            jobs[f"{name}-{kind}"] = tiny_run(data, tmp_path / f"{name}-{kind}", flags), fault
        jobs[f"{name}-high"] = tiny_run(data, tmp_path / name, flags, "--optim.lr 30"), None
    for name, results in on_ranks(2, tmp_path, jobs).items():
        assert {result.code for result in results} == {int("high" in name)}, results[0].err
        assert "high" not in name or "lower --optim.lr" in results[0].err
    for name in ("zero2", "zero3"):
        assert len(rollbacks(tmp_path / f"{name}-once")) == 1
        assert_same_weights(tmp_path / f"{name}-once", tmp_path / f"{name}-clean")
        assert left_out(tmp_path / f"{name}-again") == left_out(mended)
        assert_same_curves(tmp_path / f"{name}-again", mended, 1e-3)
