"""Choosing the next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    context: float = math.inf  # Most tokens in a prompt and its reply together.

    def choose(self, logits: Tensor, streams: Sequence[np.random.RandomState]) -> Tensor:
        """A token for each row, from that row's random stream.

        Blocks of tokens race, and then the winner's tokens. Unlike a search of summed
        probabilities, a race seldom changes with the rounding of another layout.
        """
        if self.temperature == 0:
            return logits.argmax(1)
        weights = logits.float() - logits.amax(1, keepdim=True)
        weights = weights.div_(max(self.temperature, 1e-30)).exp_()
        if self.top_p < 1:
            ranked, ids = weights.sort(dim=1, descending=True)
            reached = ranked.cumsum(1)
            weights.scatter_(1, ids, ranked * (reached - ranked < self.top_p * reached[:, -1:]))
        blocks = pad(weights, (0, -weights.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
        draws = np.stack([s.standard_exponential(BLOCK + blocks.shape[1]) for s in streams])
        times = torch.from_numpy(draws).to(logits.device)
        block = (blocks.sum(2) / times[:, BLOCK:]).argmax(1)
        within = (blocks[torch.arange(len(block)), block] / times[:, :BLOCK]).argmax(1)
        return block * BLOCK + within
