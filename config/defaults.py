"""Defaults that depend on other options, on the model or on the data."""

import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from config.arguments import ModelArguments, RunArguments
from config.checks import WITH_REFERENCE, check_shape, has_eval_data
from config.errors import UserError
from config.launchers import under_launcher
from config.scoring import BUILT_IN, python_function

AUTO = "auto"  # In place of a DeepSpeed file: the plan chooses one.
TEXT_WINDOW = 1024
NEW_CHAT_CONTEXT = 8192
FEWEST_EVALUATIONS = 5
ENOUGH_EXAMPLES, ENOUGH_STEPS, MOST_EPOCHS = 320, 20, 4  # For fine-tuning; by measurement.
PATH_KEYS = (
    "model.source",
    "model.base",
    "data.tokenizer",
    "data.chat_template",
    "distill.teacher",
)


class Rates(NamedTuple):
    """What a schedule is laid over."""

    steps: int
    peak: float
    warmup_steps: int
    decay_steps: int | None


class History(NamedTuple):
    """Of the run that a command continues."""

    settings: Mapping[str, Any]
    given: Collection[str]
    layout: object
    steps: int
    step: int  # At which it is taken up.
    origin: Sequence[float]  # A step and its epoch. Since then, steps have had today's size.
    is_new_branch: bool
    too_large: Collection[str] = ()  # Set-ups in which it ran out of memory.


NO_HISTORY = History({}, (), None, 0, 0, (0, 0.0), False)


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
        found["data.tokenizer"] = args.data.tokenizer or args.distill.teacher or "bytes"
    if args.lora.rank:
        found["lora.alpha"] = args.lora.alpha or 2.0 * args.lora.rank
    if args.deepspeed or under_launcher() or ranks > 1:
        found["deepspeed_config"] = args.deepspeed_config or AUTO
    if args.task == "grpo" and "train.best_by" not in args.given:
        found["train.best_by"] = "score"
    if metric := args.train.eval_metric:
        found["train.eval_metric"] = _absolute_function(metric)
    found["grpo.reward"] = args.grpo.reward and [*map(_absolute_function, args.grpo.reward)]
    found["train.report_to"] = sorted({*map(str.lower, args.train.report_to or ())}) or None
    data = args.data
    if data.stream and not (data.eval or data.eval_split or "train.eval_examples" in args.given):
        # They are tokenized and scored before the first step.
        enough = max(8 * args.train.batch_size, 64 * len(data.weights or [1]))
        found["train.eval_examples"] = min(enough, args.train.eval_examples)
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


def default_seq_len(is_text: bool, context: int | None) -> int:
    """A chat is never cut while the model can hold it. Text loses nothing in any window."""
    if is_text:
        return min(TEXT_WINDOW, context or TEXT_WINDOW)
    return context or NEW_CHAT_CONTEXT


def for_little_data(args: RunArguments, examples: int, dim: int, history: History) -> RunArguments:
    """A few steps at the usual rate learn less, and forget more, than more steps at a lower one."""
    if not args.model.source or args.task != "lm" or history.steps or args.optim.lr is not None:
        return args
    settings = {}
    if not args.lora.rank and examples < ENOUGH_EXAMPLES:
        lower = _usual_peak(args, dim) * math.sqrt(examples / ENOUGH_EXAMPLES)
        settings["optim.lr"] = float(f"{lower:.2g}")
    if not (args.train.max_steps or "train.epochs" in args.given):
        epochs = math.ceil(ENOUGH_STEPS / math.ceil(examples / args.train.batch_size))
        settings["train.epochs"] = float(min(epochs, MOST_EPOCHS))
    return args.with_settings(settings)


def default_rates(
    args: RunArguments, steps_per_epoch: int, dim: int, history: History = NO_HISTORY
) -> Rates:
    train, optim = args.train, args.optim
    step, epoch = history.origin
    by_epochs = int(step) + math.ceil(round((train.epochs - epoch) * steps_per_epoch, 6))
    steps = train.max_steps or max(1, by_epochs)
    warmup = min(max(steps // 10, 1), 2000) if optim.warmup_steps is None else optim.warmup_steps
    decay = optim.decay_steps or _usual_decay(args, steps, history)
    if decay and decay > steps:
        raise UserError(f"--optim.decay_steps is {decay}, but the run has {steps} steps")
    return Rates(steps, _usual_peak(args, dim) if optim.lr is None else optim.lr, warmup, decay)


def default_eval_every(args: RunArguments, steps: int, history: History) -> int:
    """Early stopping needs twice as many evaluations as it waits for."""
    train, old = args.train, history.settings
    if train.eval_every is not None:
        return train.eval_every
    same = steps == history.steps and old["train.early_stopping"] == train.early_stopping
    if same and "train.eval_every" not in history.given:
        return old["train.eval_every"]
    is_telling = has_eval_data(args) or train.sample_prompt  # Or it only repeats the train loss.
    fewest = max(FEWEST_EVALUATIONS, 2 * (train.early_stopping + 1)) if is_telling else 1
    return max(min(max(steps // 10, 50), 1000, steps // fewest), 1)


def _usual_peak(args: RunArguments, dim: int) -> float:
    usual = min(0.08 / dim, 2e-4) if args.model.source else 0.02 / math.sqrt(dim)
    if not args.model.source and _has_default_schedule(args):  # Measured; wide models lose.
        usual = max(usual, min(0.32 / dim, 5e-3))
    if args.lora.rank:
        usual = min(10 * usual, 5e-4)
    if args.task in WITH_REFERENCE:
        usual /= 20
    if args.task == "grpo":
        usual /= 7
    return float(f"{usual:.2g}")


def _usual_decay(args: RunArguments, steps: int, history: History) -> int | None:
    if args.optim.schedule != "wsd" and not _has_default_schedule(args):
        return None
    old, fifth = history.settings, max(steps // 5, 1)
    had = old.get("optim.decay_steps")
    if old.get("optim.schedule") == args.optim.schedule:
        if steps == history.steps and "optim.decay_steps" not in history.given:
            return had
        if not (had or (history.is_new_branch and steps < history.steps)):  # The bare curve.
            return None
    # A late branch cools down from the rate at which it finds the run, unless that has begun to.
    if history.is_new_branch and history.step <= history.steps - (had or 0):
        return max(min(fifth, steps - history.step), 1)
    return fifth


def _has_default_schedule(args: RunArguments) -> bool:
    return args.optim.schedule == "noam" and "optim.schedule" not in args.given


def _absolute_function(name: str) -> str:
    if found := python_function(name):
        return f"{found[0]}:{found[1]}"
    return name if name in BUILT_IN else _absolute(name)


def _absolute(name: str) -> str:
    """A local path or glob made absolute; a hub name or a URL as it is."""
    path = os.path.expanduser(name)
    is_local = os.path.exists(path) or ("*" in path and "://" not in path)
    return os.path.abspath(path) if is_local else name
