"""The manual's samples work, and it names nothing that is not there."""

import re

import pytest
from helpers import ROOT, inspect

from config.arguments import RunArguments, options
from config.parsing import recipe_names
from config.verbs import VERB_ARGUMENTS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["data.md", "methods.md"])
def test_every_sample_record_gives_an_example(tmp_path, page):
    samples = "".join(
        re.findall(r"```json\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    )
    (tmp_path / "samples.jsonl").write_text(samples)
    assert len(
        inspect(tmp_path / "samples.jsonl", "--data.chat_template builtin")
    ) == samples.count("\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_options_recipes_and_links_exist(page):
    text, groups = page.read_text(), [RunArguments, *VERB_ARGUMENTS.values()]
    known = {key for group in groups for key, _, _ in options(group())}
    assert set(re.findall(r"--(\w+\.\w+)", text)) <= known
    assert set(re.findall(r"train\.py --config ([\w-]+) ", text)) <= set(recipe_names())
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
