"""Defaults that depend on other options, on the model or on the data."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from config.arguments import ModelArguments, RunArguments
from config.checks import WITH_REFERENCE, check_shape
from config.errors import UserError
from config.launchers import under_launcher

AUTO = "auto"  # In place of a DeepSpeed file: the plan chooses one.
TEXT_WINDOW = 1024
NEW_CHAT_CONTEXT = 8192
PATH_KEYS = ("model.source", "model.base", "data.tokenizer", "data.chat_template")


class Rates(NamedTuple):
    """What a schedule is laid over."""

    steps: int
    peak: float
    warmup_steps: int
    decay_steps: int | None


def with_shape(model: ModelArguments) -> ModelArguments:
    """The whole shape of a model that no config.json describes."""
    dim, heads = model.dim or 256, model.n_heads or 4
    model = replace(
        model,
        dim=dim,
        n_layers=model.n_layers or 4,
        n_heads=heads,
        n_kv_heads=model.n_kv_heads or heads,
        ffn_dim=model.ffn_dim or 32 * math.ceil(dim * 8 / 3 / 32),
        tie_embeddings=bool(model.tie_embeddings),
        rope_theta=model.rope_theta or 10000.0,
    )
    check_shape(model)
    return model


def with_defaults(args: RunArguments, ranks: int) -> RunArguments:
    """What the command alone decides, with paths that hold from any folder."""
    found = args.settings()
    if args.model.source is None:
        found = replace(args, model=with_shape(args.model)).settings()
        found["data.tokenizer"] = args.data.tokenizer or "bytes"
    if args.lora.rank:
        found["lora.alpha"] = args.lora.alpha or 2.0 * args.lora.rank
    if args.deepspeed or under_launcher() or ranks > 1:
        found["deepspeed_config"] = args.deepspeed_config or AUTO
    first = Path(args.data.train[0] if args.data.train else "")
    name = re.sub(r"[^\w-]+", "", first.name.partition(".")[0]) or "run"
    found["output_dir"] = args.output_dir or f"checkpoints/{name}"

    for key in filter(found.get, ("output_dir", "resume_from")):
        found[key] = os.path.abspath(os.path.expanduser(found[key]))
    for key in PATH_KEYS:
        if found[key] not in (None, "bytes", "builtin"):
            found[key] = _absolute(found[key])
    for key in filter(found.get, ("data.train", "data.eval")):
        found[key] = [_absolute(name) for name in found[key]]
    return args.with_settings(found)


def default_seq_len(has_chats: bool, context: int | None) -> int:
    """A chat is never cut while the model can hold it. Text loses nothing in any window."""
    if has_chats:
        return context or NEW_CHAT_CONTEXT
    return min(TEXT_WINDOW, context or TEXT_WINDOW)


def default_rates(args: RunArguments, steps_per_epoch: int, dim: int) -> Rates:
    train, optim = args.train, args.optim
    steps = train.max_steps or max(1, math.ceil(round(train.epochs * steps_per_epoch, 6)))
    usual = min(0.08 / dim, 2e-4) if args.model.source else 0.02 / math.sqrt(dim)
    if args.lora.rank:
        usual = min(10 * usual, 5e-4)
    if args.task in WITH_REFERENCE:
        usual /= 20
    peak = float(f"{usual:.2g}") if optim.lr is None else optim.lr
    warmup = min(max(steps // 10, 1), 2000) if optim.warmup_steps is None else optim.warmup_steps
    decay = optim.decay_steps or (max(steps // 5, 1) if optim.schedule == "wsd" else None)
    if decay and decay > steps:
        raise UserError(f"--optim.decay_steps is {decay}, but the run has {steps} steps")
    return Rates(steps, peak, warmup, decay)


def _absolute(name: str) -> str:
    """A local path or glob made absolute; a hub name as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) or "*" in path else name
