"""`plan`: a training command's steps, tokens and memory, on this machine or on another."""

import json
import math
from typing import Any

import numpy as np

from config.arguments import RunArguments
from config.checks import UNSPLIT
from config.defaults import TEXT_WINDOW
from config.errors import UserError
from config.parsing import for_training
from config.verbs import PlanArguments
from data.splits import Sizes
from data.tokens.tokenizer import bpe_size, load_tokenizer
from model.build import build_model
from model.formats.source import ModelSource
from model.vocabulary import Vocabulary, vocabulary_size
from parallel.ranks import alone
from runs.resume import open_start
from tasks import TASKS
from trainer.data import load_data
from trainer.planning.disk import disk_need
from trainer.planning.hardware import Machine
from trainer.planning.layouts import cheapest, fits, quantized
from trainer.planning.memory import MemoryEstimate
from trainer.planning.plan import make_plan


def run(args: RunArguments, own: PlanArguments) -> None:
    found = plan(args, own)
    print(json.dumps(found) if own.json else _as_text(found))


def plan(args: RunArguments, own: PlanArguments) -> dict[str, Any]:
    args = for_training(args, own.devices)
    task, source = TASKS[args.task](args), open_start(args.model, None)
    if args.data.train:
        vocabulary, data = load_data(args, task.records, source)
        seq_len = data.seq_len
    else:  # Every example is taken to be as long as it may be.
        seq_len, documents = args.data.seq_len or TEXT_WINDOW, task.records.documents
        lengths = np.full(args.train.batch_size, seq_len * documents)
        vocabulary = _vocabulary_by_size(args.data.tokenizer, source)
        sizes = Sizes(lengths, lengths, documents, len(lengths))
    model = build_model(args, source, vocabulary, seq_len, task.head)
    if args.data.train:
        task.open(model, data)
        sizes = task.sizes(data)
    elif args.task in UNSPLIT:
        raise UserError(f"plan needs --data.train for --task {args.task}")
    found = make_plan(args, model, sizes, _machine(own))
    estimate, setup, memory = found.estimate, found.setup, found.machine.memory
    parts, best = estimate.memory(setup), cheapest(estimate, setup, memory)
    leaner = quantized(estimate, setup, memory) if best and best.offloaded_bytes else None
    disk = disk_need(args.train, found)
    counted = args.data.train or args.train.max_steps
    return {
        "parameters": estimate.parameters,
        "trained_parameters": estimate.trained,
        "steps": estimate.steps if counted else None,
        "tokens": _tokens(estimate) if counted else None,
        "peak_rate": found.rates.peak,
        "schedule": args.optim.schedule,
        "warmup_steps": found.rates.warmup_steps if counted else None,
        "evaluations": found.evaluations if counted else None,
        "layout": str(setup),
        "micro_batch_size": setup.micro_batch_size,
        "activation_checkpointing": setup.recompute,
        "peak_bytes": sum(parts),
        "bytes": parts._asdict(),
        "offloaded_bytes": estimate.offloaded(setup),
        "host_bytes": estimate.host_memory(setup),
        "disk_bytes": disk.offloaded,
        "checkpoints": disk.checkpoints,
        "checkpoint_bytes": disk.each,
        "total_disk_bytes": disk.total,
        "device_bytes": memory,
        "fits": fits(estimate, setup, memory),
        "cheapest": best and best._asdict(),
        "quantized": leaner._asdict() if leaner and leaner != best else None,
    }


def _machine(own: PlanArguments) -> Machine:
    if own.memory_gb:
        device = "cpu" if own.hardware == "cpu" else "cuda"
        return Machine(own.devices, device, round(own.memory_gb * 2**30), device == "cuda")
    here = Machine.of(alone(), neighbours=own.devices)
    if own.hardware not in (None, "gpu" if here.device == "cuda" else "cpu"):
        raise UserError(f"--hardware {own.hardware} is not what this machine has; give --memory_gb")
    return here._replace(ranks=own.devices)


def _vocabulary_by_size(name: str | None, source: ModelSource | None) -> Vocabulary:
    """A tokenizer that is to be trained does not exist yet, and a source may have none."""
    size = (bpe_size(name) or vocabulary_size(load_tokenizer(name))) if name else 0
    added = range(source.config.vocab_size, size) if source else range(0)
    return Vocabulary(None, size, chats=False, stop_ids=[], added=added)


def _tokens(estimate: MemoryEstimate) -> int:
    """Exact for whole epochs; the rest of one is counted at the mean length."""
    size, lengths = estimate.batch_size, estimate.sizes.lengths
    examples = estimate.sizes.examples * estimate.sizes.group
    epochs, steps = divmod(estimate.steps, math.ceil(examples / size))
    return round((epochs * examples + steps * size) * lengths.mean())


def _as_text(found: dict[str, Any]) -> str:
    def gb(size: int) -> str:
        return f"{size / 1e9:,.2f} GB"

    recompute = ", activation checkpointing" if found["activation_checkpointing"] else ""
    share = found["peak_bytes"] / found["device_bytes"]
    verdict = f"{share:.0%} of its memory: {'fits' if found['fits'] else 'too much'}"
    steps = found["steps"]
    rows = {
        "Model": f"{found['parameters']:,} parameters, {found['trained_parameters']:,} trained",
        "Steps": f"{steps:,}, over {found['tokens']:,} tokens" if steps else "unknown with no data",
        "Rate": f"peak {found['peak_rate']:g}, {found['schedule']} schedule"
        + (f", {found['warmup_steps']:,} steps of warm-up" if steps else ""),
        **({"Evaluations": f"{found['evaluations']:,}"} if steps else {}),
        "Layout": f"{found['layout']}, micro-batch {found['micro_batch_size']}{recompute}",
        "Peak memory": f"{gb(found['peak_bytes'])} a rank, {verdict}",
        **{f"  {name}": gb(size) for name, size in found["bytes"].items()},
    }
    if found["host_bytes"]:
        rows["On the host"] = f"{gb(found['host_bytes'])} a rank, at a save or a resume"
    moments = f", and {gb(found['disk_bytes'])} of moments" * bool(found["disk_bytes"])
    rows["On disk"] = (
        f"{gb(found['total_disk_bytes'])}: up to {found['checkpoints']} checkpoints of "
        f"{gb(found['checkpoint_bytes'])} at once{moments}"
    )
    rows["Fastest fit"] = "no layout fits; try more devices, or a shorter --data.seq_len"
    for name, key in (("Fastest fit", "cheapest"), ("Or as QLoRA", "quantized")):
        if fit := found[key]:
            host = f", and {gb(fit['offloaded_bytes'])} on the host" * bool(fit["offloaded_bytes"])
            rows[name] = f"{fit['flags']} ({gb(fit['peak_bytes'])} a rank{host})"
    return "\n".join(f"{name:14}{text}" for name, text in rows.items())
