"""A command as a whole process."""

import atexit
import io
import os
import platform
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# torch's aligned blocks leave crumbs beside them. While glibc caches the crumbs, a freed block is
# just too small to be used again, and the heap grows by up to 40%.
NO_CRUMBS = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
RESTARTED = "LLAMATRAIN_RESTARTED"


def restart_with_tuned_heap() -> None:
    """glibc reads these settings only as a program starts. The process keeps its id."""
    if not os.environ.pop(RESTARTED, "") and may_tune_heap() and _is_own_process():
        tunables = ":".join(filter(None, [NO_CRUMBS, os.environ.get("GLIBC_TUNABLES")]))
        environment = os.environ | {"GLIBC_TUNABLES": tunables, RESTARTED: "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def may_tune_heap() -> bool:
    return platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ


def _is_own_process() -> bool:
    """A debugger, a notebook or a user's script that runs ours must not be started over."""
    here = Path(__file__).resolve()
    ours = here, here.parents[1] / "train.py", here.parents[1] / "cli.py"
    callers = (Path(frame.filename) for frame in traceback.extract_stack())
    return all(
        caller.resolve() in ours or caller.name in ("llamatrain", "<frozen runpy>")
        for caller in callers
    )


def as_process(main: Callable[[], None]) -> None:
    """Run `main`, then leave without Python's teardown.

    A gloo thread outlives its process group. If it frees its last tensor during the teardown,
    the process aborts, and a finished run looks as if it had crashed.
    """
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # Closed. The next file to be opened would take its number.
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            setattr(sys, name, os.fdopen(number, "w" if number else "r"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Any locale must take a model's text.
    code = 0
    try:
        main()
    except SystemExit as end:
        code = int(end.code or 0)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)
