"""Every field of a record is used, or is listed as ignored, or is refused."""

import json
import re

import pandas as pd
import pytest
from helpers import (
    CASES,
    TINY,
    A,
    Q,
    inspect,
    ok,
    refused,
    targets,
    template,
    turn,
    write_jsonl,
    write_table,
)

B = turn("assistant", "B.")


@pytest.fixture
def file(tmp_path):
    return lambda *records: write_jsonl(tmp_path / "a.jsonl", records)


def row_of(name, *flags):
    """A row of the account that `inspect` prints."""
    return " | ".join(re.findall(rf"^  {name} +(.*)", ok("inspect --data.train", *flags).out, re.M))


def test_a_reply_that_is_labelled_bad_is_refused_with_the_ways_on(tmp_path):
    data = CASES / "kto.jsonl"
    message = refused("train", TINY, "--data.train", data, "--output_dir", tmp_path)
    assert "kto.jsonl, line 2" in message and "--data.ignore_fields label" in message
    assert len(inspect(data, "--data.ignore_fields label")) == 2
    assert row_of("ignored", data, "--data.ignore_fields label") == "label (2)"


def test_a_class_label_is_no_verdict(file):
    assert targets(file({"text": "Dull.", "label": 0})) == [["Dull.</s>"]]
    assert targets(file({"prompt": "Q?", "response": "A.", "label": "billing"})) == [["A.</s>"]]
    asked = "--data.prompt_field text --data.response_field label"
    assert targets(file({"text": "Dull.", "label": 0}), asked) == [["0</s>"]]


def test_replies_that_are_switched_off_are_read_and_not_scored(file):
    rows = inspect(CASES / "mask_keys.jsonl")
    assert [(row["targets"], "WRONG" in row["text"]) for row in rows] == [(["2</s>"], True)] * 4
    for switch in ({"masked": True}, {"Training": "false"}, {"loss_scale": 0}):
        assert targets(file({"messages": [Q, B | switch, Q, A]})) == [["A.</s>"]]


@pytest.mark.parametrize(
    "record, name",
    [
        ({"messages": [Q, A | {"verified": False}]}, "verified"),
        ({"messages": [Q, A | {"keep": "0"}]}, "keep"),
        ({"messages": [Q, A], "label": -1}, "label"),
        ({"messages": [Q, A | {"loss_weight": 0.5}]}, "loss_weight"),
        ({"messages": [Q, A | {"train_detail": [{"begin_offset": 1}]}]}, "train_detail"),
        ({"messages": [Q | {"train": True}, A]}, "train"),
        ({"messages": [Q, turn("assistant", [{"text": "A.", "weight": 0}])]}, "weight"),
        ({"messages": [Q, A], "kto_tag": False}, "kto_tag"),
        ({"prompt": "Q?", "response": "A.", "weight": 0}, "weight"),
        ({"prompt": "Q?", "response": "A.", "split": "Test"}, "split"),
        ({"prompt": "Q?", "response": "A.", "completion_mask": [0, 1]}, "completion_mask"),
    ],
)
def test_a_field_that_says_what_to_train_is_refused_unless_ignored(file, record, name):
    assert f"--data.ignore_fields {name}" in refused("inspect --data.train", file(record))
    assert targets(file(record), "--data.ignore_fields", name) == [["A.</s>"]]


def test_a_label_in_a_table_is_honoured_too(tmp_path):
    data = write_table(tmp_path / "a.csv", [{"prompt": "Q?", "response": "A.", "Label": "FALSE"}])
    assert "line 2: label is" in refused("inspect --data.train", data)


def test_inspect_and_training_list_the_fields_with_their_counts(file, tmp_path):
    data = file(
        {"id": 1, "messages": [Q | {"name": "ann", "mood": "calm"}, A], "system": "S"},
        {"id": 2, "messages": [Q, B | {"weight": 0}, Q, A, Q], "note": None},
    )
    ignored = "id (2), messages[].mood (1), messages[].name (1)"
    assert row_of("fields used", data) == "messages (2), messages[].weight (1), system (1)"
    assert row_of("ignored", data) == ignored
    assert row_of("examples", data) == "1 trained, 1 held out"
    assert re.fullmatch("1 with messages after the last.*1 with replies.*", row_of("noted", data))
    assert ignored in ok("train", TINY, "--data.train", data, "--output_dir", tmp_path / "r").err
    assert "no training record" in ok("inspect --data.ignore_fields idd --data.train", data).out


def test_records_that_use_keys_as_data_give_a_short_list(file):
    data = file(*({"text": "a", f"key{number}": 1} for number in range(300)))
    assert "further fields (101)" in row_of("ignored", data)


def test_a_system_column_goes_with_named_columns_and_the_context_is_listed():
    flags = CASES / "named_system.csv", "--data.prompt_field user --data.response_field assistant"
    assert "<|system|>\nAnswer in French." in inspect(*flags)[0]["text"]
    assert row_of("ignored", *flags) == "context (1)"


def test_columns_for_the_system_prompt_and_the_reasoning_can_be_named(file):
    data = file({"persona": "S", "prompt": "Q?", "why": "Because.", "response": "A."})
    (row,) = inspect(data, "--data.system_field persona --data.reasoning_field why")
    assert "<|system|>\nS\n" in row["text"] and row["targets"] == ["<think>Because.</think>A.</s>"]
    assert "no chat has such" in refused("inspect --data.system_field who --data.train", data)


def test_reasoning_is_a_target_under_any_usual_key(file):
    assert targets(CASES / "reasoning_keys.jsonl", template("qwen3")) == [
        [f"<think>\nTwo, then {number} more.\n</think>\n\n{total}.<|im_end|>"]
        for number, total in (("three", "Five"), ("four", "Six"), ("five", "Seven"))
    ]
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "A."}]
    assert targets(file({"messages": [Q, turn("assistant", parts)]})) == [
        ["<think>Hm.</think>A.</s>"]
    ]


@pytest.mark.parametrize("name", ["split_calls", "tool_response_role"])
def test_a_reply_and_its_calls_are_one_turn(name):
    ((first, second),) = targets(CASES / f"{name}.jsonl", template("qwen2_5"))
    assert re.fullmatch(r"I will look\.\n<tool_call>.*Brest.*Cork[^|]*<\|im_end\|>", first, re.S)
    assert second == "High, and low.<|im_end|>"


def test_a_stop_token_that_closes_a_reply_is_its_end_of_turn(file):
    flags = template("smollm2"), "--data.add_tokens <|endoftext|>"
    rows = inspect(CASES / "reply_ends_eos.jsonl", *flags)
    assert [row["targets"] for row in rows] == [["A pear.<|im_end|>"], ["An oak.<|im_end|>"]]
    assert rows[0]["input_ids"][-3] == ord(".")
    pair = {"chosen": "It is blue.</s>", "rejected": "It is red.</s>\n"}
    assert inspect(file(pair))[0]["chosen"]["targets"] == [" blue.</s>"]
    assert targets(file({"prompt": "Q?", "response": "<s>10</s>"})) == [["<s>10</s></s>"]]


def test_other_spellings_are_counted_and_look_unlike_tokens(file):
    data = file({"prompt": "Q?", "response": "Write </s> last."})
    assert "⟦Write <\\/s> last.</s>⟧" in ok("inspect --data.train", data).out
    assert row_of("noted", data).startswith("1 with a special token's spelling")


def test_a_record_that_a_template_has_formatted_is_refused(file):
    data = CASES / "preformatted_pair.jsonl"
    assert "line 1: prompt is already formatted" in refused("inspect --data.train", data)
    record = {"prompt": "<s>[INST] Q? [/INST]", "completion": "A."}
    assert "already formatted" in refused("inspect --data.train", file(record))


@pytest.mark.parametrize("name", ["pair_stringified", "swift_pair"])
def test_the_pairs_of_other_trainers_are_read(name):
    (row,) = inspect(CASES / f"{name}.jsonl")
    for side, reply in (("chosen", "A pear."), ("rejected", "A brick.")):
        assert row[side]["text"] == f"<s><|user|>\nName a fruit.\n<|assistant|>\n{reply}</s>\n"


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [Q, A], "chosen": "A.", "rejected": "B."},
        {"prompt": [Q, B], "chosen": [A], "rejected": [B]},
        {"chosen": json.dumps([Q, A]), "rejected": json.dumps([Q, B])},
        {"prompt": repr([Q]), "chosen": repr(A), "rejected": repr(B)},
        {"messages": [Q, A], "rejected_messages": [Q, B]},
        {"query": "Q?", "response": "A.", "rejected_response": "B."},
        {"question": "Q?", "response_chosen": "A.", "response_rejected": "B."},
        {"prompt": "Q?", "chosen_response": "A.", "rejected_response": "B."},
    ],
)
def test_a_pairs_prompt_holds_neither_reply(file, tmp_path, record):
    expected = inspect(file({"prompt": "Q?", "chosen": "A.", "rejected": "B."}))
    assert inspect(file(record)) == expected
    assert "--task dpo" in refused(
        "train --data.train", file(record), "--output_dir", tmp_path / "r"
    )


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_thinking_2507"])
def test_a_side_of_a_pair_may_call_tools(name):
    (row,) = inspect(CASES / "tool_pair.jsonl", template(name))
    call, answer = row["chosen"]["targets"]
    assert call.startswith("<tool_call>") and answer == "High.<|im_end|>\n"
    assert "high" in row["chosen"]["text"] and row["rejected"]["targets"] == ["Low.<|im_end|>\n"]


def test_the_usual_spellings_of_parts_and_lists_are_read(file, tmp_path):
    expected = inspect(CASES / "plain_qa.jsonl")
    assert inspect(CASES / "typed_parts.jsonl") == inspect(CASES / "pandas_repr.csv") == expected
    parts = [["Name a ", {"type": "input_text", "text": "fruit."}], [{"text": "A pear."}]]
    data = file({"messages": [turn("user", parts[0]), turn("assistant", parts[1])]})
    assert inspect(data) == expected
    plain = [turn("user", "Name a fruit."), turn("assistant", "A pear.")]
    pd.DataFrame({"messages": [plain]}).to_parquet(tmp_path / "a.parquet")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv")  # numpy prints the list.
    assert inspect(tmp_path / "a.csv") == expected


@pytest.mark.parametrize(
    "reply",
    ['[{"role": "admin", "name": "Ann"}]', '{"role": "developer"}', '{"role": "user"} is wrong.'],
)
def test_a_reply_that_is_other_json_stays_text(file, reply):
    assert targets(file({"prompt": "Q?", "response": reply})) == [[reply + "</s>"]]


def test_a_key_that_a_record_repeats_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Q?", "response": "A.", "response": "B."}')
    assert "line 1: the key 'response' is" in refused("inspect --data.train", tmp_path / "a.jsonl")


def test_a_huge_chat_is_refused_at_once(file):
    data = file({"prompt": "word " * 2_000_000, "response": "A."})
    assert "line 1: it has 10,000," in refused("inspect --data.train", data)


@pytest.mark.parametrize("value", [False, "off", "high", 4])
def test_a_switch_for_reasoning_is_no_reasoning(file, value):
    records = {"messages": [Q, A], "reasoning": value}, {"messages": [Q, A | {"thinking": value}]}
    assert targets(file(*records)) == [["A.</s>"]] * 2


def test_reasoning_goes_to_its_own_reply(file):
    parts = [{"text": "Hm.", "thought": True}, {"text": "A."}]
    twice = turn("assistant", "<think>Hm.</think>A.", reasoning_content="Hm.")
    records = [{"messages": [Q, reply]} for reply in (turn("assistant", parts), twice)]
    assert targets(file(*records)) == [["<think>Hm.</think>A.</s>"]] * 2
    unscored = {"messages": [Q, A, Q, B | {"weight": 0}], "reasoning": "Hm."}
    assert targets(file(unscored)) == [["A.</s>"]]
    mention = {"prompt": "Q?", "response": "End it with </think> like so."}
    assert targets(file(mention), template("qwen3")) == [[f"{mention['response']}<|im_end|>"]]


def test_a_calls_keys_are_read_or_listed(file):
    call = {"name": "tide", "args": {"port": "Cork"}, "cost": 3}
    thinking = turn("assistant", None, reasoning_content="Hm.", name="bot")
    data = file({"messages": [Q, thinking, turn("assistant", "", name="bot", tool_calls=[call])]})
    written = '<tool_call>{"name": "tide", "arguments": {"port": "Cork"}}</tool_call>'
    assert targets(data) == [[f"<think>Hm.</think>{written}</s>"]]
    assert "tool_calls[].cost (1)" in row_of("ignored", data)


def test_a_record_with_every_reply_switched_off_is_skipped_and_counted(file):
    data = file({"messages": [Q, B | {"train": False}]}, {"messages": [Q, A]})
    assert targets(data) == [["A.</s>"]] and row_of("noted", data).startswith("1 with replies")
