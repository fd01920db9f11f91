"""Every template that TRL ships for a supported family of models."""

import re
from datetime import date

import pytest
from helpers import CALL, CASES, STOCK, WEATHER, inspect, ok, targets, template, turn, write_jsonl
from transformers import AutoTokenizer

from data.tokens.tokenizer import load_tokenizer

FAMILIES = "llama3|tinyllama|smollm2|mistral|qwen2|qwen3|deepseek_r1_distill"
NAMES = sorted(path.stem for path in STOCK.glob("*.jinja") if re.match(FAMILIES, path.name))
# By TRL's notes, these mention calls but do not support them.
WITH_TOOLS = [n for n in NAMES if "tool_calls" in (STOCK / f"{n}.jinja").read_text()]
WITH_TOOLS = [name for name in WITH_TOOLS if not re.match("deepseek|mistral_v2", name)]
STOP = r" ?(<\|im_end\|>|<\|eot_id\|>|<\|eom_id\|>|</s>|<｜end▁of▁sentence｜>)"
SYSTEM, ASK = turn("system", "Be brief."), turn("user", "Add 2 and 3.")


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Think tags are ordinary text in one, and special tokens in the other."""
    folders = []
    for more in ([], ["<think>", "</think>"]):
        tokenizer = load_tokenizer("bytes")
        tokenizer.add_tokens(more, special_tokens=True)
        tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
        folders.append(folder)
    return folders


def generation_prompt(folder, name, messages, **options):
    def fixed_day(call):
        return repr(date(2024, 7, 26).strftime(call[1]))

    text = (STOCK / f"{name}.jinja").read_text()
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages,
        chat_template=re.sub(r"strftime_now\(.(.*?).\)", fixed_day, text),
        add_generation_prompt=True,
        tokenize=False,
        **options,
    )


def rows_of(tmp_path, folder, name, *records):
    data = write_jsonl(tmp_path / "a.jsonl", records)
    return inspect(data, template(name), "--data.tokenizer", folder)


@pytest.mark.parametrize("name", NAMES)
def test_plain_replies_are_trained_with_no_think_block(tmp_path, tokenizers, name):
    chat = [
        SYSTEM,
        ASK,
        turn("assistant", "Five."),
        turn("user", "Sure?"),
        turn("assistant", "Yes."),
    ]
    chat = chat[name.startswith("mistral_v3") :]  # It has no system role.
    rows = rows_of(tmp_path, tokenizers[0], name, {"messages": chat})
    first, second = (target for row in rows for target in row["targets"])
    assert re.fullmatch(rf" ?Five\.{STOP}", first) and re.fullmatch(rf" ?Yes\.{STOP}", second)
    prompt = generation_prompt(tokenizers[0], name, chat[:-1])
    assert rows[-1]["text"].startswith(prompt)
    assert re.fullmatch(
        r"(<think>)?\s*(</think>\s*)?", rows[-1]["text"][len(prompt) :].split(second)[0]
    )


@pytest.mark.parametrize("name", NAMES)
def test_reasoning_and_answer_are_trained_after_the_prompt(tmp_path, tokenizers, name):
    replies = [
        turn("assistant", "Five.", reasoning_content="Two, then three."),
        turn("assistant", "<think>\nTwo, then three.\n</think>\n\nFive."),
    ]
    for folder in tokenizers:
        prompt = generation_prompt(folder, name, [ASK], enable_thinking=True)
        for row in rows_of(tmp_path, folder, name, *({"messages": [ASK, r]} for r in replies)):
            (target,) = row["targets"]
            opening = "" if prompt.endswith("<think>\n") else r" ?(<think>\n|\[THINK\])"
            closing = r"(\n</think>\n\n|\[/THINK\])"
            assert re.fullmatch(rf"{opening}Two, then three\.{closing}Five\.{STOP}", target)
            assert row["text"].startswith(prompt + target)
            if folder == tokenizers[1] and "</think>" in target:
                assert (row["input_ids"].count(258), row["input_ids"].count(259)) == (1, 1)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_tool_calls_are_trained_and_their_results_are_not(tmp_path, tokenizers, name):
    call = turn("assistant", "", tool_calls=[{"function": CALL}])
    chat = [turn("user", "Rain?"), call, turn("tool", "drizzle"), turn("assistant", "Yes.")]
    rows = rows_of(tmp_path, tokenizers[0], name, {"messages": chat, "tools": [WEATHER]})
    first, second = (target for row in rows for target in row["targets"])
    assert re.fullmatch(rf"(?s)(?!.*think).*weather.*city.*Oslo.*{STOP}", first)
    assert re.fullmatch(rf" ?Yes\.{STOP}", second) and "drizzle" in rows[-1]["text"]


def test_a_plain_reply_follows_the_prompt_that_turns_thinking_off(tokenizers):
    (row,) = inspect(CASES / "plain_qa.jsonl", template("qwen3"))
    asked = [turn("user", "Name a fruit.")]
    prompt = generation_prompt(tokenizers[0], "qwen3", asked, enable_thinking=False)
    assert (row["text"], row["targets"]) == (prompt + "A pear.<|im_end|>\n", ["A pear.<|im_end|>"])


@pytest.mark.parametrize("name", ["qwen3_thinking_2507", "deepseek_r1_distill"])
def test_reasoning_goes_on_from_a_prompt_that_opens_it(name):
    ((target,),) = targets(CASES / "think_inline.jsonl", template(name))
    assert re.fullmatch(rf"Two, then three more\.\n</think>\n\nFive\.{STOP}", target)


def test_a_model_of_plain_replies_is_prompted_as_it_was_trained(tmp_path):
    log = ok(
        "train --model.dim 32 --model.n_layers 1 --optim.lr 1e-2 --train.max_steps 60",
        *("--data.train", CASES / "plain_qa.jsonl", template("qwen3"), "--output_dir", tmp_path),
        *("--data.eval_fraction 0 --train.sample_prompt", ["Name a fruit."]),
    )
    asked = ["--prompt", "Name a fruit."], "--model.source", tmp_path
    assert log.out == ok("generate --temperature 0 --thinking false", *asked).out == "A pear.\n"
