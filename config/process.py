"""A command as a whole process."""

import atexit
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress


def as_process(main: Callable[[], None]) -> None:
    """Run `main`, then leave without Python's teardown.

    A gloo thread outlives its process group. If it frees its last tensor during the teardown,
    the process aborts, and a finished run looks as if it had crashed.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Any locale must take a model's text.
    code = 0
    try:
        main()
    except SystemExit as end:
        code = int(end.code or 0)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(BrokenPipeError):
            stream.flush()
    os._exit(code)
