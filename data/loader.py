"""What the training loop is handed, a step at a time."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from config.process import leaving
from data.batch import Batch
from data.examples import Indices
from data.order.steps import Order
from data.tokens.lengths import Example

Collated = tuple[Indices, Batch]  # Which of a step's examples, and their micro-batch.


class Step(NamedTuple):
    """One optimizer step."""

    batches: Iterable[Batch]  # This rank's micro-batches.
    examples: list[Example]  # Of all ranks.
    divisor: int  # Of the task's sums: the scored tokens, say, of all ranks.
    metrics: Mapping[str, float] = MappingProxyType({})  # Of the step's data.


class Loader(Protocol):
    @property
    def epoch(self) -> float: ...
    def __next__(self) -> Step: ...
    def state_dict(self) -> dict[str, Any]: ...  # Small, and the same on every layout.
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
    def close(self) -> None: ...


class Ready(NamedTuple):
    examples: list[Example]
    collated: list[Collated]
    epoch: float  # Once these are taken.
    state: dict[str, Any]


@dataclass
class PrefetchingLoader:
    """Takes each step's examples from an order, and collates them, during the step before."""

    order: Order
    collate: Callable[[list[Example]], Iterable[Collated]]
    make_step: Callable[[list[Example], list[Collated]], Step]  # May use the model.

    def __post_init__(self) -> None:
        self.thread, self.epoch, self.state = ThreadPoolExecutor(1), 0.0, dict[str, Any]()
        self.ahead: Future[Ready] | None = None

    def __next__(self) -> Step:
        examples, collated, self.epoch, self.state = (self.ahead or self._ask()).result()
        self.ahead = self._ask()
        return self.make_step(examples, collated)

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        wait([self.ahead] if self.ahead else [])
        self.order.load_state_dict(state)
        self.ahead, self.epoch, self.state = None, self.order.epoch, state

    def close(self) -> None:
        leaving.set()
        self.thread.shutdown()
        self.order.close()

    def _ask(self) -> Future[Ready]:
        def read() -> Ready:
            examples, order = next(self.order), self.order
            return Ready(examples, list(self.collate(examples)), order.epoch, order.state_dict())

        return self.thread.submit(read)


def balanced_shards(lengths: Indices, shards: int) -> list[Indices]:
    """The examples' indices, in shards of like size in tokens. Some are empty if they run out."""
    longest_first = np.argsort(-lengths, kind="stable")
    # Forth and back, so that no shard gets the longer example in every round.
    turn = np.arange(len(lengths)) % (2 * shards)
    shard = np.minimum(turn, 2 * shards - 1 - turn)
    order = np.argsort(shard, kind="stable")
    return np.split(longest_first[order], np.cumsum(np.bincount(shard, minlength=shards))[:-1])
