"""Running a command while watching its memory."""

import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parent.parent


class Measured(NamedTuple):
    seconds: float
    resident: int  # Peak bytes, summed over the process and its children.
    anonymous: int  # The same, less mapped files, which the kernel can drop.
    output: str


def measure(command: list[str], environment: dict[str, str] | None = None) -> Measured:
    resident = anonymous = 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        job = psutil.Popen(command, stdout=output, stderr=log, cwd=ROOT, env=environment)
        family, turn = [job], 0
        while job.poll() is None:
            with suppress(psutil.Error):
                if (turn := turn + 1) % 20 == 0:
                    family = [job, *job.children(recursive=True)]
                usage = [process.memory_info() for process in family]
                resident = max(resident, sum(each.rss for each in usage))
                anonymous = max(anonymous, sum(each.rss - each.shared for each in usage))
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        output.seek(0)
        log.seek(0)
        if job.returncode:
            print(log.read()[-3000:])
            raise subprocess.CalledProcessError(job.returncode, command)
        return Measured(seconds, resident, anonymous, output.read())
