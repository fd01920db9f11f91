"""Each step's examples, from cached or streamed sources, shuffled together or mixed by weight."""

import math
from collections.abc import Callable, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from data.checksums import Team
from data.examples import Indices
from data.order.cursor import Cursor, Place
from data.order.mixture import Quotas
from data.order.table import TableCursor
from data.order.windows import StreamCursor
from data.splits import Member, Splits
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
    ) -> None:
        self.data, self.batch_size, self.seed, self.shuffle = data, batch_size, seed, shuffle
        self.stream = data.stream and data.stream.shared_among(team)
        self.thread = ThreadPoolExecutor(1)  # One, so that all ranks read in the same order.
        self.load_state_dict({})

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
        """In a mixture, an epoch is as many examples as its sources have."""
        if not self.is_mixed:
            (cursor,), steps = self.cursors, math.ceil(self.cursors[0].size / self.batch_size)
            left = max(math.ceil((cursor.size - cursor.taken) / self.batch_size), 1)
            return ((cursor.epoch + 1) * steps - left) / steps
        used = [c for c, share in zip(self.cursors, self.quotas.shares, strict=True) if share]
        taken = sum(cursor.epoch * cursor.size + min(cursor.taken, cursor.size) for cursor in used)
        return taken / sum(cursor.size for cursor in used)

    def state_dict(self) -> dict[str, Any]:
        places, quotas = [cursor.place() for cursor in self.cursors], self.quotas.state_dict()
        return {"data": self.data.fingerprint, "places": places, "quotas": quotas}

    def load_state_dict(self, state: dict[str, Any], old_shards: Set[int] = frozenset()) -> None:
        """The state may be another run's, which streamed the `old_shards`."""
        members, weights, places = self.data.members, self.data.weights, self._places(state)
        homes = self._homes(places, old_shards)
        groups: dict[int | None, list[int]] = {}
        for source in (number for number, member in enumerate(members) if member.examples):
            groups.setdefault(source if weights else homes.get(source), []).append(source)
        sizes = [sum(members[source].examples for source in own) for own in groups.values()]
        self.quotas = Quotas(weights or sizes, self.batch_size)
        self.quotas.load_state_dict(state.get("quotas", {}))
        self.cursors, self.continued = [], set(homes)
        for own, share in zip(groups.values(), self.quotas.shares, strict=True):
            self.cursors.append(cursor := self._cursor(own, float(share / self.batch_size)))
            if own[0] in homes:
                cursor.seek(places[homes[own[0]]], old_shards)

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
        most_shift = self.data.seq_len * self.data.shifts_windows
        return TableCursor(sources, members, self.data.train, self.shuffle, most_shift)

    def _places(self, state: dict[str, Any]) -> list[Place]:
        """The same examples may be named in another way: as a folder, say, and not as its files."""
        places = [p for p in state.get("places", []) if ("shards" in p) == bool(self.stream)]
        is_whole = len(places) == 1 and places[0].get("pool") == places[0]["members"]
        if is_whole and state["data"] == self.data.fingerprint:
            members = [list(member) for member in self.data.members if member.examples]
            return [places[0] | {"members": members, "pool": members}]
        return places

    def _homes(self, places: list[Place], old_shards: Set[int]) -> dict[int, int]:
        """For each source that has one, the number of its place. A stream's shards may differ."""
        stored = [(Member(*m), home) for home, place in enumerate(places) for m in place["members"]]
        by_content = {member.fingerprint: home for member, home in stored}
        by_name = {member.name: home for member, home in stored if self.stream}
        homes = {}
        for source, member in enumerate(self.data.members):
            if (home := by_content.get(member.fingerprint, by_name.get(member.name))) is not None:
                homes[source] = home
            elif self.stream and len(places) == 1 and old_shards & self.stream.shards_of(source):
                homes[source] = 0
        return homes
