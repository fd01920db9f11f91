"""The processes of a job, and the few ways in which they agree."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor

from config.arguments import RunArguments
from config.defaults import ranks_on_this_node, under_launcher
from config.errors import LlamatrainError, RunError, first_line
from data.tokens.workers import usable_cores
from parallel.splitting import Slice

T = TypeVar("T")
# The other ranks wait while the first writes or checks a checkpoint, which can be a terabyte.
TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    # Peers share a micro-batch. Tensor peers are neighbours, and such groups are sequence peers.
    tensor: int = 1
    sequence: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def peers(self) -> int:
        return self.tensor * self.sequence

    @property
    def data_size(self) -> int:
        return self.size // self.peers

    @property
    def slice(self) -> Slice:
        return Slice(self.rank % self.tensor, self.tensor)

    def without_repeats(self, values: Tensor) -> Tensor:
        """Peers all have the same results, and only the first's go into a sum."""
        return torch.zeros_like(values) if self.rank % self.peers else values

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """The first rank's."""
        return self.gather(value)[0]

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """A fault on one rank ends the block on all, so that none waits for ever."""
        fault: LlamatrainError | None = None
        try:
            yield
        except LlamatrainError as error:
            fault = error
        except (OSError, SafetensorError) as error:
            fault = RunError(f"{doing} failed: {first_line(error)}")
        for found in self.gather(fault):
            if found:
                raise found

    def on_first(self, doing: str, action: Callable[[], T]) -> T:
        """Act on the first rank, and give its result or its fault to all."""
        result: Any = None
        with self.together(doing):
            if self.is_first:
                result = action()
        return self.broadcast(result)


def alone() -> Ranks:
    return Ranks(0, 1, torch.device("cuda" if torch.cuda.is_available() else "cpu"))


@contextmanager
def join_ranks(args: RunArguments) -> Iterator[Ranks]:
    if not args.deepspeed_config:
        yield alone()
        return
    owned = not dist.is_initialized()  # A program that calls `main` may bring its own group.
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    elif "OMP_NUM_THREADS" not in os.environ:  # Each rank would otherwise take every core.
        cores = usable_cores() // ranks_on_this_node()
        torch.set_num_threads(max(min(cores, torch.get_num_threads()), 1))
    if owned and under_launcher():
        dist.init_process_group(backend, timeout=TIMEOUT)
    elif owned:  # A group of one needs no rendezvous, and keeps DeepSpeed from asking for MPI.
        os.environ["LOCAL_RANK"] = "0"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    degrees = args.parallel.tensor, args.parallel.sequence
    yield Ranks(dist.get_rank(), dist.get_world_size(), device, *degrees)
    if owned:
        dist.destroy_process_group()
