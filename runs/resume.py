"""A command against the run that it would continue: what may change, and what may not."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from config import scoring
from config.arguments import BRANCHED, FIXED, FREE, OPTIONS, ModelArguments, RunArguments
from config.defaults import NO_HISTORY, PATH_KEYS, History, Rates
from config.errors import UserError
from config.files import is_run_folder
from config.logs import log, near
from data.order.steps import Order
from data.records.sources import short_names
from data.splits import MOST_SOURCES, Splits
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
ABOUT_EXAMPLES = [*(key for key in OPTIONS if key.startswith("data.")), "train.eval_examples"]
SOURCE, MOST_NAMED = "model.source", 5
IMPLIED = [*(f"model.{name}" for name in (*SHAPE, "rope_theta")), "optim.warmup_steps"]


def with_run_defaults(args: RunArguments, folder: RunFolder) -> RunArguments:
    """An option that neither command sets keeps its value, whatever its default is by now.

    Settings that differ from the run's are refused here, before any data is read.
    """
    if not (earlier := folder.earlier):
        return args
    old, new = earlier.settings, args.settings()
    unset = old.keys() - args.given - {*earlier.given, *FREE, *scoring.KEYS, "optim.decay_steps"}
    if folder.is_new_branch and old["data.train"] != new["data.train"]:
        unset.discard("train.epochs")  # They may have been chosen for little data.
    for key in old.keys() & new.keys():
        # A relative path that is gone was not made absolute; a source's shape need not be typed.
        gone = key in PATH_KEYS and new[key] and os.path.abspath(new[key]) == old[key]
        implied = key in IMPLIED and new[key] is None
        if gone or implied or key in unset:
            new[key] = old[key]
    if all(old.get(key) == new[key] for key in (SOURCE, "model.revision")) and earlier.commit:
        new["model.revision"] = earlier.commit
    if bool(old[SOURCE]) != bool(new[SOURCE]):
        raise _another_run(folder, differences(old, new, [SOURCE]), may_branch=False)
    fixed = differences(old, new, FIXED)
    keys = [key for key in BRANCHED if key != "optim.lr" or new[key] is not None]
    if found := fixed + ([] if folder.is_new_branch else differences(old, new, keys)):
        raise _another_run(folder, found, may_branch=not fixed)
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
    facts = {key: settings[key] for key in (*FIXED, *BRANCHED)}, fingerprints
    return xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())


def history_of(folder: RunFolder, order: Order) -> History:
    if not (earlier := folder.earlier):
        return NO_HISTORY._replace(too_large=folder.too_large)
    step = start.state.step if (start := folder.checkpoints.start) else 0
    settings = RunArguments().settings() | earlier.settings
    was = settings["train.batch_size"], settings["data.weights"], earlier.data_fingerprint["train"]
    now = order.batch_size, order.data.weights, order.data.fingerprint
    origin = [step, order.epoch] if folder.is_new_branch and was != now else earlier.origin
    run = settings, earlier.given, earlier.layout, earlier.steps
    return History(*run, step, origin, folder.is_new_branch, folder.too_large)


def refuse_other_run(run: RunRecord, folder: RunFolder, order: Order, added_tokens: bool) -> None:
    if not (earlier := folder.earlier):
        return
    old, new, start = earlier.settings, run.settings, folder.checkpoints.start
    about_examples, data, found = differences(old, new, ABOUT_EXAMPLES), order.data, []
    if run.source_fingerprint != earlier.source_fingerprint:
        found += differences(old, new, [SOURCE]) or [f"the weights of --{SOURCE} have changed"]
    if run.task_fingerprint != earlier.task_fingerprint:
        renamed = differences(old, new, ["distill.teacher"])
        found += renamed or ["the teacher's weights have changed"]
    for key, value in earlier.architecture.items():
        if run.architecture[key] != value:
            found.append(f"the model's {key} was {value} and is now {run.architecture[key]}")
    if not found and added_tokens and start:
        found += ["the tokenizer has tokens that the run's model lacks", *about_examples]
    if found:
        raise _another_run(folder, found, may_branch=False)
    if folder.is_new_branch:
        return
    found = differences(old, new, ["optim.lr", *["data.eval_fraction"] * data.is_held_out])
    if changed := [s for s, v in run.data_fingerprint.items() if v != earlier.data_fingerprint[s]]:
        fault = f"the content of --data.{changed[0]}, as tokens, is not what the run read"
        found += [fault, *about_examples, *changed_shards(earlier, data)]
        if reread := read_differently(earlier, data):
            found += ["this version reads some data differently from the run's:", *reread]
    if not found and start and any(c.sources[0] not in order.continued for c in order.cursors):
        found += ["the files of --data.train fall into other sources", *about_examples]
    if not found and run.steps < earlier.steps:
        found += differences(old, new, ["train.max_steps", "train.epochs"])
        found.append(f"a run may grow, but not shrink from {earlier.steps} steps to {run.steps}")
    if not found and run.steps == earlier.steps:
        found += differences(old, new, ["optim.decay_steps"])
    if found:
        raise _another_run(folder, list(dict.fromkeys(found)), may_branch=True)


def changed_shards(earlier: RunRecord, data: Splits) -> list[str]:
    if not (data.stream and earlier.shards):
        return []
    known, shards, files = earlier.stamps, data.stream.shards, data.train.corpus.files
    new = [file for file, shard in zip(files, shards, strict=True) if shard not in known]
    found = [f"{file} is new, or has changed" for file in new[:MOST_NAMED]]
    found += [f"and so for {len(new) - MOST_NAMED:,} more shards"] * (len(new) > MOST_NAMED)
    gone = len(known) - len(shards)
    return found + [f"{gone:,} of its {len(known):,} shards are gone"] * (gone > 0)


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
            "the teacher has other weights": run.task_fingerprint != first.task_fingerprint,
            f"--{SOURCE} has other weights": run.source_fingerprint != first.source_fingerprint,
        }
        if found := found + [fault for fault, holds in differs.items() if holds]:
            raise UserError(
                f"rank {rank} differs from rank 0: {'; '.join(found)}. "
                "Give every node the same command and the same files"
            )


def say_changes(
    run: RunRecord, given: Collection[str], start: Checkpoint, data: Splits, as_branch: bool
) -> None:
    earlier, step = start.run, start.state.step
    if run.layout != earlier.layout:
        log.info("The layout changes from %s to %s", earlier.layout, run.layout)
    chosen = {*given, *earlier.given} - {*UNSAID}  # The others follow from these.
    keys = [key for key in (FREE if as_branch else run.settings) if key in chosen]
    for change in differences(earlier.settings, run.settings, keys):  # The summary has the rest.
        log.info("Changed: %s", change)
    before, after = _rate(earlier, min(step + 1, earlier.steps)), _rate(run, step + 1)
    if run.steps != earlier.steps or before != after:
        length = f"{'grows' if run.steps > earlier.steps else 'shrinks'} from {earlier.steps} to"
        log.info(
            "The run %s %d steps; its rate goes from %.3g before to %.3g after",
            *("keeps its" if run.steps == earlier.steps else length, run.steps, before, after),
        )
    if data.stream and run.shards == earlier.shards and not as_branch:
        saved = max(path.stat().st_mtime for path in start.path.iterdir())
        local = (file for file in data.train.corpus.files if isinstance(file, Path))
        for file in islice((file for file in local if file.stat().st_mtime > saved), 1):
            log.warning(
                "%s is newer than the checkpoint, and is taken for a copy of what the run read",
                file,
            )


def describe_branch(run: RunRecord, start: Checkpoint, order: Order) -> str:
    earlier, data = start.run, order.data
    keys = [key for key in run.settings if key in {*run.given, *earlier.given} - {*FREE}]
    changes = differences(earlier.settings, run.settings, keys) + changed_shards(earlier, data)
    if run.data_fingerprint["train"] != earlier.data_fingerprint["train"] or order.is_mixed:
        names = short_names(data.train.corpus.sources[:MOST_SOURCES])
        for number, (name, read) in enumerate(zip(names, order.passes(0), strict=False)):
            onward = number in order.continued
            changes.append(
                f"{name} goes on from epoch {read:.3g}" if onward else f"{name} starts afresh"
            )
    if run.data_fingerprint["eval"] != earlier.data_fingerprint["eval"]:
        changes.append("the eval examples are others, and the run may have trained on some of them")
    changes += ["the best checkpoint is chosen afresh"] * (run.id != earlier.id)
    return "\n".join([f"from {near(start.path)}", *changes])


def _rate(run: RunRecord, update: int) -> float:
    optim = RunArguments().with_settings(run.settings).optim
    rates = Rates(run.steps, optim.lr or 0, optim.warmup_steps or 0, optim.decay_steps)
    return rates.peak * build_schedule(optim, rates)(update)


def differences(old: dict[str, Any], new: dict[str, Any], keys: list[str]) -> list[str]:
    old = RunArguments().settings() | old  # An option newer than the run had its default.
    return [f"--{key} was {old[key]} and is now {new[key]}" for key in keys if old[key] != new[key]]


def _another_run(folder: RunFolder, reasons: list[str], may_branch: bool) -> UserError:
    start = folder.checkpoints.start
    home = start.path.parent if start else folder.path
    reasons += [f"{start.path / name} was edited" for name in start.edited()] if start else []
    weights = f"; add --model.source {start.path} to start it from these weights" if start else ""
    branch = ""
    if start and may_branch and start.resumable:
        branch = (
            f"To go on with these changes, as a branch, add --resume_from {start.path} "
            "and a new --output_dir\n"
        )
    return UserError(
        f"{home} holds another run:\n  " + "\n  ".join(reasons) + "\n"
        f"To continue it, use its settings: --config {home / 'config.yaml'}\n"
        f"{branch}For a new run, name another --output_dir{weights}"
    )
