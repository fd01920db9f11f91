"""Tokens that the source has not learnt are trained under every method, or it is refused."""

import json

import pytest
import torch
from helpers import (
    CASES,
    REWARDS,
    STOCK,
    assert_same_weights,
    chat_records,
    evaluate,
    metrics,
    ok,
    refused,
    template,
    weights,
    words,
    write_jsonl,
)
from peft import PeftModel
from references import load, random_model, summed_loss, transformers_loss
from transformers import AutoTokenizer

from data.tokens.tokenizer import load_tokenizer

EMBEDDING = "model.embed_tokens.weight"


def source_with(folder, tokens=(), **changes):
    model, tokenizer = random_model(vocab_size=300, **changes), load_tokenizer("bytes")
    with torch.no_grad():
        model.get_input_embeddings().weight[258:] = model.get_output_embeddings().weight[258:] = 0
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return folder


def tune(tmp_path, source, *flags):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "go", "response": "<GO>"}])
    return words(
        "train --optim.lr 2e-2 --train.max_steps 40 --optim.schedule constant --model.source",
        *(source, "--data.train", data, "--data.eval", data, "--output_dir", tmp_path / "run"),
        *flags,
    )


@pytest.mark.parametrize("tied", [False, True])
def test_lora_trains_a_token_that_takes_a_spare_row(tmp_path, tied):
    source = source_with(tmp_path / "source", tie_word_embeddings=tied)
    command = tune(tmp_path, source, "--lora.rank 2 --data.add_tokens <GO>")
    ok(command, "--output_dir", tmp_path / "rows")
    asking = "generate --prompt go --temperature 0 --model.source", tmp_path / "rows"
    assert ok(*asking).out == "<GO>\n"
    ok(command, "--lora.train_embeddings --train.stop_at_step 3")
    ok(command, "--lora.train_embeddings")
    assert metrics(tmp_path / "run")[-1]["eval_loss"] < 0.05
    assert evaluate(tmp_path / "run", "--data.eval", tmp_path / "a.jsonl")["loss"] < 0.05


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("flags", ["", "--model.quantize nf4"])
def test_new_tokens_train_their_own_rows_alone(tmp_path, chats, tied, flags):
    source = tmp_path / "source"
    for part in (random_model(tie_word_embeddings=tied).bfloat16(), load_tokenizer("bytes")):
        part.save_pretrained(source)
    command = words(
        "train --lora.rank 2 --train.max_steps 4 --optim.lr 1e-2 --data.add_tokens cat owl",
        *(flags, "--model.source", source, "--data.train", chats, "--data.eval", chats),
    )
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    for more in ((run, "--train.stop_at_step 2"), (run,), (unbroken,)):
        ok(command, "--output_dir", *more)
    assert_same_weights(run, unbroken)
    assert max(tensor.numel() for tensor in weights(run / "latest").values()) < 258

    ok("export --model.source", run / "latest", "--to", tmp_path / "out")
    merged, before = weights(tmp_path / "out")[EMBEDDING], weights(source)[EMBEDDING]
    assert len(merged) == 260 and torch.equal(merged[:258], before.float())
    logged = pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-5)
    assert transformers_loss(tmp_path / "out", chat_records(45))[0] == logged
    if not flags:
        base, tokenizer = load(source)[0], AutoTokenizer.from_pretrained(run / "latest")
        base.resize_token_embeddings(len(tokenizer))
        adapted = PeftModel.from_pretrained(base, run / "latest")
        total, count = summed_loss(adapted, tokenizer, chat_records(45))
        assert total.item() / count == logged


def test_a_spare_row_starts_near_the_mean_and_the_others_stay(tmp_path):
    source = source_with(tmp_path / "source")
    ok(tune(tmp_path, source, "--data.add_tokens <GO> --optim.lr 0 --train.max_steps 1"))
    before, after = weights(source)[EMBEDDING], weights(tmp_path / "run/latest")[EMBEDDING]
    assert (before != after).any(1).nonzero().tolist() == [[258]]
    torch.testing.assert_close(after[258], before[:258].mean(0), rtol=0, atol=0.02)


def test_the_reference_starts_a_spare_row_as_the_model_did(tmp_path):
    """At a rate of 0 the model stays its source, also after a resume, so their KL is 0."""
    command = words(
        tune(tmp_path, source_with(tmp_path / "source"), "--data.add_tokens go --optim.lr 0"),
        f"--task grpo --grpo.reward {REWARDS}:always_a_signal --grpo.beta 0.1",
        "--grpo.max_new_tokens 4 --train.max_steps 2 --train.log_every 1",
    )
    ok(command, "--train.stop_at_step 1")
    ok(command)
    assert [line["kl"] for line in metrics(tmp_path / "run")[1:]] == pytest.approx([0, 0], abs=1e-9)


def test_what_would_leave_such_a_row_untrained_is_refused(tmp_path):
    source = source_with(tmp_path / "source", ["<|im_start|>", "<|im_end|>"])
    frozen = tune(tmp_path, source, "--freeze.all_but_last 1")
    assert "tokens are added" in refused(frozen, "--data.add_tokens <GO>")
    assert "has not learnt" in refused(frozen, template("smollm2"))
    assert "261 tokens" in refused(
        "generate --prompt a --data.add_tokens <GO> --model.source", source
    )


@pytest.mark.parametrize("is_chat_model", [False, True])
def test_lora_trains_a_templates_tokens_only_on_a_base_model(tmp_path, is_chat_model):
    stops = {"eos_token_id": 259} if is_chat_model else {}
    source = source_with(tmp_path / "source", ["<|im_start|>", "<|im_end|>"], **stops)
    (source / "chat_template.jinja").write_text((STOCK / "smollm2.jinja").read_text())
    ok(tune(tmp_path, source, "--lora.rank 2 --train.max_steps 1"))
    adapter = json.loads((tmp_path / "run/latest/adapter_config.json").read_text())
    rows = dict.fromkeys(["embed_tokens", "lm_head"], [258, 259])
    assert adapter["trainable_token_indices"] == (None if is_chat_model else rows)
    assert not adapter["modules_to_save"]


@pytest.mark.parametrize("flags", ["", "--lora.rank 2"])
def test_the_sources_settings_for_sampling_are_carried_over(tmp_path, flags):
    source = source_with(tmp_path / "source")
    settings = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [257, 5, 6]}
    (source / "generation_config.json").write_text(json.dumps(settings))
    command = tune(tmp_path, source, flags, "--train.max_steps 2")
    ok(command, "--train.stop_at_step 1")
    ok(command)
    ok("export --model.source", tmp_path / "run", "--to", tmp_path / "out")
    assert settings.items() <= load(tmp_path / "out")[0].generation_config.to_dict().items()


@pytest.mark.hub
@pytest.mark.long
def test_a_base_model_learns_to_stop_under_lora(tmp_path):
    ok(
        "train --model.source HuggingFaceTB/SmolLM2-135M --lora.rank 16 --train.epochs 2",
        *(template("smollm2"), "--data.train", CASES / "sums.jsonl", "--output_dir", tmp_path),
    )
    flags = "--temperature 0 --max_new_tokens 20 --prompts", CASES / "sums_prompts.txt"
    lines = ok("generate --model.source", tmp_path, *flags).out.splitlines()
    replies = [json.loads(line)["reply"] for line in lines]
    assert sum(reply.startswith("It is") and len(reply) <= 9 for reply in replies) >= 19, replies
