"""Tokenizers, windows, lengths, splits and the cache."""

import os
import subprocess
import sys
from pydoc_data.topics import topics

import faults
import pytest
import sentencepiece
from helpers import ROOT, TINY, chat_records, inspect, ok, refused, tiny_run, write_jsonl
from transformers import AutoTokenizer

from config.arguments import DataArguments, RunArguments
from data.records import corpus
from data.tokens import workers
from data.tokens.tokenizer import load_tokenizer
from trainer.data import load_data

PROSE = "\n".join(list(topics.values())[:6]) + "naïve  東京。🦙\n"


@pytest.fixture
def prose(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    return tmp_path / "prose.txt"


def all_ids(path, *flags):
    return [token for row in inspect(path, *flags) for token in row["input_ids"]]


def splits(path, fraction):
    data = DataArguments(train=[str(path)], seq_len=64, eval_fraction=fraction)
    return load_data(RunArguments(data=data), None, None)[1]


def test_bytes_is_a_real_tokenizer_whose_ids_are_the_bytes(tmp_path):
    load_tokenizer("bytes").save_pretrained(tmp_path)
    tokenizer, text = (
        AutoTokenizer.from_pretrained(tmp_path),
        "".join(map(chr, range(700))) + " 🦙 .",
    )
    assert tokenizer(text).input_ids == [256, *text.encode()]
    assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text


@pytest.mark.parametrize("length", [1, 6, 7, 8, 9, 15, 16, 40])
def test_every_token_of_running_text_is_a_target_once(tmp_path, length):
    text = ("abc de\nf" * 9)[:length]
    (tmp_path / "a.txt").write_text(text)
    rows = inspect(tmp_path / "a.txt", "--data.seq_len 8")
    assert "".join(target for row in rows for target in row["targets"]) == text + "</s>"
    assert all(len(row["input_ids"]) == 8 for row in rows[:-1]) and len(rows[-1]["input_ids"]) <= 8


def test_text_in_pieces_gets_sentencepieces_tokens_for_the_whole(
    prose, sentencepiece_file, monkeypatch
):
    monkeypatch.setattr(corpus, "PIECE_CHARS", 200)
    expected = sentencepiece.SentencePieceProcessor(str(sentencepiece_file)).encode(PROSE)
    assert all_ids(prose, "--data.tokenizer", sentencepiece_file) == [1, *expected, 2]


def test_text_with_no_safe_cut_loses_nothing(tmp_path, sentencepiece_file, monkeypatch):
    monkeypatch.setattr(corpus, "PIECE_CHARS", 7)
    (tmp_path / "a.txt").write_text("thestatement" * 9)
    (row,) = inspect(tmp_path / "a.txt", "--data.tokenizer", sentencepiece_file)
    assert row["targets"] == ["thestatement" * 9 + "</s>"]


def test_a_trained_bpe_is_saved_with_the_model_and_used_on_all_cores(prose, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "PIECE_CHARS", 200)
    monkeypatch.setattr(workers, "JOB_CHARS", 500)
    flags = "--data.tokenizer bpe:400 --data.seq_len 50"
    command = [
        "train",
        TINY,
        flags,
        "--train.max_steps 2 --data.train",
        prose,
        "--output_dir",
        tmp_path / "run",
    ]
    ok(*command, "--train.stop_at_step 1")
    ok(*command)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/best")
    assert len(tokenizer) == 400 and tokenizer.chat_template is None
    expected = tokenizer(PROSE).input_ids
    assert all_ids(prose, flags)[: len(expected)] == expected
    assert len(expected) < 0.7 * len(PROSE)


def test_a_fault_that_a_worker_finds_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "JOB_CHARS", 100)
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    )
    data = write_jsonl(
        tmp_path / "a.jsonl", [*chat_records(30), chat_records(1)[0] | {"tools": [{"name": "f"}]}]
    )
    assert "line 31" in refused(
        "inspect --data.train", data, "--data.chat_template", tmp_path / "t.jinja"
    )


def test_special_spellings_in_text_are_tokens_only_on_request(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "<s>a</s>"}])
    assert all_ids(data) == [256, *b"<s>a</s>", 257]
    assert "--data.special_tokens_in_text" in ok("inspect --data.train", data).out
    assert all_ids(data, "--data.special_tokens_in_text") == [256, 97, 257]


def test_long_chats_are_cut_or_dropped_and_counted(tmp_path):
    records = [{"prompt": "p" * p, "response": "r" * r} for p, r in [(1, 1), (1, 40), (40, 1)]]
    data = write_jsonl(tmp_path / "a.jsonl", records)
    rows = inspect(data, "--data.seq_len 32")
    assert [row["targets"] for row in rows] == [["r</s>"], ["r" * 6]]
    result = ok(
        "train", TINY, "--data.seq_len 32 --data.train", data, "--output_dir", tmp_path / "run"
    )
    assert (
        "1 are cut" in result.err
        and "1 are dropped" in result.err
        and "--data.seq_len 67" in result.err
    )
    assert len(inspect(data, "--data.seq_len 67")[2]["targets"]) == 1
    assert "nothing left to score" in refused("inspect --data.seq_len 20 --data.train", data)


def test_the_held_out_split_is_the_tail_of_running_text(prose):
    found = splits(prose, fraction=0.1)
    total = len(found.train) + len(found.eval)
    assert found.eval.rows.tolist() == list(range(total - round(total / 10), total))


def test_a_held_out_record_takes_its_windows_and_its_copies_along(tmp_path):
    records = [{"text": chr(ord("a") + n % 20) * 200} for n in range(60)]
    found = splits(write_jsonl(tmp_path / "a.jsonl", records), fraction=0.25)
    train, held = (
        {int(part[i].ids[1]) for i in range(len(part))} for part in (found.train, found.eval)
    )
    assert (len(train), len(held), train & held) == (15, 5, set())


def test_max_examples_reads_no_further(tmp_path, prose):
    data = write_jsonl(tmp_path / "a.jsonl", [*chat_records(3), {"broken": 1}])
    assert len(inspect(data, "--data.max_examples 3")) == 3
    assert len(inspect(prose, "--data.max_examples 3 --data.seq_len 16")) == 3


def test_inspect_and_training_report_duplicates_and_overlap(tmp_path):
    records = chat_records(5)
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "\x1b[2J[red]", "response": "x"}, *records, records[0]]
    )
    flags = ["--data.train", data, "--data.eval", write_jsonl(tmp_path / "b.jsonl", records[3:])]
    shown = ok("inspect", flags).out
    for part in ("⟦x</s>⟧", "\\x1b[2J[red]", "Duplicates  1", "Overlap     2", "Lengths in tokens"):
        assert part in shown
    assert (
        "2 of the 2 eval records" in ok("train", TINY, flags, "--output_dir", tmp_path / "run").err
    )


def test_the_cache_is_reused_until_something_that_matters_changes(tmp_path):
    data, template = (
        write_jsonl(tmp_path / "a.jsonl", chat_records(3, seed=77)),
        tmp_path / "t.jinja",
    )
    template.write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")

    def tokenizes(*flags):
        return (
            "Tokenizing"
            in ok("inspect --data.chat_template", template, "--data.train", data, *flags).err
        )

    assert tokenizes() and not tokenizes()
    assert tokenizes("--data.seq_len 99") and not tokenizes("--data.eval_fraction 0.5")
    before = data.stat()
    data.write_text(data.read_text().replace("user", "USER"))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokenizes()
    template.write_text("!" + template.read_text())
    assert tokenizes()


def test_processes_that_start_together_tokenize_once(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", chat_records(2000, seed=78))
    command = [sys.executable, ROOT / "cli.py", "inspect", "--data.train", data]
    both = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(2)
    ]
    (first, first_log), (second, second_log) = (
        process.communicate(timeout=120) for process in both
    )
    assert first == second != b""
    assert (first_log + second_log).count(b"Tokenizing") == 1


def test_shifted_windows_tile_the_text_elsewhere_and_spare_the_held_out_tail(tmp_path):
    text = "".join(f"{n:04}" for n in range(100))
    (tmp_path / "a.txt").write_text(text)
    flags = "--data.seq_len 16 --data.shift_windows --train.batch_size 99 --train.max_steps 3"
    with faults.steps_seen() as epochs:
        ok(tiny_run(tmp_path / "a.txt", tmp_path / "run", flags))
    tilings = [sorted(windows, key=text.index) for windows in epochs]
    whole = [windows[0] + "".join(window[1:] for window in windows[1:]) for windows in tilings]
    assert text.startswith(whole[0]) and len(whole[0]) == len(text) - 32
    assert all(whole[0].endswith(other) and len(other) > len(whole[0]) - 16 for other in whole)
    assert len({windows[5] for windows in tilings}) == 3
