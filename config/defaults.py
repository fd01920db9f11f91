"""Defaults that depend on other options, on the model or on the data."""

import math
import os
import re
from pathlib import Path

from config.arguments import ModelArguments, RunArguments
from config.checks import check_shape
from config.errors import UserError

TEXT_WINDOW = 1024
NEW_CHAT_CONTEXT = 8192
PATH_KEYS = ("model.source", "model.base", "data.tokenizer", "data.chat_template")


def under_launcher() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank_count() -> int:
    return int(os.environ["WORLD_SIZE"]) if under_launcher() else 1


def ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", 1)))


def fill_shape(model: ModelArguments) -> None:
    """Complete the shape of a model that no config.json describes."""
    model.dim = model.dim or 256
    model.n_layers = model.n_layers or 4
    model.n_heads = model.n_heads or 4
    model.n_kv_heads = model.n_kv_heads or model.n_heads
    model.ffn_dim = model.ffn_dim or 32 * math.ceil(model.dim * 8 / 3 / 32)
    model.tie_embeddings = bool(model.tie_embeddings)
    model.rope_theta = model.rope_theta or 10000.0
    check_shape(model)


def fill_from_command(args: RunArguments, ranks: int) -> None:
    """Fill in what the command alone decides, and make its paths hold from any folder."""
    if args.model.source is None:
        fill_shape(args.model)
        args.data.tokenizer = args.data.tokenizer or "bytes"
    if args.lora.rank:
        args.lora.alpha = args.lora.alpha or 2.0 * args.lora.rank
    if args.deepspeed or under_launcher() or ranks > 1:
        args.deepspeed_config = args.deepspeed_config or "zero2"
    first = Path(args.data.train[0] if args.data.train else "")
    name = re.sub(r"[^\w-]+", "", first.name.partition(".")[0]) or "run"
    args.output_dir = os.path.abspath(os.path.expanduser(args.output_dir or f"checkpoints/{name}"))

    args.resume_from = args.resume_from and os.path.abspath(os.path.expanduser(args.resume_from))
    settings = args.settings()
    for key in PATH_KEYS:
        if settings[key] not in (None, "bytes", "builtin"):
            args.assign(key, _absolute(settings[key]))
    args.data.train = args.data.train and [_absolute(name) for name in args.data.train]
    args.data.eval = args.data.eval and [_absolute(name) for name in args.data.eval]


def default_seq_len(has_chats: bool, context: int | None) -> int:
    """A chat is never cut while the model can hold it. Text loses nothing in any window."""
    if has_chats:
        return context or NEW_CHAT_CONTEXT
    return min(TEXT_WINDOW, context or TEXT_WINDOW)


def fill_from_data(args: RunArguments, examples: int, dim: int) -> int:
    """Fill in the rate and the intervals. Returns the number of steps in the run."""
    train, optim = args.train, args.optim
    per_epoch = math.ceil(examples / train.batch_size)
    steps = train.max_steps or max(1, math.ceil(round(train.epochs * per_epoch, 6)))
    if optim.lr is None:
        rate = min(0.08 / dim, 2e-4) if args.model.source else 0.02 / math.sqrt(dim)
        if args.lora.rank:
            rate = min(10 * rate, 5e-4)
        if args.task == "dpo":
            rate /= 20
        optim.lr = float(f"{rate:.2g}")
    if optim.warmup_steps is None:
        optim.warmup_steps = min(max(steps // 10, 1), 2000)
    if optim.schedule == "wsd":
        optim.decay_steps = optim.decay_steps or max(steps // 5, 1)
        if optim.decay_steps > steps:
            raise UserError(
                f"--optim.decay_steps is {optim.decay_steps}, but the run has {steps} steps"
            )
    train.log_every = train.log_every or min(max(steps // 100, 1), 10)
    if train.eval_every is None:
        train.eval_every = min(max(steps // 10, 50), 1000)
    return steps


def _absolute(name: str) -> str:
    """A local path or glob made absolute; a hub name as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) or "*" in path else name
