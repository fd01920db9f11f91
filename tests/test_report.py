"""The HTML report."""

from html.parser import HTMLParser
from unittest.mock import patch

import faults
import pytest
from helpers import ROOT, call, data_for, evaluate, metrics, ok, refused, tiny_run, write_jsonl

from runs.report.page import ReportedRun

MARKUP = '<img src=x onerror="alert(1)"></td>{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def of_class(self, name):
        return [found for _, found in self.tags if name in found.get("class", "").split()]


@pytest.fixture(scope="module")
def root(tmp_path_factory, chats):
    root = tmp_path_factory.mktemp("report")
    command = tiny_run(
        chats, root / "<b>one", "--train.sample_tokens 5 --train.sample_prompt", [MARKUP]
    )
    ok(command, "--train.stop_at_step 8")
    with faults.infinite_gradient(0, [12]):
        ok(command)
    ok(tiny_run(chats, root / "two", "--optim.lr 0.001 --train.max_steps 1 --data.eval_fraction 0"))
    return root


def test_a_run_ends_with_a_report_that_marks_its_best_its_resume_and_its_skip(root):
    page = Page(root / "<b>one/report.html")
    (best,), (resume,), (skip,) = map(page.of_class, ("best", "resume", "skip"))
    x_of = [point.split(",")[0] for point in page.of_class("train")[0]["points"].split()]
    assert (best["cx"], resume["x1"], skip["x1"]) == (x_of[20 - 1], x_of[8 - 1], x_of[12 - 1])
    assert (root / "<b>one/best").readlink().name in page.text
    assert "40 examples" in page.text


def test_text_stays_text_and_nothing_is_fetched(root):
    page = Page(root / "<b>one/report.html")
    assert MARKUP in page.text and "<b>one" in page.text
    assert not {tag for tag, _ in page.tags} & {"img", "script", "link", "b"}
    assert not any({"src", "href"} & found.keys() for _, found in page.tags)


def test_several_runs_show_the_settings_that_differ(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ok("report", root / "<b>one", root / "two").out == f"{tmp_path / 'report.html'}\n"
    page = Page(tmp_path / "report.html")
    differing = page.text.partition("Settings that differ")[2].partition("Model")[0]
    assert "optim.lr0.0030.001" in differing and "model.dim" not in differing
    assert len(page.of_class("train")) == 2


def test_a_stored_run_has_a_report_and_another_folder_has_none(tmp_path):
    ok("report", ROOT / "tests/fixtures/v1-zero3", "--to", tmp_path / "old.html")
    assert "step-000002" in Page(tmp_path / "old.html").text
    assert "no run folder" in refused("report", tmp_path)


ENDINGS = {
    "finished": "",
    "paused": "--train.stop_at_step 3",
    "interrupted": "--train.time_limit_minutes 1e-9",
    "stopped early": "--optim.lr 0 --train.early_stopping 1",
    "diverged": "--optim.lr 50 --train.rollbacks 1",
}


def test_the_summary_the_report_and_the_ranking_say_how_each_run_ended(tmp_path, chats):
    for kind, flags in ENDINGS.items():
        said = call(tiny_run(chats, tmp_path / kind[:4], flags)).err
        text = Page(tmp_path / kind[:4] / "report.html").text
        assert kind in text and "rests on only 5 records" in text
        if kind == "stopped early":
            assert "stopped early: 1 evaluations in a row" in said
            assert "Warned earlier: the evaluation rests on" in said and "Final eval loss" in said
    assert "lower --optim.lr" in text and "Best eval loss" in text and "Final eval loss" in text

    folders = [tmp_path / name for name in ("dive", "stop", "fini")]
    header, *rows = ok("report", *folders, "--to", tmp_path).err.splitlines()
    assert "optim.lr" in header and "eval_every" not in header
    assert [row.split()[1] for row in rows] == ["fini", "stop", "dive"]
    assert f"{min(x.get('eval_loss', 9) for x in metrics(folders[2])):.4f}" in rows[0]


def test_a_resume_lists_only_what_the_user_changed(tmp_path, chats):
    command = "train --model.dim 16 --data.train", chats, "--output_dir", tmp_path
    ok(*command, "--train.max_steps 5")
    said = ok(*command, "--train.max_steps 400 --train.stop_at_step 6").err.splitlines()
    assert [x for x in said if "Changed" in x] == [
        "Changed: --train.max_steps was 5 and is now 400"
    ]


def test_a_run_that_died_after_its_last_save_is_finished_once_repeated(tmp_path, chats):
    command = tiny_run(chats, tmp_path, "--train.max_steps 2")
    with patch("trainer.summary.close_run", side_effect=SystemExit(137)):
        assert call(command).code == 137
    ok("report", tmp_path)
    assert "not ended" in Page(tmp_path / "report.html").text
    assert "already finished" in ok(command).err
    page = Page(tmp_path / "report.html").text
    assert "finished" in page and "not ended" not in page and "too soon to learn" in page


def test_a_branch_with_other_eval_data_shows_none_of_its_parents_losses(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "parent", "--train.max_steps 10"))
    digits = write_jsonl(tmp_path / "n.jsonl", [{"text": str(7**n)} for n in range(40, 50)])
    flags = "--data.eval", digits, "--resume_from", tmp_path / "parent/latest"
    ok(command := tiny_run(chats, tmp_path / "branch", *flags), "--train.stop_at_step 11")
    run = ReportedRun.read(tmp_path / "branch", "")
    assert "eval_loss" not in run.line_of_best()
    expected = evaluate(tmp_path / "parent/latest", "--data.eval", digits)["loss"]
    ok(command)
    assert f"{expected:.4f}" in Page(tmp_path / "branch/report.html").text
    ok("export --model.source", tmp_path / "branch", "--to", tmp_path / "out")
    assert "the run's last part" in (tmp_path / "out/README.md").read_text()


def test_the_ranking_says_where_losses_are_on_other_scales(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "base", "--train.max_steps 1"))
    pairs, runs = data_for("--task dpo", tmp_path, chats), [tmp_path / "0.1", tmp_path / "1"]
    for run in runs:
        flags = "--task dpo --train.max_steps 1 --dpo.beta", run.name
        ok(tiny_run(pairs, run, *flags, "--model.source", tmp_path / "base"))
    assert "differ in --dpo.beta, so" in ok("report", *runs, "--to", tmp_path).err
