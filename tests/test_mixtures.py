"""--data.weights, and the eval loss of each source."""

import math
from collections import Counter
from fractions import Fraction

import faults
import pytest
from helpers import (
    assert_same_weights,
    documents,
    evaluate,
    metrics,
    ok,
    plan,
    refused,
    tiny_run,
    write_jsonl,
    write_shards,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data.order.mixture import Quotas
from data.records.sources import Source, short_names


@settings(max_examples=150)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=12).filter(any), st.integers(1, 40))
def test_a_share_holds_within_one_example_in_each_step_and_over_all(weights, size):
    quotas, totals = Quotas(weights, size), [0] * len(weights)
    shares = [Fraction(weight * size, sum(weights)) for weight in weights]
    for step in range(1, sum(weights) + 2):
        counts = next(quotas)
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
        assert sum(counts) == size
        for share, count, total in zip(shares, counts, totals, strict=True):
            assert abs(count - share) < 1 and abs(total - step * share) < 1


@pytest.fixture
def sources(tmp_path):
    return write_shards(tmp_path / "web", 200, 4), write_shards(tmp_path / "code", 20, 2)


@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_small_source_is_repeated_in_whole_passes(tmp_path, sources, stream):
    def command(name, *flags, weights="0.55 0.45"):
        mixture = "--data.weights", weights, "--data.eval_fraction 0 --data.stream", stream
        return tiny_run(sources[0], tmp_path / name, *mixture, "--data.train", sources[1], *flags)

    with faults.small_windows():
        with faults.steps_seen() as steps:
            said = ok(command("run", "--train.stop_at_step 7")).err
            ok(command("run"))
        ok(command("unbroken"))
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    code = []
    for number, step in enumerate(steps, 1):
        code += [text for text in step if text.startswith("code")]
        assert len(step) == 6 and abs(len(code) - 0.45 * 6 * number) < 1
    assert sorted(code[:20]) == sorted(code[20:40]) == sorted(documents("code", 20))
    assert code[:20] != code[20:40]

    def mean_length(name, count):  # With its BOS and its EOS.
        return sum(len(text.encode()) + 2 for text in documents(name, count)) / count

    tokens = 0.55 * mean_length("web", 200), 0.45 * mean_length("code", 20)
    share = f"{tokens[1] / sum(tokens):.1%} of the tokens, and is read 2.7 times"
    assert f"code has 45.0% of the examples and {share}" in said
    assert "--data.weights was" in refused(command("run", weights="0.5 0.5"))


def test_each_source_has_an_eval_loss_everywhere(tmp_path, chats):
    files = {
        name: write_jsonl(
            tmp_path / f"{name}.v2.jsonl", [{"text": t} for t in documents(name, count)]
        )
        for name, count in (("law", 9), ("news", 4))
    }
    run = tmp_path / "run"
    ok(tiny_run(chats, run, "--train.max_steps 2 --data.eval", *files.values()))
    last, events = metrics(run)[-1], EventAccumulator(str(run / "tensorboard")).Reload()
    alone = {name: evaluate(run, "--data.eval", file) for name, file in files.items()}
    for name, found in alone.items():
        assert last[f"eval_loss/{name}"] == pytest.approx(found["loss"], abs=1e-5)
        assert events.Scalars(f"eval_loss/{name}")[-1].value == pytest.approx(
            found["loss"], abs=1e-5
        )
        assert f"Eval loss of {name}" in (run / "report.html").read_text()
    total = sum(found["loss"] * found["tokens"] for found in alone.values())
    assert last["eval_loss"] == pytest.approx(total / sum(f["tokens"] for f in alone.values()))


def test_sources_of_one_name_are_told_apart():
    names = (
        "/d/a/train.jsonl.zst /d/b/train.jsonl /d/web/*.zst org/c4 https://h/x/*/y.txt?k=1 org/c4"
    )
    names += " /d/code-*.jsonl"
    found = short_names([Source(name, []) for name in names.split()])
    assert found == ["a/train", "b/train", "web", "c4", "y", "c4-2", "code"]


def test_a_limit_holds_for_each_weighted_source(tmp_path, sources):
    flags = "--data.max_examples 5 --data.eval_fraction 0 --data.weights 1 1 --data.train"
    with faults.steps_seen() as steps:
        ok(tiny_run(sources[0], tmp_path / "run", flags, sources[1]))
    seen = Counter(text for step in steps for text in step)
    assert seen == dict.fromkeys(documents("web", 200)[:5] + documents("code", 20)[:5], 12)


def test_the_plan_counts_tokens_by_weight(tmp_path):
    short, long = (
        write_jsonl(tmp_path / f"{size}.jsonl", [{"text": f"{n:0{size}}"} for n in range(count)])
        for size, count in ((8, 100), (98, 20))
    )
    found = plan("--data.eval_fraction 0 --data.weights 1 3 --data.train", short, long)
    assert found["steps"] == math.ceil(120 / 8)
    assert found["tokens"] == pytest.approx(120 * (0.25 * 10 + 0.75 * 100), rel=0.01)


@pytest.mark.parametrize(
    "weights, cause",
    [("1", "has 1 numbers"), ("0 0", "all 0"), ("1 -1", "at least 0"), ("a b", "numbers")],
)
def test_wrong_weights_are_refused(sources, weights, cause):
    assert cause in refused("plan --data.train", *sources, "--data.weights", weights)


def test_sources_of_one_size_do_not_move_in_step(tmp_path):
    first, second = (write_shards(tmp_path / name, 30, 1) for name in "ab")
    flags = "--data.eval_fraction 0 --train.max_steps 4 --data.weights 1 1 --data.train"
    with faults.steps_seen() as steps:
        ok(tiny_run(first, tmp_path / "run", flags, second))
    numbers = [[text.split()[0][2:] for text in step] for step in steps]
    assert all(step[:3] != step[3:] for step in numbers)
