"""The values that a run computes for itself. Each is computed here, once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from config.arguments import RunArguments
from config.deepspeed_file import DeepSpeedFile
from config.defaults import (
    AUTO,
    NO_HISTORY,
    History,
    Rates,
    default_eval_every,
    default_rates,
    for_little_data,
)
from config.errors import UserError
from config.logs import log
from data.splits import Sizes
from model.build import ModelSpec
from parallel.splitting import check_degrees
from trainer.planning.hardware import Machine
from trainer.planning.layouts import STAGES, choose_stage, fit, fits, leaner, shortfalls, signature
from trainer.planning.memory import MemoryEstimate, Setup

KEPT = ("train.micro_batch_size", "model.activation_checkpointing")


@dataclass(frozen=True)
class Plan:
    rates: Rates
    epochs: float  # Unless --train.max_steps is given.
    steps_per_epoch: int
    origin: Sequence[float]  # The step and the epoch from which that holds.
    log_every: int
    eval_every: int
    setup: Setup  # The layout, the micro-batch size, recomputing and compiling.
    deepspeed: DeepSpeedFile | None
    machine: Machine
    estimate: MemoryEstimate

    @property
    def evaluations(self) -> int:
        """With those at the start and at the end."""
        return 2 + ((self.rates.steps - 1) // self.eval_every if self.eval_every else 0)

    def settings(self) -> dict[str, Any]:
        """As options, so that a run's config.yaml repeats it."""
        return {
            "optim.lr": self.rates.peak,
            "optim.warmup_steps": self.rates.warmup_steps,
            "optim.decay_steps": self.rates.decay_steps,
            "train.epochs": self.epochs,
            "train.log_every": self.log_every,
            "train.eval_every": self.eval_every,
            "train.precision": self.setup.precision,
            "train.micro_batch_size": self.setup.micro_batch_size,
            "model.activation_checkpointing": self.setup.recompute,
        }


def make_plan(
    args: RunArguments,
    model: ModelSpec,
    sizes: Sizes,
    machine: Machine,
    history: History = NO_HISTORY,
) -> Plan:
    args = for_little_data(args, sizes.examples, model.config.dim, history)
    train, parallel = args.train, args.parallel
    check_degrees(parallel, model.config, machine.ranks)
    per_epoch = math.ceil(sizes.examples / train.batch_size) * sizes.updates
    rates = default_rates(args, per_epoch, model.config.dim, history)
    log_every = train.log_every or min(max(rates.steps // 100, 1), 10)
    eval_every = default_eval_every(args, rates.steps, history)

    estimate = MemoryEstimate(
        model, sizes, rates.steps, train.batch_size * sizes.group, args.optim.name
    )

    setup, deepspeed = _choose_setup(args, estimate, machine, history)
    return Plan(
        rates,
        train.epochs,
        per_epoch,
        history.origin,
        log_every,
        eval_every,
        setup,
        deepspeed,
        machine,
        estimate,
    )


def _choose_setup(
    args: RunArguments, estimate: MemoryEstimate, machine: Machine, history: History
) -> tuple[Setup, DeepSpeedFile | None]:
    precision, memory = machine.precision(args.train.precision), machine.memory
    quantized = bool(estimate.model.four_bit.names)

    def setup_with(file: DeepSpeedFile | None, half_sums: bool = False) -> Setup:
        zero, degrees = file.zero if file else None, (args.parallel.tensor, args.parallel.sequence)
        setup = Setup(machine.ranks, machine.device, precision, zero, *degrees, quantized=quantized)
        if quantized and setup.stage == 3:
            raise UserError(
                "ZeRO-3 cannot share out a base in 4 bits (--model.quantize nf4); "
                "use --deepspeed_config zero1 or zero2"
            )
        kept = {}
        if history.layout == setup.layout:  # Then a resume is bit-identical.
            kept = {key: history.settings[key] for key in KEPT if args.settings()[key] is None}
        return fit(args.with_settings(kept), estimate, replace(setup, half_sums=half_sums), memory)

    name = args.deepspeed_config
    if name == AUTO:
        setups = {stage: setup_with(DeepSpeedFile(stage)) for stage in STAGES[: 3 - quantized]}
        name = choose_stage(setups, estimate, memory, history.layout)
    deepspeed = DeepSpeedFile(name) if name else None
    setup = setup_with(deepspeed, half_sums=bool(deepspeed and deepspeed.sums in ("bf16", "fp16")))
    if deepspeed and not deepspeed.sums and not fits(estimate, setup, memory):
        halved = setup_with(deepspeed, half_sums=True)
        if fits(estimate, halved, memory):
            log.warning("gradients are summed in %s, since fp32 sums would not fit", precision)
            setup = halved
    while signature(estimate, setup, memory) in history.too_large:
        if not (smaller := leaner(estimate, setup)):
            break
        log.info("Memory ran out with %s", signature(estimate, setup, memory))
        setup = smaller
    for note in shortfalls(estimate, setup, memory):
        log.warning("%s", note)
    return setup, deepspeed
