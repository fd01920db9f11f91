"""Faults to bring about in a real run, each on one rank."""

import os
import resource
from contextlib import contextmanager
from unittest.mock import patch

import torch

from trainer.sft import SFTrainer


def is_rank(rank):
    return int(os.environ.get("RANK", 0)) == rank


@contextmanager
def infinite_gradient(rank, steps):
    """The loss stays finite; its gradient overflows on the way back through the first block."""
    original = SFTrainer.train_step

    def poison(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda grad: torch.full_like(grad, torch.inf))

    def train_step(trainer, step):
        if not (is_rank(rank) and trainer.state.step + 1 in steps):
            return original(trainer, step)
        with trainer.model.model.layers[0].register_forward_hook(poison):
            return original(trainer, step)

    with patch.object(SFTrainer, "train_step", train_step):
        yield


@contextmanager
def no_room(rank, step, largest):
    """During one save, the kernel refuses to grow any file past `largest` bytes."""
    original, limits = SFTrainer.save, resource.getrlimit(resource.RLIMIT_FSIZE)

    def save(trainer):
        if is_rank(rank) and trainer.state.step == step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest, limits[1]))
        try:
            original(trainer)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with patch.object(SFTrainer, "save", save):
        yield


@contextmanager
def fp16_overflow(rank, steps):
    """DeepSpeed refuses fp16 on a CPU that is slow at it, but its arithmetic works there."""
    from config.deepspeed_import import deepspeed

    accelerator = deepspeed.get_accelerator()
    with (
        patch.object(accelerator, "is_fp16_supported", lambda: True),
        infinite_gradient(rank, steps),
    ):
        yield


@contextmanager
def no_compiler(rank):
    """One node lacks a C++ compiler."""
    from torch._inductor import config

    torch.compiler.reset()
    broken = {"cpp.cxx": ("/no/such/compiler",), "force_disable_caches": True}
    with config.patch(broken if is_rank(rank) else {}):
        yield


@contextmanager
def recompile_limit(rank):
    """One rank may compile one graph for a function, and no more."""
    torch.compiler.reset()
    with torch._dynamo.config.patch({"recompile_limit": 1} if is_rank(rank) else {}):
        yield
