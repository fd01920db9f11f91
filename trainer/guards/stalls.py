"""Ending a job that has stalled: a step that never ends, or a rank that has fallen silent.

A thread on each rank writes a heartbeat into the run folder, since a rank that hangs takes any
channel through it along. Time is counted in the thread's ticks, so none passes while the whole job
is suspended.
"""

import json
import math
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from config.errors import RunError
from config.files import remove
from runs.folder import RunFolder

FOLDER, TICK = ".ranks", 1.0
LEAST_SECONDS, TIMES_USUAL, LEAST_SILENCE = 300, 10, 15
# Waiting for a stream or a save, and compiling.
EXCUSED = ("concurrent/futures/", "/data/order/", "_dynamo/convert_frame", "_inductor/compile_fx")
WAITING = ("torch/distributed/", "deepspeed/comm/", "in agree")
Beat = dict[str, Any]


class Watchdog:
    def __init__(self, minutes: float | None, run: RunFolder) -> None:
        self.minutes, self.run, self.ranks, self.folder = minutes, run, run.ranks, run.path / FOLDER
        self._watched, self._done = threading.get_ident(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._in_step, self._stuck, self._longest, self._beats = False, 0.0, 0.0, 0
        self.updates_to_see = 1  # Before it knows how long a step may take.

    def __enter__(self) -> "Watchdog":
        if self.ranks.size > 1:
            self.run.checkpoints.write(
                f"writing {self.folder}", lambda: self.folder.mkdir(exist_ok=True)
            )
            self._beat()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        for name in (f"{self.ranks.rank}", f"{self.ranks.rank}.new"):
            remove(self.folder / name)
        with suppress(OSError):  # The last one out succeeds.
            self.folder.rmdir()

    @contextmanager
    def timing_step(self) -> Iterator[None]:
        self._stuck, self._in_step, began = 0.0, True, time.monotonic()
        try:
            yield
        finally:
            self._stuck, self._in_step = 0.0, False
            self._longest = max(self._longest, time.monotonic() - began)

    def kill_others(self) -> None:
        """The job's processes on this node. A stopped one heeds no other signal."""
        victims = psutil.Process().children(recursive=True)
        for beat in map(self._read, set(range(self.ranks.size)) - {self.ranks.rank}):
            with suppress(psutil.Error):
                if beat.get("host") == socket.gethostname():
                    process = psutil.Process(beat["pid"])
                    if abs(process.create_time() - beat["born"]) < 2:
                        victims += [*process.children(recursive=True), process]
        for process in victims:
            with suppress(psutil.Error):
                process.kill()

    def _limits(self) -> tuple[float, float]:
        """Seconds for a step, and for silence."""
        if self.minutes is None:
            step = max(LEAST_SECONDS, TIMES_USUAL * self._longest)
            return math.inf if self.updates_to_see > 0 else step, LEAST_SECONDS
        seconds = 60 * self.minutes or math.inf
        return seconds, max(seconds, LEAST_SILENCE)

    def _watch(self) -> None:
        """Each rank listens for the next one."""
        heard: Beat | None = None
        silence, size = 0.0, self.ranks.size
        while not self._done.wait(TICK):
            own, (for_step, for_silence) = self._beat(), self._limits()
            if size > 1:
                before, heard = heard, self._read((self.ranks.rank + 1) % size)
                silence = silence + TICK if heard == before else 0
            if silence > for_silence:
                self._end(f"has given no sign of life for {silence:.0f} s")
            elif own["stuck"] > for_step:  # Unless another rank has an excuse.
                beats = map(self._read, range(size)) if size > 1 else [own]
                if all(beat.get("stuck", 0) > for_step for beat in beats):
                    self._end(f"has been in one step for {own['stuck']:.0f} s")

    def _beat(self) -> Beat:
        frames = traceback.format_stack(sys._current_frames()[self._watched])
        if self._in_step and not any(place in "".join(frames) for place in EXCUSED):
            self._stuck += TICK
        self._beats += 1
        process = psutil.Process()
        beat = {"count": self._beats, "stuck": self._stuck, "stack": "".join(frames[-12:])}
        beat |= {"host": socket.gethostname(), "pid": process.pid, "born": process.create_time()}
        with suppress(OSError):  # The run's own writes will say what is wrong.
            (new := self.folder / f"{self.ranks.rank}.new").write_text(json.dumps(beat))
            new.replace(new.with_suffix(""))
        return beat

    def _read(self, rank: int) -> Beat:
        with suppress(OSError, ValueError):
            return json.loads((self.folder / str(rank)).read_bytes())
        return {}

    def _end(self, what: str) -> None:
        before = [*map(self._read, range(self.ranks.size))]
        for _ in range(3 * (self.ranks.size > 1)):
            if self._done.wait(TICK):
                return
            self._beat()
        beats = dict(enumerate(map(self._read, range(self.ranks.size))))
        beats[self.ranks.rank] = self._beat()
        silent = [rank for rank, beat in beats.items() if beat == before[rank]]
        busy = [r for r, b in beats.items() if not any(p in b.get("stack", "") for p in WAITING)]
        late = (_named(rank, beats[rank]) for rank in silent or busy or beats)
        cause = f"the job has stalled: {', '.join(late)} {what}"
        self.run.end_at_once(cause, _stacks(beats) + ADVICE)
        self.kill_others()
        os._exit(RunError.exit_code)


ADVICE = "Repeat the command to go on. If steps may take so long, raise --train.hang_minutes.\n"


def _named(rank: int, beat: Beat) -> str:
    return f"rank {rank}" + (f" (process {beat['pid']} on {beat['host']})" if beat else "")


def _stacks(beats: dict[int, Beat]) -> str:
    alike: dict[str, list[str]] = {}
    for rank, beat in beats.items():
        alike.setdefault(beat.get("stack", "  unknown\n"), []).append(str(rank))
    return "".join(f"Last stack of rank {', '.join(own)}:\n{stack}" for stack, own in alike.items())
