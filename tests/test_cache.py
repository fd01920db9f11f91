"""The cache of tokens: damage to it, and changes to the code that fills it."""

import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, chat_records, inspect, refused, words, write_jsonl


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def zero_middle(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) // 3 + 2000] = bytes(2000)
    path.write_bytes(data)


@pytest.mark.parametrize(
    "pattern, damage",
    [
        ("examples.arrow", zero_middle),
        ("counts.json", lambda path: path.write_text("")),
        ("examples.arrow", lambda path: path.unlink()),
        ("*.json", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_entry_is_made_again(cache, chats, pattern, damage):
    expected = inspect(chats, "--data.tokenizer bpe:280")
    for path in list(cache.rglob(pattern)):
        damage(path)
    assert inspect(chats, "--data.tokenizer bpe:280") == expected


@pytest.mark.parametrize("flags", ["--data.tokenizer bpe:300", "--data.train python-reference"])
def test_a_cache_folder_that_cannot_be_used_is_named(cache, chats, flags):
    cache.write_text("a file")
    assert "HF_DATASETS_CACHE" in refused("inspect --data.train", chats, flags)


@pytest.mark.long
def test_code_invalidates_the_cache_wherever_it_lies_and_a_comment_does_not(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "checkpoints", "tests"))
    data = write_jsonl(tmp_path / "a.jsonl", chat_records(3, seed=31))

    def tokenizes():
        command = words([sys.executable], source / "cli.py", "inspect --data.train", data)
        return b"Tokenizing" in subprocess.run(command, capture_output=True, check=True).stderr

    (source / "data/deeper").mkdir()
    module = source / "data/deeper/module.py"
    module.write_text('"""One."""\nLIMIT = 1\n')
    assert tokenizes()
    module.write_text('"""Two."""\n\nLIMIT = 1  # Why.\n')
    with next(source.glob("data/**/readers.py")).open("a") as file:
        file.write("# A remark.\n")
    assert not tokenizes()
    module.write_text("LIMIT = 2\n")
    assert tokenizes()
