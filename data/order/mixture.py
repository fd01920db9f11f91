"""How many examples of a step each source gives."""

import math
from collections.abc import Sequence
from fractions import Fraction


class Quotas:
    """A source's count is within one of its share: in each step, and over all steps so far.

    Each step gives every source the whole part of its share. The seats that are left go by PD²,
    the proportionate-fair scheduling rule of Anderson and Srinivasan.
    """

    def __init__(self, weights: Sequence[float], batch_size: int) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self.shares = [weight * batch_size / sum(exact) for weight in exact]
        self.steps, self.extras = 0, [0] * len(weights)

    def __next__(self) -> list[int]:
        counts, rests = [math.floor(s) for s in self.shares], [s % 1 for s in self.shares]
        self.steps += 1
        owed = [n for n, rest in enumerate(rests) if self.extras[n] < rest * self.steps]
        owed.sort(key=lambda n: _urgency(rests[n], self.extras[n] + 1))
        for number in owed[: int(sum(rests))]:
            counts[number] += 1
            self.extras[number] += 1
        return counts

    def state_dict(self) -> dict[str, object]:
        shares = list(map(str, self.shares))
        return {"shares": shares, "steps": self.steps, "extras": list(self.extras)}

    def load_state_dict(self, state: dict) -> None:
        """Other shares, as at a branch, are counted from here on."""
        if state.get("shares") == self.state_dict()["shares"]:
            self.steps, self.extras = state["steps"], list(state["extras"])


def _urgency(rate: Fraction, seat: int) -> tuple[int, bool, int]:
    """The earliest deadline goes first, and then the seat whose delay would hold up most."""
    deadline = math.ceil(seat / rate)
    chain = math.ceil(math.ceil(deadline * (1 - rate)) / (1 - rate)) if 2 * rate >= 1 else 0
    return deadline, (seat / rate).denominator == 1, -chain
