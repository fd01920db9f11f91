"""The shapes of records."""

import json

import pytest
from helpers import CALL, WEATHER, A, Q, inspect, refused, turn, write_jsonl, write_table


@pytest.fixture
def read(tmp_path):
    return lambda *records, flags="": inspect(write_jsonl(tmp_path / "a.jsonl", records), flags)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q?", "completion": "A."},
        {"prompt": "Q?", "response": "A.", "id": [1]},
        {"Question": "Q?", "Answer": "A."},
        {"instruction": "Q?", "output": "A."},
        {"instruction": "Q?", "input": None, "output": "A."},
        {"instruction": "Q?", "input": "", "output": "A."},
        {"instruction": "Q?", "context": "", "response": "A.", "category": "x"},
        {"instruction": "Q?", "input": float("nan"), "output": "A."},
        {"input": "Q?", "output": "A."},
        {"prompt": [Q], "completion": [A]},
        {"prompt": [Q], "completion": "A."},
        {"messages": [Q, A], "prompt": "Q?"},
        {"messages": [Q, A, turn("user", "never answered")]},
        {
            "messages": [
                turn("User", [{"type": "text", "text": "Q"}, {"type": "text", "text": "?"}]),
                A,
            ]
        },
        {"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "A."}]},
        {"conversations": [{"from": "user", "value": "Q?"}, {"from": "assistant", "value": "A."}]},
    ],
)
def test_every_spelling_of_one_exchange_gives_the_same_example(read, record):
    (row,) = read(record)
    assert row["input_ids"] == [256, *b"<|user|>\nQ?\n<|assistant|>\nA.", 257, 10]
    assert row["targets"] == ["A.</s>"]


def test_an_input_in_the_last_row_only_is_kept(tmp_path):
    rows = [{"instruction": "Q?", "input": text, "output": "A."} for text in ("", "", "more")]
    texts = [row["text"] for row in inspect(write_table(tmp_path / "a.csv", rows))]
    assert ["Q?\n\nmore\n" in text for text in texts] == [False, False, True]


def test_system_and_history_columns_become_turns(read):
    record = {"system": "S", "history": [["h?", "h."]], "instruction": "Q?", "output": "A."}
    messages = [turn("system", "S"), turn("user", "h?"), turn("assistant", "h."), Q, A]
    assert read(record) == read({"messages": messages})


def test_replies_that_are_only_context_are_not_scored(read):
    earlier = turn("assistant", "earlier")
    rows = read(
        {"prompt": [Q, earlier, Q], "completion": [A]},
        {"messages": [Q, earlier | {"weight": 0}, Q, A]},
        {"messages": [earlier, Q, A]},
    )
    assert all("earlier" in row["text"] and row["targets"] == ["A.</s>"] for row in rows)


def test_openai_and_sharegpt_tool_calls_are_the_same(read):
    call = {"id": "x", "type": "function", "function": CALL | {"arguments": '{"city": "Oslo"}'}}
    openai = [
        Q,
        turn("assistant", None, tool_calls=[call]),
        turn("tool", "rain", tool_call_id="x"),
        A,
    ]
    roles = {"human": "Q?", "function_call": json.dumps(CALL), "observation": "rain", "gpt": "A."}
    first, second = read(
        {"messages": openai, "tools": [{"type": "function", "function": WEATHER}]},
        {
            "conversations": [{"from": r, "value": v} for r, v in roles.items()],
            "tools": json.dumps([WEATHER]),
        },
    )
    assert first == second
    assert first["targets"] == [f"<tool_call>{json.dumps(CALL)}</tool_call></s>", "A.</s>"]
    assert json.dumps(WEATHER) in first["text"] and "rain" in first["text"]


def test_options_settle_unknown_and_ambiguous_columns(tmp_path, read):
    record = {"text": "T", "instruction": "Q?", "input": "I", "output": "A.", "Best Answer": "B."}
    message = refused("inspect --data.train", write_jsonl(tmp_path / "a.jsonl", [record]))
    assert "as text or as instruction + output" in message and "--data.text_field" in message
    assert read(record, flags="--data.text_field text")[0]["targets"] == ["T</s>"]
    (row,) = read(record, flags=["--data.response_field", "best answer"])
    assert row["targets"] == ["B.</s>"] and "Q?\n\nI" in row["text"]
    assert "'Best Answer'" in refused(
        "inspect --data.text_field body --data.train", tmp_path / "a.jsonl"
    )


@pytest.mark.parametrize(
    "messages, named",
    [
        ([Q, turn("asistant", "A.")], "messages[1] has the role 'asistant'"),
        ([Q], "no assistant reply"),
        ([Q, turn("assistant", " ")], "messages[1] is a reply with no text"),
        ([turn("user", [{"type": "image_url", "image_url": {}}]), A], "image_url"),
        (
            [Q, turn("assistant", "", tool_calls=[{"function": CALL | {"arguments": "{oops"}}])],
            "arguments",
        ),
        ([Q, A] * 501, "1,002 messages"),
        ("hello", "must be a list"),
    ],
)
def test_a_bad_conversation_is_named_with_its_line(tmp_path, messages, named):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [Q, A]}, {"messages": messages}])
    message = refused("inspect --data.train", path)
    assert f"{path}, line 2" in message and named in message


def test_named_columns_are_read_with_the_system_prompt_alone(read):
    record = {"q": "Q?", "a": "A.", "context": "no", "system": "S", "history": "no"}
    assert read(record, flags="--data.prompt_field q --data.response_field a") == read(
        {"messages": [turn("system", "S"), Q, A]}
    )
