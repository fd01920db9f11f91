"""Running a command while watching its memory."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import psutil

from config.process import run_program

ROOT = Path(__file__).parent.parent
_deadlines = [math.inf]


class Measured(NamedTuple):
    seconds: float
    resident: int  # Peak bytes, summed over the process and its children.
    anonymous: int  # The same, less mapped files, which the kernel can drop.
    largest_resident: int  # The same two, of the process that needs most.
    largest_anonymous: int
    output: str


def launcher(ranks: int) -> list[str]:
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc_per_node={ranks}",
    ]
    return [sys.executable, *(torchrun if ranks > 1 else [])]


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """A command that is measured in this block is killed once the time is up."""
    _deadlines.append(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadlines.pop()


def measure(command: list[str], environment: dict[str, str] | None = None) -> Measured:
    peaks = [0] * 4
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        job = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=log, cwd=ROOT, env=environment
        )
        family, turn = [job], 0
        while job.poll() is None:
            with suppress(psutil.Error):
                if (turn := turn + 1) % 20 == 0:
                    family = [job, *job.children(recursive=True)]
                usage = [process.memory_info() for process in family]
                kinds = [each.rss for each in usage], [each.rss - each.shared for each in usage]
                peaks = [*map(max, peaks, [*map(sum, kinds), *map(max, kinds)])]
            if time.monotonic() > min(_deadlines):
                for process in [*job.children(recursive=True), job]:
                    with suppress(psutil.Error):
                        process.kill()
                output.seek(0)
                print(output.read()[-3000:])
                raise subprocess.TimeoutExpired(command, time.perf_counter() - began)
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        output.seek(0)
        log.seek(0)
        if job.returncode:
            print(output.read()[-20000:], log.read()[-3000:])
            raise subprocess.CalledProcessError(job.returncode, command)
        resident, anonymous, *largest = peaks
        return Measured(seconds, resident, anonymous, largest[0], largest[1], output.read())


def with_our_allocator(main: Callable[[], None]) -> None:
    """For a benchmark that trains in its own process: set that up as `train.py` sets up its."""
    with patch("config.process._is_own_process", lambda: True):
        run_program(main, trains=True)
