"""The same records in any container, and files as people save them."""

import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import chat_records, inspect, ok, refused, write_jsonl, write_table
from hypothesis import given, settings
from hypothesis import strategies as st

from data.records import readers

PAIRS = [
    {"prompt": 'Say "hi", twice; then\tstop', "response": "hi,\nhi"},
    {"prompt": "Größe?\u2029", "response": " 007 "},
    {"prompt": "Nothing", "response": "NA"},
]


def replies(path, *flags):
    return [t.removesuffix("</s>") for row in inspect(path, *flags) for t in row["targets"]]


def hub_layout(folder, records):
    (folder / "data").mkdir(parents=True)
    write_table(folder / "data/a.csv", records)
    write_table(folder / "data/b.csv", records[:1])
    write_table(folder / "data/c.csv", records[1:2])
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  default: true\n  data_files:\n"
        "  - {split: train, path: data/a.csv}\n  - {split: test, path: data/b.csv}\n"
        "- config_name: other\n  data_files:\n  - {split: train, path: data/c.csv}\n---\n"
    )
    return folder


def containers(folder, records):
    lines = write_jsonl(folder / "a.jsonl", records).read_bytes()
    array = json.dumps(records, indent=2, ensure_ascii=False).encode()
    for name, content in {
        "b.json": lines,
        "c.json": array,
        "d.jsonl": array,
        "E.JSONL": lines,
    }.items():
        (folder / name).write_bytes(content)
    (folder / "f.jsonl.gz").write_bytes(gzip.compress(lines))
    with pa.output_stream(folder / "g.jsonl.zst", compression="zstd") as file:
        file.write(lines)
    write_table(folder / "h.csv", records)
    write_table(folder / "i.tsv", records, "\t")
    write_table(folder / "j.csv", records, ";")
    pq.write_table(pa.Table.from_pylist(records), folder / "k.parquet")
    dataset = datasets.Dataset.from_list(records)
    dataset.save_to_disk(folder / "l")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(folder / "m")
    (folder / "n").mkdir()
    for index, record in enumerate(records):
        write_jsonl(folder / f"n/part-{index}.jsonl", [record])
    (folder / "n/README.md").write_text("What this folder holds.")
    hub_layout(folder / "o", records)
    return [*sorted(folder.iterdir()), folder / "n/*.jsonl", sorted((folder / "n").glob("*.jsonl"))]


@pytest.mark.parametrize(
    "records", [PAIRS, chat_records(3), [{"text": "one\n\ntwo, three"}, {"text": "1.50"}]]
)
def test_every_container_gives_the_same_examples(tmp_path, records):
    first, *others = containers(tmp_path, records)
    expected = inspect(first)
    assert len(expected) == len(records)
    for other in others:
        assert inspect(other) == expected, other


# In a table a carriage return is a line end, as the test of line ends shows.
TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r")).filter(str.strip)
TRICKY = st.lists(
    TEXT | st.sampled_from(['"', ",", ";", "\t", "\n", "</s>.", "\0", "\\", "NA"]), min_size=1
)


@settings(max_examples=15)
@given(st.lists(TRICKY.map("".join).filter(str.strip), min_size=2, max_size=4))
def test_arbitrary_text_arrives_as_written_from_every_container(tmp_path_factory, texts):
    records = [{"prompt": text[::-1], "response": text} for text in texts]
    first, *others = containers(tmp_path_factory.mktemp("any"), records)
    expected = inspect(first)
    assert [row["targets"] for row in expected] == [[f"{text}</s>"] for text in texts]
    assert all(inspect(other) == expected for other in others)


@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt", "a.md"])
def test_a_byte_order_mark_and_line_ends_change_nothing(tmp_path, name, ending):
    clean, saved = tmp_path / name, tmp_path / f"saved-{name}"
    text = {
        ".jsonl": "".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in PAIRS),
        ".json": json.dumps(PAIRS, indent=1),
        ".csv": write_table(tmp_path / "table", PAIRS).read_text(),
    }.get(clean.suffix, "Roses are red,\n\nviolets are blue,\n  and so on.\n")
    clean.write_bytes(text.encode())
    saved.write_bytes(b"\xef\xbb\xbf" + text.encode().replace(b"\n", ending))
    assert inspect(saved) == inspect(clean)
    is_text = clean.suffix in (".txt", ".md")
    assert replies(saved) == ([text] if is_text else [pair["response"] for pair in PAIRS])


def test_an_untidy_table_reads_like_a_clean_one(tmp_path):
    untidy = '\n;;\n id ; PROMPT ;"Response ";\n1;a, b;x;\n;;;\n\na2;c;"y;z";\n'
    (tmp_path / "untidy.CSV").write_text(untidy)
    clean = write_jsonl(
        tmp_path / "a.jsonl",
        [{"prompt": "a, b", "response": "x"}, {"prompt": "c", "response": "y;z"}],
    )
    assert inspect(tmp_path / "untidy.CSV") == inspect(clean)
    (tmp_path / "spaced.csv").write_text('id, prompt, response\n1, "a, b", x\n2, c, y;z\n')
    assert inspect(tmp_path / "spaced.csv") == inspect(clean)


def test_no_cell_is_retyped(tmp_path):
    answers = ["None", "NA", "N/A", "null", "nan", "007", "1.50", "3"]
    records = [{"question": "q", "answer": answer} for answer in answers]
    assert replies(write_table(tmp_path / "a.csv", records)) == answers
    assert replies(hub_layout(tmp_path / "hub", records)) == answers

    spelled = ['"four"', "4", "1.0", "2.50", "1e3", "true"]
    lines = (f'{{"id": {s}, "question": "q", "answer": {s}}}\n' for s in spelled)
    (tmp_path / "a.jsonl").write_text("".join(lines))
    assert replies(tmp_path / "a.jsonl") == [s.strip('"') for s in spelled]


def test_a_record_that_spans_many_blocks_is_read_whole(tmp_path):
    records = [{"text": "word " * 4_000_000}, {"text": "end"}]
    (tmp_path / "array.json").write_text(json.dumps(records, indent=1))
    for path in (write_jsonl(tmp_path / "lines.jsonl", records), tmp_path / "array.json"):
        assert [dict(record.columns) for record in readers.read_records(path)] == records


@given(st.integers(1, 30))
def test_json_does_not_depend_on_where_blocks_end(tmp_path_factory, size):
    records = [{"a": [1.5e-3, True, None, "x\\é\n😀"], "b": -10}, {"c": {"d": "]"}}]
    path = tmp_path_factory.mktemp("blocks") / "a.json"
    path.write_text(json.dumps(records, indent=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("data.files.text.BLOCK_BYTES", size)
        found = list(readers.read_records(path))
    assert [dict(record.columns) for record in found] == records
    assert found[1].where == f"{path}, line 11"


GOOD = b'{"prompt": "a", "response": "b"}\n'


@pytest.mark.parametrize(
    "name, content, named",
    [
        (
            "a.jsonl",
            GOOD + b'{"prompt": "a", "resp\n' + GOOD,
            "line 2 starts a record that is bad JSON",
        ),
        ("a.jsonl", GOOD + b"\n\nhello\n", "line 4 must start a JSON object"),
        ("a.json", b"[" + GOOD + b"," + GOOD, "no closing ]"),
        ("a.jsonl", GOOD + b'{"prompt": "a", "response": null}', "line 2: response is empty"),
        ("a.jsonl", GOOD + b'{"prompt": "a"}', "line 2: the columns are 'prompt'"),
        (
            "a.jsonl",
            GOOD + b'{"prompt": "a", "response": {"x": 1}}',
            "line 2: response must be text",
        ),
        ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', "line 2 has '\\ud83d'"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000 + b"}", "line 1 is nested more than 64"),
        ("a.jsonl", b'{"messages": ' + b"[" * 70 + b"]" * 70 + b"}", "nested more than 64"),
        ("a.jsonl", b"\n\n", "is empty"),
        ("a.txt", b"", "is empty"),
        ("a.csv", b"", "is empty"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2 is not UTF-8"),
        ("a.csv", "prompt,response\na,b\n".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.txt", "Plain words.".encode("utf-16-le"), "line 1 is not UTF-8 text: it has NULs"),
        ("a.csv", "text\na\n".encode("utf-16-be"), "line 1 is not UTF-8 text: it has NULs"),
        ("a.tsv", b'prompt\tresponse\na\tb\nc\t"d\ne\tf\ng\t5"\n', "line 3 has a cell that starts"),
        (
            "a.tsv",
            b'prompt\tresponse\tid\na\t"b\t1\nc\td\n\te"\t3\n',
            "line 2 has a cell that starts",
        ),
        ("a.csv", b"prompt,response\na,b\n\xe9,b\n", "line 3 is not UTF-8"),
        ("a.csv", b'prompt,response\n"a\nb",c\nd,\n', "line 4: response is empty"),
        ("a.csv", b"My data\nasked,told\na,b\n", "line 1 has 1. If that line is a title"),
        ("a.csv", b"My data,\nasked,told\na,b\n", "is a title"),
        ("a.csv", b"a,b\nc,d\n", "A table needs a header"),
        ("a.csv", b"prompt,response\n", "no row follows"),
        ("a.csv", b"prompt,response,\na,b,c\n", "line 2 has 3 cells"),
        ("a.jsonl", b'{"prompt": "a", "response": NaN}', "line 1: response is empty"),
        ("a.csv", b'prompt,response\na,"b\nc,d\n', "line 2 has broken quotes"),
        ("a.csv", b"prompt,Prompt,response\na,b,c\n", "'prompt' is there twice"),
        ("a.jsonl.gz", gzip.compress(GOOD * 99)[:-20], "cannot be read"),
        ("a.parquet", b"no", "cannot be read"),
        ("a.xls", b"no", "must end in one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, named):
    (tmp_path / name).write_bytes(content)
    message = refused("inspect --data.train", tmp_path / name)
    assert named in message and name in message


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARS", 1000)
    (write_table if name == "a.csv" else write_jsonl)(tmp_path / name, [{"text": "a" * 2000}])
    assert "1000" in refused("inspect --data.train", tmp_path / name).replace(",", "")


def test_a_hub_data_sets_configuration_and_splits_are_chosen(tmp_path):
    hub = hub_layout(tmp_path / "hub", PAIRS)
    assert replies(hub, "--data.split test") == ["hi,\nhi"]
    assert replies(hub, "--data.config other") == [" 007 "]
    assert "train, test" in refused("inspect --data.split dev --data.train", hub)
    assert "'main', 'other'" in refused("inspect --data.config none --data.train", hub)
    assert "Eval        1 examples" in ok("inspect --data.eval_split test --data.train", hub).out


def test_a_folders_test_file_is_not_trained_on(tmp_path):
    write_jsonl(tmp_path / "my_train.jsonl", PAIRS[:1])
    write_jsonl(tmp_path / "my_test.jsonl", PAIRS[1:])
    assert replies(tmp_path) == ["hi,\nhi"]
    assert (
        "Eval        2 examples"
        in ok("inspect --data.train", tmp_path, "--data.eval", tmp_path).out
    )
    (tmp_path / "my_train.jsonl").rename(tmp_path / "extra.jsonl")
    assert "extra.jsonl is named after none" in refused("inspect --data.train", tmp_path)


def test_a_header_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARS", 1000)
    (tmp_path / "a.csv").write_text("a" * 2000 + "\nb\n")
    assert "line 1 starts a record of more" in refused("inspect --data.train", tmp_path / "a.csv")
