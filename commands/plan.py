"""`plan`: a training command's steps, tokens and memory, on this machine or on another."""

import json
import math
from typing import Any

import numpy as np

from config.arguments import RunArguments
from config.defaults import TEXT_WINDOW
from config.errors import UserError
from config.logs import log
from config.settling import settle
from config.verbs import PlanArguments
from data.tokenizer import bpe_size, load_tokenizer
from model.splitting import check_degrees
from trainer.fitting import cheapest, fit, fits, shortfalls
from trainer.hardware import choose_precision, device_memory
from trainer.loading import NewTokens, fit_config, vocabulary_size
from trainer.memory import Demand, Setup
from trainer.ranks import alone
from trainer.starting import Origin
from trainer.workload import Skeleton, Workload


def run(args: RunArguments, own: PlanArguments) -> None:
    found = plan(args, own)
    print(json.dumps(found) if own.json else _as_text(found))


def plan(args: RunArguments, own: PlanArguments) -> dict[str, Any]:
    deepspeed = settle(args, own.devices)
    device, memory, usual = _hardware(own)
    precision = usual if args.train.precision == "auto" else args.train.precision
    demand = _with_data(args) if args.data.train else _without_data(args)
    zero = deepspeed.tree.get("zero_optimization", {}) if deepspeed else None
    layout = Setup(
        own.devices, device, precision, zero, args.parallel.tensor, args.parallel.sequence
    )
    check_degrees(args.parallel, demand.skeleton.model.config, own.devices)
    setup = fit(demand, layout, memory)
    parts, best = demand.memory(setup), cheapest(demand, setup, memory)
    for note in shortfalls(demand, setup, memory):
        log.warning("%s", note)
    counted = args.data.train or args.train.max_steps
    return {
        "parameters": demand.parameters,
        "trained_parameters": demand.trained,
        "steps": demand.steps if counted else None,
        "tokens": _tokens(demand) if counted else None,
        "layout": str(setup),
        "micro_batch_size": setup.micro_batch_size,
        "activation_checkpointing": setup.recompute,
        "peak_bytes": sum(parts),
        "bytes": parts._asdict(),
        "offloaded_bytes": demand.host_memory(setup),
        "disk_bytes": demand.moments * setup.on_disk,
        "device_bytes": memory,
        "fits": fits(demand, setup, memory),
        "cheapest": best and best._asdict(),
    }


def _hardware(own: PlanArguments) -> tuple[str, int, str]:
    """The kind of device, its bytes, and the precision that auto would be on it."""
    here = alone().device
    if own.memory_gb:
        memory = round(own.memory_gb * 2**30)
        return ("cpu", memory, "fp32") if own.hardware == "cpu" else ("cuda", memory, "bf16")
    if own.hardware not in (None, "gpu" if here.type == "cuda" else "cpu"):
        raise UserError(f"--hardware {own.hardware} is not what this machine has; give --memory_gb")
    return here.type, device_memory(here, own.devices), choose_precision("auto", here)


def _with_data(args: RunArguments) -> Demand:
    origin = Origin.find(args, start=None)
    work = Workload.read(args, origin, earlier=None)
    skeleton = Skeleton.build(args, work.config, origin.source, work.new_tokens)
    examples = work.data.train
    return Demand(args, skeleton, examples.lengths, examples.scored, work.steps)


def _without_data(args: RunArguments) -> Demand:
    """Every example is taken to be as long as it may be."""
    args.data.seq_len = args.data.seq_len or TEXT_WINDOW
    source, name = Origin.find(args, start=None).source, args.data.tokenizer
    tokens = (bpe_size(name) or vocabulary_size(load_tokenizer(name))) if name else 0
    added = range(source.config.vocab_size, tokens) if source else range(0)
    skeleton = Skeleton.build(args, fit_config(args, source, tokens), source, NewTokens(added))
    lengths = np.full(args.train.batch_size, args.data.seq_len * (1 if args.task == "lm" else 2))
    return Demand(args, skeleton, lengths, lengths, args.train.max_steps or 1)


def _tokens(demand: Demand) -> int:
    """Exact for whole epochs; the rest of one is counted at the mean length."""
    size, lengths = demand.args.train.batch_size, demand.lengths
    epochs, steps = divmod(demand.steps, math.ceil(len(lengths) / size))
    return epochs * int(lengths.sum()) + round(steps * size * lengths.mean())


def _as_text(found: dict[str, Any]) -> str:
    def gb(size: int) -> str:
        return f"{size / 1e9:,.2f} GB"

    recompute = ", activation checkpointing" if found["activation_checkpointing"] else ""
    share = found["peak_bytes"] / found["device_bytes"]
    verdict = f"{share:.0%} of its memory: {'fits' if found['fits'] else 'too much'}"
    best, steps = found["cheapest"], found["steps"]
    rows = {
        "Model": f"{found['parameters']:,} parameters, {found['trained_parameters']:,} trained",
        "Steps": f"{steps:,}, over {found['tokens']:,} tokens" if steps else "unknown with no data",
        "Layout": f"{found['layout']}, micro-batch {found['micro_batch_size']}{recompute}",
        "Peak memory": f"{gb(found['peak_bytes'])} a rank, {verdict}",
        **{f"  {name}": gb(size) for name, size in found["bytes"].items()},
    }
    if found["offloaded_bytes"]:
        rows["On the host"] = f"{gb(found['offloaded_bytes'])} a rank"
    if found["disk_bytes"]:
        rows["On disk"] = f"{gb(found['disk_bytes'])} of moments"
    rows["Fastest fit"] = (
        "no layout fits; try more devices, --lora.rank or a shorter --data.seq_len"
    )
    if best:
        host = f", and {gb(best['offloaded_bytes'])} on the host" if best["offloaded_bytes"] else ""
        rows["Fastest fit"] = f"{best['flags']} ({gb(best['peak_bytes'])} a rank{host})"
    return "\n".join(f"{name:14}{text}" for name, text in rows.items())
