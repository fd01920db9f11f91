"""Made-up data, and ways to run the program as a user does."""

import csv
import io
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
import zipfile
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib.util import find_spec
from itertools import cycle, pairwise
from pathlib import Path
from typing import NamedTuple

import pyarrow
import pytest
import torch
from safetensors.torch import load_file

import cli

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests/cases"  # Model-written.
REWARDS = ROOT / "tests/rewards.py"
STOCK = Path(find_spec("trl").origin).parent / "chat_templates"
WORDS = "red green blue cat dog owl runs sleeps sings under over near hill lake barn".split()  # noqa: SIM905
# Widths that 3 ranks do not divide, and grouped queries.
TINY = "--model.dim 32 --model.n_layers 2 --model.n_heads 4 --model.n_kv_heads 2 --model.ffn_dim 50"
CURVES = ("lr", "train_loss", "grad_norm", "eval_loss", "sample_loss", "tokens", "epoch")
METHODS = {
    "muon": "--optim.name muon --optim.grad_clip 0.5",
    "frozen": "--freeze.layers [0] --freeze.norms --model.activation_checkpointing",
    "released": "--freeze.all_but_last 1 --freeze.until_step 3 --optim.name muon",
    "lora": "--lora.rank 3 --data.add_tokens cat --model.activation_checkpointing",
    "reward": "--task reward",
    "dpo": "--task dpo --optim.lr 3e-4",
    "kto": "--task kto --optim.lr 3e-4 --kto.undesirable_weight 1.5",
}
# The last step of an epoch has one example, so a rank is left with none.
SHORT = "--train.max_steps 8 --train.eval_every 4 --train.micro_batch_size 2 --data.max_examples 21"


class Result(NamedTuple):
    code: int
    out: str
    err: str


def words(*parts):
    """A command line: strings are split at spaces; paths, numbers and a list's items are not."""
    pieces = (p.split() if isinstance(p, str) else p if isinstance(p, list) else [p] for p in parts)
    return [str(word) for piece in pieces for word in piece]


def call(*parts):
    out, err, code = io.StringIO(), io.StringIO(), 0
    with redirect_stdout(out), redirect_stderr(err):
        try:
            cli.main(words(*parts))
        except SystemExit as end:
            code = end.code
    return Result(code, out.getvalue(), err.getvalue())


def ok(*parts):
    result = call(*parts)
    assert result.code == 0, result.err
    return result


def refused(*parts):
    result = call(*parts)
    assert result.code == 2, result.err
    return result.err


def inspect(path, *parts):
    return [json.loads(x) for x in ok("inspect --json --data.train", path, *parts).out.splitlines()]


def evaluate(source, *parts):
    return json.loads(ok("evaluate --json --model.source", source, *parts).out)


def plan(*parts):
    return json.loads(ok("plan --json", *parts).out)


def tiny_run(data, folder, *parts):
    """Twenty steps that cross several epochs, each of which ends on a short step."""
    return words(
        "train",
        TINY,
        "--train.max_steps 20 --train.batch_size 6 --train.log_every 1 --train.eval_every 5",
        "--train.precision fp32 --optim.lr 3e-3 --optim.schedule cosine --data.eval_fraction 0.11",
        *("--data.train", data, "--output_dir", folder, *parts),
    )


def chat_records(count, seed=0):
    rng = random.Random(seed)

    def sentence(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    def turns():
        for _ in range(rng.randint(1, 2)):
            yield {"role": "user", "content": sentence(5)}
            yield {"role": "assistant", "content": sentence(9)}

    return [{"messages": list(turns())} for _ in range(count)]


def pair_records(count, seed=0):
    """The preferred reply is the one that ends in "yes"."""
    rng = random.Random(seed)

    def turn(role, ending):
        return [
            {"role": role, "content": " ".join([*rng.choices(WORDS, k=rng.randint(1, 3)), ending])}
        ]

    return [
        {
            "prompt": turn("user", "?"),
            "chosen": turn("assistant", "yes"),
            "rejected": turn("assistant", "not"),
        }
        for _ in range(count)
    ]


def labelled_records(pairs):
    """One side of each pair, in turn."""
    return [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair, side in zip(pairs, cycle(["chosen", "rejected"]))
    ]


def data_for(flags, folder, chats):
    """The records that a method's --task reads."""
    if "--task kto" in flags:
        return write_jsonl(folder / "labelled.jsonl", labelled_records(pair_records(21)))
    return write_jsonl(folder / "pairs.jsonl", pair_records(21)) if "--task" in flags else chats


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def documents(name, count):
    """Texts that start with their name and number."""
    rng = random.Random(name)
    return [
        f"{name}-{n} é " + " ".join(rng.choices(WORDS, k=rng.randint(1, 6))) for n in range(count)
    ]


def write_shards(folder, count, shards, suffix=".jsonl.zst"):
    """Documents named after the folder, in shards of uneven size."""
    folder.mkdir(parents=True, exist_ok=True)
    texts = documents(folder.name, count)
    ends = [round(count * (number / shards) ** 1.3) for number in range(shards + 1)]
    for number, (start, end) in enumerate(pairwise(ends)):
        lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts[start:end])
        with pyarrow.output_stream(folder / f"{number:02}{suffix}") as file:
            file.write("".join(lines).encode())
    return folder


def write_table(path, records, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]), delimiter=delimiter)
        writer.writeheader()
        for record in records:
            writer.writerow(
                {k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()}
            )
    return path


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


Q, A = turn("user", "Q?"), turn("assistant", "A.")
WEATHER = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}


def contents(folder):
    """Everything below a folder: each file's bytes, each link's target, and the folders."""
    return {
        path: path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def targets(path, *parts):
    return [row["targets"] for row in inspect(path, *parts)]


def template(name):
    return ["--data.chat_template", str(STOCK / f"{name}.jinja")]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def state(checkpoint):
    return json.loads((checkpoint / "state.json").read_text())


def saved_steps(folder):
    return sorted(state(path)["step"] for path in folder.glob("step-*"))


def weights(checkpoint):
    files = [*checkpoint.glob("*model*.safetensors")] or [checkpoint / "model.safetensors"]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_same_curves(folder, reference, tolerance=0.0, keys=CURVES):
    ours, theirs = metrics(folder), metrics(reference)
    assert [line["step"] for line in ours] == [line["step"] for line in theirs]
    for a, b in zip(ours, theirs, strict=True):
        expected = {key: b[key] for key in keys if key in b}
        found = {key: a[key] for key in keys if key in a}
        assert found == pytest.approx(expected, abs=tolerance), f"step {a['step']}"


def assert_same_weights(folder, reference, tolerance=0.0):
    ours, theirs = weights(folder / "latest"), weights(reference / "latest")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(kind, ranks):
    """The words that go before a script."""
    if kind == "python":
        return [sys.executable]
    port = f"--master_addr 127.0.0.1 --master_port {free_port()}"
    if kind == "torchrun":
        return words([sys.executable], "-m torch.distributed.run --nproc_per_node", ranks, port)
    return words([sys.executable], "-m deepspeed.launcher.runner --num_gpus", ranks, port)


@contextmanager
def started(command, log, **options):
    """A process in a group of its own, which does not outlive the test."""
    with open(log, "a") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, start_new_session=True, **{"cwd": ROOT} | options
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # torchrun's ranks are in other groups; it passes this on.
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def on_ranks(ranks, folder, jobs):
    """Run commands one after another on real ranks, in one launch, since a launch is slow.

    `jobs` maps a name to a command, or to a command and a fault from `faults.py`.
    Returns, by name, each rank's result. RANK in a word stands for the rank's number.
    """
    listed = {n: list(job) if isinstance(job, tuple) else [job, None] for n, job in jobs.items()}
    plan = folder / f"jobs-{time.monotonic_ns()}.json"
    plan.write_text(json.dumps(listed))
    command = [*launcher("torchrun", ranks), str(ROOT / "tests/rank_main.py"), str(plan)]
    with started(command, plan.with_suffix(".log")) as process:
        assert process.wait(500) == 0, plan.with_suffix(".log").read_text()[-5000:]
    each = [json.loads(plan.with_suffix(f".{rank}").read_text()) for rank in range(ranks)]
    return {name: [Result(*results[name]) for results in each] for name in jobs}


def zero_file(folder, name, **zero):
    """A bundled DeepSpeed file, but one that partitions even a tiny model's parameters."""
    config = json.loads((ROOT / "ds_configs" / f"{name}.json").read_text())
    if config["zero_optimization"]["stage"] == 3:
        zero = {"stage3_param_persistence_threshold": 0, "sub_group_size": 2000} | zero
    config["zero_optimization"] |= zero
    path = folder / f"{name}{'-'.join(['', *zero])}.json"
    path.write_text(json.dumps(config))
    return ["--deepspeed_config", str(path)]


def succeeds(*command, **options):
    result = subprocess.run(words(*command), capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def installed(folder):
    """A new environment in `folder`, with the project's wheel."""
    source, home = folder / "source", folder / "env"
    skipped = shutil.ignore_patterns(".*", "checkpoints", "build", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=skipped)
    succeeds([sys.executable], "-m build --wheel --no-isolation --outdir", folder, source)
    (wheel,) = folder.glob("*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"llamatrain"}

    # The new environment borrows this one's libraries, which are gigabytes.
    venv.create(home)
    python = home / "bin/python"
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    succeeds([sys.executable], "-m pip --python", python, "install --no-deps --no-index", wheel)
    return home
