"""What a run says before its first step and after its last."""

import shlex
from contextlib import suppress

from config.arguments import RunArguments
from config.logs import log, near
from data.splits import Splits
from data.statistics import account, cautions, describe
from model.build import ModelSpec
from runs.folder import RunFolder
from runs.metrics import DISCARDED_FILE, read_metrics
from trainer.planning.plan import Plan
from trainer.sft import SFTrainer
from trainer.signals import Stop


def overview(
    args: RunArguments, model: ModelSpec, data: Splits, plan: Plan, run: RunFolder
) -> dict[str, str]:
    config, setup, steps = model.config, plan.setup, plan.rates.steps
    total, trained = plan.estimate.parameters, plan.estimate.trained
    return {
        "Model": f"{args.model.source or 'new'}: {total:,} parameters, {trained / total:.1%} "
        f"trainable (width {config.dim}, {config.n_layers} layers, {config.vocab_size:,} tokens)",
        "Train": f"{describe(data.train)}; seq_len {data.seq_len}",
        "Eval": describe(data.evaluated) if len(data.eval) else "none",
        "Steps": f"{steps:,}, each on {args.train.batch_size} examples "
        f"(epochs: {steps / plan.steps_per_epoch:.3g}); "
        f"{args.optim.name}, {args.optim.schedule} schedule, peak rate {plan.rates.peak:g}",
        "Layout": f"{setup}, micro-batch {setup.micro_batch_size}"
        + ", activation checkpointing" * setup.recompute
        + ", moments on disk" * setup.on_disk
        + ", compiled" * setup.compiled,
        "Folder": near(run.path),
    }


def open_run(run: RunFolder, summary: dict[str, str], data: Splits) -> None:
    for line in [*(f"{name:7} {text}" for name, text in summary.items()), *account(data)]:
        log.info("%s", line)
    for note in cautions(data):
        log.warning("%s", note)
    if start := run.checkpoints.start:
        log.info("Resuming from %s", near(start.path))
    elif run.logged_step:
        log.warning("no checkpoint is left, so the run starts again; see %s", DISCARDED_FILE)


def close_run(run: RunFolder, trainer: SFTrainer, stop: Stop | None, verb: str) -> None:
    """`verb` is how this installation's verbs are called."""
    model, state = trainer.spec, trainer.state
    if not trainer.finished:
        latest = run.checkpoints.latest
        reason = stop.reason if stop else "--train.stop_at_step"
        how = "" if stop else " without that option"
        onward = f" Repeat the command{how} to go on." if latest and latest.resumable else ""
        log.info("Stopped at step %d: %s.%s", state.step, reason, onward)
        return
    run.mark_finished()
    if state.skipped_steps:
        log.warning("%d of %d updates were skipped", state.skipped_steps, state.step)
    if not (best := run.checkpoints.best):
        log.info("Finished at step %d. No checkpoint was saved.", state.step)
        return
    loss, start = best.state.eval_loss, state.start_eval_loss
    measured = f", eval loss {loss:.4f} from {start:.4f}" if loss is not None and start else ""
    log.info("Finished at step %d. Best checkpoint: %s%s", state.step, near(best.path), measured)
    if loss is not None and start is not None and loss >= start:
        log.warning("no checkpoint beat the start: the model was at least as good before training")
    for line in read_metrics(run.path) if run.ranks.is_first else []:
        for sample in line.get("samples", []) if line["step"] == best.state.step else []:
            log.info("Its sample for the prompt %r:", sample["prompt"])
            with suppress(OSError):  # Nobody is reading.
                print(sample["reply"], flush=True)
    name, rest = "generate", " --prompt 'Hello'"
    if model.config.reward:
        name, rest = "score", " --data.eval FILE"
    elif model.vocabulary.chats:
        name, rest = "chat", ""
    log.info("Next: %s %s --model.source %s%s", verb, name, shlex.quote(near(run.path)), rest)
