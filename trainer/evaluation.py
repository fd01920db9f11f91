"""Measuring a model on some examples, with the same result on any number of ranks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from tqdm import tqdm

from data.examples import Examples, Indices
from data.order import passes_needed
from trainer.ranks import Ranks

if TYPE_CHECKING:
    from trainer.objectives import Objective

SAMPLE_TOKENS = 4096


@torch.no_grad()
def measure(
    objective: "Objective", module: nn.Module, examples: Examples, size: int, ranks: Ranks
) -> dict[str, float]:
    """The objective's means, in micro-batches of `size`."""
    total = torch.zeros(len(objective.names), dtype=torch.float64, device=ranks.device)
    for hand in _hands(module, examples, size, ranks):
        total += objective.sums(module, examples, hand)
    means = ranks.sum(ranks.once(total)) / objective.count(examples, np.arange(len(examples)))
    return dict(zip(objective.names, means.tolist(), strict=True))


@torch.no_grad()
def per_document(
    module: nn.Module, examples: Examples, size: int, ranks: Ranks
) -> NDArray[np.float64]:
    """Rewards or log-probabilities, as [examples, 2]. Only a pair fills the second column."""
    found = torch.zeros(len(examples), 2, dtype=torch.float64, device=ranks.device)
    for hand in _hands(module, examples, size, ranks):
        values = module(ranks.batch(examples, hand), per_document=True)
        if len(hand):
            values = values.view(len(hand), -1).double()
            found[torch.from_numpy(hand), : values.shape[1]] = values
    return ranks.sum(ranks.once(found)).cpu().numpy()


def training_sample(examples: Examples) -> Examples:
    """A few fixed training examples, to be measured as the eval data is."""
    return examples.spread(max(int(SAMPLE_TOKENS / examples.lengths.mean()), 8))


def _hands(module: nn.Module, examples: Examples, size: int, ranks: Ranks) -> Iterator[Indices]:
    passes = passes_needed(len(examples), ranks.data_size, size)
    module.eval()
    hands = ranks.hands(examples, np.arange(len(examples)), passes) if passes else []
    # With disable=None, the bar is for terminals only.
    yield from tqdm(
        hands, "Measuring", leave=False, delay=3, disable=None if ranks.is_first else True
    )
    module.train()
