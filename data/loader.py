"""What the training loop is handed, a step at a time."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from data.batch import Batch
from data.examples import Examples, Indices
from data.tokens.lengths import Example

Collated = tuple[Indices, Batch]  # Which of a step's examples, and their micro-batch.


class Step(NamedTuple):
    """One optimizer step."""

    batches: Iterable[Batch]  # This rank's micro-batches.
    examples: list[Example]  # Of all ranks.
    divisor: int  # Of the task's sums: the scored tokens, say, of all ranks.


class Loader(Protocol):
    @property
    def epoch(self) -> float: ...
    def __next__(self) -> Step: ...
    def state_dict(self) -> dict[str, Any]: ...  # Small, and the same on every layout.
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class TableLoader:
    """A step's examples depend on its number alone, so resuming is a seek."""

    examples: Examples
    batch_size: int
    order: Callable[[int], Indices]  # Of the examples in an epoch, whose last step may be short.
    collate: Callable[[list[Example]], Iterable[Collated]]  # Runs during the step before.
    make_step: Callable[[list[Example], list[Collated]], Step]  # May use the model.

    def __post_init__(self) -> None:
        self.order, self.thread = lru_cache(maxsize=1)(self.order), ThreadPoolExecutor(1)
        self.steps_per_epoch = math.ceil(len(self.examples) / self.batch_size)
        self.steps = 0
        self.ahead: Future[tuple[list[Example], list[Collated]]] | None = None

    @property
    def epoch(self) -> float:
        return self.steps / self.steps_per_epoch

    def __next__(self) -> Step:
        ready = self.ahead.result() if self.ahead else self._read(self.steps)
        self.steps += 1
        self.ahead = self.thread.submit(self._read, self.steps)
        return self.make_step(*ready)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.ahead = state.get("steps", 0), None

    def _read(self, step: int) -> tuple[list[Example], list[Collated]]:
        epoch, within = divmod(step, self.steps_per_epoch)
        examples = self.examples.take(
            self.order(epoch)[within * self.batch_size :][: self.batch_size]
        )
        return examples, list(self.collate(examples))


def shuffled(examples: int, seed: int, epoch: int) -> Indices:
    # RandomState, since numpy promises that its stream never changes, and a run may outlive it.
    return np.random.RandomState([seed, epoch]).permutation(examples)


def balanced_shards(lengths: Indices, shards: int) -> list[Indices]:
    """The examples' indices, in shards of like size in tokens. Some are empty if they run out."""
    longest_first = np.argsort(-lengths, kind="stable")
    # Forth and back, so that no shard gets the longer example in every round.
    turn = np.arange(len(lengths)) % (2 * shards)
    shard = np.minimum(turn, 2 * shards - 1 - turn)
    order = np.argsort(shard, kind="stable")
    return np.split(longest_first[order], np.cumsum(np.bincount(shard, minlength=shards))[:-1])
