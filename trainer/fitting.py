"""Fitting a run into the memory at hand: its micro-batch size, and the cheapest layout."""

import math
from collections.abc import Iterator
from dataclasses import replace

from config.deepspeed_file import DeepSpeedFile
from data.examples import Indices
from trainer.memory import Demand, Setup

# More tokens than this in one pass make it no faster.
ENOUGH_TOKENS = {"cpu": 2048, "cuda": 32768}
# The rest is for the estimate's error and, on a CPU, for other programs.
USABLE = {"cpu": 0.7, "cuda": 0.9}


def fits(demand: Demand, setup: Setup, memory: int) -> bool:
    return sum(demand.memory(setup)) <= USABLE[setup.device] * memory


def fit(demand: Demand, setup: Setup, memory: int) -> Setup:
    """Choose what the command leaves open."""
    args = demand.args
    compiled = (
        setup.device == "cuda" and setup.precision == "bf16" and demand.worth_compiling(setup.ranks)
    )
    setup = replace(
        setup,
        micro_batch_size=args.train.micro_batch_size or 1,
        recompute=bool(args.model.activation_checkpointing),
        compiled=compiled if args.train.compile is None else args.train.compile,
    )
    if args.model.activation_checkpointing is None and not fits(demand, setup, memory):
        setup = replace(setup, recompute=True)
    return setup if args.train.micro_batch_size else _widest(demand, setup, memory)


def cheapest(demand: Demand, setup: Setup, memory: int) -> tuple[str | None, Setup] | None:
    """The first layout that fits, with the name of its bundled DeepSpeed file."""
    for name, recompute in _layouts(setup):
        zero = DeepSpeedFile(name).tree["zero_optimization"] if name else None
        candidate = replace(setup, zero=zero, micro_batch_size=1, recompute=recompute)
        if fits(demand, candidate, memory):
            return name, _widest(demand, candidate, memory)
    return None


def as_flags(name: str | None, setup: Setup) -> str:
    flags = [f"--deepspeed_config {name}"] if name else []
    flags.append(f"--train.micro_batch_size {setup.micro_batch_size}")
    flags.append(f"--model.activation_checkpointing {str(setup.recompute).lower()}")
    return " ".join(flags)


def measuring_batch_size(lengths: Indices, device: str) -> int:
    """With no backward pass, nothing is kept from one block to the next."""
    return max(int(min(ENOUGH_TOKENS[device], 8192) / lengths.mean()), 1)


def _layouts(setup: Setup) -> Iterator[tuple[str | None, bool]]:
    """From the fastest to the leanest."""
    names = [None] if setup.ranks == 1 else ["zero1", "zero2", "zero3"]
    yield from ((name, recompute) for recompute in (False, True) for name in names)
    if setup.device == "cuda":
        yield from (("zero2_offload", True), ("zero3_offload", True))


def _widest(demand: Demand, setup: Setup, memory: int) -> Setup:
    """The fewest passes of equal size that fit."""
    share = demand.share(setup)
    most = max(int(ENOUGH_TOKENS[setup.device] / demand.lengths.mean()), 1)
    for passes in range(math.ceil(share / most), share + 1):
        setup = replace(setup, micro_batch_size=math.ceil(share / passes))
        if fits(demand, setup, memory):
            break
    return setup
