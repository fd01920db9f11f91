"""Which examples a step trains on, and how they are dealt to ranks and forward passes."""

import math
from functools import lru_cache

import numpy as np

from data.examples import Indices


class Order:
    """A step's examples depend on the seed and the step alone, so resuming is a seek."""

    def __init__(self, examples: int, batch_size: int, seed: int) -> None:
        self.examples, self.batch_size, self.seed = examples, batch_size, seed
        self.steps_per_epoch = math.ceil(examples / batch_size)

    def step(self, step: int) -> Indices:
        """The examples of a step, counted from 1. An epoch's last step may be short."""
        epoch, within = divmod(step - 1, self.steps_per_epoch)
        start = within * self.batch_size
        return _shuffled(self.examples, self.seed, epoch)[start : start + self.batch_size]


@lru_cache(maxsize=1)
def _shuffled(examples: int, seed: int, epoch: int) -> Indices:
    # RandomState, since numpy promises that its stream never changes, and a run may outlive it.
    return np.random.RandomState([seed, epoch]).permutation(examples)


def passes_needed(examples: int, ranks: int, micro_batch_size: int) -> int:
    return math.ceil(examples / (ranks * micro_batch_size))


def deal(indices: Indices, lengths: Indices, rank: int, ranks: int, passes: int) -> list[Indices]:
    """One rank's micro-batches, of like size in tokens. Some are empty if examples run out."""
    hands = ranks * passes
    longest_first = indices[np.argsort(-lengths[indices], kind="stable")]
    # Dealt forth and back, so that no hand gets the longer example in every round.
    turn = np.arange(len(indices)) % (2 * hands)
    hand = np.minimum(turn, 2 * hands - 1 - turn)
    return [longest_first[hand == mine] for mine in range(rank, hands, ranks)]
