"""One run that moves between layouts, and faults that strike one rank of several."""

import shutil

import faults
import pytest
from helpers import (
    assert_same_curves,
    assert_same_weights,
    call,
    metrics,
    ok,
    on_ranks,
    saved_steps,
    tiny_run,
    weights,
    zero_file,
)

STAGES = ["zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"]
FP16_STAGES = ["zero0", "zero2", "zero3"]
# At this rate a step moves a weight of 1.0 by far less than bf16 can show.
SLOW_BF16 = (
    "--train.precision bf16 --optim.lr 1e-4 --optim.schedule constant --optim.warmup_steps 0"
)
SHORT = "--train.max_steps 6 --train.eval_every 2 --train.micro_batch_size 2"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("moves")


@pytest.fixture(scope="module")
def runs(root, chats):
    def leg(config, stop, **zero):
        layout = zero_file(root, config, **zero) if config else []
        flags = ("--train.keep_last 99", layout, "--train.stop_at_step", stop)
        return {
            "tour": tiny_run(chats, root / "tour", *flags),
            "tour16": tiny_run(chats, root / "tour16", SLOW_BF16, *flags),
        }

    def short(name, config, *flags):
        return tiny_run(chats, root / name, SHORT, zero_file(root, config), *flags)

    faulty = {}
    for config in STAGES:
        faulty[f"inf-{config}"] = (short(f"inf-{config}", config), ["infinite_gradient", 1, [3]])
    for config in ("zero0", "zero1", "zero2", "zero3"):
        name = f"inf16-{config}"
        faulty[name] = (
            short(name, config, "--train.precision bf16"),
            ["infinite_gradient", 1, [3]],
        )
    for config in FP16_STAGES:
        command = short(f"half-{config}", config, "--train.precision fp16")
        faulty[f"half-{config}"] = (command, ["fp16_overflow", 1, [3]])
    always = ["infinite_gradient", 0, [3, 4, 5, 6]]
    faulty["always"] = (short("always", "zero2", "--train.max_bad_steps 3"), always)
    for rank in (0, 1):
        command = short(f"full{rank}", "zero2", "--train.keep_last 1")
        faulty[f"full{rank}"] = (command, ["no_room", rank, 4, 30_000])
    faulty["shard"] = short("shard", "zero3", "--train.stop_at_step 4")

    results = {}
    for command in leg(None, 3).values():
        ok(command)
    results |= on_ranks(2, root, leg("zero2", 6, round_robin_gradients=True) | faulty)
    sources = {p: p.read_bytes() for p in (root / "tour").glob("step-*/**/*") if p.is_file()}
    shutil.copytree(root / "full1", root / "full1-failed", symlinks=True)
    results["three"] = on_ranks(3, root, leg("zero3", 9))["tour"]
    on_ranks(1, root, leg("zero0", 12))
    max((root / "shard/latest/engine").glob("*optim_states.pt")).unlink()
    again = {"shard": short("shard", "zero3"), "full1-again": short("full1", "zero2")}
    offload = {f"{name}-offload": job for name, job in leg("zero3_offload", 16).items()}
    back = {f"{name}-back": job for name, job in leg("zero2_offload", 18).items()}
    results |= on_ranks(2, root, leg("zero1", 14) | offload | back | again)
    for command in leg(None, 20).values():
        ok(command)
    assert {path: path.read_bytes() for path in sources} == sources

    ok(tiny_run(chats, root / "plain"))
    ok(tiny_run(chats, root / "plain16", SLOW_BF16))
    ok(tiny_run(chats, root / "short", SHORT))
    with faults.infinite_gradient(0, [3]):
        ok(tiny_run(chats, root / "inf-plain", SHORT, "--train.save_every 1 --train.keep_last 9"))
    return results


def test_a_run_that_tours_every_layout_matches_an_unbroken_one(runs, root):
    assert saved_steps(root / "tour") == [3, 5, 6, 9, 10, 12, 14, 15, 16, 18, 20]
    assert_same_curves(root / "tour", root / "plain", 1e-4)
    assert_same_weights(root / "tour", root / "plain", 1e-4)
    assert "ZeRO-2 on 2 ranks (cpu, fp32) to DeepSpeed ZeRO-3 on 3 ranks" in runs["three"][0].err


def test_fp32_master_weights_survive_each_move_in_bf16(runs, root):
    ours, theirs = (
        weights(root / name / "latest")["model.norm.weight"] for name in ("tour16", "plain16")
    )
    # Rounding to bf16 at any move would put a norm's weight back to 1, and lose 3e-4 or more.
    assert (theirs - 1).abs().median() > 1e-3
    assert (ours - theirs).abs().median() < 2e-5


@pytest.mark.parametrize("config", STAGES)
def test_an_infinite_gradient_on_one_rank_skips_the_same_update_everywhere(runs, root, config):
    assert [rank.code for rank in runs[f"inf-{config}"]] == [0, 0]
    assert_same_curves(root / f"inf-{config}", root / "inf-plain", 1e-4)
    assert_same_weights(root / f"inf-{config}", root / "inf-plain", 1e-4)
    assert [
        line["step"] for line in metrics(root / f"inf-{config}") if "skipped_steps" in line
    ] == [3]


@pytest.mark.parametrize("config", ["zero0", "zero1", "zero2", "zero3"])
def test_an_infinite_gradient_is_skipped_in_bf16_too(runs, root, config):
    assert_same_curves(root / f"inf16-{config}", root / "inf-plain", 3e-2)


@pytest.mark.parametrize("config", FP16_STAGES)
def test_fp16_skips_an_overflow_and_halves_its_scale(runs, root, config):
    assert_same_curves(root / f"half-{config}", root / "inf-plain", 1e-2)
    scales = [line["loss_scale"] for line in metrics(root / f"half-{config}")[1:]]
    assert scales == [2**16] * 3 + [2**15] * 3


def test_a_skipped_step_changes_no_weight_and_names_its_records(runs, root, chats):
    (before,), (after,) = (list((root / "inf-plain").glob(f"step-00000{n}*")) for n in (2, 3))
    assert len({(f / "model.safetensors").read_bytes() for f in (before, after)}) == 1
    line = metrics(root / "inf-plain")[3]
    assert (line["grad_norm"], line["skipped_steps"], len(line["skipped_records"])) == (None, 1, 6)
    assert line["skipped_records"][0].startswith(f"{chats}, line ")


def test_repeated_skips_end_the_run_on_all_ranks(runs, root):
    assert [rank.code for rank in runs["always"]] == [1, 1]
    assert "at step 5 the loss or its gradient is not finite" in runs["always"][0].err
    assert saved_steps(root / "always") == [2]


@pytest.mark.parametrize("rank, folder", [(0, "full0"), (1, "full1-failed")])
def test_a_save_that_fails_on_one_rank_stops_all_and_spares_the_rest(runs, root, rank, folder):
    for result in runs[f"full{rank}"]:
        assert result.code == 1
        assert "step-000004" in result.err and "File too large" in result.err
    assert saved_steps(root / folder) == [2]
    assert not list((root / folder).glob(".partial*"))


def test_a_run_goes_on_after_a_failed_save(runs, root):
    assert_same_curves(root / "full1", root / "short", 1e-4)


def test_a_missing_shard_sends_the_run_back_to_the_checkpoint_before(runs, root):
    assert "optim_states.pt is missing" in runs["shard"][0].err
    assert "step-000002" in runs["shard"][0].err
    assert_same_curves(root / "shard", root / "short", 1e-4)


@pytest.mark.parametrize("largest", [3_000, 30_000, 200_000])
def test_a_failed_save_on_the_plain_path_names_the_path_and_the_cause(tmp_path, chats, largest):
    with faults.no_room(0, 4, largest):
        result = call(tiny_run(chats, tmp_path, SHORT, "--train.keep_last 1"))
    assert result.code == 1 and "step-000004" in result.err and "File too large" in result.err
    assert saved_steps(tmp_path) == [2]
