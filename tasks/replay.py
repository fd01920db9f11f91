"""The replay buffer: one batch of rollouts, which serves a few updates."""

import json
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from data.loader import Step
from data.order.steps import Order
from data.tokens.lengths import Example
from parallel.runner import ModelRunner


@dataclass
class Rollouts:
    examples: list[Example]  # Prompts with their replies, but only those that have a gradient.
    values: dict[str, np.ndarray]  # For each of their scored tokens.
    tokens: int  # In all replies.
    metrics: dict[str, float]
    updates_left: int
    made_by: str = ""  # The settings that a branch may change.

    @classmethod
    def empty(cls) -> "Rollouts":
        return cls([], {}, 0, {}, 0)

    def as_arrays(self) -> dict[str, np.ndarray]:
        if not self.updates_left:
            return {}
        examples = [(e.ids.tolist(), e.length, e.spans, e.place) for e in self.examples]
        rest = json.dumps([examples, self.tokens, self.metrics, self.updates_left, self.made_by])
        return self.values | {"rollouts": np.frombuffer(rest.encode(), np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Rollouts":
        if not (values := dict(arrays)):
            return cls.empty()
        stored, *rest = json.loads(values.pop("rollouts").tobytes())
        examples = [Example(np.array(i, np.int32), n, s, place=place) for i, n, s, place in stored]
        return cls(examples, values, *rest)


class Policy(Protocol):
    buffer: Rollouts

    def roll_out(self, prompts: list[Example], number: int, runner: ModelRunner) -> Rollouts: ...


@dataclass
class ReplayLoader:
    order: Order
    runner: ModelRunner
    policy: Policy
    batches: int = 0

    @property
    def epoch(self) -> float:
        return self.order.epoch

    def __next__(self) -> Step:
        if not self.policy.buffer.updates_left:
            self.policy.buffer = self.policy.roll_out(next(self.order), self.batches, self.runner)
            self.batches += 1
        buffer, batches = self.policy.buffer, []
        buffer.updates_left -= 1
        for tokens, batch in self.runner.in_stretches(buffer.examples):
            extras = {
                name: torch.tensor(own[tokens]).float() for name, own in buffer.values.items()
            }
            batches.append(replace(batch, extras=extras).to(self.runner.ranks.device))
        return Step(batches, buffer.examples, buffer.tokens, buffer.metrics)

    def state_dict(self) -> dict[str, Any]:
        return self.order.state_dict() | {"batches": self.batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.order.load_state_dict(state)
        self.batches = state.get("batches", 0)

    def close(self) -> None:
        self.order.close()
