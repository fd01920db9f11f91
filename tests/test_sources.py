"""Which files are read, and which of their examples are held out."""

import re

import pytest
from helpers import TINY, chat_records, evaluate, metrics, ok, refused, targets, write_jsonl


def folder_of(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / name, [{"text": name}])
    return folder


def read(source, *flags):
    return [target.removesuffix("</s>") for (target,) in targets(source, *flags)]


def shares(*flags):
    found = re.findall(r"([\d,]+) trained, ([\d,]+) held out", ok("inspect", *flags).out)
    return [tuple(int(number.replace(",", "")) for number in both) for both in found]


@pytest.fixture
def texts(tmp_path):
    """Of 1,000 windows of a, and of 40 windows of b."""
    (tmp_path / "texts").mkdir()
    for name, windows, letter in (("web.txt", 1000, "a"), ("x-domain.txt", 40, "b")):
        (tmp_path / "texts" / name).write_text(letter * (16 * windows - 1))
    return sorted((tmp_path / "texts").iterdir())


def test_every_training_file_of_a_folder_is_read(tmp_path):
    names = ["train.jsonl", "training_2.jsonl", "web-dev-questions.jsonl", "web_evaluation.jsonl"]
    assert read(folder_of(tmp_path, *names)) == names


@pytest.mark.parametrize(
    "train, test",
    [
        ("trainset.jsonl", "testset.jsonl"),
        ("myTrainData.jsonl", "myTestData.jsonl"),
        ("qa_train1.jsonl", "qa_heldout.jsonl"),
        ("unit_test_train.jsonl", "unit_test_dev.jsonl"),
        ("gsm8ktrain.jsonl", "gsm8ktest.jsonl"),
        ("train.jsonl", "held_out.jsonl"),
        ("train/a.jsonl", "tests/a.jsonl"),
        ("wiki.train.jsonl", "wiki.valid.jsonl"),
        ("train/test_cases.jsonl", "test/a.jsonl"),
    ],
)
def test_a_test_file_is_left_out_and_named(tmp_path, train, test):
    folder_of(tmp_path, train, test, "notes.pdf")
    assert read(tmp_path) == read(tmp_path / "**/*.jsonl") == [train]
    shown = ok("inspect --data.train", tmp_path).out
    assert f"files read  {train}\n" in shown and re.search(f"left out .*notes.pdf.*{test}", shown)


def test_a_test_file_that_the_shell_names_is_warned_of(tmp_path):
    files = sorted(folder_of(tmp_path, "train.jsonl", "test.jsonl").iterdir())
    assert "test.jsonl is named as eval data" in ok("inspect --data.train", files).out


@pytest.mark.parametrize("source", [".", "**/*.json*"])
def test_a_run_folder_below_the_data_is_no_data(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "chats.jsonl", chat_records(20))
    command = "train", TINY, "--train.max_steps 2 --output_dir out --data.train", source
    ok(*command, "--train.stop_at_step 1")
    assert "Resuming" in ok(*command).err
    assert "is a run folder" in refused("inspect --data.train out")


def test_each_source_gives_its_own_share(texts, tmp_path):
    assert shares("--data.seq_len 16 --data.train", texts) == [(950, 50), (38, 2)]
    few, many = (
        write_jsonl(tmp_path / f"{count}.jsonl", [{"text": f"{count} {n}"} for n in range(count)])
        for count in (9, 400)
    )
    assert shares("--data.train", few, many) == [(8, 1), (380, 20)]


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_small_text_file_is_trained(texts, tmp_path, as_folder):
    ok(
        *(
            "train",
            TINY,
            "--data.seq_len 16 --train.batch_size 64 --optim.lr 2e-2 --train.epochs 3",
        ),
        *("--data.train", texts[0].parent if as_folder else texts, "--output_dir", tmp_path / "r"),
    )
    assert evaluate(tmp_path / "r/latest", "--data.eval", texts[1])["loss"] < 1


def test_tiny_files_are_held_out_only_if_there_are_many(texts):
    for number in range(100):
        (texts[0].parent / f"tiny{number}.md").write_text(f"note {number}")
    tiny = sorted(texts[0].parent.glob("*.md"))
    assert shares("--data.seq_len 16 --data.train", texts[0], tiny[:3])[1:] == [(1, 0)] * 3
    assert shares("--data.seq_len 16 --data.train", texts[0].parent / "*.md") == [(95, 5)]


def test_by_default_no_more_is_held_out_than_is_scored(texts, tmp_path):
    flags = "--data.seq_len 16 --train.eval_examples 26 --data.train", texts
    assert shares(*flags) == [(975, 25), (39, 1)]
    assert shares(*flags, "--data.eval_fraction 0.1") == [(900, 100), (36, 4)]
    result = ok("train --train.max_steps 1", TINY, *flags, "--output_dir", tmp_path / "r")
    assert "Train   1,014 examples" in result.err and "Eval    26 examples" in result.err
    measured = evaluate(tmp_path / "r", "--data.train", texts)["loss"]
    assert measured == pytest.approx(metrics(tmp_path / "r")[-1]["eval_loss"], abs=1e-5)

    long = write_jsonl(tmp_path / "a.jsonl", [{"text": f"{n:3}" * 21} for n in range(400)])
    assert shares("--data.seq_len 16 --train.eval_examples 10 --data.train", long) == [(1592, 8)]


def test_a_record_that_is_most_of_its_source_gives_its_tail(tmp_path):
    books = [write_jsonl(tmp_path / f"{c}.jsonl", [{"text": c * (16 * 100 - 1)}]) for c in "ab"]
    assert shares("--data.seq_len 16 --data.train", books) == [(95, 5)] * 2
