"""Training starts itself over once, with glibc's settings, and leaves other programs alone."""

import json
import os
import platform
import pstats
import subprocess
import sys

import pytest
from helpers import ROOT, assert_same_curves, tiny_run, words

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
DRIVER = "import runpy, sys; sys.path[0] = '.'; runpy.run_path('train.py', run_name='__main__')"
NOTE_START = "import os; print('START', os.getpid(), os.environ.get('GLIBC_TUNABLES'), flush=True)"


def starts(folder, *command, **environment):
    (folder / "sitecustomize.py").write_text(NOTE_START)
    clean = {key: value for key, value in os.environ.items() if key != "GLIBC_TUNABLES"}
    result = subprocess.run(
        [sys.executable, *command, "--help"],
        env=clean | {"PYTHONPATH": str(folder)} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 0 and result.stdout.count("usage:") == 1, result.stderr
    return [line.split()[1:] for line in result.stdout.splitlines() if line.startswith("START")]


@pytest.mark.parametrize("command", ["train.py", "-u -m cli --local_rank=0 train"])
def test_the_process_keeps_its_id_and_the_users_own_settings_win(tmp_path, command):
    own = "glibc.malloc.tcache_count=3"
    (first, _), (second, settings) = starts(tmp_path, *command.split(), GLIBC_TUNABLES=own)
    assert first == second
    assert "mxfast=0" in settings and settings.endswith(f":{own}")


def test_other_programs_and_verbs_start_once(tmp_path):
    (tmp_path / "train.py").write_text(DRIVER)
    assert len(starts(tmp_path, tmp_path / "train.py")) == 1
    assert len(starts(tmp_path, "cli.py", "generate")) == 1
    assert len(starts(tmp_path, "train.py", MALLOC_MMAP_MAX_="65536")) == 1


def test_a_profiler_gets_to_write_its_file(tmp_path, chats):
    flags = tiny_run(chats, tmp_path / "run", "--train.max_steps 1")[1:]
    command = words([sys.executable], "-m cProfile -o", tmp_path / "profile", "train.py", flags)
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True, timeout=120)
    assert any(name == "train_step" for _, _, name in pstats.Stats(str(tmp_path / "profile")).stats)


TWICE = """
import json, sys, threading, train
first, *others = json.loads(sys.argv[1])
(thread := threading.Thread(target=train.main, args=[first])).start()
thread.join()
for argv in others:
    train.main(argv)
"""


def test_main_can_be_called_from_a_thread_and_again_on_any_path(tmp_path, chats):
    layouts = {
        "thread": "--deepspeed",
        "zero3": "--deepspeed_config zero3",
        "plain": "",
        "again": "--deepspeed",
    }
    runs = [tiny_run(chats, tmp_path / n, "--train.max_steps 2", f)[1:] for n, f in layouts.items()]
    command = [sys.executable, "-c", TWICE, json.dumps(runs)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    for name in layouts:
        assert_same_curves(tmp_path / name, tmp_path / "plain", 1e-4)
