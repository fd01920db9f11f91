"""The order of cached examples: one permutation for each epoch, so resuming is a seek."""

from collections.abc import Callable

import numpy as np

from data.examples import Examples, Indices
from data.order.cursor import Cursor, Place
from data.splits import Member
from data.tokens.lengths import Example


def shuffled(examples: int, seed: int, epoch: int) -> Indices:
    # RandomState, since numpy promises that its stream never changes, and a run may outlive it.
    return np.random.RandomState([seed, epoch]).permutation(examples)


class TableCursor(Cursor):
    def __init__(
        self,
        sources: list[int],
        members: list[Member],
        examples: Examples,
        shuffle: Callable[[int, int], Indices],
    ) -> None:
        super().__init__(sources, members)
        self.examples, self.shuffle = examples, shuffle
        # What this epoch permutes. After a branch, that may be more than our own members.
        self.pool = members
        self._order: Indices | None = None

    def take(self, count: int) -> list[Example]:
        if self._order is None:
            self._order = self._own(self._rows(self.pool)[self._permutation(self.pool)])
        examples = self.examples.take(self._order[self.taken : self.taken + count])
        self.taken += len(examples)
        if self.taken == self.size:
            self.epoch, self.taken, self.pool, self._order = self.epoch + 1, 0, self.members, None
        return examples

    def place(self) -> Place:
        return super().place() | {"pool": list(map(list, self.pool))}

    def seek(self, place: Place) -> None:
        self.epoch, self.taken, self._order = place["epoch"], place["taken"], None
        if [m[1] for m in place["pool"]] == [member.fingerprint for member in self.members]:
            return
        theirs, self.pool = ([Member(*m) for m in place[key]] for key in ("members", "pool"))
        prints = {member.fingerprint for member in theirs}
        were_read = np.repeat([m.fingerprint in prints for m in self.pool], _sizes(self.pool))
        order = self._permutation(self.pool)
        self.taken = len(self._own(self._rows(self.pool)[order[were_read[order]][: self.taken]]))
        if self.taken == self.size:
            self.epoch, self.taken, self.pool = self.epoch + 1, 0, self.members

    def _permutation(self, pool: list[Member]) -> Indices:
        return self.shuffle(sum(_sizes(pool)), self.epoch)

    def _rows(self, pool: list[Member]) -> Indices:
        """For each example of the pool, its index in `examples`, or -1 if it is not ours."""
        starts = self.examples.source_numbers.searchsorted(self.sources)
        own = {m.fingerprint: start for m, start in zip(self.members, starts, strict=True)}
        return np.concatenate(
            [
                own[m.fingerprint] + np.arange(m.examples)
                if m.fingerprint in own
                else np.full(m.examples, -1)
                for m in pool
            ]
        )

    def _own(self, rows: Indices) -> Indices:
        return rows[rows >= 0]


def _sizes(members: list[Member]) -> list[int]:
    return [member.examples for member in members]
