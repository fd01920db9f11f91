"""Fitting a run into the memory at hand: its micro-batch size, and the cheapest layout."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from config.arguments import LoraArguments, RunArguments
from config.deepspeed_file import DeepSpeedFile
from config.errors import UserError
from data.examples import Indices
from runs.sources import open_folder
from trainer.planning.memory import MemoryEstimate, Setup

# More tokens than this in one micro-batch gain little speed; on a CPU, half as many for a model
# that is not narrow.
NARROW = 512
ENOUGH_TOKENS = {"cpu": 2048, "cuda": 32768}
# The rest is for the estimate's error and, on a CPU, for other programs.
USABLE = {"cpu": 0.7, "cuda": 0.9}
# Operations in a rank's whole run, above which the time to compile should be won back.
WORTH_COMPILING = 1e17
# Stage 1 sends the gradients once a step, stage 2 for each micro-batch, stage 3 the weights too.
STAGES = ("zero1", "zero2", "zero3")
USUAL_RANK = 16


class Choice(NamedTuple):
    flags: str  # To add to the command.
    peak_bytes: int
    offloaded_bytes: int


def fits(estimate: MemoryEstimate, setup: Setup, memory: int) -> bool:
    return sum(estimate.memory(setup)) <= USABLE[setup.device] * memory


def fit(args: RunArguments, estimate: MemoryEstimate, setup: Setup, memory: int) -> Setup:
    """Choose what the command leaves open."""
    if args.optim.offload and (setup.device == "cuda" or setup.zero is not None):
        raise UserError(
            "--optim.offload is for plain PyTorch on a CPU; give --optim.offload false"
            + ", and --deepspeed_config zero2_offload" * (setup.device == "cuda")
        )
    recent_gpu = setup.device == "cuda" and setup.precision == "bf16"
    compiled = recent_gpu and estimate.flops() / setup.ranks > WORTH_COMPILING
    setup = replace(
        setup,
        micro_batch_size=args.train.micro_batch_size or 1,
        recompute=bool(args.model.activation_checkpointing),
        compiled=compiled if args.train.compile is None else args.train.compile,
        on_disk=args.optim.offload,
    )
    if args.model.activation_checkpointing is None and not fits(estimate, setup, memory):
        setup = replace(setup, recompute=True)
    return setup if args.train.micro_batch_size else _with_micro_batch(estimate, setup, memory)


def leaner(estimate: MemoryEstimate, setup: Setup) -> Setup | None:
    """The next to try once memory has run out."""
    if (size := min(setup.micro_batch_size, estimate.share(setup))) > 1:
        return replace(setup, micro_batch_size=math.ceil(size / 2))
    return None if setup.recompute else replace(setup, micro_batch_size=1, recompute=True)


def signature(estimate: MemoryEstimate, setup: Setup, memory: int) -> str:
    """What ran out of memory. It says nothing of another layout, model, length or device."""
    recomputed = ", activation checkpointing" * setup.recompute
    tokens = f"micro-batch {setup.micro_batch_size} of up to {estimate.sizes.lengths.max()} tokens"
    return f"{setup}, {estimate.trained} trained, {tokens}{recomputed}, in {memory / 1e9:.0f} GB"


def choose_stage(
    setups: dict[str, Setup], estimate: MemoryEstimate, memory: int, earlier: object
) -> str:
    """Of each stage's best set-up: the one that the run had, if it fits, or else the cheapest."""
    fitting = [name for name, setup in setups.items() if fits(estimate, setup, memory)]
    order = {name: (setups[name].layout != earlier, setups[name].recompute) for name in fitting}
    return min(fitting, key=order.__getitem__, default=[*setups][-1])


def cheapest(estimate: MemoryEstimate, setup: Setup, memory: int) -> Choice | None:
    """The first layout that fits. Quantizing changes the result, so it comes last, but for a LoRA
    whose base would pass through the device from the host."""
    found = _first_layout(estimate, setup, memory)
    if found and not (estimate.model.lora.rank and found.offloaded_bytes):
        return found
    return quantized(estimate, setup, memory) or found


def quantized(estimate: MemoryEstimate, setup: Setup, memory: int) -> Choice | None:
    """The first layout that fits under QLoRA, for a run that could use that and does not."""
    if setup.quantized or not (model := estimate.model).source:
        return None
    lora = model.lora if model.lora.rank else LoraArguments(USUAL_RANK, 2.0 * USUAL_RANK)
    source = open_folder(model.source.name, replace(model.args, quantize="nf4"))
    packed = replace(estimate, model=replace(model, source=source, lora=lora))
    found = _first_layout(packed, replace(setup, quantized=True), memory)
    flags = "--model.quantize nf4 " + f"--lora.rank {lora.rank} " * (not model.lora.rank)
    return found and found._replace(flags=flags + found.flags)


def _first_layout(estimate: MemoryEstimate, setup: Setup, memory: int) -> Choice | None:
    kv_heads = estimate.model.config.n_kv_heads
    for name, changes in _layouts(setup, kv_heads):
        zero = DeepSpeedFile(name).zero if name else None
        if setup.quantized and name and name.startswith("zero3"):
            continue
        plain = replace(setup, zero=zero, tensor=1, sequence=1, recompute=True, on_disk=False)
        found = replace(plain, half_sums=False, **changes)
        sequence, recompute, on_disk = found.sequence, found.recompute, found.on_disk
        if fits(estimate, found := _with_micro_batch(estimate, found, memory), memory):
            flags = {
                "deepspeed_config": name or ("null" if setup.zero is not None else None),
                "parallel.tensor": 1 if setup.tensor > 1 else None,
                "parallel.sequence": sequence if max(sequence, setup.sequence) > 1 else None,
                "train.micro_batch_size": found.micro_batch_size,
                "model.activation_checkpointing": str(recompute).lower(),
                "optim.offload": str(on_disk).lower() if on_disk or setup.on_disk else None,
            }
            text = " ".join(f"--{key} {value}" for key, value in flags.items() if value)
            return Choice(text, sum(estimate.memory(found)), estimate.offloaded(found))
    return None


def shortfalls(estimate: MemoryEstimate, setup: Setup, memory: int) -> Iterator[str]:
    if (needed := sum(estimate.memory(setup))) > memory:
        best = cheapest(estimate, setup, memory)
        mend = f"it would fit with {best.flags}" if best else "try more devices, or a smaller model"
        yield f"the run needs about {needed / 1e9:.1f} GB a rank of {memory / 1e9:.1f}; {mend}"
    size, peers = estimate.batch_size, setup.tensor * setup.sequence
    if size * peers < setup.ranks:
        yield (
            f"--train.batch_size {size} leaves {setup.ranks - size * peers} of {setup.ranks} ranks "
            "with no example; raise it, or use fewer ranks or the --parallel options"
        )


def measuring_batch_size(lengths: Indices, device: str) -> int:
    """With no backward pass, nothing is kept from one block to the next."""
    return max(int(min(ENOUGH_TOKENS[device], 8192) / lengths.mean()), 1)


def _layouts(setup: Setup, kv_heads: int) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """From the fastest on: a DeepSpeed file, and changes to a setup that recomputes."""
    names = (None,) if setup.ranks == 1 else STAGES
    yield from ((name, {"recompute": on}) for on in (False, True) for name in names)
    degrees = [n for n in range(1, kv_heads + 1) if math.gcd(kv_heads, setup.ranks) % n == 0]
    yield from (("zero3", {"sequence": degree}) for degree in degrees[1:])
    if setup.device == "cuda":
        yield "zero2_offload", {}
        yield from (("zero3_offload", {"sequence": degree}) for degree in degrees)
    elif setup.ranks == 1:
        yield from ((None, {"recompute": on, "on_disk": True}) for on in (False, True))


def _with_micro_batch(estimate: MemoryEstimate, setup: Setup, memory: int) -> Setup:
    """Micro-batches of equal size, as large as gains speed and fits."""
    share = estimate.share(setup)
    halved = setup.device == "cpu" and estimate.model.config.dim >= NARROW
    tokens = ENOUGH_TOKENS[setup.device] * setup.sequence / (1 + halved)
    most = max(int(tokens / estimate.sizes.lengths.mean()), 1)
    for count in range(math.ceil(share / most), share + 1):
        setup = replace(setup, micro_batch_size=math.ceil(share / count))
        if fits(estimate, setup, memory):
            break
    return setup
