"""Tensor and sequence parallelism on real ranks, against the plain path."""

import json

import pytest
from helpers import (
    ROOT,
    assert_same_curves,
    assert_same_weights,
    chat_records,
    data_for,
    metrics,
    ok,
    on_ranks,
    refused,
    state,
    tiny_run,
    write_jsonl,
    zero_file,
)
from references import random_model, transformers_loss

TENSOR, SEQUENCE = "--parallel.tensor 2", "--parallel.sequence 2"
SHORT = "--train.max_steps 4 --train.eval_every 0"
# Four key heads for eight query heads, and sizes that neither 2 nor 4 divides.
UNEVEN = "--model.n_heads 8 --model.n_kv_heads 4 --model.ffn_dim 51 --data.add_tokens zzz"
TOUR = f"{UNEVEN} --train.max_steps 10"
METHODS = {
    "tied": "--model.tie_embeddings --model.activation_checkpointing --freeze.layers 0",
    "lora": "--lora.rank 4",
    "reward": "--task reward",
    "dpo": "--task dpo",
    "kto": "--task kto",
    "qwen3": "--data.tokenizer bytes",
    "muon": "--optim.name muon",
    "bf16": "--train.precision bf16",
}
# Each stage meets each kind, and each method meets both kinds.
ON_TWO = [
    *[("", kind, stage) for kind in (TENSOR, SEQUENCE) for stage in ("zero0", "zero2")],
    *[(method, SEQUENCE, "zero3" if method in ("tied", "dpo") else "zero1") for method in METHODS],
    *[
        (method, TENSOR, "zero3" if method in ("tied", "lora") else "zero1")
        for method in METHODS
        if method != "muon"
    ],
]
ON_FOUR = [("uneven", TENSOR, "zero3"), ("uneven", f"{TENSOR} {SEQUENCE}", "zero2")]


def named(method, kind, stage):
    return "-".join([method, *kind.replace("--parallel.", "").split(), stage])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("parallel")


@pytest.fixture(scope="module")
def runs(root, chats):
    held_out = write_jsonl(root / "held.jsonl", chat_records(3, seed=9))
    qwen = random_model("qwen3", intermediate_size=50, head_dim=8, initializer_range=0.02)
    qwen.save_pretrained(root / "qwen3")

    def command(method, name, *more):
        flags = (METHODS | {"uneven": UNEVEN}).get(method, "")
        sources = {"qwen3": "qwen3", "lora": "plain-", "dpo": "plain-", "kto": "plain-"}
        source = ["--model.source", root / sources[method]] if method in sources else []
        data = data_for(flags, root, chats)
        samples = (
            "" if method == "reward" else "--train.sample_tokens 3 --train.sample_prompt a bcd"
        )
        return tiny_run(data, root / name, SHORT, flags, source, samples, *more)

    def jobs(cases):
        return {
            named(method, kind, stage): command(
                method,
                named(method, kind, stage),
                kind,
                zero_file(root, stage),
                "--train.micro_batch_size 3",
            )
            for method, kind, stage in cases
        }

    def tour(stop, *layout):
        stopping = ["--train.stop_at_step", stop] if stop else []
        return tiny_run(chats, root / "tour", TOUR, "--data.eval", held_out, stopping, *layout)

    for method in ["", "uneven", *METHODS]:
        ok(command(method, f"plain-{method}"))
    ok(tiny_run(chats, root / "unbroken", TOUR, "--data.eval", held_out))
    config = json.loads((ROOT / "ds_configs/zero2.json").read_text())
    (root / "file.json").write_text(json.dumps(config | {"tensor_parallel": {"autotp_size": 2}}))

    on_two = {
        "tour-1": tour(1, "--deepspeed_config", root / "file.json"),
        "tour-2": tour(2, TENSOR),
        "tour-3": tour(3, TENSOR, zero_file(root, "zero0")),
    }
    for rank in range(2):
        write_jsonl(root / f"own{rank}.jsonl", chat_records(20, seed=rank))
    unlike = {
        "unlike options": tiny_run(chats, root / "unlike", "--seed RANK"),
        "unshared": tiny_run(chats, root / "nodeRANK"),
        "unlike data": tiny_run(root / "ownRANK.jsonl", root / "unlike"),
    }
    results = on_ranks(2, root, jobs(ON_TWO) | on_two | unlike)
    ok(tour(5))
    on_four = {
        "tour-7": tour(7, TENSOR, zero_file(root, "zero3")),
        "tour-9": tour(9, "--parallel.tensor 4"),
        "tour-10": tour(None, TENSOR),
    }
    results |= on_ranks(4, root, jobs(ON_FOUR) | on_four)
    for name, ranks in results.items():
        assert [rank.code for rank in ranks] == [2 if name in unlike else 0] * len(ranks), ranks[
            0
        ].err
    return results


@pytest.mark.parametrize("case", ON_TWO + ON_FOUR, ids=lambda case: named(*case))
def test_a_split_run_gives_the_plain_result(runs, root, case):
    method, folder = case[0], root / named(*case)
    assert "parallel 2" in runs[named(*case)][0].err
    assert_same_curves(folder, root / f"plain-{method}", 2e-2 if method == "bf16" else 1e-4)
    if method != "bf16":
        samples = [
            [line.get("samples") for line in metrics(f)] for f in (folder, root / f"plain-{method}")
        ]
        assert samples[0] == samples[1]
    if method not in ("lora", "bf16"):
        assert_same_weights(folder, root / f"plain-{method}", 2e-4)


def test_a_run_moves_between_degrees_with_its_optimizer_state(runs, root):
    assert "tensor parallel 2" in runs["tour-1"][0].err
    assert "Resuming from" in runs["tour-10"][0].err
    assert_same_curves(root / "tour", root / "unbroken", 1e-4)
    assert_same_weights(root / "tour", root / "unbroken", 1e-4)


def test_ranks_with_other_options_or_other_data_are_refused(runs):
    assert "rank 1 differs from rank 0: --seed is 1, not 0" in runs["unlike options"][0].err
    assert "the data has other content" in runs["unlike data"][0].err


def test_a_run_folder_that_the_ranks_do_not_share_is_refused_at_the_start(runs, root):
    assert "rank 1 does not see the --output_dir" in runs["unshared"][0].err
    assert not list(root.glob("node*"))


def test_the_best_of_a_split_run_is_a_transformers_model(runs, root):
    best = root / "tour/best"
    assert state(best)["layout"]["tensor"] == 2
    loss, _ = transformers_loss(best, chat_records(3, seed=9))
    assert loss == pytest.approx(metrics(root / "tour")[-1]["eval_loss"], abs=1e-5)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--devices 8 --parallel.tensor 3", "Degrees that do: 1, 2, 4"),
        ("--devices 6 --parallel.sequence 4", "Degrees that do: 1, 2\n"),
        ("--devices 8 --parallel.tensor 4 --parallel.sequence 2", "Degrees that do: 1, 2, 4"),
        ("--devices 2 --parallel.tensor 2 --optim.name muon", "muon needs whole matrices"),
    ],
)
def test_degrees_that_cannot_work_are_refused(flags, message):
    assert message in refused("plan --model.n_heads 8 --model.n_kv_heads 4", flags)


def test_a_degree_needs_its_ranks(tmp_path, chats):
    assert "the number of ranks, 1" in refused(tiny_run(chats, tmp_path, TENSOR))
