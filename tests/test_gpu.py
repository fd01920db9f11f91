"""The CUDA path against the fp32 CPU path. Run with `make test-gpu`; it needs no network.

In a rehearsal the CPU stands in for the GPU, so that these tests are known to run.
"""

import os

import pytest
import torch
from helpers import (
    METHODS,
    SHORT,
    assert_same_curves,
    chat_records,
    data_for,
    launcher,
    metrics,
    ok,
    on_ranks,
    started,
    state,
    tiny_run,
    write_jsonl,
    zero_file,
)
from models import batch_of, documents, logits, ours, related_documents
from references import random_model, transformers_loss, write_unpacked

from model.generation.decoding import TokenSource
from model.generation.sampling import Sampling
from parallel.ranks import alone
from trainer.planning.hardware import Machine

REHEARSAL = os.environ.get("LLAMATRAIN_GPU_TESTS") == "rehearsal"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="no GPU"),
]
CUDA = torch.device("cpu" if REHEARSAL else "cuda")
OVER_NCCL = 2 if torch.cuda.device_count() > 1 else 1
# Two ranks on one card talk over gloo.
LAUNCHES = [*((precision, OVER_NCCL) for precision in ("fp32", "bf16", "fp16")), ("bf16", 2)]
CONFIGS = ["zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"]
TOLERANCE = {"fp32": 1e-4, "bf16": 5e-2, "fp16": 1e-2}
SAMPLES = "--train.sample_tokens 3 --train.sample_prompt a bcd"
LOSSES = ("train_loss", "eval_loss", "grad_norm")


@pytest.fixture(scope="module")
def root(tmp_path_factory, chats):
    """With a run on the CPU in `cpu`."""
    root = tmp_path_factory.mktemp("gpu")
    command = [*launcher("python", 1), "cli.py", *tiny_run(chats, root / "cpu")]
    with started(command, root / "cpu.log", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as job:
        assert job.wait(200) == 0, (root / "cpu.log").read_text()
    return root


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(launch, marks=pytest.mark.xdist_group(str(number)), id=str(launch))
        for number, launch in enumerate(dict.fromkeys(LAUNCHES))
    ],
)
def zero_runs(request, tmp_path_factory, chats):
    """The precision, the folder of the runs in it, and their results."""
    (precision, ranks), folder, jobs = request.param, tmp_path_factory.mktemp("zero"), {}
    flags = ["--train.precision", precision, "--train.micro_batch_size", "2", *SAMPLES.split()]
    for config in CONFIGS:
        command = tiny_run(chats, folder / config, zero_file(folder, config), flags)
        jobs |= {f"{config}-stop": [*command, "--train.stop_at_step", "7"], config: command}
    for stop, config in enumerate(CONFIGS, 1):
        stopping = [*zero_file(folder, config), "--train.stop_at_step", 3 * stop]
        jobs[f"tour-{config}"] = tiny_run(chats, folder / "tour", stopping, flags)
    jobs = {name: (command, ["as_if_large", "fp16_overflow"]) for name, command in jobs.items()}
    jobs["inf"] = tiny_run(chats, folder / "inf", "--deepspeed", flags), ["fp16_overflow", 0, [3]]
    return precision, folder, on_ranks(ranks, folder, jobs)


@pytest.fixture(scope="module")
def method_runs(root, chats):
    jobs = {}
    for method, flags in METHODS.items():
        data, source = data_for(flags, root, chats), ["--model.source", root / "cpu"]
        ok(tiny_run(data, root / method, SHORT, flags, source))
        for name in ("plain", "zero2", "zero3"):
            layout = [] if name == "plain" else zero_file(root, name)
            command = tiny_run(
                data,
                root / f"{method}-{name}",
                SHORT,
                flags,
                source,
                layout,
                "--train.precision bf16",
            )
            if layout:
                jobs[f"{method}-{name}"] = command
            else:
                ok(command)
    on_ranks(OVER_NCCL, root, jobs)
    return root


@pytest.mark.parametrize(
    "dtype, tolerance", [(None, 1e-4), (torch.bfloat16, 5e-2), (torch.float16, 1e-2)]
)
@pytest.mark.parametrize("lengths", [(300, 7, 1, 40), (64, 64), (256, 256), "related"])
def test_logits_loss_and_gradients_match_the_cpu(tmp_path, dtype, tolerance, lengths):
    random_model(hidden_size=128, initializer_range=0.05).save_pretrained(tmp_path)
    docs = related_documents() if lengths == "related" else documents(*lengths)
    cpu, gpu = ours(tmp_path), ours(tmp_path, CUDA, recompute=True)
    with torch.autocast(CUDA.type, dtype, enabled=bool(dtype)):
        found = logits(gpu, docs).float().cpu()
    torch.testing.assert_close(found, logits(cpu, docs), rtol=0, atol=tolerance)

    gpu.autocast_dtype = dtype
    loss, expected = gpu(batch_of(docs, CUDA), "loss"), cpu(batch_of(docs), "loss")
    loss.backward()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    for mine, theirs in zip(gpu.parameters(), cpu.parameters(), strict=True):
        assert (mine.grad.cpu() - theirs.grad).norm() < tolerance * theirs.grad.norm()


def test_a_document_is_blind_to_the_one_before(tmp_path):
    random_model(hidden_size=128).save_pretrained(tmp_path)
    model, (first, second) = ours(tmp_path, CUDA).bfloat16(), documents(50, 70)
    assert torch.equal(
        logits(model, [first, second])[50:], logits(model, [first[::-1], second])[50:]
    )


def test_forward_and_backward_never_wait_for_the_device(tmp_path):
    random_model(hidden_size=128).save_pretrained(tmp_path)
    model, docs = ours(tmp_path, CUDA), documents(50, 70)
    model.autocast_dtype = torch.bfloat16
    expected = model(batch_of(docs, CUDA), "loss")
    on_waiting = str if REHEARSAL else torch.cuda.set_sync_debug_mode
    on_waiting("error")
    try:
        loss = model(batch_of(docs, CUDA), "loss")
        loss.backward()
    finally:
        on_waiting("default")
    assert loss.item() == pytest.approx(expected.item())


@pytest.mark.parametrize("precision", TOLERANCE)
def test_a_resumed_plain_run_follows_the_cpu(root, chats, precision):
    command = tiny_run(
        chats, root / precision, SAMPLES, "--train.micro_batch_size 4 --train.precision", precision
    )
    ok(command, "--train.stop_at_step 7")
    assert CUDA.type in ok(command).err
    assert_same_curves(root / precision, root / "cpu", TOLERANCE[precision], LOSSES)


@pytest.mark.xdist_group("compiled")
@pytest.mark.parametrize("layout", ["", "--deepspeed --model.activation_checkpointing"])
def test_a_compiled_run_follows_the_cpu(root, chats, tmp_path, layout):
    result = ok(tiny_run(chats, tmp_path, "--train.compile --train.precision bf16", layout))
    assert "compiled" in result.err and "compiling failed" not in result.err
    assert_same_curves(tmp_path, root / "cpu", TOLERANCE["bf16"], LOSSES)


def test_a_gpu_without_the_flash_kernel_trains_in_fp16(root, chats, tmp_path, monkeypatch):
    monkeypatch.setattr("model.attention._has_flash_kernel", lambda q: False)
    ok(tiny_run(chats, tmp_path, "--train.precision fp16"))
    assert_same_curves(tmp_path, root / "cpu", TOLERANCE["fp16"], LOSSES)


@pytest.mark.parametrize("config", CONFIGS)
def test_a_resumed_zero_run_follows_the_cpu(zero_runs, root, config):
    precision, folder, results = zero_runs
    assert results[config][0].code == 0, results[config][0].err
    assert_same_curves(folder / config, root / "cpu", TOLERANCE[precision], LOSSES)


def test_a_run_moves_through_every_stage(zero_runs, root, chats):
    precision, folder, _ = zero_runs
    assert "step-000018" in ok(tiny_run(chats, folder / "tour")).err
    assert_same_curves(folder / "tour", root / "cpu", TOLERANCE[precision], LOSSES)


def test_an_infinite_gradient_is_skipped(zero_runs):
    lines = metrics(zero_runs[1] / "inf")
    assert [line["step"] for line in lines if "skipped_steps" in line] == [3]
    assert lines[-1]["eval_loss"] < lines[0]["eval_loss"] - 1


def test_auto_is_bf16_and_the_model_is_usable(tmp_path, chats):
    records = chat_records(5, seed=3)
    held_out = write_jsonl(tmp_path / "eval.jsonl", records)
    result = ok(tiny_run(chats, tmp_path / "run", "--train.precision auto --data.eval", held_out))
    assert ("bf16)" in result.err) == Machine.of(alone()).fast_bf16
    assert REHEARSAL or ("bf16)" in result.err) == (torch.cuda.get_device_capability() >= (8, 0))
    loss, _ = transformers_loss(tmp_path / "run/best", records)
    assert loss == pytest.approx(state(tmp_path / "run/best")["eval_loss"], abs=1e-2)


def test_batched_generation_gives_the_cpus_tokens(tmp_path):
    random_model(hidden_size=128).save_pretrained(tmp_path)
    found = [
        list(
            TokenSource(ours(tmp_path, device), 2, device, [], 258)(
                documents(5, 1, 17), [0] * 3, Sampling(12)
            )
        )
        for device in (CUDA, torch.device("cpu"))
    ]
    assert found[0] == found[1]


def test_a_split_and_compiled_run_follows_the_cpu(root, chats, tmp_path):
    flags = "--train.precision bf16 --train.compile", zero_file(root, "zero3"), SAMPLES
    kinds = "tensor", "sequence"
    jobs = {k: tiny_run(chats, tmp_path / k, f"--parallel.{k} 2", *flags) for k in kinds}
    for kind, (first, _) in on_ranks(2, tmp_path, jobs).items():
        assert first.code == 0 and "compiling failed" not in first.err, first.err
        assert_same_curves(tmp_path / kind, root / "cpu", TOLERANCE["bf16"], LOSSES)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_qlora_follows_the_cpu_on_its_unpacked_base(root, chats, tmp_path, precision):
    source, flags = root / "cpu", "--lora.rank 4 --train.max_steps 4 --model.source"
    write_unpacked(source / "best", tmp_path / "base")
    ok(tiny_run(chats, tmp_path / "unpacked", flags, tmp_path / "base"))
    ok(
        tiny_run(
            chats,
            tmp_path / "run",
            flags,
            source,
            "--model.quantize nf4 --train.precision",
            precision,
        )
    )
    assert_same_curves(tmp_path / "run", tmp_path / "unpacked", TOLERANCE[precision], LOSSES)


@pytest.mark.xdist_group("methods")
@pytest.mark.parametrize("method", METHODS)
def test_a_method_in_bf16_follows_fp32_on_both_paths(method_runs, method):
    for name in ("plain", "zero2", "zero3"):
        assert_same_curves(method_runs / f"{method}-{name}", method_runs / method, 5e-2, LOSSES[:2])
