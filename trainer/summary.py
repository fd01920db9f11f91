"""What a run says before its first step and after its last."""

import math
import os
import shlex
from contextlib import suppress

from config.logs import log
from data.summary import account, cautions, describe
from trainer.history import read_metrics
from trainer.job import Job
from trainer.state import TrainState
from trainer.stops import Stop


def overview(job: Job) -> dict[str, str]:
    args, config, data = job.args, job.model.config, job.data
    total = sum(p.numel() for p in job.model.parameters())
    trained = sum(p.numel() for p in job.model.parameters() if p.requires_grad)
    epochs = job.run.steps / math.ceil(len(data.train) / args.train.batch_size)
    return {
        "Model": f"{args.model.source or 'new'}: {total:,} parameters, {trained / total:.1%} "
        f"trainable (width {config.dim}, {config.n_layers} layers, {config.vocab_size:,} tokens)",
        "Train": f"{describe(data.train)}; seq_len {args.data.seq_len}",
        "Eval": describe(data.eval) if len(data.eval) else "none",
        "Steps": f"{job.run.steps:,}, each on {args.train.batch_size} examples "
        f"(epochs: {epochs:.3g}); "
        f"{args.optim.name}, {args.optim.schedule} schedule, peak rate {args.optim.lr:g}",
        "Layout": f"{job.run.layout}, micro-batch {job.setup.micro_batch_size}"
        + ", activation checkpointing" * job.setup.recompute
        + ", moments on disk" * job.setup.on_disk
        + ", compiled" * job.setup.compiled,
        "Folder": near(job.folder.path),
    }


def open_run(job: Job) -> None:
    for name, text in overview(job).items():
        log.info("%-7s %s", name, text)
    for line in account(job.data):
        log.info("%s", line)
    for note in cautions(job.data):
        log.warning("%s", note)
    if start := job.folder.start:
        log.info("Resuming from %s", near(start.path))
        if start.state.step == job.args.freeze.until_step:
            log.info("The frozen weights are released")


def close_run(job: Job, state: TrainState, finished: bool, stop: Stop | None, verb: str) -> None:
    """`verb` is how this installation's verbs are called."""
    folder = job.folder
    if not finished:
        latest = folder.store.latest
        reason, how = (
            (stop.reason, "") if stop else ("--train.stop_at_step", " without that option")
        )
        onward = f" Repeat the command{how} to go on." if latest and latest.resumable else ""
        log.info("Stopped at step %d: %s.%s", state.step, reason, onward)
        return
    if state.skipped_steps:
        log.warning("%d of %d updates were skipped", state.skipped_steps, state.step)
    if not (best := folder.store.best):
        log.info("Finished at step %d. No checkpoint was saved.", state.step)
        return
    loss, start = best.state.eval_loss, state.start_eval_loss
    measured = f", eval loss {loss:.4f} from {start:.4f}" if loss is not None and start else ""
    log.info("Finished at step %d. Best checkpoint: %s%s", state.step, near(best.path), measured)
    if loss is not None and start is not None and loss >= start:
        log.warning("no checkpoint beat the start: the model was at least as good before training")
    for line in read_metrics(folder.path) if job.ranks.is_first else []:
        for sample in line.get("samples", []) if line["step"] == best.state.step else []:
            log.info("Its sample for the prompt %r:", sample["prompt"])
            with suppress(OSError):  # Nobody is reading.
                print(sample["reply"], flush=True)
    name, rest = "generate", " --prompt 'Hello'"
    if job.model.config.reward:
        name, rest = "score", " --data.eval FILE"
    elif job.chats:
        name, rest = "chat", ""
    log.info("Next: %s %s --model.source %s%s", verb, name, shlex.quote(near(folder.path)), rest)


def near(path: os.PathLike[str]) -> str:
    return min(os.fspath(path), os.path.relpath(path), key=len)
