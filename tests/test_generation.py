"""generate, chat and the samples of a run, against transformers."""

import io
import json
import math
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_curves,
    assert_same_weights,
    chat_records,
    evaluate,
    metrics,
    ok,
    refused,
    tiny_run,
    write_jsonl,
)
from models import CPU, documents, ours
from references import load, random_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from model.generation.decoding import TokenSource
from model.generation.sampling import Sampling

PROMPTS = ["red cat", "[owl, dog]", "sings near the old barn"]
GREEDY = "--temperature 0 --max_new_tokens 30"


@pytest.fixture(scope="module")
def run(tmp_path_factory, chats):
    folder = tmp_path_factory.mktemp("talking") / "run"
    ok(
        tiny_run(
            chats,
            folder,
            "--train.max_steps 120 --train.eval_every 0 --optim.lr 1e-2 --data.seq_len 300",
        )
    )
    return folder


def reference_reply(run, *turns):
    model, tokenizer = load(run / "best")
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=30, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("slots", [2, 32])
def test_prompts_of_uneven_length_that_stop_at_other_times_match_transformers(tmp_path, slots):
    reference = random_model(eos_token_id=None)
    reference.save_pretrained(tmp_path)
    prompts, stops = documents(5, 1, 17, 9), [3, 73]
    prompts += [prompts[2]] * 3 + [prompts[2][:9], prompts[2][:12] + prompts[0]]
    expected = [
        reference.generate(
            torch.tensor([ids]), max_new_tokens=280, do_sample=False, eos_token_id=stops
        )[0, len(ids) :].tolist()
        for ids in prompts
    ]
    found = [[] for _ in prompts]
    for index, token in TokenSource(ours(tmp_path), 2, CPU, stops, 258, slots)(
        prompts, [0] * 9, Sampling(280)
    ):
        found[index].append(token)
    assert found == [[token for token in ids if token not in stops] for ids in expected]
    assert len(set(map(len, found))) > 1


@pytest.mark.parametrize("temperature, top_p", [(1.0, 1.0), (0.5, 0.9), (2.0, 0.6), (1.0, 1e-6)])
def test_tokens_are_drawn_with_transformers_probabilities(temperature, top_p):
    logits, count = torch.tensor([[0.3, 2.0, -1.0, 1.1, 0.0]]), 50_000
    scores = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(temperature)(None, logits))
    streams = [np.random.RandomState(0)] * count
    with patch("model.generation.sampling.BLOCK", 2):
        chosen = Sampling(1, temperature, top_p).choose(logits.expand(count, -1), streams)
    shares, expected = chosen.bincount(minlength=5) / count, scores.softmax(1)[0]
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


@pytest.mark.parametrize("name", ["p.txt", "p.csv", "p.jsonl"])
def test_a_file_of_prompts_gets_the_replies_of_transformers(run, tmp_path, name):
    texts = {
        "p.txt": "\ufeff" + "\r\n\r\n".join(PROMPTS),
        "p.csv": "Question;Answer\n" + "".join(f"{prompt};no\n" for prompt in PROMPTS),
        "p.jsonl": "\n".join(
            json.dumps(
                {
                    "messages": [
                        {"role": "user", "content": p},
                        {"role": "assistant", "content": "no"},
                    ]
                }
            )
            for p in PROMPTS
        ),
    }
    (tmp_path / name).write_bytes(texts[name].encode())
    out = ok(
        "generate --batch_size 2", GREEDY, "--model.source", run, "--prompts", tmp_path / name
    ).out
    found = [(line["prompt"], line["reply"]) for line in map(json.loads, out.splitlines())]
    assert found == [(prompt, reference_reply(run, prompt)) for prompt in PROMPTS]


def test_the_seed_decides_a_reply_and_the_batch_size_does_not(run, tmp_path):
    (tmp_path / "p.txt").write_text("red cat\nred cat\nowl\n")
    command = "generate --max_new_tokens 20 --model.source", run, "--prompts", tmp_path / "p.txt"
    first = ok(*command).out
    assert first == ok(*command, "--batch_size 1").out != ok(*command, "--seed 9").out
    replies = [json.loads(line)["reply"] for line in first.splitlines()]
    assert replies[0] != replies[1]
    assert ok(*command[:2], "--prompt", ["red cat"]).out == replies[0] + "\n"


def test_each_reply_of_a_batch_ends_where_the_context_does(tmp_path):
    random_model().save_pretrained(tmp_path)
    tokens = TokenSource(ours(tmp_path), 2, CPU, [], 258)(
        documents(5, 11, 1), [0] * 3, Sampling(9, context=12)
    )
    assert Counter(index for index, _ in tokens) == {0: 7, 1: 1, 2: 9}


def test_streamed_text_never_shows_half_a_character(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "東京 🦙"}]
    data = write_jsonl(tmp_path / "data.jsonl", [{"messages": turns}])
    ok(
        tiny_run(
            data, tmp_path / "run", "--data.eval_fraction 0 --train.max_steps 60 --optim.lr 1e-2"
        )
    )
    assert ok("generate --prompt a", GREEDY, "--model.source", tmp_path / "run").out == "東京 🦙\n"


def test_chat_remembers_its_turns_until_it_is_reset(run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("red cat\n\nowl\n/reset\nowl\n/exit\nunread\n"))
    first = reference_reply(run, "red cat")
    expected = [first, reference_reply(run, "red cat", first, "owl"), reference_reply(run, "owl")]
    assert ok("chat", GREEDY, "--model.source", run).out == "".join(f"{r}\n" for r in expected)


def test_chat_outlasts_the_context_and_a_message_too_long_for_it(run, monkeypatch):
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("owl " * 20 + "\n" + "x" * 400 + "\n" + "dog " * 20 + "\n")
    )
    result = ok("chat --temperature 0 --model.source", run)
    assert "fill the model's context of 300" in result.err
    assert "oldest turn is forgotten" in result.err


def test_faulty_prompts_are_named(run, tmp_path):
    source = ["--model.source", run]
    (tmp_path / "p.csv").write_text("My prompts\nasked,told\na,b\n")
    assert "p.csv" in refused("generate", source, "--prompts", tmp_path / "p.csv")
    assert "either --prompt" in refused("generate", source)
    assert "no --raw" in refused("generate --raw --system a --prompt b", source)


def test_samples_are_recorded_and_leave_the_run_as_it_is(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "quiet"))
    result = ok(
        tiny_run(
            chats, tmp_path / "run", "--train.sample_tokens 9 --train.sample_prompt", PROMPTS[1:2]
        )
    )
    assert_same_curves(tmp_path / "run", tmp_path / "quiet")
    assert_same_weights(tmp_path / "run", tmp_path / "quiet")
    lines = [line for line in metrics(tmp_path / "run") if "samples" in line]
    assert [line["step"] for line in lines] == [0, 5, 10, 15, 20]
    flags = "--temperature 0.6 --max_new_tokens 9 --prompt", PROMPTS[1:2]
    reply = ok("generate --model.source", tmp_path / "run/latest", *flags).out[:-1]
    assert lines[-1]["samples"] == [{"prompt": PROMPTS[1], "reply": reply}]
    assert repr(reply) in result.err
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert PROMPTS[1].encode() in events.Tensors("sample/1")[-1].tensor_proto.string_val[0]


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:300", "sentencepiece"])
def test_bits_per_byte_count_the_bytes_of_the_replies(
    tmp_path, chats, sentencepiece_file, tokenizer
):
    records = chat_records(4, seed=5)
    records[0]["messages"][1]["content"] = "naïve 東京 🦙"
    held = write_jsonl(tmp_path / "held.jsonl", records)
    name = sentencepiece_file if tokenizer == "sentencepiece" else tokenizer
    ok(
        tiny_run(
            chats,
            tmp_path / "run",
            "--train.max_steps 1 --data.eval",
            held,
            "--data.tokenizer",
            name,
        )
    )
    found, line = evaluate(tmp_path / "run", "--data.eval", held), metrics(tmp_path / "run")[-1]
    size = sum(len(m["content"].encode()) for r in records for m in r["messages"][1::2])
    expected = found["loss"] * found["tokens"] / math.log(2) / size
    assert (found["bits_per_byte"], line["eval_bits_per_byte"]) == pytest.approx([expected] * 2)
    assert line["eval_perplexity"] == pytest.approx(math.exp(line["eval_loss"]))
