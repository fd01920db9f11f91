"""The wheel, installed into a new environment and run from another folder."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from helpers import ROOT, TINY, launcher, saved_steps, words


def run(*command, **options):
    result = subprocess.run(words(*command), capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_the_wheel_trains_alone_and_under_the_deepspeed_launcher(tmp_path):
    source, home, work = tmp_path / "source", tmp_path / "env", tmp_path / "work"
    skipped = shutil.ignore_patterns(".*", "checkpoints", "build", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=skipped)
    run([sys.executable], "-m build --wheel --no-isolation --outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"llamatrain"}

    # The new environment borrows this one's libraries, which are gigabytes.
    venv.create(home)
    python = home / "bin/python"
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    run([sys.executable], "-m pip --python", python, "install --no-deps --no-index", wheel)

    work.mkdir()
    (work / "data").mkdir()  # A user's folders must not shadow our modules of the same name.
    (work / "config.py").write_text("raise SystemExit('shadowed')")
    flags = ["train --config quickstart --train.max_steps 2 --data.max_examples 40", TINY]
    result = run(home / "bin/llamatrain", *flags, cwd=work)
    assert "llamatrain generate --model.source checkpoints/quickstart" in result.stderr
    assert result.stdout.strip()

    chat = Path(ROOT, "tests/fixtures/chats.jsonl")
    on_zero = "--deepspeed_config ds_configs/zero3.json --output_dir zero --data.train"
    launch = [python, *launcher("deepspeed", 2)[1:]]
    run(launch, "--module llamatrain.cli", *flags, on_zero, chat, cwd=work)
    assert saved_steps(work / "zero") == [2] and (work / "zero/best/engine").is_dir()
