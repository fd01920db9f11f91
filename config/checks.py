"""Values that are impossible, alone or together."""

import math
import operator
from datetime import date
from importlib.util import find_spec
from typing import Any

from config.arguments import OPTIONS, ModelArguments, RunArguments
from config.errors import UserError

WITH_REFERENCE = ("dpo", "kto")  # Tasks that hold a model near its source.
UNSPLIT = ("distill", "grpo")  # Tasks that take no model parallelism.
TRACKERS = ("wandb", "mlflow")
LIMITS = {
    "least": (operator.ge, "at least"),
    "most": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}


def check_limits(key: str, value: Any, limits: dict[str, float]) -> None:
    for number in value if isinstance(value, tuple | list) else [value]:
        if isinstance(number, float) and not math.isfinite(number):
            raise UserError(f"--{key} is {value}, but must be finite")
        for kind, limit in limits.items():
            holds, words = LIMITS[kind]
            if number is not None and not holds(number, limit):
                raise UserError(f"--{key} is {value}, but must be {words} {limit}")
    if key == "data.template_date":
        try:
            date.fromisoformat(value)
        except ValueError as error:
            raise UserError(f"--{key} is {value}, but must be a date like 2024-07-26") from error


def check_shape(model: ModelArguments) -> None:
    assert model.dim and model.n_heads and model.n_kv_heads
    if model.dim % (2 * model.n_heads):
        raise UserError(
            f"--model.dim is {model.dim}, but must be a multiple of {2 * model.n_heads}: each of "
            f"the {model.n_heads} heads (--model.n_heads) needs an even width"
        )
    if model.n_heads % model.n_kv_heads:
        raise UserError(
            f"--model.n_kv_heads is {model.n_kv_heads}, "
            f"but must divide --model.n_heads, which is {model.n_heads}"
        )


def has_eval_data(args: RunArguments) -> bool:
    return bool(args.data.eval or args.data.eval_split or args.data.eval_fraction != 0)


def check_training(args: RunArguments) -> None:
    train, optim = args.train, args.optim
    _check_methods(args)
    check_data(args)
    if optim.schedule == "noam" and optim.warmup_steps == 0:
        raise UserError(
            "--optim.warmup_steps is 0, but the noam schedule needs 1 or more; "
            "raise it, or choose another --optim.schedule"
        )
    if optim.decay_steps and optim.schedule not in ("wsd", "noam"):
        raise UserError(
            f"--optim.decay_steps needs --optim.schedule wsd or noam, not {optim.schedule}"
        )
    if (optim.schedule == "deepspeed") != bool(optim.deepspeed_scheduler):
        raise UserError(
            "--optim.schedule deepspeed and a DeepSpeed scheduler block "
            "(--optim.deepspeed_scheduler) go together: give both or neither"
        )
    if train.save_dtype != "fp32" and train.save != "model":
        raise UserError(
            f"--train.save_dtype {train.save_dtype} needs --train.save model: "
            "a checkpoint that can be resumed keeps its fp32 master weights"
        )
    if train.stop_at_step and train.save != "all":
        raise UserError(
            f"--train.stop_at_step with --train.save {train.save} could not be resumed; "
            "use --train.max_steps, or --train.save all"
        )
    if train.keep_every and train.save == "none":
        raise UserError("--train.keep_every has no effect with --train.save none")
    for key in ("early_stopping", "eval_metric") if not has_eval_data(args) else ():
        if getattr(train, key):
            raise UserError(f"--train.{key} needs --data.eval, or --data.eval_fraction above 0")
    for name in train.report_to or ():
        if name not in TRACKERS:
            raise UserError(
                f"--train.report_to has {name}, but takes {' and '.join(TRACKERS)}. "
                "TensorBoard's files are always written"
            )
        if not find_spec(name):
            raise UserError(f"--train.report_to {name} needs its client: pip install {name}")
    if train.best_by == "score" and not (train.eval_metric or args.task == "grpo"):
        raise UserError("--train.best_by score needs a --train.eval_metric")


def check_data(args: RunArguments) -> None:
    weights, sources = args.data.weights, args.data.train or []
    if weights is not None and sources and len(weights) != len(sources):
        raise UserError(
            f"--data.weights has {len(weights)} numbers, but --data.train has {len(sources)} "
            "sources. A folder is one source, and so is a glob in quotes"
        )
    if weights and not any(weights):
        raise UserError("--data.weights are all 0")
    if args.data.stream and args.data.shift_windows:
        raise UserError("--data.shift_windows is for cached text, so it cannot take --data.stream")
    if args.data.stream and args.task in WITH_REFERENCE:
        raise UserError(
            f"--task {args.task} measures its reference on all of the data first, "
            "so it cannot take --data.stream"
        )
    if weights and args.task == "kto":
        raise UserError(
            "--task kto keeps each reply in one step with the same others, so it cannot take "
            "--data.weights; --kto.desirable_weight and --kto.undesirable_weight even out labels"
        )


def _check_methods(args: RunArguments) -> None:
    lora, freeze, settings = args.lora, args.freeze, args.settings()
    needs = {
        "lora.": (lora.rank, "--lora.rank"),
        "optim.muon_": (args.optim.name == "muon", "--optim.name muon"),
        **{
            f"{task}.": (args.task == task, f"--task {task}")
            for task in (*WITH_REFERENCE, *UNSPLIT)
        },
    }
    for prefix, (on, switch) in needs.items():
        for key in (key for key in settings if key.startswith(prefix) and not on):
            if settings[key] != OPTIONS[key].default:
                raise UserError(f"--{key} has no effect without {switch}")
    if not args.model.source and (lora.rank or args.task in (*WITH_REFERENCE, "grpo")):
        needing = "--lora.rank" if lora.rank else f"--task {args.task}"
        raise UserError(f"{needing} needs a --model.source")
    if args.model.quantize == "nf4" and not lora.rank:
        raise UserError("--model.quantize nf4 freezes the model, so it needs a --lora.rank")
    if args.parallel.tensor > 1 and args.optim.name == "muon":
        raise UserError("--optim.name muon needs whole matrices, which --parallel.tensor splits")
    if args.task == "kto" and args.train.batch_size == 1:
        raise UserError("--task kto compares the replies of a step; raise --train.batch_size")
    for key in ("train.sample_prompt", "train.eval_metric"):
        if args.task == "reward" and settings[key]:
            raise UserError(f"--{key} needs replies, which a reward model cannot write")
    for task, key in (("distill", "distill.teacher"), ("grpo", "grpo.reward")):
        if args.task == task and not settings[key]:
            raise UserError(f"--task {task} needs a --{key}")
    for key in ("parallel.tensor", "parallel.sequence") if args.task in UNSPLIT else ():
        if settings[key] > 1:
            raise UserError(
                f"--task {args.task} cannot take --{key}; ZeRO-3 shares out a large model"
            )
    if args.task == "grpo" and args.train.best_by == "loss" and "train.best_by" in args.given:
        raise UserError("--task grpo has no eval loss, so needs --train.best_by score")
    if freeze.until_step and args.train.save != "all":
        raise UserError("--freeze.until_step resumes from a checkpoint, so needs --train.save all")
