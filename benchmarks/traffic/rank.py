"""train.py, printing this rank's bytes in its start, its last step and its last save."""

import json
import mmap
import os
import re
import socket
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch

import train
from config.process import exit_without_teardown
from data import checksums
from trainer.deepspeed import DeepSpeedTrainer
from trainer.saving import Saver

BYTES_ACKED = slice(120, 128)  # In Linux's tcp_info.
MAPPING = re.compile(r"(\w+)-(\w+) \S+ (\w+) \S+ \d+ +(/.*\.(?:safetensors|pt))$", re.MULTILINE)


class Counts:
    def __init__(self) -> None:
        self.phases: dict[str, Counter[str]] = {}
        self.storages: list[Any] = []  # Kept, so that their pages can be counted.
        self.pages: dict[str, set[int]] = defaultdict(set)
        self.before = self.totals()

    def totals(self) -> Counter[str]:
        process, sent = psutil.Process(), 0
        for connection in process.net_connections("tcp"):
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as end:
                info = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_ACKED.stop)
                sent += int.from_bytes(info[BYTES_ACKED], sys.byteorder)
        io = process.io_counters()
        # The kernel counts gloo's writes as written, but not what it receives as read.
        return Counter(sent=sent, read=io.read_chars, written=io.write_chars - sent)

    def mapped_pages(self) -> int:
        """Files that are mapped are read through page faults, which the kernel counts nowhere."""
        count, size = 0, mmap.PAGESIZE
        with open("/proc/self/pagemap", "rb") as table:
            for *numbers, name in MAPPING.findall(Path("/proc/self/maps").read_text()):
                start, end, offset = (int(number, 16) // size for number in numbers)
                entries = os.pread(table.fileno(), 8 * (end - start), 8 * start)
                present = np.flatnonzero(np.frombuffer(entries, np.int64) < 0) + offset
                self.pages[name].update(present.tolist())
                count += len(present)
        return count

    def end(self, phase: str) -> None:
        self.phases[phase] = found = self.totals()
        found.subtract(self.before)
        if phase == "start":
            found["read"] += mmap.PAGESIZE * self.mapped_pages()
            found["distinct"] = mmap.PAGESIZE * sum(map(len, self.pages.values()))
            self.storages.clear()

    def around(self, phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if "start" not in self.phases:
                self.end("start")
            self.before = self.totals()
            result = method(*args)
            self.end(phase)
            return result

        return call


@contextmanager
def counting() -> Iterator[dict[str, Counter[str]]]:
    from_file, in_shares = torch.UntypedStorage.from_file, checksums.in_shares

    def mapping(*args: Any, **kwargs: Any) -> Any:
        counts.storages.append(from_file(*args, **kwargs))
        return counts.storages[-1]

    def hashing(files: Any, spans: dict[tuple[Path, int], int], work: Any) -> Any:
        def noted(span: tuple[Path, int]) -> Any:
            first, end = span[1] // mmap.PAGESIZE, (span[1] + spans[span]) // mmap.PAGESIZE
            counts.pages[str(span[0].resolve())].update(range(first, end))
            return work(span)

        return in_shares(files, spans, noted)

    def at_once(saver: Saver, state: Any, take: Any, _: object, save: Any = Saver.save) -> None:
        save(saver, state, take, None)  # In the background, its bytes would count as a step's.

    counts, trainer = Counts(), DeepSpeedTrainer
    with (
        patch.object(torch.UntypedStorage, "from_file", mapping),
        patch.object(checksums, "in_shares", hashing),
        patch.object(trainer, "evaluate", counts.around("evaluation", trainer.evaluate)),
        patch.object(trainer, "train_step", counts.around("step", trainer.train_step)),
        patch.object(Saver, "save", counts.around("save", at_once)),
    ):
        yield counts.phases


if __name__ == "__main__":
    with counting() as phases:
        train.main(sys.argv[1:])
    os.write(1, f"COUNTS {json.dumps(phases)} END\n".encode())
    exit_without_teardown(0)
