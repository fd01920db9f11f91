"""Each step's examples, from cached or streamed sources, shuffled together or mixed by weight."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from data.checksums import Team
from data.examples import Indices
from data.order.cursor import Cursor, Place
from data.order.mixture import Quotas
from data.order.table import TableCursor
from data.order.windows import StreamCursor
from data.splits import Splits
from data.tokens.lengths import Example


class Order:
    """With no weights, one cursor goes over all sources, and an epoch's last step may be short.

    Sources that stand at different places, as after a branch, are mixed by their sizes.
    """

    def __init__(
        self,
        data: Splits,
        batch_size: int,
        seed: int,
        shuffle: Callable[[int, int], Indices],
        team: Team | None,
        state: dict[str, Any],
    ) -> None:
        self.data, self.batch_size, self.seed, self.shuffle = data, batch_size, seed, shuffle
        self.stream = data.stream and replace(
            data.stream, reader=replace(data.stream.reader, team=team)
        )
        self.thread = ThreadPoolExecutor(1)  # One, so that all ranks read in the same order.
        self.load_state_dict(state)

    @property
    def is_mixed(self) -> bool:
        return len(self.cursors) > 1 or bool(self.data.weights)

    def __next__(self) -> list[Example]:
        if not self.is_mixed:
            return self.cursors[0].take(self.batch_size)
        examples: list[Example] = []
        for cursor, count in zip(self.cursors, next(self.quotas), strict=True):
            full = len(examples) + count
            while len(examples) < full:
                examples += cursor.take(full - len(examples))
        return examples

    @property
    def epoch(self) -> float:
        """In a mixture, an epoch is as many examples as all sources have."""
        if not self.is_mixed:
            (cursor,), steps = self.cursors, math.ceil(self.cursors[0].size / self.batch_size)
            left = max(math.ceil((cursor.size - cursor.taken) / self.batch_size), 1)
            return ((cursor.epoch + 1) * steps - left) / steps
        used = [c for c, share in zip(self.cursors, self.quotas.shares, strict=True) if share]
        return sum(c.epoch * c.size + min(c.taken, c.size) for c in used) / sum(
            c.size for c in used
        )

    def state_dict(self) -> dict[str, Any]:
        return {"places": [c.place() for c in self.cursors], "quotas": self.quotas.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state may be another run's. Each source that it knows goes on from its place."""
        places, weights = state.get("places", []), self.data.weights
        matches = [self._matches(place) for place in places]
        homes = {n: home for home, found in enumerate(matches) for own in found for n in own}
        groups: dict[int | None, list[int]] = {}
        for source in (n for n, member in enumerate(self.data.members) if member.examples):
            groups.setdefault(source if weights else homes.get(source), []).append(source)
        sizes = [sum(self.data.members[n].examples for n in own) for own in groups.values()]
        self.quotas = Quotas(weights or sizes, self.batch_size)
        self.quotas.load_state_dict(state.get("quotas", {}))
        self.cursors, self.continued = [], set(homes)
        for own, share in zip(groups.values(), self.quotas.shares, strict=True):
            self.cursors.append(cursor := self._cursor(own, float(share / self.batch_size)))
            if (home := homes.get(own[0])) is not None:
                cursor.seek(self._spelled_out(places[home], matches[home]))

    def close(self) -> None:
        """Other ranks may be waiting for this one's share of what is being read ahead."""
        self.thread.shutdown()

    def passes(self, steps: int) -> list[float]:
        """How often each source will have been read, after so many more steps."""
        found: dict[int, float] = {}
        for cursor, share in zip(self.cursors, self.quotas.shares, strict=True):
            each = share / cursor.size if self.is_mixed else 1 / math.ceil(cursor.size / share)
            found |= dict.fromkeys(
                cursor.sources, cursor.epoch + cursor.taken / cursor.size + float(steps * each)
            )
        return [found.get(source, 0) for source in range(len(self.data.members))]

    def _cursor(self, sources: list[int], share: float) -> Cursor:
        members = [self.data.members[source] for source in sources]
        if self.stream:
            return StreamCursor(sources, members, self.stream, self.seed, share, self.thread)
        return TableCursor(sources, members, self.data.train, self.shuffle)

    def _matches(self, place: Place) -> list[list[int]]:
        """For each member of a place, the same sources today. A stream's shards may differ."""
        if ("shards" in place) != bool(self.stream):
            return []
        members = self.data.members
        known = {member.name: [n] for n, member in enumerate(members) if self.stream}
        known |= {self.data.fingerprint: list(range(len(members)))}
        known |= {member.fingerprint: [n] for n, member in enumerate(members)}
        return [known.get(mark) or known.get(name, []) for name, mark, _ in place["members"]]

    def _spelled_out(self, place: Place, matches: list[list[int]]) -> Place:
        """A member with no count stands for all of a run's data."""
        if place["members"][0][2] is not None:
            return place
        members = [list(self.data.members[source]) for source in matches[0]]
        return place | {"members": members, "pool": members}
