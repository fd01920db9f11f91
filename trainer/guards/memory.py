"""Running out of memory: going on with a leaner set-up, which gives the same result."""

import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, TypeVar

import numpy as np
import torch

from config.errors import RunError, is_out_of_memory
from config.logs import log
from data.tokens.lengths import Example
from model.llama import Llama
from optim.muon import AdamW
from parallel.runner import ModelRunner
from runs.folder import TOO_LARGE_FILE
from runs.store import CheckpointStore
from tasks.base import Task
from trainer.planning.layouts import leaner, signature
from trainer.planning.plan import Plan

T = TypeVar("T")
REHEARSED_ON = ("cuda",)  # A CPU's memory seldom ends in an error that can be caught.


class Trainer(Protocol):
    plan: Plan
    task: Task
    model: Llama
    runner: ModelRunner
    optimizer: AdamW
    checkpoints: CheckpointStore
    is_updating: bool

    def backward(self, loss: torch.Tensor, last: bool) -> None: ...


def retrying(
    trainer: Trainer, action: Callable[[], T], undo: Callable[[], None] = lambda: None
) -> T:
    """Within the process, only plain PyTorch before its update can start a step again."""
    while True:
        plan = trainer.plan
        try:
            return action()
        except (MemoryError, RuntimeError) as error:
            if not (is_out_of_memory(error) and (setup := leaner(plan.estimate, plan.setup))):
                raise
        how = f"--train.micro_batch_size {setup.micro_batch_size}"
        how += " and --model.activation_checkpointing" * setup.recompute
        with suppress(OSError), (trainer.checkpoints.folder / TOO_LARGE_FILE).open("a") as file:
            print(signature(plan.estimate, plan.setup, plan.machine.memory), file=file)
        if plan.deepspeed or trainer.is_updating:
            raise RunError(
                f"rank {trainer.runner.ranks.rank} is out of memory. Repeat the command: "
                f"the run will go on with {how}, and the same result"
            )
        log.warning("out of memory, so the run goes on with %s, and the same result", how)
        trainer.plan = replace(plan, setup=setup)
        trainer.runner.micro_batch_size = setup.micro_batch_size
        trainer.model.model.recompute = setup.recompute
        trainer.optimizer.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        undo()


def rehearse(trainer: Trainer) -> None:
    """Pass the largest micro-batch forth and back. Its gradient is zero, so nothing changes."""
    estimate, setup, device = trainer.plan.estimate, trainer.plan.setup, trainer.runner.ranks.device
    if device.type not in REHEARSED_ON:
        return
    sizes, share = estimate.sizes, estimate.share(setup)
    longest = np.resize(np.argsort(-sizes.lengths), min(setup.micro_batch_size, share))
    rng, tokens, examples = np.random.default_rng(0), estimate.model.config.vocab_size, []
    for length, scored in zip(sizes.lengths[longest], sizes.scored[longest], strict=True):
        ids, length = rng.integers(tokens, size=length + 1, dtype=np.int32), int(length)
        second = length // 2 * (sizes.documents > 1)
        examples.append(Example(ids, length, [length + 1 - int(scored), length + 1], second))
    # The optimizer makes its moments in its first update.
    made = any("step" in state for state in trainer.optimizer.state.values())
    elsewhere = made or setup.offloads("optimizer")
    moments = estimate.moments // (setup.ranks if setup.stage else setup.tensor)
    to_come = (0 if elsewhere else moments) + setup.width * sizes.frozen  # Such as a teacher.
    ballast = torch.empty(to_come, dtype=torch.uint8, device=device)
    for _ in range(1 + (share > len(examples))):  # A second pass has the gradients beside it.
        output = trainer.runner.module(
            trainer.runner.collate(examples).to(device), trainer.task.output
        )
        trainer.backward(0 * output.sum(), last=False)
    del ballast
