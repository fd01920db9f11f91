"""Seeded mixes of features on two real ranks, against the plain path.

A scrambled gradient hardly moves the loss, so each tensor's first moment is compared.
"""

import os
import random
import shutil
from typing import NamedTuple

import faults
import pytest
import torch
from helpers import (
    REWARDS,
    WORDS,
    labelled_records,
    metrics,
    ok,
    on_ranks,
    words,
    write_jsonl,
    zero_file,
)
from peft import LoraConfig, get_peft_model
from references import random_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from data.tokens.tokenizer import load_tokenizer
from model.formats.adapter import PEFT_ROWS
from parallel.splitting import Slice
from runs.checkpoint import Checkpoint
from runs.optimizer_state import read_moments

MIXES, FIRST_SEED = 100, int(os.environ.get("LLAMATRAIN_SWEEP_SEED", 0))
ROLLOUTS = "--grpo.group_size 3 --grpo.max_new_tokens 4 --grpo.updates 2 --grpo.beta 0.1"
# Each method's flags, and the source that gives all of its tensors a gradient from step 1 on.
METHODS = {
    "full": ("", "untied"),
    "tied": ("", "tied"),
    "qwen2": ("", "qwen2"),
    "qwen3": ("", "qwen3"),
    "muon": ("--optim.name muon", "untied"),
    "frozen": ("--freeze.layers 0 --freeze.embeddings", "untied"),
    "released": ("--freeze.all_but_last 1 --freeze.until_step 1", "tied"),
    "lora": ("--lora.rank 4", "adapter"),
    "lora-tokens": ("--lora.rank 4 --data.add_tokens cat dog red", "adapter"),
    "qlora": ("--lora.rank 4 --model.quantize nf4 --data.add_tokens cat dog red", "adapter"),
    "stream": ("--data.stream", "tied"),
    "mixture": ("--data.stream --data.weights 2 1", "untied"),
    "reward": ("--task reward", "reward"),
    "dpo": ("--task dpo", "tied"),
    "kto": ("--task kto", "untied"),
    "distill": ("--task distill --distill.teacher ROOT/qwen3", "tied"),
    "grpo": (f"--task grpo --grpo.reward {REWARDS}:always_a_signal {ROLLOUTS}", "untied"),
}


class Mix(NamedTuple):
    method: str = "full"
    data: str = "uneven"
    batch: int = 3
    micro: int = 1
    zero: str = "zero2"
    compiled: bool = True
    bf16: bool = False
    small_buckets: bool = False
    overlap: bool = False
    recomputed: bool = False
    split: str = ""
    fault: str = ""

    def __str__(self):
        shown = (name if v is True else str(v) for name, v in self._asdict().items() if v)
        return "-".join(shown)


def draw(seed):
    rng = random.Random(seed)
    method = rng.choice(list(METHODS))
    mix = Mix(
        method,
        rng.choice(["uneven", "shared", "late"]),
        # Of 7 records, so an epoch ends on a short step.
        batch=rng.choice([2 if method == "kto" else 1, 3, 4, 6]),
        micro=rng.choice([1, 1, 2, 3]),
        zero=rng.choice(["zero0", "zero1", "zero2", "zero2", "zero3", "zero2_offload"]),
        compiled=rng.random() < 0.6,
        bf16=rng.random() < 0.4 and method != "grpo",  # Its rounding changes the rollouts.
        small_buckets=rng.random() < 0.6,
        overlap=rng.random() < 0.5,
        recomputed=rng.random() < 0.3,
        split=rng.choice(["", "", "sequence", "" if method == "muon" else "tensor"])
        * (method not in ("distill", "grpo")),
    )
    if method == "qlora":  # The other layouts are refused.
        return mix._replace(zero=mix.zero.replace("3", "1"), split=mix.split.replace("tensor", ""))
    return mix


QUICK = [
    Mix(),  # An idle rank.
    Mix(data="late", batch=1, split="sequence"),  # A rank with no scored token.
    Mix(data="shared", batch=6, micro=2, small_buckets=True, overlap=True),
    Mix("dpo", "shared", zero="zero3", compiled=False, bf16=True, small_buckets=True),
    Mix("qlora", compiled=False),
    Mix("lora-tokens", compiled=False, split="tensor"),
]
LONG = [
    Mix(fault="no_compiler"),
    Mix("frozen", fault="recompile_limit"),
    *map(draw, range(FIRST_SEED, FIRST_SEED + MIXES)),
]


def records(kind, pairs):
    rng = random.Random(kind)

    def turn(role, least, most):
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(least, most)))}

    system = [{"role": "system", "content": " ".join(WORDS)}] * (kind == "shared")
    for _ in range(7):
        # A late reply lies wholly in the second half of its chat.
        prompt = [*system, turn("user", *((20, 25) if kind == "late" else (1, 5)))]
        chosen, rejected = ([turn("assistant", 1, 6)] for _ in range(2))
        pair = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        yield pair if pairs else {"messages": prompt + chosen}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    shape = {"intermediate_size": 50, "initializer_range": 0.08}
    models = {
        "untied": random_model(**shape),
        "tied": random_model(tie_word_embeddings=True, **shape),
        "qwen2": random_model("qwen2", **shape),
        "qwen3": random_model("qwen3", head_dim=8, **shape),
    }
    for name, model in models.items():
        model.save_pretrained(root / name)
    reward = AutoModelForSequenceClassification.from_pretrained(root / "untied", num_labels=1)
    reward.save_pretrained(root / "reward")
    lora = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    adapter = get_peft_model(models["untied"], lora)
    adapter.peft_config["default"].base_model_name_or_path = str(root / "untied")
    adapter.save_pretrained(root / "adapter", save_embedding_layers=False)
    for name in (*models, "reward"):
        load_tokenizer("bytes").save_pretrained(root / name)
    return root


def command(root, mix, name):
    flags, source = METHODS[mix.method]
    rows = records(mix.data, pairs=mix.method in ("reward", "dpo", "kto"))
    rows = labelled_records(rows) if mix.method == "kto" else rows
    data = write_jsonl(root / f"{name}.jsonl", rows)
    return words(
        "train --train.max_steps 3 --train.log_every 1 --data.eval_fraction 0 --optim.lr 1e-5",
        *(
            flags.replace("ROOT", str(root)),
            "--model.source",
            root / source,
            "--data.train",
            *[data] * (1 + ("weights" in flags)),
        ),
        *("--train.batch_size", mix.batch, "--output_dir", root / name),
    )


def launch(root, mixes):
    jobs = {}
    for mix in mixes:
        buckets = {"reduce_bucket_size": 1000} if mix.small_buckets else {}
        flags = words(
            zero_file(root, mix.zero, **buckets | ({"overlap_comm": True} if mix.overlap else {})),
            f"--train.micro_batch_size {mix.micro} --train.compile {mix.compiled}",
            f"--model.activation_checkpointing {mix.recomputed}",
            f"--train.precision {'bf16' if mix.bf16 else 'fp32'}",
            f"--parallel.{mix.split} 2" * bool(mix.split),
        )
        fault = ["as_if_large", *([mix.fault, 1] if mix.fault else [])]
        jobs[str(mix)] = command(root, mix, str(mix)) + flags, fault
    return on_ranks(2, root, jobs)


def first_moments(run):
    checkpoint = Checkpoint.open(run / "latest")
    files = checkpoint.path.glob("*model*.safetensors")
    saved = {key: tensor for file in files for key, tensor in load_file(file).items()}
    shapes = {}
    for key, tensor in saved.items():
        name = key.removeprefix("base_model.model.").replace(PEFT_ROWS, "token_rows")
        shapes[name.replace(".weight", ".default.weight") if "lora_" in name else name] = (
            tensor.shape
        )
    return {
        name: state.get("exp_avg", state.get("momentum"))
        for name, state in read_moments(checkpoint, shapes, Slice())
    }


def errors(run, reference):
    ours, theirs = first_moments(run), first_moments(reference)
    assert ours.keys() == theirs.keys()
    return {name: float(torch.dist(ours[name], m) / m.norm()) for name, m in theirs.items()}


def plain_run(root, mix, precision):
    shutil.rmtree(root / precision, ignore_errors=True)
    with faults.small_windows():  # As on the ranks, since a stream's order depends on them.
        ok(command(root, mix, precision), "--train.precision", precision)
    return root / precision


@pytest.fixture(scope="module")
def results(root):
    """Mixes are launched some at a time, as the tests ask for them."""
    found = {}

    def of(mix):
        if str(mix) not in found:
            found.update(launch(root, QUICK if mix in QUICK else LONG[LONG.index(mix) :][:17]))
        return found[str(mix)]

    return of


@pytest.mark.parametrize(
    "mix", [*QUICK, *(pytest.param(mix, marks=pytest.mark.long) for mix in LONG)], ids=str
)
def test_every_tensor_gets_the_plain_gradient(root, results, mix):
    first, second = results(mix)
    assert (first.code, second.code) == (0, 0), first.err + second.err
    assert ("compiling failed" in first.err) == (mix.fault == "no_compiler")
    run, plain = root / str(mix), plain_run(root, mix, "fp32")
    # In bf16, a layout may err three times as much as the plain path does.
    tolerance = 3 * max(errors(plain_run(root, mix, "bf16"), plain).values()) if mix.bf16 else 1e-4
    assert {name: e for name, e in errors(run, plain).items() if not e < tolerance} == {}
    # Clipping would hide a wrong factor on all of them.
    norms = [[line["grad_norm"] for line in metrics(folder)[1:]] for folder in (run, plain)]
    assert norms[0] == pytest.approx(norms[1], rel=tolerance)
