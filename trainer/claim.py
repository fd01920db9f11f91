"""The last checks before a run is under way, and its claim on the run folder."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import torch

from config.arguments import RunArguments, TrainArguments
from config.errors import UserError
from config.logs import log
from config.scoring import SCORED_BY
from data.order.steps import Order
from data.splits import Splits
from data.statistics import cautions
from data.tokens.system_prompt import with_system
from model.build import ModelSpec
from model.writers import AdapterWriter, ModelWriter
from runs import resume
from runs.endings import Ending
from runs.folder import RunFolder
from runs.state import RunRecord, pack_rows
from tasks.base import Task
from trainer.planning.disk import check_disk
from trainer.planning.hardware import device_memory
from trainer.planning.plan import Plan
from trainer.summary import open_run, overview, size_cautions

ARCHITECTURE = ("n_heads", "n_kv_heads", "norm_eps", "rope_theta", "rope_scaling")
FINISHED = "The run in %s has already finished, at step %d.%s"


def claim_run(
    run: RunFolder, args: RunArguments, model: ModelSpec, task: Task, order: Order, plan: Plan
) -> bool:
    """False if the folder's run has no step left for this command."""
    start, steps, data = run.checkpoints.start, plan.rates.steps, order.data
    with run.ranks.reading("the model"):
        record = _record(run, args, model, task, data, plan)
    resume.refuse_unlike_ranks(run.ranks.gather(record))
    resume.refuse_other_run(record, run, order, bool(model.vocabulary.added))
    if _is_done(run, args.train, steps):
        return False
    with run.ranks.reading("the model"):
        _check_start(args, model, data, plan, run)
        writer = _writer(model, run, data.system)
    check_disk(args.train, plan, run.checkpoints)

    summary, as_branch = overview(args, model, order, plan, run), run.is_new_branch
    if start and as_branch:
        summary["Branch"] = resume.describe_branch(record, start, order)
    if record.commit:
        summary["Model"] += f"\nat commit {record.commit}"
    notes = cautions(data) + size_cautions(args, data, plan)
    run.claim(record, writer, {"summary": summary, "cautions": notes}, order.state_dict())
    if start and not run.has_rolled_back:
        resume.say_changes(record, args.given, start, data, as_branch)
    if not run.has_rolled_back:
        open_run(run, summary, data)
    return True


def _writer(model: ModelSpec, run: RunFolder, system: str) -> ModelWriter:
    known = model.vocabulary
    if system:
        known = replace(known, tokenizer=with_system(known.tokenizer, system))
    if model.lora.rank:
        return AdapterWriter(model, known, run.path)
    return ModelWriter(model.config, known, model.source)


def _record(
    run: RunFolder, args: RunArguments, model: ModelSpec, task: Task, data: Splits, plan: Plan
) -> RunRecord:
    settings, old = args.settings() | plan.settings() | {"data.seq_len": data.seq_len}, run.earlier
    examples = {"train": data.fingerprint, "eval": data.evaluated.fingerprint()}
    source = resume.source_fingerprint(args.model, model.source, run.checkpoints.start, run.ranks)
    comparable = old and old.data_fingerprint["eval"] == examples["eval"]
    if old and run.is_new_branch and args.train.best_by == "score":
        comparable = comparable and all(old.settings[key] == settings[key] for key in SCORED_BY)
    commit = model.source.files.commit if model.source else None
    if old and old.settings["model.source"] == args.model.source:  # The run stays on its commit.
        commit = commit or old.commit
        settings["model.revision"] = old.settings.get("model.revision")
    held, sources = _held_out(data)
    return RunRecord(
        settings=settings,
        steps=plan.rates.steps,
        layout=plan.setup.layout,
        data_fingerprint=examples,
        source_fingerprint=source,
        task_fingerprint=task.fingerprint(),
        id=old.id if old and comparable else resume.identify(settings, examples, source),
        given=old.given if old and not run.is_new_branch else sorted(args.given),
        held_out=pack_rows(held),
        sources=sources,
        shards=pack_rows(np.sort(data.stream.shards)) if data.stream else "",
        sample=data.stream.sample if data.stream else 0,
        origin=list(plan.origin),
        commit=commit,
        system=data.system,
        architecture={key: getattr(model.config, key) for key in ARCHITECTURE},
    )


def _held_out(data: Splits) -> tuple[np.ndarray, dict[str, int]]:
    """The rows, or the keys in a stream; and each source's count of rows."""
    held, sources = data.eval.rows[: None if data.is_held_out else 0], {}
    if data.stream:
        held = data.stream.held_out
    elif len(held):
        whole = data.train.with_all_rows()
        counts = np.bincount(whole.source_numbers, minlength=len(data.members)).tolist()
        sources = dict(zip(whole.source_fingerprints(), counts, strict=True))
    return held, sources


def _check_start(
    args: RunArguments, model: ModelSpec, data: Splits, plan: Plan, run: RunFolder
) -> None:
    if args.data.eval_fraction != 0 and not len(data.eval):
        raise UserError(
            f"{data.train.corpus.files[0]} is too small to hold a part out; give --data.eval, "
            "--data.eval_fraction 0, or for text a shorter --data.seq_len"
        )
    if args.model.revision and model.source and not run.earlier and not model.source.files.commit:
        raise UserError(f"--model.revision is for a model on the hub, not for {args.model.source}")
    if (until := args.freeze.until_step) and until >= (steps := plan.rates.steps):
        raise UserError(f"--freeze.until_step is {until}, but the run ends at step {steps}")
    if (start := run.checkpoints.start) and not start.resumable:
        raise UserError(
            f"{start.path} holds the model only (--train.save model), so it cannot be resumed. "
            f"Start a new run from it with --model.source {start.path} and another --output_dir"
        )
    model.weights()  # An adapter may have other --lora options.
    if plan.setup.stage and plan.setup.precision == "fp16":
        import_module("parallel.zero").refuse_slow_fp16(plan.setup.stage)
    host = device_memory(torch.device("cpu"), run.ranks.on_this_node)
    if (needed := plan.estimate.host_memory(plan.setup)) > host:
        share = needed / 1e9, host / 1e9
        log.warning("each rank needs %.0f GB of the host's memory, but has %.0f", *share)


def _is_done(run: RunFolder, train: TrainArguments, steps: int) -> bool:
    store, start = run.checkpoints, run.checkpoints.start
    step, stale = (start.state.step, start.state.stale_evals) if start else (0, 0)
    finished = step >= steps or (0 < train.early_stopping <= stale and not run.is_new_branch)
    if run.earlier and run.finished and step < run.logged_step:  # Its last checkpoint is not whole.
        faults = "".join(f"\n  {fault}" for fault in store.damaged.values())
        unsaved = run.earlier.settings["train.save"] == "none"
        if steps == run.earlier.steps and (unsaved or store.has_only_weights_of(run.logged_step)):
            log.info(FINISHED, run.path, run.logged_step, faults)
            return True
        if not (start or unsaved):
            raise UserError(
                f"the run in {run.path} has finished, but no sound checkpoint of it is left{faults}"
                "\nPut one back or, to train it again, name another --output_dir"
            )
    has_steps = not finished and step < (train.stop_at_step or steps)
    if has_steps or (start and start.state.unevaluated):
        return False
    if run.is_new_branch:
        raise UserError(
            f"--resume_from is at step {step}, which leaves no step to train; "
            "make the run longer with --train.max_steps or --train.epochs"
        )
    if finished:
        best = f" Its best checkpoint is {store.best.path}" if store.best else ""
        log.info(FINISHED, run.path, step, best)
    else:
        log.info("The run is at step %d already; leave out --train.stop_at_step to go on.", step)
    if start:  # A kill may have come just after the last save.
        settled = step if finished else start.state.settled_step
        store.clear_up()
        store.prune(start.run.settings["train.keep_last"], settled)
        if finished and not run.finished and step == run.logged_step:
            run.note(finished=True, ending=Ending.of_finished(start.state, steps)._asdict())
    return True
