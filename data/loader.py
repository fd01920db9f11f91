"""What the training loop is handed, a step at a time."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from data.batch import Batch
from data.examples import Examples, Indices
from data.tokens.lengths import Example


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


class TableLoader:
    """A step's examples depend on its number alone, so resuming is a seek."""

    def __init__(
        self,
        examples: Examples,
        batch_size: int,
        order: Callable[[int], Indices],
        make_step: Callable[[list[Example]], Step],
    ) -> None:
        """`order` gives the examples' indices in an epoch, whose last step may be short."""
        self.examples, self.batch_size, self.make_step = examples, batch_size, make_step
        self.order = lru_cache(maxsize=1)(order)
        self.steps, self.steps_per_epoch = 0, math.ceil(len(examples) / batch_size)

    @property
    def epoch(self) -> float:
        return self.steps / self.steps_per_epoch

    def __next__(self) -> Step:
        epoch, within = divmod(self.steps, self.steps_per_epoch)
        start, self.steps = within * self.batch_size, self.steps + 1
        return self.make_step(self.examples.take(self.order(epoch)[start:][: self.batch_size]))

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state.get("steps", 0)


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
