"""--data.stream: the same examples as the cache gives, in an order that a resume can seek in."""

import gzip
import json
import shutil
from collections import Counter
from unittest.mock import patch

import datasets
import faults
import pyarrow
import pyarrow.parquet
import pytest
from helpers import (
    assert_same_curves,
    assert_same_weights,
    call,
    chat_records,
    documents,
    evaluate,
    inspect,
    metrics,
    ok,
    on_ranks,
    plan,
    refused,
    saved_steps,
    state,
    tiny_run,
    write_jsonl,
    write_shards,
    write_table,
    zero_file,
)

from data.files import text
from data.records import corpus

ONE_EPOCH = "--train.max_steps null --data.stream --train.eval_every 0"


@pytest.fixture(autouse=True)
def small_windows():
    with faults.small_windows():
        yield


def seen_in(*command):
    with faults.steps_seen() as steps:
        ok(*command)
    return steps


def flat(steps):
    return [text for step in steps for text in step]


def write_in_form(folder, form):
    records = [{"text": f"{text}\n🦙"} for text in documents("a", 60)]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    running = "\r\n".join(record["text"] for record in records)
    path = folder / f"a.{form}"
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=7)
    elif form == "arrow":
        datasets.Dataset.from_list(records).save_to_disk(path)
    elif form == "csv":
        write_table(path, records)
    elif form == "chats.jsonl":
        write_jsonl(path, chat_records(40))
    else:
        body = {"jsonl": "\r\n".join(lines), "json": json.dumps(records, indent=1), "txt": running}
        content = body[form.partition(".")[0]].encode("utf-8-sig")
        path.write_bytes(gzip.compress(content) if form.endswith("gz") else content)
    return path


@pytest.mark.parametrize(
    "form", ["jsonl", "jsonl.gz", "json", "txt", "txt.gz", "csv", "parquet", "arrow", "chats.jsonl"]
)
def test_an_epoch_in_legs_has_the_examples_of_the_cache(tmp_path, form):
    data, flags = (
        write_in_form(tmp_path, form),
        (ONE_EPOCH, "--data.eval_fraction 0 --data.seq_len 48"),
    )
    cached = seen_in(tiny_run(data, tmp_path / "cached", *flags, "--data.stream false"))
    legs = [f"--train.stop_at_step {step}" for step in (2, 5, 1000)]
    steps = [s for leg in legs for s in seen_in(tiny_run(data, tmp_path / "run", *flags, leg))]
    assert Counter(flat(steps)) == Counter(flat(cached))
    assert steps == seen_in(tiny_run(data, tmp_path / "unbroken", *flags))


def test_each_epoch_has_each_record_once_but_for_the_held_out_ones(tmp_path):
    data = write_shards(tmp_path / "web", 130, 7)
    shutil.copy(data / "03.jsonl.zst", data / "copy.jsonl.zst")
    records = Counter(row["text"].removeprefix("<s>")[:-4] for row in inspect(data))
    orders = []
    for seed in (0, 1):
        run = tmp_path / str(seed)
        steps = seen_in(tiny_run(data, run, ONE_EPOCH, "--train.epochs 2 --seed", seed))
        first, second = flat(steps[: len(steps) // 2]), flat(steps[len(steps) // 2 :])
        held = records.keys() - set(first)
        assert (
            Counter(first) == Counter(second) == {t: n for t, n in records.items() if t not in held}
        )
        assert first != second and metrics(run)[-1]["epoch"] == 2
        orders.append((first, held))
    assert orders[0][0] != orders[1][0] and orders[0][1] == orders[1][1]

    named = write_jsonl(
        tmp_path / "held.jsonl", [{"text": t} for t in held for _ in range(records[t])]
    )
    loss = pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-5)
    assert evaluate(run, "--data.eval", named)["loss"] == loss
    assert evaluate(run, "--data.train", data)["loss"] == loss


def test_a_step_draws_on_several_shards(tmp_path):
    data = tmp_path / "data"
    for name in "abcdef":
        write_shards(data / name, 40, 1)
    steps = seen_in(tiny_run(data, tmp_path / "run", "--data.stream"))
    assert sum(len({text[0] for text in step}) for step in steps) > 2 * len(steps)


@pytest.fixture
def as_if_huge():
    """No source is read whole at the start. Gives the records that have been read."""
    with (
        patch.multiple("data.stream", SMALL_BYTES=0, SAMPLE_CHARS=2000, CHARS_AN_EXAMPLE=1),
        patch.object(corpus, "_items_of", wraps=corpus._items_of) as parse,
    ):
        yield parse


def test_a_resume_and_the_verbs_read_a_small_part(tmp_path, as_if_huge):
    data = write_shards(tmp_path / "web", 3000, 4, ".jsonl")
    command = tiny_run(data, tmp_path / "run", "--data.stream --train.batch_size 100")
    ok(command, "--train.stop_at_step 19")
    for work, most in (
        (lambda: ok(command), 500),
        (lambda: ok("inspect --data.stream --data.train", data), 100),
        (lambda: ok("inspect --data.max_examples 10 --data.train", data), 20),
    ):
        as_if_huge.reset_mock()
        with patch("data.records.corpus.digests", wraps=corpus.digests) as hashed:
            work()
        assert as_if_huge.call_count < most and not any(c.args[0] for c in hashed.call_args_list)
    assert plan("--data.stream --data.train", data)["steps"] == pytest.approx(3000 / 8, rel=0.15)


def test_a_plain_file_is_not_read_up_to_the_bookmark(tmp_path):
    path, mark = tmp_path / "a.txt", text.Bookmark()
    path.write_text("é line\n" * 1000)
    for block in text.read_blocks(path, mark):
        mark.characters += len(block)
        if mark.characters > 5000:
            break
    path.write_bytes(b"\xff" * 5000 + path.read_bytes()[5000:])
    assert "".join(text.read_blocks(path, mark)) == ("é line\n" * 1000)[mark.characters :]


def test_a_changed_shard_is_named_and_moved_ones_are_not(tmp_path):
    data, run = write_shards(tmp_path / "web", 200, 5, ".jsonl"), tmp_path / "run"
    ok(tiny_run(data, run, "--data.stream --train.stop_at_step 5"))
    moved = shutil.copytree(data, tmp_path / "moved")
    shard = data / "03.jsonl"
    shard.write_bytes(shard.read_bytes().replace(b"cat", b"rat", 1))
    assert f"{shard} is new, or has changed" in refused(tiny_run(data, run, "--data.stream"))
    shard.unlink()
    assert "1 of its 5 shards are gone" in refused(tiny_run(data, run, "--data.stream"))
    ok(tiny_run(moved, run, "--data.stream"))


def test_a_broken_record_deep_in_a_shard_loses_no_step(tmp_path, as_if_huge):
    data, run = write_shards(tmp_path / "web", 400, 2, ".jsonl"), tmp_path / "run"
    lines = (shard := data / "01.jsonl").read_text().splitlines()
    shard.write_text("\n".join([*lines[:150], "{oops}", *lines[150:]]))
    flags = "--data.stream --train.max_steps 60 --train.eval_every 0"
    with faults.steps_seen() as before:
        assert f"{shard}, line 151" in refused(tiny_run(data, run, flags))
    assert saved_steps(run) == [len(before)] == [metrics(run)[-1]["step"]]

    shard.write_text("\n".join(lines))
    assert "--resume_from" in refused(tiny_run(data, run, flags))
    after = seen_in(tiny_run(data, tmp_path / "on", flags, "--resume_from", run / "latest"))
    sound = [
        [t for t in flat(steps) if int(t.split()[0][4:]) < 162] for steps in (before, after[:5])
    ]
    assert sound[1] and not set(sound[0]) & set(sound[1])


def test_a_shard_that_changes_under_a_run_stops_it(tmp_path):
    data = write_shards(tmp_path / "web", 200, 9)
    original = faults.SFTrainer.train_step

    def train_step(trainer, step):
        if trainer.state.step == 1:
            write_shards(data, 210, 9)
        return original(trainer, step)

    with patch.object(faults.SFTrainer, "train_step", train_step):
        result = call(tiny_run(data, tmp_path / "run", "--data.stream"))
    assert result.code == 2 and "has changed while the run was under way" in result.err


def test_a_large_corpus_with_no_flag_gets_a_hint(tmp_path, chats):
    assert "--data.stream" not in ok("inspect --data.train", chats).err
    with patch("data.records.sources.LARGE_BYTES", 100):
        assert "--data.stream" in ok("inspect --data.train", chats).err


@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_a_task_with_a_reference_refuses_a_stream(tmp_path, chats, task):
    message = refused(
        "train --data.stream --model.source", tmp_path, "--data.train", chats, "--task", task
    )
    assert f"--task {task}" in message and "--data.stream" in message


@pytest.mark.long
def test_a_weighted_stream_tours_the_layouts(tmp_path):
    web, books = write_shards(tmp_path / "web", 70, 6), write_in_form(tmp_path, "txt")

    def command(name, *flags):
        mixture = "--data.stream --data.weights 0.7 0.3 --data.seq_len 40 --data.train", books
        return tiny_run(web, tmp_path / name, *mixture, *flags)

    ok(command("plain"))
    ok(command("tour", "--train.stop_at_step 3"))
    for ranks, stage, stop in ((2, "zero2", 9), (3, "zero3", 16)):
        leg = command("tour", zero_file(tmp_path, stage), "--train.stop_at_step", stop)
        results = on_ranks(ranks, tmp_path, {"leg": (leg, ["small_windows"])})
        assert [result.code for result in results["leg"]] == [0] * ranks
        assert state(tmp_path / "tour/latest")["layout"]["ranks"] == ranks
    ok(command("tour"))
    keys = "train_loss", "tokens", "epoch", "eval_loss", "eval_loss/web", "eval_loss/a"
    assert_same_curves(tmp_path / "tour", tmp_path / "plain", 1e-4, keys)
    assert_same_weights(tmp_path / "tour", tmp_path / "plain", 1e-4)
