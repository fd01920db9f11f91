"""QLoRA against transformers with bitsandbytes and peft, and what frozen weights cost."""

import json
import shutil

import pytest
import torch
from helpers import (
    REWARDS,
    assert_same_curves,
    assert_same_weights,
    chat_records,
    data_for,
    evaluate,
    metrics,
    ok,
    on_ranks,
    plan,
    refused,
    weights,
    words,
)
from peft import PeftModel
from references import random_model, summed_loss, transformers_loss, write_unpacked
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, LlamaConfig

from data.tokens.chat_template import BUILTIN
from data.tokens.tokenizer import load_tokenizer
from model.kernels import products
from model.kernels.four_bit import Packed, bitsandbytes
from trainer.sft import SFTrainer

RECORDS, NF4 = chat_records(45), "--model.quantize nf4"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("source"), load_tokenizer("bytes")
    tokenizer.chat_template = BUILTIN.read_text()
    model = random_model(attention_bias=True, hidden_size=64, intermediate_size=128).bfloat16()
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return folder


def tuning(source, data, folder, *flags):
    return words(
        "train --lora.rank 4 --train.max_steps 4 --train.log_every 1 --optim.lr 3e-3",
        *("--train.precision fp32 --model.source", source, "--data.train", data),
        *("--data.eval", data, "--output_dir", folder, *flags),
    )


def in_four_bits(folder, kind="nf4", **more):
    how = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, **more)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=how, device_map="cpu"
    )


def loss_of(model, folder):
    """In eval mode, some CPUs get a kernel in bf16."""
    return summed_loss(model.train(), AutoTokenizer.from_pretrained(folder), RECORDS)


@pytest.mark.parametrize("shape", [(96, 64), (7, 50), (1100, 33)])
def test_a_packed_matrix_multiplies_as_bitsandbytes_unpacks_it(monkeypatch, shape):
    monkeypatch.setitem(products.SLICE_VALUES, "cpu", 1)
    monkeypatch.setattr("model.kernels.four_bit.AT_ONCE", 256)
    torch.manual_seed(0)
    functional, matrix = bitsandbytes().functional, torch.randn(shape)
    flat = torch.nn.functional.pad(matrix.flatten(), (0, -matrix.numel() % 64)).view(-1, 64)
    expected = functional.dequantize_4bit(*functional.quantize_4bit(flat, quant_type="nf4"))
    expected = expected.flatten()[: matrix.numel()].view(shape)
    x = torch.randn(5, shape[1], requires_grad=True)
    outputs = products.linear(x, Packed.of(matrix, x.device), None), x @ expected.T
    torch.testing.assert_close(*outputs)
    gradients = (torch.autograd.grad(out.square().sum(), x) for out in outputs)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-2)


def test_losses_gradients_and_the_export_are_those_of_peft_on_a_4_bit_base(tmp_path, source, chats):
    run = tmp_path / "run"
    command = tuning(source, chats, run, NF4, "--train.batch_size 45 --train.eval_every 1")
    ok(command, "--train.stop_at_step 3")
    third = shutil.copytree(run / "latest", tmp_path / "third")
    ok(command)
    reference = PeftModel.from_pretrained(in_four_bits(source), third, is_trainable=True)
    total, count = loss_of(reference, third)
    (total / count).backward()
    norm = torch.nn.utils.get_total_norm(p.grad for p in reference.parameters() if p.requires_grad)
    *_, before, last = metrics(run)
    assert before["eval_loss"] == pytest.approx(total.item() / count, abs=1e-5)
    assert last["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)

    logged = pytest.approx(last["eval_loss"], abs=1e-5)
    ok("export --model.source", run, "--to", tmp_path / "out")
    assert transformers_loss(tmp_path / "out", RECORDS)[0] == logged
    for flags in ("", NF4):  # Unpacked and merged, or as in training.
        assert evaluate(run, "--data.eval", chats, flags)["loss"] == logged
    other = evaluate(run, "--data.eval", chats, "--model.quantize none")["loss"]
    total, count = loss_of(PeftModel.from_pretrained(plain(source), run / "latest"), third)
    assert other == pytest.approx(total.item() / count, abs=1e-5) and other != logged
    asking = "generate --prompt cat --temperature 0 --max_new_tokens 9 --model.source"
    assert ok(asking, run, NF4).out == ok(asking, tmp_path / "out").out


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"kind": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
        {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "down_proj"]},
    ],
    ids=["nf4", "fp4", "nested"],
)
def test_a_model_that_was_published_in_4_bits_loads_as_it_is(tmp_path, source, chats, how):
    model, published = in_four_bits(source, **how), tmp_path / "published"
    for part in (model, AutoTokenizer.from_pretrained(source)):
        part.save_pretrained(published)
    total, count = loss_of(model, published)
    expected = pytest.approx(total.item() / count, abs=1e-5)
    assert evaluate(published, "--data.eval", chats)["loss"] == expected
    command = tuning(published, chats, tmp_path / "run", "--model.rope_theta 10000")
    assert "4-bit base" in ok(command, "--train.stop_at_step 2").err
    ok(command)
    first, *_, last = metrics(tmp_path / "run")
    assert first["eval_loss"] == expected
    ok("export --model.source", tmp_path / "run/latest", "--to", tmp_path / "out")
    found = transformers_loss(tmp_path / "out", RECORDS)[0]
    assert found == pytest.approx(last["eval_loss"], abs=1e-5)
    assert "needs a --lora.rank" in refused(command, "--lora.rank 0 --output_dir", tmp_path / "b")


TASKS = {
    "reward": "--task reward",
    "dpo": "--task dpo",
    "kto": "--task kto",
    "distill": "--task distill --distill.teacher SOURCE",
    "grpo": f"--task grpo --grpo.reward {REWARDS}:always_a_signal --grpo.beta 0.1 "
    "--grpo.group_size 2 --grpo.max_new_tokens 3 --lora.train_embeddings --train.eval_examples 2",
}


@pytest.mark.parametrize("task", TASKS)
def test_every_task_trains_as_on_the_unpacked_base(tmp_path, source, chats, task):
    flags = TASKS[task].replace("SOURCE", str(source))
    data = chats if task in ("distill", "grpo") else data_for(flags, tmp_path, chats)
    write_unpacked(source, tmp_path / "unpacked")
    ok(tuning(tmp_path / "unpacked", data, tmp_path / "plain", flags))
    command = tuning(source, data, tmp_path / "run", flags, NF4)
    ok(command, "--train.stop_at_step 2")
    ok(command)
    assert_same_curves(tmp_path / "run", tmp_path / "plain", 1e-3)
    assert_same_weights(tmp_path / "run", tmp_path / "plain", 1e-3)


@pytest.mark.long
def test_a_run_moves_between_the_layouts_that_can_hold_it(tmp_path, source, chats):
    ok(tuning(source, chats, tmp_path / "plain", NF4, "--train.max_steps 5"))
    command = tuning(source, chats, tmp_path / "run", NF4, "--train.max_steps 5")
    ok(command, "--train.stop_at_step 1")
    jobs = {
        name: words(command, "--deepspeed_config", name, "--train.stop_at_step", step)
        for step, name in enumerate(("zero2", "zero0", "zero1", "zero3"), 2)
    }
    results = on_ranks(2, tmp_path, jobs | {"tensor": words(command, "--parallel.tensor 2")})
    assert [first.code for first, _ in results.values()] == [0, 0, 0, 2, 2]
    assert "ZeRO-3" in results["zero3"][0].err and "nf4" in results["tensor"][0].err
    ok(command)
    assert_same_curves(tmp_path / "run", tmp_path / "plain", 1e-5)
    assert_same_weights(tmp_path / "run", tmp_path / "plain", 1e-5)


def test_an_export_is_not_rounded_to_4_bits_that_it_never_had(tmp_path, source, chats):
    ok(tuning(source, chats, tmp_path / "run", "--train.max_steps 1"))
    for model in (source, tmp_path / "run"):
        assert "q8_0" in refused("export", NF4, "--model.source", model, "--to", tmp_path / "out")


def test_quantizing_is_refused_where_it_would_change_a_run(tmp_path, source, chats):
    command = tuning(source, chats, tmp_path / "run")
    assert "needs a --lora.rank" in refused(command, NF4, "--lora.rank 0")
    ok(command, NF4, "--train.stop_at_step 1")
    assert "--model.quantize was nf4" in refused(command)


@pytest.mark.parametrize(
    "flags",
    [NF4, "--train.precision bf16", "--train.precision bf16 --lora.rank 0 --freeze.all_but_last 1"],
)
def test_a_frozen_matrix_costs_its_stored_size(tmp_path, monkeypatch, source, chats, flags):
    sizes, update = [], SFTrainer.update

    def measured(trainer):
        frozen = [p for p in trainer.model.parameters() if not p.requires_grad and p.ndim == 2]
        sizes.append({p.itemsize for p in frozen})
        return update(trainer)

    monkeypatch.setattr(SFTrainer, "update", measured)
    command = tuning(source, chats, tmp_path, flags, "--train.max_steps 2")
    ok(command, "--train.stop_at_step 1")
    ok(command)
    assert sizes == [{2}, {2}]
    if "freeze" in flags:
        name = "model.embed_tokens.weight"
        assert torch.equal(weights(tmp_path / "latest")[name], weights(source)[name].float())


def test_plan_fits_an_8b_model_on_small_cards(tmp_path):
    shape = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    LlamaConfig(**shape, dtype="bfloat16").save_pretrained(tmp_path)
    flags = "--data.seq_len 2048 --train.max_steps 100 --model.source", tmp_path, "--memory_gb"
    lean = plan(NF4, "--lora.rank 16", *flags, 10)
    assert lean["fits"] and plan("--lora.rank 16", *flags, 24)["fits"]
    matrices, tables = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 2 * 128256 * 4096
    assert lean["bytes"]["weights"] == pytest.approx(matrices * 4.5 / 8 + 2 * tables, rel=0.07)
    assert NF4 in plan("--lora.rank 16", *flags, 10)["cheapest"]["flags"]
    assert f"{NF4} --lora.rank 16" in plan(*flags, 12)["quantized"]["flags"]


def test_plan_gives_the_rate_evaluations_and_disk_of_the_run(tmp_path, source, chats):
    command = tuning(source, chats, tmp_path, "--train.max_steps 12 --lora.rank 0")
    found = plan(command[1:])
    ok(command)
    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert found["warmup_steps"] == settings["optim.warmup_steps"]
    assert found["peak_rate"] == max(line.get("lr", 0) for line in metrics(tmp_path))
    assert found["evaluations"] == sum("eval_loss" in line for line in metrics(tmp_path))
    size = sum(file.stat().st_size for file in (tmp_path / "latest").iterdir())
    assert found["checkpoint_bytes"] == pytest.approx(size, rel=0.05)
