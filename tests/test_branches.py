"""--resume_from with a new folder: what may change, and what carries over."""

import shutil
from collections import Counter

import faults
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    assert_same_weights,
    call,
    contents,
    documents,
    labelled_records,
    metrics,
    ok,
    pair_records,
    refused,
    saved_steps,
    state,
    tiny_run,
    words,
    write_jsonl,
    write_shards,
)

BOTH = pytest.mark.parametrize("stream", ["--data.stream", ""])


@pytest.fixture(autouse=True)
def small_windows():
    with faults.small_windows():
        yield


def at(run, step):
    return "--resume_from", next(run.glob(f"step-{step:06d}*"))


def seen_in(*commands):
    with faults.steps_seen() as steps:
        for command in commands:
            ok(command)
    return [text for step in steps for text in step]


@pytest.mark.parametrize("flags", ["--optim.schedule wsd --data.stream", "--optim.name muon"])
def test_a_cool_down_from_a_long_run_is_the_short_run(tmp_path, chats, flags):
    command = words(
        "train --train.precision fp32 --optim.warmup_steps 3", TINY, flags, "--data.train", chats
    )
    long, short, branch, again = (tmp_path / name for name in ("long", "short", "branch", "again"))
    ok(command, "--train.max_steps 40 --train.keep_every 8 --output_dir", long)
    ok(command, "--train.max_steps 20 --output_dir", short)
    before = contents(long)
    said = ok(command, "--train.max_steps 20 --output_dir", branch, *at(long, 16)).err
    assert "--train.max_steps was 40 and is now 20" in said
    ok(
        "train --train.max_steps 20 --config",
        long / "config.yaml",
        "--output_dir",
        again,
        *at(long, 8),
    )
    for run in (branch, again):
        assert_same_weights(run, short)
    assert contents(long) == before
    assert "max_steps was 40" in (branch / "report.html").read_text()


def test_a_late_branch_cools_down_from_the_rate_that_it_finds(tmp_path, chats):
    wsd = "--optim.schedule wsd --train.max_steps"
    ok(tiny_run(chats, tmp_path / "long", wsd, "100 --train.stop_at_step 28"))
    for leg in ("--train.stop_at_step 29", ""):
        ok(tiny_run(chats, tmp_path / "short", wsd, 32, *at(tmp_path / "long", 28), leg))
    rates = [line["lr"] / 3e-3 for line in metrics(tmp_path / "short")[-5:]]
    assert rates == pytest.approx([1, 1, 0.75, 0.5, 0.25])


def test_kept_checkpoints_outlive_the_option(tmp_path, chats):
    ok(tiny_run(chats, tmp_path, "--train.keep_every 4 --train.keep_last 1 --train.stop_at_step 9"))
    ok(tiny_run(chats, tmp_path, "--train.keep_last 1"))
    assert saved_steps(tmp_path) == [4, 8, 20]


@BOTH
def test_another_batch_size_finishes_the_epoch(tmp_path, stream):
    data, flags = (
        write_shards(tmp_path / "web", 100, 5),
        (stream, "--train.max_steps null --data.eval_fraction 0"),
    )
    parent = tiny_run(data, tmp_path / "a", *flags, "--train.stop_at_step 5")
    first = seen_in(parent)
    changes = "--train.batch_size 16 --optim.lr 1e-3 --optim.schedule constant"
    assert "as a branch" in refused(parent, changes)
    branch = tiny_run(data, tmp_path / "b", *flags, changes, *at(tmp_path / "a", 5))
    second = seen_in([*branch, "--train.stop_at_step", "7"], branch)
    assert sorted(first + second) == sorted(documents("web", 100))
    last = metrics(tmp_path / "b")[-1]
    assert (last["step"], last["epoch"], last["lr"]) == (10, 1, 1e-3)
    moments = torch.load(tmp_path / "b/latest/checkpoint.pt")["optimizer_state_dict"]["state"]
    assert {int(each["step"]) for each in moments.values()} == {10}


@BOTH
@pytest.mark.parametrize(
    "before, after", [("null", "1 2 2"), ("1 1 1", "3 1 1"), ("null", "null"), ("2 1 1", "null")]
)
def test_unchanged_sources_go_on_from_their_places(tmp_path, stream, before, after):
    web, code, old, new = (write_shards(tmp_path / n, 40, 3) for n in ("web", "code", "old", "new"))
    first = seen_in(
        tiny_run(
            old,
            tmp_path / "a",
            stream,
            "--train.stop_at_step 8 --data.weights",
            before,
            "--data.train",
            web,
            code,
        )
    )
    moved = shutil.move(web, tmp_path / "moved")
    flags = (
        stream,
        "--train.max_steps 70 --train.eval_every 0 --data.weights",
        after,
        *at(tmp_path / "a", 8),
    )
    branch = tiny_run(code, tmp_path / "b", *flags, "--data.train", new, moved)
    second = seen_in([*branch, "--train.stop_at_step", "11"], branch)
    for name in ("web", "code", "new"):
        own = [text for text in first + second if text.startswith(name)]
        assert len(set(own)) == 36  # The same 4 are held out throughout.
        assert Counter(own[:36]) == Counter(set(own))
    said = (tmp_path / "b/report.html").read_text()
    assert "moved goes on from epoch 0." in said and "new starts afresh" in said


def test_a_branch_that_dies_before_its_first_save_is_repeated(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "a", "--train.stop_at_step 6"))
    other = write_shards(tmp_path / "web", 60, 2)

    def branch(name):
        flags = "--train.batch_size 4 --data.weights 1 1", *at(tmp_path / "a", 6)
        return tiny_run(chats, tmp_path / name, *flags, "--data.train", other)

    with faults.no_room(0, 10, 3000):
        assert call(branch("b")).code == 1
    for name in "bc":
        ok(branch(name))
    assert_same_weights(tmp_path / "b", tmp_path / "c")


def test_harder_data_at_a_branch_is_no_divergence(tmp_path):
    easy, hard = (
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": text}] * 12)
        for name, text in (("easy", "a" * 30), ("hard", "The quick brown fox"))
    )
    flags = "--data.eval_fraction 0 --train.max_bad_steps 2 --optim.schedule constant"
    ok(tiny_run(easy, tmp_path / "base", flags, "--optim.lr 0.03"))
    tuned = flags, "--optim.lr 1e-6 --model.source", tmp_path / "base"
    ok(tiny_run(easy, tmp_path / "a", *tuned, "--train.stop_at_step 2"))
    ok(tiny_run(hard, tmp_path / "b", *tuned, *at(tmp_path / "a", 2)))
    assert metrics(tmp_path / "b")[-1]["train_loss"] > metrics(tmp_path / "a")[0]["sample_loss"] + 2


def test_kto_at_a_branch_has_the_reference_of_each_step(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "base", "--train.max_steps 2"))
    data = write_jsonl(tmp_path / "labelled.jsonl", labelled_records(pair_records(30)))
    flags = "--task kto --optim.lr 0 --train.max_steps 9 --model.source", tmp_path / "base"
    ok(tiny_run(data, tmp_path / "a", *flags, "--train.stop_at_step 1"))
    ok(tiny_run(data, tmp_path / "b", *flags, "--train.batch_size 4", *at(tmp_path / "a", 1)))
    # The model is still its reference, so every gain is 0 unless a wrong one is looked up.
    assert [line["train_loss"] for line in metrics(tmp_path / "b")[1:]] == pytest.approx(
        [0.5] * 9, abs=1e-4
    )


@pytest.mark.parametrize("change", ["--seed 1", "--optim.name muon", "--model.dim 64"])
def test_the_rest_may_not_change_at_a_branch(tmp_path, chats, change):
    ok(tiny_run(chats, tmp_path / "a", "--train.stop_at_step 1"))
    message = refused(tiny_run(chats, tmp_path / "b", change, *at(tmp_path / "a", 1)))
    assert f"{change.split()[0]} was" in message and "as a branch" not in message


def test_a_run_of_format_2_branches_from_its_place(tmp_path):
    fixtures = ROOT / "tests/fixtures"
    run = shutil.copytree(fixtures / "v2-plain", tmp_path / "old", symlinks=True)
    command = words("train --config", run / "config.yaml", "--data.train", fixtures / "chats.jsonl")
    command += words("--train.stop_at_step 3", *at(run, 2), "--output_dir")
    same = seen_in([*command, str(tmp_path / "a")])
    assert seen_in([*command, str(tmp_path / "b"), "--train.batch_size", "2"]) == same[:2]
    assert state(tmp_path / "b/latest")["origin"][0] == 2


@pytest.mark.parametrize("files_first", [True, False])
def test_a_folder_and_its_files_are_the_same_data(tmp_path, files_first):
    folder = write_shards(tmp_path / "web", 60, 2)
    ways = [[folder], sorted(folder.iterdir())][:: -1 if files_first else 1]

    def command(name, way):
        return tiny_run(way[0], tmp_path / name, *(["--data.train", *way[1:]] if way[1:] else []))

    ok(command("run", ways[0]), "--train.stop_at_step 5")
    ok(command("run", ways[1]))
    ok(command("unbroken", ways[0]))
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_a_copy_of_config_yaml_takes_another_length_or_schedule(tmp_path, chats):
    ok("train --train.max_steps 30", TINY, "--data.train", chats, "--output_dir", tmp_path / "a")
    copy = shutil.copy(tmp_path / "a/config.yaml", tmp_path / "mine.yaml")
    for flags, decay in (("--train.max_steps 5", 1), ("--optim.schedule cosine", None), ("", 6)):
        run = tmp_path / str(decay)
        ok("train --train.stop_at_step 1 --config", copy, "--output_dir", run, flags)
        assert state(run / "latest")["settings"]["optim.decay_steps"] == decay


def test_a_finished_run_is_extended_by_a_cool_down(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "a", "--optim.schedule constant"))
    ok(
        tiny_run(
            chats,
            tmp_path / "b",
            "--optim.schedule wsd --train.max_steps 22",
            *at(tmp_path / "a", 20),
        )
    )
    assert [line["lr"] / 3e-3 for line in metrics(tmp_path / "b")[-3:]] == pytest.approx(
        [1, 1, 0.5]
    )


def test_shards_that_join_a_stream_are_read_in_this_epoch(tmp_path):
    data, flags = write_shards(tmp_path / "web", 100, 8), "--data.stream --data.eval_fraction 0"
    first = seen_in(tiny_run(data, tmp_path / "a", flags, "--train.stop_at_step 10"))
    write_shards(data / "more", 100, 8)
    branch = tiny_run(
        data, tmp_path / "b", flags, "--train.max_steps null", *at(tmp_path / "a", 10)
    )
    second = seen_in([*branch, "--train.stop_at_step", "14"], branch)
    assert sorted(first + second) == sorted(documents("web", 100) + documents("more", 100))


def test_a_streams_held_out_records_stay_so_under_another_length(tmp_path):
    data, flags = write_shards(tmp_path / "web", 60, 3), "--data.stream --train.max_steps 50"
    first = seen_in(tiny_run(data, tmp_path / "a", flags, "--train.stop_at_step 12"))
    second = seen_in(
        tiny_run(data, tmp_path / "b", flags, "--data.seq_len 16", *at(tmp_path / "a", 12))
    )
    assert {t.split()[0] for t in second if t.startswith("web")} == {t.split()[0] for t in first}


def test_a_new_sources_copies_fall_on_the_side_of_the_old_records(tmp_path):
    web = write_shards(tmp_path / "web", 120, 1)
    picked = write_jsonl(tmp_path / "best.jsonl", [{"text": t} for t in documents("web", 120)[::2]])
    first = seen_in(tiny_run(web, tmp_path / "a", "--train.max_steps 18"))
    branch = tiny_run(
        picked, tmp_path / "b", "--train.max_steps 50 --data.train", web, *at(tmp_path / "a", 18)
    )
    assert set(seen_in(branch)) == set(first)
    assert "overlap" not in (tmp_path / "b/train.log").read_text()
