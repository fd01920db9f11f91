"""Generating tokens for many prompts. A finished sequence makes room for a waiting one."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from model.generation.cache import KeyValueCache
from model.generation.sampling import Sampling

# Not cuDNN's, which would be built anew for each token.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
Seed = int | Sequence[int]
Prompts = Sequence[Sequence[int]]


class Reply(NamedTuple):
    ids: list[int]  # With its stop token, unless it is cut short.
    cut_short: bool


@dataclass(frozen=True)
class TokenSource:
    module: nn.Module  # A Llama, or an engine around one.
    layers: int
    device: torch.device
    stop_ids: Collection[int]
    vocab_size: int  # Higher ids are never chosen.
    slots: int = 32  # Most sequences at once.
    any_rank: Callable[[bool], bool] = bool  # Under ZeRO-3, all make each pass that one needs.

    def __call__(
        self, prompts: Prompts, seeds: Sequence[Seed], sampling: Sampling
    ) -> Iterator[tuple[int, int]]:
        """Each new token, after the index of its prompt. A stop token is not given."""
        tokens = self._tokens(prompts, seeds, sampling)
        return ((index, token) for index, token, _ in tokens if token not in self.stop_ids)

    def replies(
        self, prompts: Prompts, seeds: Sequence[Seed], sampling: Sampling
    ) -> Iterator[Reply]:
        """In the prompts' order, each as soon as it and those before it have ended."""
        found: list[list[int]] = [[] for _ in prompts]
        ended, given = set(), 0
        for index, token, last in self._tokens(prompts, seeds, sampling):
            found[index].append(token)
            ended |= {index} if last else set()
            while given in ended:
                yield Reply(found[given], found[given][-1] not in self.stop_ids)
                given += 1

    @torch.no_grad()
    def _tokens(
        self, prompts: Prompts, seeds: Sequence[Seed], sampling: Sampling
    ) -> Iterator[tuple[int, int, bool]]:
        waiting, room = deque(range(len(prompts))), max(min(self.slots, len(prompts)), 1)
        cache = KeyValueCache(self.layers, room, self.device)
        running: list[tuple[int, np.random.RandomState]] = []
        tokens: list[int] = []
        while self.any_rank(bool(running or waiting)):
            joining = self._admit(waiting, prompts, room - len(running), must=not running)
            running += [(index, np.random.RandomState(seeds[index])) for index in joining]
            new = [tuple(prompts[index]) for index in joining] if running else [(0,)]
            with sdpa_kernel(KERNELS):
                logits = self.module(cache.prepare(tokens, new), "logits", cache.attends)
            streams, going = [stream for _, stream in running], []
            tokens = (
                sampling.choose(logits[:, : self.vocab_size], streams).tolist() if running else []
            )
            for slot, ((index, _), token) in enumerate(zip(running, tokens, strict=True)):
                most = min(len(prompts[index]) + sampling.max_new_tokens, sampling.context)
                last = token in self.stop_ids or cache.lengths[slot] + 1 >= most
                going += [] if last else [slot]
                yield index, token, last
            order = cache.keep(going)
            running, tokens = [running[slot] for slot in order], [tokens[slot] for slot in order]

    def _admit(self, waiting: deque[int], prompts: Prompts, free: int, must: bool) -> list[int]:
        """Equal prompts wait to join together, so that they are read once."""
        count = min(free, len(waiting))
        whole = count
        while 0 < whole < len(waiting) and prompts[waiting[whole - 1]] == prompts[waiting[whole]]:
            whole -= 1
        return [waiting.popleft() for _ in range(whole or count * must)]
