"""A command against the run that it would continue: what may change, and what may not."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from config.arguments import OPTIONS, ModelArguments, RunArguments
from config.defaults import PATH_KEYS, Rates
from config.errors import UserError
from config.files import is_run_folder
from config.logs import log
from data.splits import Splits
from model.config import SHAPE
from model.formats.source import ModelSource
from optim.schedules import build_schedule
from parallel.ranks import Ranks
from runs.checkpoint import Checkpoint
from runs.folder import RunFolder
from runs.migrations import read_differently
from runs.sources import open_folder, open_source
from runs.state import RunRecord

UNSAID = ("output_dir", "resume_from", "deepspeed", "train.stop_at_step")
PLACES = ("output_dir", "resume_from", "deepspeed_config", "data.train", "data.eval", *PATH_KEYS)
FIXED = [key for key, spec in OPTIONS.items() if spec.metadata["resume"] == "same"]
FREE = [key for key, spec in OPTIONS.items() if spec.metadata["resume"] == "any"]
ABOUT_EXAMPLES = [*(key for key in OPTIONS if key.startswith("data.")), "train.eval_examples"]
SOURCE = "model.source"
IMPLIED = [*(f"model.{name}" for name in (*SHAPE, "rope_theta")), "optim.warmup_steps"]


def with_run_defaults(args: RunArguments, folder: RunFolder) -> RunArguments:
    """An option that neither command sets keeps its value, whatever its default is by now.

    Settings that differ from the run's are refused here, before any data is read.
    """
    if not (earlier := folder.earlier):
        return args
    old, new = earlier.settings, args.settings()
    unset = old.keys() - args.given - {*earlier.given, *FREE, "optim.decay_steps"}
    for key in old.keys() & new.keys():
        # A relative path that is gone was not made absolute; a source's shape need not be typed.
        gone = key in PATH_KEYS and new[key] and os.path.abspath(new[key]) == old[key]
        implied = key in IMPLIED and new[key] is None
        if gone or implied or key in unset:
            new[key] = old[key]
    if bool(old[SOURCE]) != bool(new[SOURCE]):
        raise _another_run(folder, _differences(old, new, [SOURCE]))
    keys = [key for key in FIXED if key != "optim.lr" or new[key] is not None]
    if found := _differences(old, new, keys):
        raise _another_run(folder, found)
    return args.with_settings(new)


def open_start(args: ModelArguments, start: Checkpoint | None) -> ModelSource | None:
    """A resumed run needs only its checkpoint, so it outlives the source that it started from."""
    if start:
        return open_folder(str(start.path), args)
    return open_source(args) if args.source else None


def source_fingerprint(
    args: ModelArguments, opened: ModelSource | None, start: Checkpoint | None, ranks: Ranks
) -> str | None:
    if not (opened and args.source):
        return None
    if not start or all(ranks.gather(start.run.settings[SOURCE] != args.source)):
        return (open_source(args) if start else opened).tensors().fingerprint()
    # A hub model, or another run's best, may move on or be pruned while this run is under way.
    path = Path(args.source)
    if all(ranks.gather(path.exists() and not path.is_symlink() and not is_run_folder(path))):
        with suppress(UserError), ranks.reading(path):  # What is gone is not needed.
            return open_source(args).tensors().fingerprint()
    return start.run.source_fingerprint


def identify(settings: dict[str, Any], *fingerprints: object) -> str:
    facts = {key: settings[key] for key in FIXED}, fingerprints
    return xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())


def refuse_other_run(run: RunRecord, folder: RunFolder, data: Splits, added_tokens: bool) -> None:
    if not (earlier := folder.earlier):
        return
    old, new, start = earlier.settings, run.settings, folder.checkpoints.start
    about_examples = _differences(old, new, ABOUT_EXAMPLES)
    found = _differences(old, new, ["optim.lr", *["data.eval_fraction"] * data.is_held_out])
    if run.source_fingerprint != earlier.source_fingerprint:
        found += _differences(old, new, [SOURCE]) or [f"the weights of --{SOURCE} have changed"]
    for key, value in earlier.architecture.items():
        if run.architecture[key] != value:
            found.append(f"the model's {key} was {value} and is now {run.architecture[key]}")
    if not found and added_tokens and start:
        found += ["the tokenizer has tokens that the run's model lacks", *about_examples]
    if changed := [s for s, v in run.data_fingerprint.items() if v != earlier.data_fingerprint[s]]:
        fault = f"the content of --data.{changed[0]}, as tokens, is not what the run read"
        reread = None if found else read_differently(earlier, data)
        if start and reread is not None and (reread or folder.is_new_branch):
            _allow_as_branch(folder, start, [fault, *about_examples, *reread])
            return
        found += [fault, *about_examples]
    if not found and run.steps < earlier.steps:
        found += _differences(old, new, ["train.max_steps", "train.epochs"])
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
    onward = "The branch goes on with the data as it is read now."
    log.warning(
        "%s\n%s Its held-out examples may be ones that the run has trained on.", said, onward
    )


def refuse_unlike_ranks(runs: list[RunRecord]) -> None:
    """Nodes are started one by one, so their commands and files can differ. Paths may."""
    first = runs[0]
    keys = [key for key in first.settings if key not in PLACES]
    for rank, run in enumerate(runs):
        own, theirs = run.settings, first.settings
        found = [f"--{k} is {own[k]}, not {theirs[k]}" for k in keys if own[k] != theirs[k]]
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
    optim = RunArguments().with_settings(run.settings).optim
    rates = Rates(run.steps, optim.lr or 0, optim.warmup_steps or 0, optim.decay_steps)
    return rates.peak * build_schedule(optim, rates)(update)


def _differences(old: dict[str, Any], new: dict[str, Any], keys: list[str]) -> list[str]:
    old = RunArguments().settings() | old  # An option newer than the run had its default.
    return [f"--{key} was {old[key]} and is now {new[key]}" for key in keys if old[key] != new[key]]


def _another_run(folder: RunFolder, reasons: list[str]) -> UserError:
    start = folder.checkpoints.start
    home = start.path.parent if start else folder.path
    reasons += [f"{start.path / name} was edited" for name in start.edited()] if start else []
    weights = f"; add --model.source {start.path} to start it from these weights" if start else ""
    return UserError(
        f"{home} holds another run:\n  " + "\n  ".join(reasons) + "\n"
        f"To continue it, use its settings: --config {home / 'config.yaml'}\n"
        f"For a new run, name another --output_dir{weights}"
    )
