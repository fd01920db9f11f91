"""The wheel, installed into a new environment and run from another folder."""

from pathlib import Path

from helpers import ROOT, TINY, installed, launcher, saved_steps, succeeds


def test_the_wheel_trains_alone_and_under_the_deepspeed_launcher(tmp_path):
    home, work = installed(tmp_path), tmp_path / "work"
    python = home / "bin/python"
    work.mkdir()
    (work / "data").mkdir()  # A user's folders must not shadow our modules of the same name.
    (work / "config.py").write_text("raise SystemExit('shadowed')")
    flags = ["train --config quickstart --train.max_steps 2 --data.max_examples 40", TINY]
    result = succeeds(home / "bin/llamatrain", *flags, cwd=work)
    assert "llamatrain generate --model.source checkpoints/quickstart" in result.stderr
    assert result.stdout.strip()

    chat = Path(ROOT, "tests/fixtures/chats.jsonl")
    on_zero = "--deepspeed_config ds_configs/zero3.json --output_dir zero --data.train"
    launch = [python, *launcher("deepspeed", 2)[1:]]
    succeeds(launch, "--module llamatrain.cli", *flags, on_zero, chat, cwd=work)
    assert saved_steps(work / "zero") == [2] and (work / "zero/best/engine").is_dir()
