"""plan, the defaults that follow from it, the count of arithmetic, and compiling."""

import sys

import pytest
import torch
from helpers import assert_same_curves, metrics, ok, plan, refused, state, tiny_run, words
from models import batch_of, documents, ours
from references import random_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.measure import measure
from trainer.planning.speed import Arithmetic
from trainer.sft import SFTrainer


def test_steps_and_tokens_are_those_of_the_run(tmp_path, chats):
    command = tiny_run(chats, tmp_path / "run", "--train.max_steps 14")
    found = plan(command[1:])
    assert not (tmp_path / "run").exists()
    ok(command)
    last, model = (
        metrics(tmp_path / "run")[-1],
        AutoModelForCausalLM.from_pretrained(tmp_path / "run/best"),
    )
    assert (found["steps"], found["tokens"]) == (last["step"], last["tokens"])
    assert found["parameters"] == model.num_parameters()


def test_a_config_alone_is_planned_with_zeros_known_sizes(tmp_path):
    LlamaConfig().save_pretrained(tmp_path)  # LLaMA 7B, with no weights.
    flags = "--memory_gb 80 --data.seq_len 2048 --model.source", tmp_path
    found = plan("--devices 8 --deepspeed_config zero2", *flags)
    assert found["parameters"] == 6_738_415_616
    assert found["bytes"]["weights"] == 2 * found["parameters"]
    assert found["bytes"]["optimizer"] == 12 * found["parameters"] / 8
    assert not plan(*flags)["fits"]
    cheapest = plan(*flags)["cheapest"]
    assert "offload" in cheapest["flags"] and cheapest["offloaded_bytes"] > 12 * found["parameters"]
    assert plan("--lora.rank 16", *flags)["fits"]


@pytest.mark.parametrize(
    "flags", ["", "--optim.name muon", "--lora.rank 4", "--freeze.all_but_last 1"]
)
def test_the_planned_bytes_are_those_of_a_real_steps_tensors(tmp_path, monkeypatch, flags):
    random_model(hidden_size=64, num_hidden_layers=8).save_pretrained(tmp_path / "source")
    (tmp_path / "a.txt").write_text("".join(map(str, range(600)))[:1023])
    command = words(
        "--data.tokenizer bytes --data.seq_len 256 --data.eval_fraction 0 --train.max_steps 1",
        *("--train.micro_batch_size 1 --train.precision fp32 --train.save none", flags),
        *("--model.source", tmp_path / "source", "--data.train", tmp_path / "a.txt"),
    )
    real, kept, backward, update = {}, {}, SFTrainer.backward, SFTrainer.update

    def keep(tensor):
        if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def measured_backward(trainer, loss, last):
        real.setdefault("activations", sum(kept.values()))
        backward(trainer, loss, last)

    def measured_update(trainer):
        parameters = list(trainer.model.parameters())
        real["weights"] = sum(p.nbytes for p in parameters)
        real["gradients"] = sum(p.grad.nbytes for p in parameters if p.grad is not None)
        norm, states = update(trainer), trainer.optimizer.state.values()
        real["optimizer"] = sum(v.nbytes for state in states for v in state.values() if v.ndim)
        return norm

    monkeypatch.setattr(SFTrainer, "backward", measured_backward)
    monkeypatch.setattr(SFTrainer, "update", measured_update)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        ok("train", command, "--output_dir", tmp_path / "run")
    planned = plan(command)["bytes"]
    assert (planned["weights"], planned["gradients"]) == (real["weights"], real["gradients"])
    # Muon is allowed scratch space, and the backward pass half a block more than is kept for it.
    assert 1 <= planned["optimizer"] / real["optimizer"] <= (4 if "muon" in flags else 1)
    assert (
        0.95 <= planned["activations"] / real["activations"] <= (1.6 if "freeze" in flags else 1.2)
    )


@pytest.mark.long
def test_a_run_stays_within_the_peak_that_plan_promises_for_its_advice(tmp_path):
    (tmp_path / "a.txt").write_text("".join(map(str, range(3000)))[:8191])
    command = words(
        "--model.dim 768 --model.n_layers 12 --data.seq_len 512 --train.batch_size 2",
        *("--train.max_steps 2 --data.eval_fraction 0 --data.train", tmp_path / "a.txt"),
    )
    advice = plan(command, "--hardware cpu --memory_gb 2.3")["cheapest"]
    assert "--optim.offload true" in advice["flags"]
    run = words(
        [sys.executable], "train.py", command, advice["flags"], "--output_dir", tmp_path / "r"
    )
    assert measure(run).resident == pytest.approx(advice["peak_bytes"], rel=0.15)


def test_less_memory_gives_smaller_passes_and_then_recomputation():
    flags = "--model.dim 1024 --model.n_layers 24 --data.seq_len 4096 --memory_gb"
    large, small, least = (plan(flags, size) for size in (80, 24, 10))
    assert large["micro_batch_size"] > small["micro_batch_size"]
    assert [p["activation_checkpointing"] for p in (large, small, least)] == [False, False, True]
    assert large["fits"] and small["fits"] and least["fits"]
    assert "--memory_gb" in refused("plan --hardware gpu")


def test_training_fits_itself_into_little_memory(tmp_path, chats, monkeypatch):
    monkeypatch.setattr("trainer.planning.hardware.device_memory", lambda *_: 10**8)
    log = ok(tiny_run(chats, tmp_path, "--train.max_steps 1")).err
    assert "micro-batch 1, activation checkpointing" in log and "the run needs about" in log


@pytest.mark.parametrize("frozen", [(), ("embed", "layers.0.", "lm_head")])
def test_the_arithmetic_is_what_torch_counts(tmp_path, frozen):
    random_model(num_hidden_layers=3).save_pretrained(tmp_path)
    model, batch = ours(tmp_path), batch_of(documents(200))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    with FlopCounterMode(display=False) as counter:
        model(batch, "loss").backward()
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    counted += 2 * 199 * 258 * 32 * (not frozen)  # It misses the head's addmm_.
    ours_ = Arithmetic(model, {n for n, p in model.named_parameters() if p.requires_grad})
    assert 200 * ours_.per_token + 199 * ours_.per_scored == pytest.approx(counted, rel=0.01)


def test_a_compiled_run_gives_the_same_result_with_no_graph_for_each_length(tmp_path, chats):
    flags = "--train.max_steps 8 --train.micro_batch_size 2"
    ok(tiny_run(chats, tmp_path / "eager", flags))
    log = ok(tiny_run(chats, tmp_path / "compiled", flags, "--train.compile")).err
    assert "compiling failed" not in log
    assert 0 < torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 4
    assert_same_curves(tmp_path / "compiled", tmp_path / "eager", 1e-4)


def test_a_run_goes_on_with_no_compiler(tmp_path, chats):
    torch.compiler.reset()
    command = tiny_run(chats, tmp_path, "--train.max_steps 2 --train.compile --model.dim 24")
    from torch._inductor import config

    with config.patch({"cpp.cxx": (str(tmp_path / "no-compiler"),), "force_disable_caches": True}):
        assert ok(command).err.count("warning: compiling failed") == 1
    assert metrics(tmp_path)[-1]["step"] == 2


def test_fine_tuning_on_little_data_takes_more_and_gentler_steps(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "base", "--train.max_steps 1"))

    def settings(name, *flags):
        command = (
            "train --train.stop_at_step 1 --model.source",
            tmp_path / "base",
            "--data.train",
            chats,
        )
        said = ok(*command, "--output_dir", tmp_path / name, *flags).err
        found = state(tmp_path / name / "latest")
        return (
            found["steps"],
            found["settings"]["optim.lr"],
            found["settings"]["train.eval_every"],
            said,
        )

    assert settings("a")[:3] == (24, 7.3e-5, 4)  # 43 records: 6 steps an epoch.
    assert settings("a", "--train.stop_at_step 2")[:3] == (24, 7.3e-5, 4)
    *chosen, said = settings("b", "--optim.lr 1e-4")
    assert chosen == [6, 1e-4, 1] and "ends at step 6" in said and "only 2 records" in said
    assert settings("c", "--train.epochs 20 --train.early_stopping 5")[2] == 10
