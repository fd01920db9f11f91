"""The mean loss over some examples, the same on any number of ranks."""

import numpy as np
import torch
from torch import nn

from data.batches import collate
from data.examples import Examples
from data.order import deal, passes_needed
from trainer.ranks import Ranks

SAMPLE_TOKENS = 4096


@torch.no_grad()
def mean_loss(module: nn.Module, examples: Examples, micro_batch_size: int, ranks: Ranks) -> float:
    passes = passes_needed(len(examples), ranks.size, micro_batch_size)
    total = torch.zeros((), dtype=torch.float64, device=ranks.device)
    module.eval()
    for hand in deal(np.arange(len(examples)), examples.lengths, ranks.rank, ranks.size, passes):
        total += module(collate([examples[index] for index in hand], ranks.device))
    module.train()
    return ranks.sum(total).item() / int(examples.scored.sum())


def training_sample(examples: Examples) -> Examples:
    """A few fixed training examples, to be measured as the eval data is."""
    return examples.spread(max(int(SAMPLE_TOKENS / examples.lengths.mean()), 8))
