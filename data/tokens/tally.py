"""What is counted while data is tokenized, and kept beside its tokens."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from data.records.fields import IGNORED, Mark
from data.records.invalid import SHOWN_BAD

MOST_MARKS = 200  # In a file. Records may use their keys as data.
FURTHER = IGNORED, "further fields"


class Seen(NamedTuple):
    records: int
    file: int  # Of the first such record.
    place: str


@dataclass
class Tally:
    totals: Counter[str] = field(default_factory=Counter)  # Records, cut, dropped, ...
    marks: dict[int, dict[Mark, Seen]] = field(default_factory=dict)  # By file.
    invalid: list[str] = field(default_factory=list)  # What is wrong with the first bad records.
    systems: list[str] = field(default_factory=list)  # The chats' system prompts: two at most.

    @property
    def shared_system(self) -> str:
        return self.systems[0] if len(self.systems) == 1 else ""

    def add_invalid(self, message: str) -> None:
        self.totals["invalid"] += 1
        self.invalid = [*self.invalid, message][:SHOWN_BAD]

    def add_systems(self, prompts: Iterable[str | None]) -> None:
        self.systems = [p for p in dict.fromkeys([*self.systems, *prompts]) if p is not None][:2]

    def add(self, marks: Iterable[Mark], file: int, place: str) -> None:
        known = self.marks.setdefault(file, {})
        full = len(known) >= MOST_MARKS
        for mark in {FURTHER if full and m[0] == IGNORED and m not in known else m for m in marks}:
            first = known.get(mark) or Seen(0, file, place)
            known[mark] = Seen(first.records + 1, first.file, first.place)

    def update(self, other: "Tally") -> None:
        """Add that of other files."""
        longest = max(self.totals["longest"], other.totals["longest"])
        self.totals.update(other.totals)
        self.totals["longest"] = longest
        self.marks |= other.marks
        self.invalid = [*self.invalid, *other.invalid][:SHOWN_BAD]
        self.add_systems(other.systems)

    def of(self, files: Collection[int] | None = None) -> dict[Mark, Seen]:
        """Summed over some files, or over all."""
        summed: dict[Mark, Seen] = {}
        for file in self.marks if files is None else files:
            for mark, seen in self.marks.get(file, {}).items():
                first = summed.get(mark) or seen._replace(records=0)
                summed[mark] = first._replace(records=first.records + seen.records)
        return dict(sorted(summed.items()))

    def as_json(self) -> dict[str, Any]:
        marks = [[*mark, *seen] for known in self.marks.values() for mark, seen in known.items()]
        return vars(self) | {"marks": marks}

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "Tally":
        tally = cls(Counter(raw["totals"]), {}, raw["invalid"], raw["systems"])
        for kind, name, records, file, place in raw["marks"]:
            tally.marks.setdefault(file, {})[kind, name] = Seen(records, file, place)
        return tally
