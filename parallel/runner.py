"""Running a model on examples that are shared out among the ranks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm import tqdm

from data.batch import Batch, collate
from data.examples import Examples
from data.loader import Collated, balanced_shards
from data.tokens.lengths import Example
from model.compiling import Compiler
from model.config import LlamaConfig
from model.generation.decoding import Prompts, Reply, Seed, TokenSource
from model.generation.sampling import Sampling
from model.llama import Output
from model.vocabulary import Vocabulary
from parallel.ranks import Ranks

MOST_AT_ONCE = 2**16  # Examples that are held in memory to be sorted by length.
SLOTS = {"cpu": 32, "cuda": 64}  # Sequences that a rank generates at once.


@dataclass
class ModelRunner:
    module: nn.Module  # A Llama, or an engine around one.
    ranks: Ranks
    micro_batch_size: int
    in_step: bool = False  # Every forward pass needs all ranks, as under ZeRO-3.

    def accumulation_steps(self, examples: int) -> int:
        return math.ceil(examples / (self.ranks.data_size * self.micro_batch_size))

    def micro_batches(self, examples: Sequence[Example], room_for: int = 0) -> Iterator[Collated]:
        """This rank's, on the host. All ranks get the same number, enough for `room_for` examples
        even if there are fewer."""
        ranks, count = self.ranks, self.accumulation_steps(room_for or len(examples))
        lengths = np.array([example.length for example in examples])
        shards = balanced_shards(lengths, ranks.data_size * count)
        for shard in shards[ranks.rank // ranks.peers :: ranks.data_size]:
            yield shard, self.collate([examples[row] for row in shard])

    def in_stretches(self, examples: Sequence[Example]) -> Iterator[tuple[slice, Batch]]:
        """As `micro_batches`, but neighbours stay together, to share their prompt. Each comes with
        its stretch of all the examples' scored tokens."""
        ranks, starts = self.ranks, np.cumsum([0, *(example.scored for example in examples)])
        count = ranks.data_size * max(self.accumulation_steps(len(examples)), 1)
        edges = list(pairwise(len(examples) * number // count for number in range(count + 1)))
        for first, last in edges[ranks.rank // ranks.peers :: ranks.data_size]:
            yield slice(starts[first], starts[last]), self.collate(examples[first:last])

    def collate(self, examples: Sequence[Example]) -> Batch:
        ranks = self.ranks
        return collate(examples, ranks.rank // ranks.tensor % ranks.sequence, ranks.sequence)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.module.eval()
        with torch.no_grad():
            yield
        self.module.train()

    def per_document(self, examples: Iterable[Example], output: Output) -> NDArray[np.float64]:
        """Rewards or log-probabilities, as [examples, 2]. Only a pair fills the second column."""
        parts, remaining, device = [], iter(examples), self.ranks.device
        while some := list(islice(remaining, MOST_AT_ONCE)):
            found = torch.zeros(len(some), 2, dtype=torch.float64, device=device)
            with self.evaluating():
                for shard, batch in self.with_bar(self.micro_batches(some)):
                    values = self.module(batch.to(device), output)
                    if len(shard):
                        values = values.view(len(shard), -1).double()
                        found[torch.from_numpy(shard), : values.shape[1]] = values
            parts.append(self.ranks.sum(self.ranks.without_repeats(found)).cpu().numpy())
        return np.concatenate(parts)

    def per_token(
        self, examples: Sequence[Example], measure: Callable[[nn.Module, Batch], Tensor]
    ) -> NDArray[np.float32]:
        found = torch.zeros(sum(example.scored for example in examples), device=self.ranks.device)
        with self.evaluating():
            for tokens, batch in self.in_stretches(examples):
                found[tokens] = measure(self.module, batch.to(found.device))
        return self.ranks.sum(found).cpu().numpy()

    def generate(
        self,
        config: LlamaConfig,
        vocabulary: Vocabulary,
        prompts: Prompts,
        seeds: Sequence[Seed],
        sampling: Sampling,
    ) -> list[Reply]:
        """Each rank answers a stretch of the prompts, and all get all replies."""
        ranks, turn = self.ranks, self.ranks.rank // self.ranks.peers
        own = slice(*(len(prompts) * n // ranks.data_size for n in (turn, turn + 1)))

        def any_rank(busy: bool) -> bool:
            if not self.in_step:
                return busy
            return bool(ranks.sum(torch.tensor(int(busy), device=ranks.device)))

        how = ranks.device, vocabulary.stop_ids, vocabulary.size, SLOTS[ranks.device.type], any_rank
        with self.evaluating():
            source = TokenSource(self.module, config.n_layers, *how)
            replies = list(source.replies(prompts[own], seeds[own], sampling))
        return [reply for share in ranks.gather(replies)[:: ranks.peers] for reply in share]

    def with_bar(self, items: Iterable[Any]) -> Iterable[Any]:
        hidden = None if self.ranks.is_first else True  # None shows it on a terminal only.
        return tqdm(items, "Measuring", leave=False, delay=3, disable=hidden)


def try_compiled(
    compiler: Compiler, examples: Examples, output: Output, runner: ModelRunner
) -> None:
    """Every rank tries the same batch. If one fails, as with no C++ compiler, none compiles."""
    trial, device = examples.spread(runner.micro_batch_size).take(), runner.ranks.device
    with torch.set_grad_enabled(compiler.blocks):  # ZeRO-3 would wait for the backward pass.
        runner.module(runner.collate(trial).to(device), output)
    if not compiler.blocks:
        compiler.try_pointwise(device)
    for failure in filter(None, runner.ranks.gather(compiler.failure)):
        compiler.give_up(failure)
    compiler.may_give_up = runner.ranks.size == 1
