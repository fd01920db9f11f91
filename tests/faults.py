"""Faults to bring about in a real run, each on one rank."""

import json
import os
import resource
import time
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch

from data.checksums import OutputFolder
from model.build import ModelSpec
from runs.store import CheckpointStore
from trainer.saving import Saver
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
    original, limits = CheckpointStore.save, resource.getrlimit(resource.RLIMIT_FSIZE)

    def save(store, state, snapshot):
        if is_rank(rank) and state.step == step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest, limits[1]))
        try:
            original(store, state, snapshot)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with patch.object(CheckpointStore, "save", save):
        yield


@contextmanager
def fp16_overflow(rank=0, steps=()):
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


@contextmanager
def small_windows():
    """A tiny stream has many windows, and each shard many chunks and blocks."""
    with (
        patch.multiple("data.order.windows", WINDOW_CHARS=600, OPEN_SHARDS=3, FEWEST_OPEN=2),
        patch("data.files.text.BLOCK_BYTES", 101),
        patch("data.records.corpus.PIECE_CHARS", 50),
    ):
        yield


@contextmanager
def steps_seen():
    """The texts of each step's examples, under the bytes tokenizer."""
    seen, original = [], SFTrainer.train_step

    def train_step(trainer, step):
        seen.append(
            [bytes(e.ids[e.ids < 256].tolist()).decode(errors="replace") for e in step.examples]
        )
        return original(trainer, step)

    with patch.object(SFTrainer, "train_step", train_step):
        yield seen


@contextmanager
def as_if_large(*fault):
    """A tiny model is shared out, and its files hashed in many blocks, as a large one's are."""
    with (
        patch("model.formats.tensors.LEAST_SHARE", 1),
        patch("data.checksums.BLOCK_BYTES", 30_000),
        small_windows(),
        globals()[fault[0]](*fault[1:]) if fault else nullcontext(),
    ):
        yield


@contextmanager
def memory_of(size):
    with patch("trainer.planning.hardware.device_memory", lambda *_: size):
        yield


@contextmanager
def slow_disk(rank):
    """One rank takes longer over a file than a step's collectives may wait."""
    original, set_timeout = OutputFolder.open, torch.distributed.distributed_c10d._set_pg_timeout

    def slow(folder, name):
        time.sleep(4 * (is_rank(rank) and "optim" in name))
        return original(folder, name)

    def save(*args, save=Saver.save):
        torch.distributed.barrier()
        set_timeout(timedelta(seconds=2))
        save(*args)
        set_timeout(timedelta(minutes=30))

    with patch.object(OutputFolder, "open", slow), patch.object(Saver, "save", save):
        yield


@contextmanager
def watched(stem):
    """No fault: writes what this rank did to STEM.RANK."""
    from benchmarks.traffic.rank import counting
    from config.deepspeed_import import deepspeed

    seen, accelerator = {"gathered": 0, "waits": 0, "loaded": 0}, deepspeed.get_accelerator()
    original, graphs = SFTrainer.train_step, torch._dynamo.utils.counters["stats"]

    def train_step(trainer, step):
        def note(*_):
            whole = sum(parameter.numel() for parameter in trainer.model.parameters())
            seen["gathered"] = max(seen["gathered"], whole)

        def sums(*args, sums=trainer.task.sums):
            with patch.object(accelerator, "synchronize") as wait:
                found = sums(*args)
            seen["waits"] += wait.call_count
            return found

        seen["threads"] = torch.get_num_threads()
        with ExitStack() as stack:
            stack.enter_context(patch.object(trainer.task, "sums", sums))
            for block in trainer.model.model.layers:
                stack.enter_context(block.mlp.register_forward_pre_hook(note))
            return original(trainer, step)

    def weights(spec, weights=ModelSpec.weights):
        def read(name, shape, read=weights(spec)):  # noqa: B008
            seen["loaded"] += 4 * shape.numel()
            return read(name, shape)

        return read

    torch.compiler.reset()
    before = graphs["unique_graphs"]
    with (
        as_if_large(),
        patch.object(ModelSpec, "weights", weights),
        patch.object(SFTrainer, "train_step", train_step),
        counting() as phases,
    ):
        yield
    seen |= phases | {"graphs": graphs["unique_graphs"] - before}
    Path(f"{stem}.{os.environ['RANK']}").write_text(json.dumps(seen))


@contextmanager
def eight_cores(*fault):
    threads = torch.get_num_threads()
    with (
        patch("parallel.ranks.usable_cores", lambda: set(range(8))),
        patch("psutil.cpu_count", lambda logical: os.cpu_count()),
        globals()[fault[0]](*fault[1:]),
    ):
        yield
    torch.set_num_threads(threads)


@contextmanager
def no_nvcc():
    """On a GPU, this call of DeepSpeed's builds a kernel."""
    from config.deepspeed_import import deepspeed

    with patch.object(deepspeed.comm, "inference_all_reduce", side_effect=RuntimeError("no nvcc")):
        yield


@contextmanager
def ruinous_update(when):
    """One update is made at a huge rate, in each step for which `when(number, step)` holds."""
    original = SFTrainer.train_step

    def train_step(trainer, step):
        if when(trainer.state.step + 1, step):
            for group in trainer.optimizer.param_groups:
                group["lr"] = 0.5  # The scheduler sets it again.
        return original(trainer, step)

    with patch.object(SFTrainer, "train_step", train_step):
        yield


def ruined_once(number, marker=None):
    """Once in this process or, with a `marker` file, in all that share it."""
    done = [Path(f"{marker}.{os.environ.get('RANK', 0)}") if marker else None]

    def when(step, _):
        if step != number or not done or (marker and done[0].exists()):
            return False
        if path := done.pop():
            path.touch()
        return True

    return ruinous_update(when)


@contextmanager
def scrambled_head(number):
    original = SFTrainer.update

    def update(trainer):
        if trainer.state.step + 1 == number:
            trainer.model.lm_head.weight.data.normal_(0, 50)
        return original(trainer)

    with patch.object(SFTrainer, "update", update):
        yield


def bad_record(line):
    return ruinous_update(lambda _, step: any(e.place.endswith(line) for e in step.examples))


@contextmanager
def memory_for(tokens, from_step=0, rank=0):
    """The backward pass cannot allocate, half way through, with more tokens than these."""
    original = SFTrainer.new_optimizer

    def new_optimizer(trainer):
        def allocate(grad):
            recomputes = trainer.model.model.recompute
            if len(grad) > tokens * (1000 if recomputes else 1) and is_rank(rank):
                torch.empty(2**50 if trainer.state.step + 1 >= from_step else 0)

        def watch(module, inputs, output):
            if output.requires_grad:
                output.register_hook(allocate)

        trainer.model.model.layers[0].register_forward_hook(watch)
        return original(trainer)

    with patch.object(SFTrainer, "new_optimizer", new_optimizer):
        yield


@contextmanager
def rehearsed():
    with patch("trainer.guards.memory.REHEARSED_ON", ("cpu",)):
        yield


@contextmanager
def hung_step(rank, number):
    original = SFTrainer.train_step

    def train_step(trainer, step):
        time.sleep(1000 * (is_rank(rank) and trainer.state.step + 1 == number))
        return original(trainer, step)

    with patch.object(SFTrainer, "train_step", train_step):
        yield
