"""A command against the run that it would continue: what may change, and what may not."""

import json
import os
from dataclasses import fields
from typing import Any

import xxhash

from config.arguments import OptimArguments, RunArguments
from config.defaults import PATH_KEYS
from config.errors import UserError
from config.logs import log
from data.splits import Splits
from model.config import SHAPE
from optim.schedules import build_schedule
from trainer.checkpoint import Checkpoint
from trainer.migrations import read_differently
from trainer.run_folder import RunFolder
from trainer.state import Layout, RunRecord

UNSAID = ("output_dir", "resume_from", "deepspeed", "train.stop_at_step")
FREE = (
    *UNSAID,
    "deepspeed_config",
    "parallel.tensor",
    "parallel.sequence",
    "model.base",
    "model.activation_checkpointing",
    "train.micro_batch_size",
    "train.precision",
    "train.compile",
    "train.log_every",
    "train.eval_every",
    "train.save",
    "train.save_dtype",
    "train.save_every",
    "train.save_every_epochs",
    "train.save_every_minutes",
    "train.keep_last",
    "train.time_limit_minutes",
    "train.early_stopping",
    "train.max_bad_steps",
    "train.sample_prompt",
    "train.sample_tokens",
    "optim.offload",
)
PLACES = ("output_dir", "resume_from", "deepspeed_config", "data.train", "data.eval")
# These are judged by what they lead to: the steps, the weights, the examples.
LENGTH = ("train.max_steps", "train.epochs")
SOURCE = "model.source"
EXAMPLES = ("data.", "train.eval_examples")


def keep_earlier_defaults(args: RunArguments, earlier: RunRecord) -> None:
    """An option that neither command sets keeps its value, whatever its default is by now."""
    unset = args.settings().keys() - args.given - {*earlier.given, *FREE, "optim.decay_steps"}
    for key in (unset & earlier.settings.keys()) | ({"optim.warmup_steps"} - args.given):
        value = earlier.settings[key]
        args.assign(key, tuple(value) if key == "optim.betas" else value)


def keep_earlier_fit(args: RunArguments, earlier: RunRecord, layout: Layout) -> None:
    for key in ("train.micro_batch_size", "model.activation_checkpointing"):
        if args.settings()[key] is None and layout == earlier.layout:
            args.assign(key, earlier.settings[key])


def identify(settings: dict[str, Any], *fingerprints: object) -> str:
    facts = {key: settings[key] for key in _fixed(settings)}, fingerprints
    return xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())


def refuse_other_settings(args: RunArguments, folder: RunFolder) -> None:
    """The quick check, before any data is read."""
    if not folder.earlier:
        return
    old = folder.earlier.settings
    keep_earlier_defaults(args, folder.earlier)
    for key, value in args.settings().items():
        # A relative path that is gone was not made absolute; a source's shape need not be typed.
        gone = key in PATH_KEYS and value and os.path.abspath(value) == old.get(key)
        implied = key.removeprefix("model.") in (*SHAPE, "rope_theta") and value is None
        if gone or implied:
            args.assign(key, old[key])
    new = args.settings()
    if bool(old[SOURCE]) != bool(new[SOURCE]):
        raise _another_run(folder, _differences(old, new, [SOURCE]))
    computed = ("optim.lr", "optim.warmup_steps", "optim.decay_steps")
    keys = [key for key in _fixed(new) if new[key] is not None or key not in computed]
    if found := _differences(old, new, keys):
        raise _another_run(folder, found)


def refuse_other_run(run: RunRecord, folder: RunFolder, data: Splits, added_tokens: bool) -> None:
    if not (earlier := folder.earlier):
        return
    old, new = earlier.settings, run.settings
    about_examples = _differences(old, new, [key for key in new if key.startswith(EXAMPLES)])
    found = _differences(old, new, ["optim.lr", *["data.eval_fraction"] * data.is_held_out])
    if run.source_fingerprint != earlier.source_fingerprint:
        found += _differences(old, new, [SOURCE]) or [f"the weights of --{SOURCE} have changed"]
    for key, value in earlier.architecture.items():
        if run.architecture[key] != value:
            found.append(f"the model's {key} was {value} and is now {run.architecture[key]}")
    if not found and added_tokens and folder.start:
        found += ["the tokenizer has tokens that the run's model lacks", *about_examples]
    if changed := [s for s, v in run.data_fingerprint.items() if v != earlier.data_fingerprint[s]]:
        fault = f"the content of --data.{changed[0]}, as tokens, is not what the run read"
        reread = None if found else read_differently(earlier, data)
        if reread is not None and folder.start:
            _allow_as_branch(folder, folder.start, [fault, *about_examples, *reread])
            return
        found += [fault, *about_examples]
    if not found and run.steps < earlier.steps:
        found += _differences(old, new, list(LENGTH))
        found.append(f"a run may grow, but not shrink from {earlier.steps} steps to {run.steps}")
    if not found and run.steps == earlier.steps:
        found += _differences(old, new, ["optim.decay_steps"])
    if found:
        raise _another_run(folder, list(dict.fromkeys(found)))


def _allow_as_branch(folder: RunFolder, start: Checkpoint, reasons: list[str]) -> None:
    said = "this version reads some data differently from the one that began the run:\n  "
    said += "\n  ".join(reasons)
    if not folder.is_new_branch:
        raise UserError(
            f"{said}\nThe run can go on as a branch, with its optimizer's state: repeat the "
            f"command with --resume_from {start.path} and a new --output_dir"
        )
    log.warning("%s\nThe branch goes on with the data as it is read now.", said)


def refuse_unlike_ranks(runs: list[RunRecord]) -> None:
    """Nodes are started one by one, so their commands and files can differ. Paths may."""
    first = runs[0]
    keys = [key for key in first.settings if key not in (*PATH_KEYS, *PLACES)]
    for rank, run in enumerate(runs):
        found = [
            f"--{key} is {run.settings[key]}, not {first.settings[key]}"
            for key in keys
            if run.settings[key] != first.settings[key]
        ]
        differs = {
            "the DeepSpeed file or the device is another": run.layout != first.layout,
            "the data has other content": run.data_fingerprint != first.data_fingerprint,
            f"--{SOURCE} has other weights": run.source_fingerprint != first.source_fingerprint,
        }
        if found := found + [fault for fault, holds in differs.items() if holds]:
            raise UserError(
                f"rank {rank} differs from rank 0: {'; '.join(found)}. "
                "Give every node the same command and the same files"
            )


def say_changes(run: RunRecord, earlier: RunRecord, step: int) -> None:
    if run.layout != earlier.layout:
        log.info("The layout changes from %s to %s", earlier.layout, run.layout)
    keys = [key for key in run.settings if key not in UNSAID]
    for change in _differences(earlier.settings, run.settings, keys):
        log.info("Changed: %s", change)
    if run.steps != earlier.steps:
        log.info(
            "The run grows from %d to %d steps; its rate goes from %.3g before to %.3g after",
            *(earlier.steps, run.steps, _rate(earlier, min(step + 1, earlier.steps))),
            _rate(run, step + 1),
        )


def _rate(run: RunRecord, update: int) -> float:
    values = {spec.name: run.settings.get(f"optim.{spec.name}") for spec in fields(OptimArguments)}
    return run.settings["optim.lr"] * build_schedule(OptimArguments(**values), run.steps)(update)  # type: ignore[arg-type]


def _fixed(settings: dict[str, Any]) -> list[str]:
    judged = (*FREE, *LENGTH, SOURCE)
    return [key for key in settings if key not in judged and not key.startswith(EXAMPLES)]


def _differences(old: dict[str, Any], new: dict[str, Any], keys: list[str]) -> list[str]:
    old = RunArguments().settings() | old  # An option newer than the run had its default.
    return [f"--{key} was {old[key]} and is now {new[key]}" for key in keys if old[key] != new[key]]


def _another_run(folder: RunFolder, reasons: list[str]) -> UserError:
    start = folder.start
    home = start.path.parent if start else folder.path
    reasons += [f"{start.path / name} was edited" for name in start.edited()] if start else []
    weights = f"; add --model.source {start.path} to start it from these weights" if start else ""
    return UserError(
        f"{home} holds another run:\n  " + "\n  ".join(reasons) + "\n"
        f"To continue it, use its settings: --config {home / 'config.yaml'}\n"
        f"For a new run, name another --output_dir{weights}"
    )
