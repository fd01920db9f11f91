"""Workbooks, prompts from several columns, bad records, and the system prompt that is served."""

import csv
import json
from datetime import date, datetime, time, timedelta
from unittest.mock import patch

import pytest
from helpers import (
    assert_same_weights,
    chat_records,
    evaluate,
    inspect,
    metrics,
    ok,
    refused,
    targets,
    template,
    tiny_run,
    turn,
    write_jsonl,
    write_table,
)
from openpyxl import Workbook, load_workbook
from transformers import AutoTokenizer

from data.files.cells import shown

FORMAT = ["--data.prompt_format", "{Product}: {Customer Message}"]
TICKETS = [
    ["Product", "Customer message", "Reply"],
    ["Kettle {0}", "It leaks {Product}", "Descale it."],
    ["Lamp", "No light", None],
    [None, None, None],
    ["Fan", "Loud", "#N/A"],
    [7, "Line\r\nbreak", "Yes."],
]
SYSTEM = 'You are "Ada" \\ {{ 7 * 7 }} {% endif %}\né'


def workbook(path, **sheets):
    book = Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "value, form, text",
    [
        (0.1 + 0.2, "General", "0.3"),
        (12345678901, "General", "12345678901"),
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (2.675, "0.00", "2.68"),
        (0.5, "#.##", ".5"),
        (0.125, "0%", "13%"),
        (-1234567.891, "#,##0.0", "-1,234,567.9"),
        (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
        (0, '_(* #,##0_);_(* \\(#,##0\\);_(* "-"??_);_(@_)', "-"),
        (19.9, "#,##0.00\\ [$€-407]", "19.90 €"),
        (1500000, '0.0,,"M"', "1.5M"),
        (5551234567, "\\(000\\)\\ 000\\-0000", "(555) 123-4567"),
        (12345, "0.00E+00", "1.23E+04"),
        (True, "General", "TRUE"),
        (datetime(2024, 3, 5), "mm-dd-yy", "2024-03-05"),
        (date(2024, 3, 5), "dd/mm/yyyy", "05/03/2024"),
        (datetime(2024, 3, 5, 14, 7), "[$-409]d mmm yy h:mm AM/PM;@", "5 Mar 24 2:07 PM"),
        (time(0, 7, 9), "mm:ss", "07:09"),
        (time(0, 1, 2, 300000), "mm:ss.0", "01:02.3"),
        (timedelta(hours=30, minutes=5), "[h]:mm", "30:05"),
    ],
)
def test_a_cell_is_read_as_excel_shows_it(value, form, text):
    assert shown(value, form) == text


@pytest.mark.parametrize("stream", ["", "--data.stream --data.eval_fraction 0"])
def test_a_sheet_of_tickets_is_trained_as_it_is(tmp_path, stream):
    path = workbook(tmp_path / "T.XLSX", tickets=[["Exported in March"], [], *TICKETS])
    said = refused("inspect --data.train", path, FORMAT, stream)
    assert "2 bad records" in said and "--data.skip_invalid" in said
    assert "row 5: reply is empty" in said and "row 7: reply holds the error #N/A" in said
    found = inspect(path, FORMAT, "--data.skip_invalid --data.system Hi", stream)
    assert [row["text"] for row in found] == [
        f"<s><|system|>\nHi\n<|user|>\n{prompt}\n<|assistant|>\n{reply}</s>\n"
        for prompt, reply in [
            ("Kettle {0}: It leaks {Product}", "Descale it."),
            ("7: Line\nbreak", "Yes."),
        ]
    ]


def test_what_is_ambiguous_or_broken_is_named(tmp_path):
    path = workbook(tmp_path / "a.xlsx", notes=[["x", "y"], [1, 2]], tickets=TICKETS[:2])
    assert "'notes', 'tickets'; choose one with --data.sheet" in refused(
        "inspect --data.train", path
    )
    chosen = "inspect --data.sheet Tickets --data.train", path
    assert "Descale it." in ok(*chosen, FORMAT).out
    assert "--data.prompt_format" in refused(*chosen)
    assert "has {Item}, but" in refused(*chosen, "--data.prompt_format {Item} --data.skip_invalid")
    path.write_text("prompt,response")
    assert "cannot be read as a workbook" in refused("inspect --data.train", path)


def test_a_workbook_beside_other_data_is_left_out(tmp_path):
    workbook(tmp_path / "a.xlsx", one=[["prompt", "response"], ["a", "from the book"]])
    (tmp_path / "~$a.xlsx").write_text("Excel's lock")
    assert targets(tmp_path) == [["from the book</s>"]]
    write_table(tmp_path / "a.csv", [{"prompt": "a", "response": "from the table"}])
    assert targets(tmp_path) == [["from the table</s>"]]
    assert "a.xlsx lies beside other data" in ok("inspect --data.train", tmp_path).out
    (tmp_path / "a.csv").rename(tmp_path / "test.csv")
    (tmp_path / "a.xlsx").rename(tmp_path / "train.xlsx")
    assert targets(tmp_path) == [["from the book</s>"]]


def test_merged_cells_a_dated_title_and_a_repeated_header_are_read_as_they_look(tmp_path):
    header = ["Product", "Customer message", "Reply"]
    rows = [["Fan", "a", "1"], [None, "b", "2"], header, ["Lamp", "c", "3"], ["Lamp", "=B5", "4"]]
    book = load_workbook(
        path := workbook(tmp_path / "a.xlsx", t=[["Title", "March"], header, *rows])
    )
    book["t"].merge_cells("A3:A4")
    book.save(path)
    assert "row 7: customer_message holds a formula" in refused(
        "inspect --data.train", path, FORMAT
    )
    found = inspect(path, FORMAT, "--data.skip_invalid")
    assert [row["text"].split("\n")[1] for row in found] == ["Fan: a", "Fan: b", "Lamp: c"]


def test_excels_separator_line_decides(tmp_path):
    (tmp_path / "a.csv").write_text("\ufeffsep=;\r\nprompt;response;a,b,c,d\r\n1,2;3,4;\r\n")
    assert targets(tmp_path / "a.csv") == [["3,4</s>"]]


def test_bad_records_of_all_kinds_are_counted_and_may_be_skipped(tmp_path):
    good = json.dumps({"prompt": "a", "response": "b"})
    lines = ['{"prompt": "cut', good, "junk", *['{"prompt": "a", "response": " "}'] * 6, good]
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    said = refused("inspect --data.train", path)
    assert "8 bad records" in said and "line 3 must start" in said and "and 3 more" in said
    assert len(inspect(path, "--data.skip_invalid")) == 2
    assert "skipped 8 bad records" in ok("inspect --data.skip_invalid --data.train", path).out


def test_generated_replies_can_be_trained_on(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "run", "--train.max_steps 60 --optim.lr 1e-2"))
    asked = write_jsonl(tmp_path / "asked.jsonl", chat_records(12, seed=1))
    flags = "--max_new_tokens 20 --system Hi --model.source", tmp_path / "run", "--prompts", asked
    (path := tmp_path / "out.jsonl").write_text(ok("generate", *flags).out)
    lines = [x for x in map(json.loads, path.read_text().splitlines()) if x["reply"].strip()]
    found = inspect(path, "--data.skip_invalid")
    assert {line["cut_short"] for line in lines} == {True, False}
    assert [row["targets"][-1] for row in found] == [
        line["reply"] + "</s>" * (not line["cut_short"]) for line in lines
    ]
    assert all(row["text"].startswith("<s><|system|>\nHi\n") for row in found)


def prompt_of(folder, *messages):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template([*messages, turn("user", "Q")], tokenize=False)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3"])
def test_a_shared_system_prompt_is_the_saved_templates_default(tmp_path, chats, name):
    ok(tiny_run(chats, tmp_path / "bare", "--train.max_steps 1", template(name)))
    ok(
        tiny_run(
            chats, tmp_path / "run", "--train.max_steps 1 --data.system", [SYSTEM], template(name)
        )
    )
    ok("export --model.source", tmp_path / "run", "--to", tmp_path / "out")
    bare, other = tmp_path / "bare/best", turn("system", "Other")
    assert prompt_of(tmp_path / "out") == prompt_of(bare, turn("system", SYSTEM))
    assert prompt_of(tmp_path / "out", other) == prompt_of(bare, other)


def test_that_default_changes_no_resume_and_goes_on_to_the_next_run(tmp_path, chats):
    records = [record | {"system": "Be brief."} for record in chat_records(20)]
    flags = "--train.max_steps 4 --data.eval", chats
    data = write_jsonl(tmp_path / "a.jsonl", records)
    for more in (("run", "--train.stop_at_step 2"), ("run", ""), ("unbroken", "")):
        ok(tiny_run(data, tmp_path / more[0], *flags, more[1]))
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert (tmp_path / "run/latest/chat_template.jinja").read_text().count("Be brief.") == 1

    last = metrics(tmp_path / "run")[-1]["eval_loss"]
    assert evaluate(tmp_path / "run/latest", "--data.eval", chats)["loss"] == pytest.approx(last)

    for option in ("--model.source", "--data.tokenizer"):
        onward = tiny_run(chats, tmp_path / option[2:], *flags, option, tmp_path / "run")
        ok(onward, "--train.stop_at_step 2")
        ok(onward)
        assert "Be brief." in prompt_of(tmp_path / option[2:] / "latest")


@pytest.mark.parametrize("systems", [("a", "b"), ("a", ""), ("</s>", "</s>")])
def test_no_default_is_made_of_prompts_that_differ_or_spell_a_token(tmp_path, systems):
    records = [r | {"system": systems[n % 2]} for n, r in enumerate(chat_records(20))]
    ok(tiny_run(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "r", "--train.max_steps 1"))
    assert "system" not in prompt_of(tmp_path / "r/best")


def test_what_a_workbook_hides_is_told(tmp_path):
    rows = [["prompt", "response"], ["a", "1"], ["b", "2"], ["c", "3"]]
    book = load_workbook(path := workbook(tmp_path / "a.xlsx", old=rows[:2], new=rows))
    book["old"].sheet_state, book["new"].row_dimensions[3].hidden = "hidden", True
    book.save(path)
    assert targets(path) == [["1</s>"], ["2</s>"], ["3</s>"]]
    said = ok("inspect --data.train", path).out
    assert "left out: 'old' (hidden)" in said and "1 hidden or filtered rows" in said
    assert targets(path, "--data.sheet old") == [["1</s>"]]
    said = refused("inspect --data.sheet odl --data.train", path)
    assert "no sheet 'odl', but 'old' (hidden), 'new'" in said
    del book["new"]
    book.save(path)
    assert "has the sheets 'old' (hidden); choose" in refused("inspect --data.train", path)


@pytest.mark.parametrize("small_bytes", [0, 2**21], ids=["sampled", "counted"])
def test_a_stream_tells_of_a_hidden_and_a_bad_row_once(tmp_path, small_bytes):
    rows = [["prompt", "response"], *([f"q{n}", "a" * (n != 20)] for n in range(24))]
    book = load_workbook(path := workbook(tmp_path / "a.xlsx", t=rows))
    book["t"].row_dimensions[24].hidden = True
    book.save(path)
    with patch.multiple("data.stream", SMALL_BYTES=small_bytes, SAMPLE_CHARS=9, CHARS_AN_EXAMPLE=0):
        flags = "--data.stream --data.skip_invalid --data.eval_fraction 0"
        said = ok(tiny_run(path, tmp_path / "run", flags)).err.partition("Finished")[0]
    assert said.count("hidden or filtered rows") == said.count("skipped 1 bad record") == 1


def test_a_sheet_that_no_file_has_is_told(tmp_path, chats):
    rows = [["prompt", "response"], ["a", "1"]]
    one, other = workbook(tmp_path / "a.xlsx", one=rows), workbook(tmp_path / "b.xlsx", two=rows)
    for data in (one, chats):
        command = "inspect --data.sheet two --data.train", data
        assert "no sheet 'two'" in ok(*command).out
        assert "no sheet 'two'" not in ok(*command, "--data.eval", other).out


ROWS = [[f"P{n}", f"M{n}", "text" if n % 3 == 0 else None] for n in range(10)]


@pytest.mark.parametrize("kind", ["xlsx", "csv", "tsv"])
@pytest.mark.parametrize("title", [["Tickets"], ["Tickets", "Q4, 2026"], ["Acme", None, "March"]])
@pytest.mark.parametrize(
    "header, flags", [(TICKETS[0], FORMAT), (["Product", "Question", "Answer"], "")]
)
def test_the_columns_names_find_the_header_below_any_title(tmp_path, kind, title, header, flags):
    found = []
    for path, above in ((tmp_path / f"a.{kind}", []), (tmp_path / f"b.{kind}", [title, []])):
        if kind == "xlsx":
            workbook(path, t=[*above, header, *ROWS])
        else:
            with path.open("w", newline="") as file:
                dialect = "excel" if kind == "csv" else "excel-tab"
                csv.writer(file, dialect).writerows([*above, header, *ROWS])
        found.append([row["text"] for row in inspect(path, flags, "--data.skip_invalid")])
    assert found[0] == found[1] and len(found[0]) == 4
    assert " 5: " in refused("inspect --data.train", path, flags)


def test_a_cell_that_only_looks_like_a_header_is_none(tmp_path):
    path = workbook(tmp_path / "a.xlsx", t=[["Kind", "Body"], ["text", "Hi"], ["mail", "Bye"]])
    assert "'Kind', 'Body', which is no known shape" in refused("inspect --data.train", path)
    rows = [["text", "asked", "told"], ["Hi", "question", "answer"], ["Bye", "a", "b"]]
    assert len(inspect(workbook(tmp_path / "b.xlsx", t=rows))) == 2
    (path := tmp_path / "a.csv").write_text('Kind,Body\nfile,"Look:\nprompt,response\na,b"\n')
    assert "'Kind', 'Body', which is no known shape" in refused("inspect --data.train", path)


def test_a_column_with_no_heading_does_not_hide_the_header(tmp_path):
    rows = [["Title"], ["prompt", "response"], ["a", "1", "seen"], ["b", "2", "seen"]]
    assert targets(workbook(tmp_path / "a.xlsx", t=rows)) == [["1</s>"], ["2</s>"]]


def test_a_reply_that_gives_way_to_an_answer_is_told(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "reply": "b", "answer": "c"}])
    assert "answer is trained, and reply is not" in ok("inspect --data.train", path).out


@pytest.mark.parametrize("title", [["Reviews"], ["Reviews", "March"]])
def test_a_title_may_be_a_columns_name(tmp_path, title):
    rows = [title, ["id", "Reviews", "Stars"], ["R-0", "good", "5"], ["R-1", "reviews", "1"]]
    (tmp_path / "a.csv").write_text("\n".join(map(",".join, rows)))
    named = "--data.text_field Reviews"
    assert targets(workbook(tmp_path / "a.xlsx", t=rows), named) == [["good</s>"], ["reviews</s>"]]
    assert "is a title" in refused("inspect", named, "--data.train", tmp_path / "a.csv")


@pytest.mark.parametrize("flags", ["", "--data.text_field text"])
def test_a_text_that_lists_columns_names_moves_no_header(tmp_path, flags):
    (tmp_path / "a.csv").write_text('text\none\n"input, text, output"\ntext; reply\nlast\n')
    assert len(targets(tmp_path / "a.csv", flags)) == 4


def test_the_runs_own_config_keeps_its_system_prompt(tmp_path, chats):
    flags = "--train.max_steps 1 --data.system Acme", template("qwen3")
    ok(tiny_run(chats, run := tmp_path / "run", *flags))
    ok("export --config", run / "config.yaml", "--model.source", run, "--to", tmp_path / "out")
    assert "Acme" in prompt_of(tmp_path / "out")
    ok("export --model.source", run, template("smollm2"), "--to", tmp_path / "other")
    assert "Acme" not in prompt_of(tmp_path / "other")
