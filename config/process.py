"""What is done to the whole process, and so only where llamatrain is the program that was started.

docs/performance.md has what each of these gains.
"""

import atexit
import ctypes
import gc
import io
import os
import platform
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

# torch's aligned blocks leave fragments beside them. While glibc caches those, a freed block is
# just too small to be used again, and the heap grows by up to 40%.
SMALL_CACHES_OFF = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
HEAP = f"{SMALL_CACHES_OFF}:glibc.malloc.hugetlb=1"  # With huge pages it grows in far fewer faults.
RESTARTED = "LLAMATRAIN_RESTARTED"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # As in malloc.h.
FEW_COLLECTIONS = 10**6  # Imports make no garbage, and searching it takes a quarter of their time.
leaving = threading.Event()  # Set while a run is on its way out, and must not outwait an outage.


def run_program(main: Callable[[], None], trains: bool) -> None:
    if not _is_own_process():
        return main()
    if trains and not os.environ.pop(RESTARTED, "") and _may_tune_allocator():
        # glibc reads these settings only as a program starts. The process keeps its id.
        tunables = ":".join(filter(None, [HEAP, os.environ.get("GLIBC_TUNABLES")]))
        environment = os.environ | {"GLIBC_TUNABLES": tunables, RESTARTED: "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    if not trains:  # The same for torch's large blocks, which a model is loaded into.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # Closed. The next file to be opened would take its number.
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            setattr(sys, name, os.fdopen(number, "w" if number else "r"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Any locale must take a model's text.
    gc.set_threshold(FEW_COLLECTIONS)  # Until training starts.
    try:
        main()
    except SystemExit as end:
        exit_without_teardown(int(end.code or 0))
    exit_without_teardown(0)


def exit_without_teardown(code: int) -> NoReturn:
    """A gloo thread outlives its process group. If it frees its last tensor during Python's
    teardown, the process aborts, and a finished run looks as if it had crashed."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)


def tune_allocator(device: str, zero_stage: int | None) -> None:
    """Have glibc reuse large blocks, or each step pays again for zeroed pages. But ZeRO-3's
    gathered weights would leave holes as large as the model, so there they go back at once."""
    keep, give_back = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}, {M_MMAP_THRESHOLD: 2**20}
    if gc.get_threshold()[0] == FEW_COLLECTIONS:
        gc.freeze()
        gc.set_threshold(2000)
    if device == "cpu" and _may_tune_allocator() and _is_own_process():
        for parameter, value in (give_back if zero_stage == 3 else keep).items():
            ctypes.CDLL(None).mallopt(parameter, value)


def _may_tune_allocator() -> bool:
    return platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ


def _is_own_process() -> bool:
    """Not under a debugger or a profiler, nor in a notebook or a user's program."""
    here = Path(__file__).resolve()
    ours = here, here.parents[1] / "train.py", here.parents[1] / "cli.py"
    callers = (Path(frame.filename) for frame in traceback.extract_stack())
    return all(c.resolve() in ours or c.name in ("llamatrain", "<frozen runpy>") for c in callers)
