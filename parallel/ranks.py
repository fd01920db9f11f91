"""The processes of a job, and the few ways in which they agree."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor

from config.arguments import RunArguments
from config.errors import LlamatrainError, RunError, UserError, first_line
from config.launchers import under_launcher
from data.checksums import shared_among
from data.tokens.workers import usable_cores
from parallel.splitting import Slice

T = TypeVar("T")
LONG_WAIT = timedelta(hours=2)
UNLIKE = "the ranks read different things; give every node the same command and the same files"


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    # Peers share a micro-batch. Tensor peers are neighbours, and such groups are sequence peers.
    tensor: int = 1
    sequence: int = 1
    on_this_node: int = 1
    # Waits for another rank's files go over gloo, so a step's collectives keep a short timeout.
    patient: Any = None
    background: Any = None  # Another such group, for the thread that reads a stream.
    saving: Any = None  # And for the one that writes a checkpoint.
    _told: list[bool] = field(default_factory=list)  # Set once a gather has told all of a fault.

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

    def in_background(self) -> "Ranks":
        """For another thread, whose messages must not get between this one's."""
        return replace(self, patient=self.background, _told=[])

    def while_saving(self) -> "Ranks":
        return replace(self, patient=self.saving, _told=[])

    def without_repeats(self, values: Tensor) -> Tensor:
        """Peers all have the same results, and only the first's go into a sum."""
        return torch.zeros_like(values) if self.rank % self.peers else values

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def gather(self, value: T, about: str = "") -> list[T]:
        """If a rank has given a fault, or is gathering something else, all raise."""
        entries = [(about, value)] * self.size
        if self.size > 1:
            dist.all_gather_object(entries, (about, value), self.patient)
        faults = [value for _, value in entries if isinstance(value, LlamatrainError)]
        if faults or any(other != about for other, _ in entries):
            self._told.append(True)
            raise faults[0] if faults else UserError(UNLIKE)
        return [value for _, value in entries]

    def broadcast(self, value: T) -> T:
        """The first rank's."""
        return self.gather(value)[0]

    def all_to_all(self, sent: list[Tensor], sizes: list[int]) -> list[Tensor]:
        """Give each rank a flat fp32 tensor on the host, and get one of its size from each."""
        if self.size == 1:
            return sent
        received, lengths = torch.empty(sum(sizes)), list(map(len, sent))
        dist.all_to_all_single(received, torch.cat(sent), sizes, lengths, self.patient)
        return list(received.split(sizes))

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
        try:
            if fault and self._told:
                raise fault
            self.gather(fault, "faults")
        finally:
            self._told.clear()

    @contextmanager
    def reading(self, what: object) -> Iterator[None]:
        """All ranks read the same things, together, and share out the checksums."""
        with self.together(f"reading {what}"), shared_among(self if self.size > 1 else None):
            yield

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
    index = int(os.environ.get("LOCAL_RANK", 0))
    if torch.cuda.is_available():
        index %= torch.cuda.device_count()  # srun may show each task its own GPU alone.
        device, backend = torch.device("cuda", index), "nccl"
        torch.cuda.set_device(device)
    if owned and under_launcher():
        dist.init_process_group(backend)
    elif owned:  # A group of one needs no rendezvous.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    size, degrees = dist.get_world_size(), (args.parallel.tensor, args.parallel.sequence)
    groups = [dist.new_group(backend="gloo", timeout=LONG_WAIT) for _ in range(3 * (size > 1))]
    # DeepSpeed takes its device from these. With none, it asks for MPI.
    names = {"LOCAL_RANK", *os.environ.keys() & {"OMPI_COMM_WORLD_LOCAL_RANK"}}
    with patch.dict(os.environ, dict.fromkeys(names, str(index))):
        yield _share_node(Ranks(dist.get_rank(), size, device, *degrees, 1, *groups))
    for group in [None] if owned else groups:
        dist.destroy_process_group(group)


def _share_node(ranks: Ranks) -> Ranks:
    """Divide the cores among the ranks that may run on them. A GPU's rank offloads onto them."""
    host, cores = socket.gethostname(), usable_cores()
    neighbours = [theirs for name, theirs in ranks.gather((host, cores)) if name == host]
    if ranks.size > 1 and not _threads_are_chosen():
        physical = len(cores) * (psutil.cpu_count(logical=False) or 1) // (os.cpu_count() or 1)
        torch.set_num_threads(max(physical // sum(bool(cores & n) for n in neighbours), 1))
    return replace(ranks, on_this_node=len(neighbours))


def _threads_are_chosen() -> bool:
    """torchrun sets OMP_NUM_THREADS to 1 unless its own environment had it."""
    with suppress(psutil.Error):
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
            return "OMP_NUM_THREADS" in psutil.Process(os.getppid()).environ()
    return "OMP_NUM_THREADS" in os.environ
