"""The manual's samples work, and it names nothing that is not there."""

import io
import re
import shlex
import subprocess
import sys

import pytest
from helpers import ROOT, inspect, metrics, ok, refused, tiny_run

from config.arguments import RunArguments, options
from config.parsing import recipe_names
from config.verbs import VERBS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = "--train.max_steps 3 --train.eval_examples 4 --data.max_examples 40"


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run_in_small(page, monkeypatch, model=""):
    """A launcher's command runs on one rank. The first of two like runs is stopped early."""
    results = []
    for words in commands(page):
        words = [model if word.startswith("HuggingFaceTB/") else word for word in words]
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
        if "train.py" in words:
            layout = (
                "--deepspeed" if words[0] == "deepspeed" else "--train.stop_at_step 1" * bool(model)
            )
            results.append(ok("train", words[words.index("train.py") + 1 :], SMALL, layout))
        elif "cli.py" in words:
            results.append(ok(words[2:], "--max_new_tokens 4" * (words[2] in ("chat", "generate"))))
        elif words[0] == "python":
            subprocess.run([sys.executable, ROOT / words[1], *words[2:]], check=True)
        else:
            assert words[0] == "make"
    return results


def test_the_readme_runs(tmp_path, monkeypatch, chats):
    monkeypatch.chdir(tmp_path)
    ok(tiny_run(chats, tmp_path / "published", "--train.max_steps 1"))
    (tmp_path / "chats.csv").write_text(
        "prompt,response\n" + "".join(f"{n}?,{n}!\n" for n in range(30))
    )
    results = run_in_small("README.md", monkeypatch, model="published")
    assert "Resuming from" in results[2].err
    assert (tmp_path / "checkpoints/chat/report.html").exists() and (
        tmp_path / "chat.gguf"
    ).exists()


def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_in_small("docs/tutorial.md", monkeypatch)
    folder = tmp_path / "checkpoints/tutorial"
    assert "eval_accuracy" in metrics(folder / "dpo")[-1]
    assert "eval_score" in metrics(folder / "grpo")[-1]
    assert (folder / "hf/model.safetensors").exists() and (folder / "model.gguf").exists()


@pytest.mark.parametrize("page", ["data.md", "methods.md"])
def test_every_sample_record_gives_an_example(tmp_path, page):
    blocks = re.findall(r"```json\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    for samples in blocks:
        (tmp_path / "samples.jsonl").write_text(samples)
        flags = "--data.chat_template builtin", "--task kto" * ("kto_tag" in samples)
        assert len(inspect(tmp_path / "samples.jsonl", *flags)) == samples.count("\n")
    assert blocks


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_options_recipes_and_links_exist(page):
    text, groups = page.read_text(), [RunArguments, *(own for _, own in VERBS.values() if own)]
    known = {key for group in groups for key, _, _ in options(group)}
    assert set(re.findall(r"--(\w+\.\w+)", text)) <= known
    assert set(re.findall(r"train\.py --config ([\w-]+) ", text)) <= set(recipe_names())
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_each_option_of_trl_that_the_manual_lists_is_answered_with_ours():
    table = (ROOT / "docs/migrating.md").read_text().partition("## From a DeepSpeed")[0]
    for theirs, ours in re.findall(r"^\| (.*?) \| (.*) \|$", table, re.MULTILINE):
        for name in re.findall(r"`([a-z][a-z_\d]+)`", theirs):
            if name == "deepspeed":  # It is ours too.
                continue
            said, options = refused(f"train --{name} 1"), re.findall(r"--[\w.]+", ours)
            assert "--help" not in said and (not options or any(o in said for o in options)), name
