"""What a run says before its first step and after its last."""

import shlex
from contextlib import suppress
from textwrap import shorten

import numpy as np

from config.arguments import RunArguments
from config.defaults import ENOUGH_STEPS
from config.logs import log, near
from data.order.steps import Order
from data.splits import Splits, named_parts
from data.statistics import account, describe, describe_mixture, describe_training
from model.build import ModelSpec
from runs.endings import Ending
from runs.folder import RunFolder
from runs.metrics import DISCARDED_FILE, read_metrics
from runs.sinks.run_log import RECORDED
from trainer.planning.plan import Plan
from trainer.sft import SFTrainer
from trainer.signals import Stop

FEW_RECORDS = 20


def overview(
    args: RunArguments, model: ModelSpec, order: Order, plan: Plan, run: RunFolder
) -> dict[str, str]:
    config, setup, steps = model.config, plan.setup, plan.rates.steps
    data, start = order.data, run.checkpoints.start
    left = steps - (start.state.step if start else 0)
    epochs = plan.origin[1] + (steps - plan.origin[0]) / plan.steps_per_epoch
    cool_down = f", a cool-down of {decay:,} steps" if (decay := plan.rates.decay_steps) else ""
    system = data.system
    total, trained = plan.estimate.parameters, plan.estimate.trained
    return {
        "Model": f"{args.model.source or 'new'}: {total:,} parameters, {trained / total:.1%} "
        f"trainable (width {config.dim}, {config.n_layers} layers, {config.vocab_size:,} tokens)",
        "Train": f"{describe_training(data)}; seq_len {data.seq_len}",
        **({"Mixture": mix} if (mix := describe_mixture(order, left)) else {}),
        **({"System": f"{system[:200]!r}, saved as the default"} if system else {}),
        "Eval": describe(data.evaluated) if len(data.eval) else "none",
        "Steps": f"{steps:,}, each on {args.train.batch_size} examples "
        f"(epochs: {epochs:.3g}); "
        f"{args.optim.name}, {args.optim.schedule} schedule, "
        f"peak rate {plan.rates.peak:g}{cool_down}",
        "Layout": f"{setup}, micro-batch {setup.micro_batch_size}"
        + ", 4-bit base" * setup.quantized
        + ", activation checkpointing" * setup.recompute
        + ", moments on disk" * setup.on_disk
        + ", compiled" * setup.compiled,
        "Folder": near(run.path),
    }


def size_cautions(args: RunArguments, data: Splits, plan: Plan) -> list[str]:
    """Where the run, or what it is judged by, is too small to trust."""
    steps, notes = plan.rates.steps, []
    if steps < ENOUGH_STEPS:
        notes.append(
            f"the run ends at step {steps}, too soon to learn much; give it more data, "
            "more --train.epochs or a smaller --train.batch_size"
        )
    if 1 < plan.rates.warmup_steps >= steps:
        notes.append("the run ends within its --optim.warmup_steps, so its rate never comes down")
    for name, own in named_parts(data.evaluated).items() if len(data.eval) else ():
        if (count := len(np.unique(own.column("digest")))) < FEW_RECORDS:
            notes.append(
                f"the evaluation{f' of {name}' if name else ''} rests on only {count} records, "
                "so a small change in it means nothing; give a larger --data.eval "
                f"or {'--train.eval_examples' if data.stream else '--data.eval_fraction'}"
            )
    if data.stream and not data.stream.is_counted and not args.train.max_steps:
        notes.append(
            "the length of the stream is an estimate, so the run may end before or after "
            "the last epoch does; --train.max_steps sets its length"
        )
    return notes


def open_run(run: RunFolder, summary: dict[str, str], data: Splits) -> None:
    rows = (f"{name:7} {text}".replace("\n", "\n" + " " * 8) for name, text in summary.items())
    for line in [*rows, *account(data)]:
        log.info("%s", line)
    for note in run.cautions:
        log.warning("%s", note, extra=RECORDED)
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
        run.note(ending=Ending("interrupted" if stop else "paused", reason)._asdict())
        return
    ending = Ending.of_finished(state, steps := trainer.plan.rates.steps)
    early = f" of {steps}, stopped early: {ending.why}" if ending.why else ""
    notes = _say_result(run, trainer, f"Finished at step {state.step}{early}.")
    run.note(finished=True, ending=ending._asdict(), cautions=run.cautions + notes)
    if not (best := run.checkpoints.best):
        return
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


def _say_result(run: RunFolder, trainer: SFTrainer, said: str) -> list[str]:
    """Returns what it warned of."""
    state, best, by = trainer.state, run.checkpoints.best, trainer.args.best_by
    start, final = getattr(state, f"start_eval_{by}"), getattr(state, f"eval_{by}")
    now, notes = best and getattr(best.state, f"eval_{by}"), []
    if not best:
        log.info("%s No checkpoint was saved.", said)
    else:
        measured = "" if None in (now, start) else f", best eval {by} {now:.4f} from {start:.4f}"
        log.info("%s Best checkpoint: %s%s", said, near(best.path), measured)
    if final is not None:
        log.info("Final eval %s %.4f", by, final)
    if None not in (now, start) and (now >= start if by == "loss" else now <= start):
        notes.append("no checkpoint beat the start: the model was at least as good before training")
    if state.skipped_steps:
        notes.append(f"{state.skipped_steps} of {state.step} updates were skipped")
    if state.left_out_steps:
        notes.append(f"{state.left_out_steps} steps were left out; the report names their records")
    for note in notes:
        log.warning("%s", note, extra=RECORDED)
    for event in run.rollbacks:
        log.info("Rolled back: %s", event)
    for message in (*run.cautions, *run.log.warnings):
        log.info("Warned earlier: %s", shorten(message.partition("\n")[0].rstrip(":"), 160))
    return notes
