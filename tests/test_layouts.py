"""One run, any layout: real DeepSpeed ranks against the plain path."""

import pytest
import torch
from helpers import (
    assert_same_curves,
    assert_same_weights,
    chat_records,
    metrics,
    ok,
    on_ranks,
    saved_steps,
    state,
    tiny_run,
    weights,
    write_jsonl,
    zero_file,
)
from references import transformers_loss

STAGES = ["zero0", "zero1", "zero2", "zero3"]
ALL = [*STAGES, "zero2_offload", "zero3_offload"]
TIED = "--model.tie_embeddings --model.activation_checkpointing"
BF16 = "--train.precision bf16 --train.max_steps 4"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def runs(root, chats):
    one_row = write_jsonl(root / "one.jsonl", chat_records(1, seed=9))
    variants = {
        "": [],
        "tied": [TIED, "--data.eval", one_row],
        "bf16": [BF16],
    }
    for variant, flags in variants.items():
        ok(tiny_run(chats, root / f"plain{variant}", *flags))

    def job(name, config, *flags):
        return tiny_run(chats, root / name, zero_file(root, config), *flags)

    single = {f"{c}x1": job(f"{c}x1", c, "--train.micro_batch_size 4") for c in STAGES}
    double = {f"{c}x2": job(f"{c}x2", c, "--train.micro_batch_size 2") for c in ALL}
    for config in STAGES:
        name = f"{config}resumed"
        double[f"{name}-stop"] = job(
            name, config, "--train.micro_batch_size 2 --train.stop_at_step 9"
        )
        double[name] = job(name, config)
    for config in ("zero2", "zero3"):
        double[f"{config}tied"] = job(f"{config}tied", config, *variants["tied"])
    for config in ALL:
        double[f"{config}bf16"] = job(f"{config}bf16", config, BF16, "--train.micro_batch_size 1")
        double[f"{config}still"] = [
            *job(f"{config}still", config, BF16, "--train.max_steps 1 --optim.lr 0 --model.source"),
            str(root / "plain/latest"),
        ]
    results = on_ranks(1, root, single) | on_ranks(2, root, double)
    for name, ranks in results.items():
        assert [rank.code for rank in ranks] == [0] * len(ranks), f"{name}: {ranks[0].err}"
    return results


@pytest.mark.parametrize("size", [1, 4])
def test_micro_batch_size_does_not_change_the_result(runs, root, chats, size):
    ok(tiny_run(chats, root / f"micro{size}", "--train.micro_batch_size", size))
    assert_same_curves(root / f"micro{size}", root / "plain", 1e-4)


@pytest.mark.parametrize("name", [f"{c}x1" for c in STAGES] + [f"{c}x2" for c in ALL])
def test_zero_gives_the_plain_result(runs, root, name):
    assert_same_curves(root / name, root / "plain", 1e-4)
    assert_same_weights(root / name, root / "plain", 1e-4)
    assert saved_steps(root / name) == saved_steps(root / "plain")
    assert (root / name / "latest/engine").is_dir()
    assert not (root / name / "latest/checkpoint.pt").exists()


@pytest.mark.parametrize("config", STAGES)
def test_resume_on_the_same_layout_is_bit_identical(runs, root, config):
    assert "Resuming from" in runs[f"{config}resumed"][0].err
    assert_same_curves(root / f"{config}resumed", root / f"{config}x2")
    assert_same_weights(root / f"{config}resumed", root / f"{config}x2")


@pytest.mark.parametrize("config", ["zero2", "zero3"])
def test_tied_recomputed_model_with_fewer_eval_rows_than_ranks(runs, root, config):
    assert_same_curves(root / f"{config}tied", root / "plaintied", 1e-4)


def test_transformers_reproduces_the_eval_loss_after_zero3(runs, root):
    best = root / "zero3tied/best"
    loss, _ = transformers_loss(best, chat_records(1, seed=9))
    assert loss == pytest.approx(state(best)["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("config", ALL)
def test_bf16_follows_the_plain_path(runs, root, config):
    assert_same_curves(root / f"{config}bf16", root / "plainbf16", 2e-2)


@pytest.mark.parametrize("config", ALL)
def test_bf16_at_rate_zero_keeps_the_loaded_fp32_weights(runs, root, config):
    assert_same_weights(root / f"{config}still", root / "plain")
    assert metrics(root / f"{config}still")[-1]["grad_norm"] > 0
    assert {w.dtype for w in weights(root / f"{config}still/latest").values()} == {torch.float32}


def test_only_the_first_rank_speaks(runs):
    first, second = runs["zero2x2"]
    assert "DeepSpeed ZeRO-2 on 2 ranks" in first.err
    assert (first.out, second.out, second.err) == ("", "", "")
