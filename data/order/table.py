"""The order of cached examples: one permutation for each epoch, so resuming is a seek."""

import zlib
from collections.abc import Callable, Set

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
        most_shift: int,
    ) -> None:
        super().__init__(sources, members)
        self.examples, self.shuffle, self.most_shift = examples, shuffle, most_shift
        self._begin(0)

    def _begin(self, epoch: int) -> None:
        self.epoch, self.taken = epoch, 0
        self.pool = self.members  # What this epoch permutes: after a branch, maybe more than ours.
        # Or sources of one size would move in step.
        is_part = self.size < len(self.examples)
        self.salt = zlib.crc32(self.members[0].fingerprint.encode()) // 2 * is_part
        self._order: Indices | None = None

    def take(self, count: int) -> list[Example]:
        if self._order is None:
            self._order = self._own(self._permutation())
        # By the golden ratio, so that any number of epochs' cuts are spread evenly.
        shift = int(self.epoch * 0.6180339887 % 1 * self.most_shift)
        indices = self._order[self.taken : self.taken + count]
        examples = [self.examples.shifted(i, shift) if shift else self.examples[i] for i in indices]
        assert examples
        self.taken += len(examples)
        if self.taken == self.size:
            self._begin(self.epoch + 1)
        return examples

    def place(self) -> Place:
        return super().place() | {"pool": list(map(list, self.pool)), "salt": self.salt}

    def seek(self, place: Place, old_shards: Set[int]) -> None:
        self.epoch, self.taken, self.salt = place["epoch"], place["taken"], place["salt"]
        theirs, pool = ([Member(*member) for member in place[key]] for key in ("members", "pool"))
        if [m.fingerprint for m in pool] == [m.fingerprint for m in self.members]:
            return
        self.pool, read = pool, {member.fingerprint for member in theirs}
        were_read = np.repeat([m.fingerprint in read for m in pool], [m.examples for m in pool])
        order = self._permutation()
        self.taken = len(self._own(order[were_read[order]][: self.taken]))
        if self.taken == self.size:
            self._begin(self.epoch + 1)

    def _permutation(self) -> Indices:
        return self.shuffle(sum(member.examples for member in self.pool), self.epoch + self.salt)

    def _own(self, order: Indices) -> Indices:
        """From indices in the pool to those in `examples`, less the ones that are not ours."""
        starts = self.examples.source_numbers.searchsorted(self.sources)
        own = {m.fingerprint: start for m, start in zip(self.members, starts, strict=True)}
        each = [own.get(m.fingerprint, -m.examples) + np.arange(m.examples) for m in self.pool]
        rows = np.concatenate(each)[order]
        return rows[rows >= 0]
