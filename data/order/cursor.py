"""A place in the examples of one or more sources, which are shuffled together in each epoch."""

from collections.abc import Set
from typing import Any

from data.splits import Member
from data.tokens.lengths import Example

Place = dict[str, Any]  # As JSON, and the same on every layout.


class Cursor:
    def __init__(self, sources: list[int], members: list[Member]) -> None:
        self.sources, self.members = sources, members
        self.size = sum(member.examples for member in members)
        self.epoch = self.taken = 0  # Whole epochs, and examples since.

    def take(self, count: int) -> list[Example]:
        """Fewer at the end of an epoch, but never none."""
        raise NotImplementedError

    def place(self) -> Place:
        return {"members": list(map(list, self.members)), "epoch": self.epoch, "taken": self.taken}

    def seek(self, place: Place, old_shards: Set[int]) -> None:
        """The place may be that of more sources than ours."""
        raise NotImplementedError
