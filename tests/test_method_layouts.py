"""Every method gives the plain result under ZeRO, and resumes from one layout on another."""

import pytest
import torch
from helpers import (
    METHODS,
    SHORT,
    assert_same_curves,
    data_for,
    ok,
    on_ranks,
    tiny_run,
    weights,
    zero_file,
)
from safetensors.torch import load_file

KEYS = ("train_loss", "eval_loss", "grad_norm", "margin", "eval_margin", "kl", "eval_kl")


@pytest.fixture(scope="module")
def root(tmp_path_factory, chats):
    root = tmp_path_factory.mktemp("methods")
    ok(tiny_run(chats, root / "base", "--model.tie_embeddings"))

    def run(method, name, config=None, *flags):
        data, layout = (
            data_for(METHODS[method], root, chats),
            zero_file(root, config) if config else [],
        )
        return tiny_run(
            data,
            root / name,
            SHORT,
            METHODS[method],
            layout,
            "--model.source",
            root / "base",
            *flags,
        )

    jobs = {}
    for method in METHODS:
        ok(run(method, f"{method}-plain"))
        ok(run(method, method, None, "--train.stop_at_step 1"))
        for config, stop in (("zero2", 2), ("zero2", 4), ("zero3", 6), ("zero3", 7)):
            jobs[f"{method}-{stop}"] = run(method, method, config, "--train.stop_at_step", stop)
    for config in ("zero0", "zero1", "zero2_offload"):
        jobs[config] = run("muon", config, config)
    for config in ("zero1", "zero3"):
        jobs[f"bf16-{config}"] = run(
            "frozen", f"bf16-{config}", config, "--train.precision bf16 --train.max_steps 2"
        )
    jobs["dpo-fresh"] = run("dpo", "dpo-fresh", "zero3")
    for config in ("zero2", "zero3"):
        jobs[f"kto-{config}"] = run("kto", f"kto-{config}", config)
    jobs["released-fresh"] = run("released", "released-fresh", "zero3")
    for name, ranks in on_ranks(2, root, jobs).items():
        assert [rank.code for rank in ranks] == [0, 0], f"{name}: {ranks[0].err}"
    for method in METHODS:
        ok(run(method, method))
    return root


@pytest.mark.parametrize("method", METHODS)
def test_a_method_matches_the_plain_run_through_zero2_and_zero3(root, method):
    assert_same_curves(root / method, root / f"{method}-plain", 1e-4, KEYS)
    ours, theirs = (
        load_file(next((root / name / "latest").glob("*model.safetensors")))
        for name in (method, f"{method}-plain")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "name, method",
    [
        ("zero0", "muon"),
        ("zero1", "muon"),
        ("zero2_offload", "muon"),
        ("dpo-fresh", "dpo"),
        ("kto-zero2", "kto"),
        ("kto-zero3", "kto"),
        ("released-fresh", "released"),
    ],
)
def test_a_whole_run_under_zero_matches_the_plain_run(root, name, method):
    assert_same_curves(root / name, root / f"{method}-plain", 1e-4, KEYS)


@pytest.mark.parametrize("name", ["frozen", "bf16-zero1", "bf16-zero3"])
def test_frozen_weights_stay_bit_identical_under_zero(root, name):
    before, after = weights(root / "base/best"), weights(root / name / "latest")
    same = {key for key in before if torch.equal(before[key], after[key])}
    assert same == {key for key in before if ".layers.0." in key or "norm" in key}
