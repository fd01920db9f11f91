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
    for name, recompute, sequence in _layouts(setup, demand.skeleton.model.config.n_kv_heads):
        zero = DeepSpeedFile(name).tree["zero_optimization"] if name else None
        candidate = replace(
            setup, zero=zero, tensor=1, sequence=sequence, micro_batch_size=1, recompute=recompute
        )
        if fits(demand, candidate, memory):
            return name, _widest(demand, candidate, memory)
    return None


def as_flags(name: str | None, setup: Setup) -> str:
    flags = [f"--deepspeed_config {name}"] if name else []
    flags += [f"--parallel.sequence {setup.sequence}"] if setup.sequence > 1 else []
    flags.append(f"--train.micro_batch_size {setup.micro_batch_size}")
    flags.append(f"--model.activation_checkpointing {str(setup.recompute).lower()}")
    return " ".join(flags)


def measuring_batch_size(lengths: Indices, device: str) -> int:
    """With no backward pass, nothing is kept from one block to the next."""
    return max(int(min(ENOUGH_TOKENS[device], 8192) / lengths.mean()), 1)


def _layouts(setup: Setup, kv_heads: int) -> Iterator[tuple[str | None, bool, int]]:
    """DeepSpeed file, activation checkpointing and sequence degree, from the fastest on."""
    names = [None] if setup.ranks == 1 else ["zero1", "zero2", "zero3"]
    yield from ((name, recompute, 1) for recompute in (False, True) for name in names)
    degrees = [n for n in range(1, kv_heads + 1) if math.gcd(kv_heads, setup.ranks) % n == 0]
    yield from (("zero3", True, degree) for degree in degrees[1:])
    if setup.device == "cuda":
        yield "zero2_offload", True, 1
        yield from (("zero3_offload", True, degree) for degree in degrees)


def _widest(demand: Demand, setup: Setup, memory: int) -> Setup:
    """The fewest passes of equal size that fit."""
    share = demand.share(setup)
    most = max(int(ENOUGH_TOKENS[setup.device] * setup.sequence / demand.lengths.mean()), 1)
    for passes in range(math.ceil(share / most), share + 1):
        setup = replace(setup, micro_batch_size=math.ceil(share / passes))
        if fits(demand, setup, memory):
            break
    return setup
