"""A task: which records it reads, how they become steps, and the loss on a micro-batch."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from config.arguments import RunArguments
from data.batch import Batch
from data.examples import Examples, Indices
from data.loader import Collated, Loader, PrefetchingLoader, Step
from data.order.steps import Order
from data.order.table import shuffled
from data.records.schemas import RecordKind
from data.splits import Sizes, Splits, named_parts
from data.tokens.lengths import Example
from model.build import ModelSpec
from model.llama import Output
from parallel.ranks import Ranks
from parallel.runner import ModelRunner
from runs.checkpoint import Checkpoint
from tasks.scoring.functions import Scorer

PROBE_TOKENS = 768


class Host(Protocol):
    """What a task may ask of the trainer."""

    ranks: Ranks

    @property
    def dtype(self) -> torch.dtype: ...
    def source_model(self, to_keep: bool = False) -> ModelRunner: ...


class Task:
    about: str  # For a model card.
    records: RecordKind
    head: Literal["lm", "reward"] = "lm"
    output: Output  # What it asks the model for.
    unit = "examples"  # What `count` counts.
    has_reference = False
    has_eval_loss = True
    scorer: Scorer | None = None  # Of its own replies, and by default of the eval replies.
    order_class = Order

    def __init__(self, args: RunArguments) -> None:
        self.batch_size, self.seed = args.train.batch_size, args.seed
        self.examples_in_step = self.batch_size

    def sums(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """The `loss`, and any other metrics, summed over a micro-batch.

        The trainer divides once, by the step's count, so that no layout changes the mean.
        """
        raise NotImplementedError

    def eval_sums(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self.sums(model, batch)

    def count(self, examples: list[Example]) -> int:
        return len(examples)

    def extras(self, examples: list[Example], runner: ModelRunner) -> dict[str, np.ndarray]:
        """Values for each example of a step, which `sums` finds in `batch.extras`."""
        return {}

    def loader(self, order: Order, runner: ModelRunner) -> Loader:
        collate = partial(runner.micro_batches, room_for=self.batch_size)
        return PrefetchingLoader(order, collate, partial(self.step, runner))

    def order(self, data: Splits, ranks: Ranks, start: Checkpoint | None) -> Order:
        """At the place in the data where training takes up."""
        order = self.order_class(
            data, self.batch_size, self.seed, self.shuffle, ranks.in_background()
        )
        if start:
            order.load_state_dict(start.state.loader, start.run.stamps)
        return order

    def shuffle(self, examples: int, epoch: int) -> Indices:
        return shuffled(examples, self.seed, epoch)

    def step(
        self, runner: ModelRunner, examples: list[Example], collated: Iterable[Collated]
    ) -> Step:
        extras = {k: torch.tensor(v).double() for k, v in self.extras(examples, runner).items()}
        batches = (
            replace(batch, extras={k: v[shard] for k, v in extras.items()}).to(runner.ranks.device)
            for shard, batch in collated
        )
        return Step(batches, examples, self.count(examples))

    def probe(self, data: Splits) -> Examples:
        """A few examples whose loss shows whether the weights are still sound."""
        return data.train.spread(max(int(PROBE_TOKENS / data.train.lengths.mean()), 4))

    def eval_steps(self, examples: Examples) -> list[Indices]:
        """Evaluation is one step, unless the loss depends on which examples share one."""
        return [np.arange(len(examples))]

    def measure(self, examples: Examples, runner: ModelRunner) -> dict[str, float]:
        """The means of `sums`, the same on any number of ranks. Also `loss/NAME` for a source."""
        parts = {name: self._measure(own, runner) for name, own in named_parts(examples).items()}
        count = sum(count for _, count in parts.values())
        keys = next(iter(parts.values()))[0]
        means = {key: sum(sums[key] for sums, _ in parts.values()) / count for key in keys}
        return means | {f"loss/{n}": sums["loss"] / own for n, (sums, own) in parts.items() if n}

    def _measure(self, examples: Examples, runner: ModelRunner) -> tuple[dict[str, float], int]:
        totals: dict[str, Tensor] = {}
        count = 0
        for indices in self.eval_steps(examples):
            some = examples.take(indices)
            step = self.step(runner, some, runner.micro_batches(some))
            count += step.divisor
            with runner.evaluating():
                for batch in runner.with_bar(step.batches):
                    for name, value in self.eval_sums(runner.module, batch).items():
                        totals[name] = totals.get(name, 0) + value.double()
        sums = runner.ranks.sum(runner.ranks.without_repeats(torch.stack([*totals.values()])))
        return dict(zip(totals, sums.tolist(), strict=True)), count

    def in_other_units(
        self, loss: float, examples: Examples, tokenizer: PreTrainedTokenizerFast
    ) -> dict[str, float]:
        return {}

    def open(self, model: ModelSpec, data: Splits) -> None:
        """Find and check what else the task needs, before anything is written."""

    def sizes(self, data: Splits) -> Sizes:
        return data.sizes

    def fingerprint(self) -> str:
        """Of any other model that the result depends on."""
        return ""

    def prepare(self, data: Splits, host: Host) -> None:
        """Called before the first step, and after `load_state_dict`."""

    def unload(self) -> None:
        """Let go of any model that `prepare` loaded."""

    def state_dict(self) -> dict[str, np.ndarray]:
        """What a checkpoint must hold of the task."""
        return {}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        pass
