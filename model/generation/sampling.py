"""Generating tokens for several prompts at once, with a key-value cache."""

import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from model.generation.cache import KeyValueCache, Places

# Not cuDNN's, which would be built anew for each token.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    context: float = math.inf  # Most tokens in a prompt and its reply together.

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        """A token for each row of `logits`, from a number between 0 and 1 for each."""
        if self.temperature == 0:
            return logits.argmax(1)
        logits, ids = logits.double().sort(dim=1, descending=True)
        reached = ((logits - logits[:, :1]) / self.temperature).softmax(1).cumsum(1)
        last = (reached[:, :-1] < self.top_p).sum(1, keepdim=True)  # Of the tokens that are kept.
        chosen = (reached < draws[:, None] * reached.gather(1, last)).sum(1, keepdim=True)
        return ids.gather(1, chosen)[:, 0]


@dataclass(frozen=True)
class TokenSource:
    module: nn.Module  # A Llama, or an engine around one.
    layers: int
    device: torch.device
    stop_ids: Collection[int]
    vocab_size: int  # Higher ids are never chosen.
    agree: Callable[[list[int]], list[int]] = list  # Makes ranks take the same tokens.

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[Sequence[int]], seeds: Sequence[int], sampling: Sampling
    ) -> Iterator[tuple[int, int]]:
        """Each new token, after the index of its prompt. A stop token is not given."""
        chances = [random.Random(seed) for seed in seeds]
        places = Places([len(prompt) for prompt in prompts], self.device)
        caches = [KeyValueCache(places) for _ in range(self.layers)]
        active, tokens = list(range(len(prompts))), list(chain(*prompts))
        for _ in range(sampling.max_new_tokens):
            batch = SimpleNamespace(
                input_ids=torch.tensor(tokens, device=self.device),
                positions=places.positions,
                scored=places.last_rows,
            )
            with sdpa_kernel(KERNELS):
                logits = self.module(batch, "logits", caches)[:, : self.vocab_size]
            draws = torch.tensor([chances[index].random() for index in active], device=self.device)
            tokens = self.agree(sampling.choose(logits, draws).tolist())
            going = [row for row, token in enumerate(tokens) if token not in self.stop_ids]
            yield from ((active[row], tokens[row]) for row in going)
            going = [row for row in going if places.lengths[row] + 1 < sampling.context]
            active, tokens = [active[row] for row in going], [tokens[row] for row in going]
            if not going:
                return
            places.advance(going)
            for cache in caches:
                cache.keep(going)
