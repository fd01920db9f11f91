"""Encoding on all cores, in order, with a bounded amount of work in flight."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice

from more_itertools import constrained_batches

from data.records.corpus import Item
from data.tokens.encoding import Encoded, Encoder

JOB_CHARS = 2**19
_encoder: Encoder  # A worker's own.


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def encode_all(
    items: Iterable[Item], encoder: Encoder, few: bool
) -> Generator[tuple[Item, Encoded]]:
    """With `few`, nothing is read ahead, so a fault beyond the records that are used is not met."""
    jobs = constrained_batches(items, JOB_CHARS, get_len=lambda i: i.characters, strict=False)
    opening = [] if few else list(islice(jobs, 2))
    if len(opening) < 2:
        yield from ((item, encoder.encode(item)) for item in chain(items if few else [], *opening))
        return
    # Processes, not the tokenizer's threads, because chat templates run in Python.
    cores, fork = len(usable_cores()), multiprocessing.get_context("fork")
    with ProcessPoolExecutor(cores, fork, _start_worker, (encoder,)) as pool:
        waiting: deque[tuple[Sequence[Item], Future[list[Encoded]]]] = deque()
        for job in chain(opening, jobs, [None]):
            if job:
                waiting.append((job, pool.submit(_encode, job)))
            while len(waiting) > (2 * cores if job else 0):
                done, future = waiting.popleft()
                yield from zip(done, future.result(), strict=True)


def _start_worker(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def leave_with_parent() -> None:  # An orphan would hold the run folder's lock for ever.
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def _encode(job: Sequence[Item]) -> list[Encoded]:
    return [_encoder.encode(item) for item in job]
