"""Saving while the loop goes on. One checkpoint is written at a time."""

import copy
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from config.arguments import TrainArguments
from config.errors import DivergedError
from runs.snapshot import Snapshot
from runs.state import TrainState
from runs.store import CheckpointStore
from trainer.planning.hardware import free_memory
from trainer.planning.memory import Setup

WRITE_SPEED = 1e9  # Bytes a second, until one has been timed.


class Saver:
    """Every rank calls each method at the same step. The store is read only after `wait`."""

    def __init__(self, args: TrainArguments, store: CheckpointStore, setup: Setup) -> None:
        self.args, self.store, self.thread = args, store, ThreadPoolExecutor(1)
        self.may_copy = not setup.on_disk  # Moments are put there for lack of memory.
        self.may_lend = self.may_copy and setup.zero is None and setup.device == "cpu"
        self.writing: Future[CheckpointStore] | None = None
        self.is_lent, self.write_seconds, self.saved_at = False, 0.0, time.monotonic()
        self.settled_step = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, fault: type[BaseException] | None, *_: object) -> None:
        with self.thread:
            self.wait()
        if fault in (None, DivergedError):  # After any other, not every rank need be here.
            self.store.settle(self.settled_step)

    @property
    def is_overdue(self) -> bool:
        since = time.monotonic() - self.saved_at
        return 0 < 60 * self.args.save_every_minutes < since

    @property
    def is_busy(self) -> bool:
        return bool(self.writing and not self.writing.done())

    def save(
        self, state: TrainState, take: Callable[[], Snapshot], step_seconds: float | None
    ) -> None:
        """With no `step_seconds`, there is no next step to write during."""
        self.wait()
        self.saved_at = time.monotonic()
        # After a rollback to the start, checkpoints of the model alone are still there.
        there = (c.state.step for c in self.store.checkpoints if not c.resumable)
        if self.args.save == "none" or state.step in there:
            return
        ranks, state, snapshot = self.store.ranks, replace(state), take()
        size = snapshot.optimizer_bytes + self.store.writer.share_bytes(ranks.rank, ranks.size)
        has_room = self.may_copy and all(ranks.gather(size < free_memory(ranks.on_this_node) / 2))
        if step_seconds is None or not (has_room or self.may_lend):
            self.store.save(state, snapshot)
            self.saved_at = time.monotonic()
            return
        # Until the next update the weights stay as they are, so a long step needs no copy of them.
        is_long = step_seconds > (self.write_seconds or size / WRITE_SPEED)
        self.is_lent = self.may_lend and (is_long or not has_room)
        twin = copy.copy(self.store)
        twin.ranks = ranks.while_saving()
        self.writing = self.thread.submit(
            self._write, twin, state, snapshot if self.is_lent else snapshot.copied()
        )

    def before_update(self) -> None:
        if self.is_lent:
            self.wait()

    def tidy(self, state: TrainState, any_busy: bool) -> None:
        """Once all ranks have written, raise any fault, and prune what a rollback cannot need."""
        self.settled_step = state.settled_step
        if not any_busy:
            self.wait()
            self.store.settle(self.settled_step)

    def wait(self) -> None:
        if writing := self.writing:
            self.writing, self.is_lent = None, False
            self.store.checkpoints = writing.result().checkpoints

    def _write(
        self, store: CheckpointStore, state: TrainState, snapshot: Snapshot
    ) -> CheckpointStore:
        began = time.monotonic()
        store.save(state, snapshot)
        self.saved_at = time.monotonic()
        self.write_seconds = self.saved_at - began
        return store
