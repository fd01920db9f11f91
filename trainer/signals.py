"""Reasons to save and leave before the end: a signal, a launcher that died, the time limit."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType
from typing import NamedTuple

import psutil

from config.errors import CALLER
from config.launchers import under_launcher
from config.process import leaving

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
STOPPING = b"\nStopping after this step. A second Ctrl-C quits at once.\n"


class Stop(NamedTuple):
    reason: str
    exit_code: int


STOPS = (
    *(Stop(number.name, 128 + number) for number in SIGNALS),
    Stop("the launcher has gone", 128 + signal.SIGTERM),
    Stop("--train.time_limit_minutes has passed", 124),
)


class SignalHandler:
    """One rank's view. The trainer sums the votes over all ranks, so that they stop as one."""

    def __init__(self, time_limit_minutes: float | None) -> None:
        self._deadline = time.monotonic() + 60 * (time_limit_minutes or float("inf"))
        self._received: set[int] = set()
        self._launchers, self._interrupts = _launchers(), 0

    @contextmanager
    def listening(self, before_quitting: Callable[[], None]) -> Iterator[None]:
        nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        heard = [number for number in SIGNALS if not (nohup and number == signal.SIGHUP)]
        if threading.current_thread() is not threading.main_thread():  # Only that gets signals.
            heard = []
        before = {number: signal.signal(number, self._receive) for number in heard}
        try:
            with self._answering(before_quitting) if heard else nullcontext():
                yield
        finally:
            leaving.clear()
            # After a stop, the launcher's own SIGTERM must not cut the closing lines short.
            if not (self._received and under_launcher()):
                for number, handler in before.items():
                    signal.signal(number, handler)

    def votes(self) -> list[bool]:
        """For each of STOPS."""
        orphaned = any(_parent(child) != parent for child, parent in self._launchers)
        overdue = time.monotonic() > self._deadline
        return [*(number in self._received for number in SIGNALS), orphaned, overdue]

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._received.add(number)
        leaving.set()

    @contextmanager
    def _answering(self, before_quitting: Callable[[], None]) -> Iterator[None]:
        """Python runs no handler within a collective call, but notes each signal in a pipe."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        before = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        threading.Thread(target=self._answer, args=[reader, before_quitting], daemon=True).start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            os.close(writer)

    def _answer(self, reader: int, before_quitting: Callable[[], None]) -> None:
        said = False
        with open(reader, "rb", buffering=0) as pipe:
            for number in filter(SIGNALS.__contains__, map(ord, iter(lambda: pipe.read(1), b""))):
                # deepspeed adds a SIGTERM to the first Ctrl-C. torchrun makes one of the second.
                is_second = self._interrupts and "TORCHELASTIC_RUN_ID" in os.environ
                if number == signal.SIGINT or (is_second and number == signal.SIGTERM):
                    self._interrupts += 1
                if self._interrupts > 1:
                    before_quitting()
                    os._exit(128 + signal.SIGINT)
                with suppress(OSError):
                    os.write(2, b"" if said else STOPPING)
                said = True


def _launchers() -> list[tuple[int, int | None]]:
    """Each process above this one that belongs to the job, with its parent.

    A signal ends the `deepspeed` command alone, and it tells nobody. The only trace is that its
    child, the launcher of this node, has another parent.
    """
    if not (under_launcher() or CALLER in os.environ):
        return []
    chain: list[tuple[int, int | None]] = [(os.getpid(), os.getppid())]
    with suppress(psutil.Error):
        node = psutil.Process(os.getppid())
        if "deepspeed.launcher.launch" in node.cmdline():
            chain.append((node.pid, node.ppid()))
    return chain


def _parent(pid: int) -> int | None:
    with suppress(psutil.Error):
        return psutil.Process(pid).ppid()
    return None
