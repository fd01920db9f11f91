"""From checked arguments to a job: tokenizer, data, model, and the claim on the run folder."""

import torch

from config.arguments import RunArguments
from config.deepspeed_file import DeepSpeedFile
from config.defaults import ranks_on_this_node
from config.errors import UserError
from config.logs import log
from data.byte_counts import scored_bytes
from data.summary import cautions, thinks
from model.formats.meta import MetaSource
from model.splitting import check_degrees
from optim.schedules import build_schedule
from trainer import changes
from trainer.fitting import fit, shortfalls
from trainer.hardware import choose_precision, device_memory
from trainer.history import DISCARDED_FILE
from trainer.job import Job
from trainer.memory import Demand, Setup
from trainer.ranks import Ranks
from trainer.room import check_disk
from trainer.run_folder import RunFolder
from trainer.samples import Samples
from trainer.starting import Origin
from trainer.state import Layout, RunRecord, pack_rows
from trainer.stops import StopWatch
from trainer.summary import overview
from trainer.workload import Skeleton, Workload
from trainer.writers import AdapterWriter, ModelWriter

ARCHITECTURE = ("n_heads", "n_kv_heads", "norm_eps", "rope_theta", "rope_scaling")


def prepare_job(
    args: RunArguments,
    deepspeed: DeepSpeedFile | None,
    folder: RunFolder,
    ranks: Ranks,
    stops: StopWatch,
) -> Job | None:
    """None if the folder's run has no step left for this command. Completes `args` on the way."""
    changes.refuse_other_settings(args, folder)
    args.train.precision = choose_precision(args.train.precision, ranks.device)
    zero = deepspeed.tree.get("zero_optimization", {}) if deepspeed else None
    layout = Layout(
        ranks.size, ranks.device.type, args.train.precision, zero, ranks.tensor, ranks.sequence
    )
    if layout.stage and layout.precision == "fp16":
        from trainer.zero import refuse_slow_fp16

        refuse_slow_fp16(layout.stage)
    if folder.earlier:
        changes.keep_earlier_fit(args, folder.earlier, layout)

    with ranks.together("reading the model and the data"):  # One node may lack a file.
        origin = Origin.find(args, folder.start)
        work, source = Workload.read(args, origin, folder.earlier), origin.source
        source_fingerprint = origin.fingerprint()
    check_degrees(args.parallel, work.config, ranks.size)
    skeleton, data = Skeleton.build(args, work.config, source, work.new_tokens), work.data
    demand = Demand(args, skeleton, data.train.lengths, data.train.scored, work.steps)
    setup = _fit_to_memory(demand, layout, ranks)
    run = _record(args, work, layout, source_fingerprint, folder.earlier)
    changes.refuse_unlike_ranks(ranks.gather(run))
    changes.refuse_other_run(run, folder, data, bool(work.new_tokens.added))
    if _is_done(args, work.steps, folder):
        return None

    writer = ModelWriter.of(work.config, work.tokenizer, source, work.chats)
    if source and args.lora.rank:
        writer = AdapterWriter.over(source, writer, args.lora, folder.path)
    job = Job(
        args=args,
        run=run,
        setup=setup,
        schedule=build_schedule(args.optim, work.steps),
        model=skeleton.model,
        weights=origin.weights(work.new_tokens.added),
        released=_freeze(skeleton, args, work.steps, folder),
        saved=skeleton.saved,
        writer=writer,
        data=data,
        chats=work.chats,
        eval_bytes=scored_bytes(data.eval, work.tokenizer) if args.task == "lm" else 0,
        samples=Samples(args, writer, work.chats, thinks(data.train))
        if args.train.sample_prompt
        else None,
        folder=folder,
        ranks=ranks,
        stops=stops,
        deepspeed=deepspeed,
        weights_may_vanish=bool(source) and not isinstance(source, MetaSource),
    )
    check_disk(job)
    folder.claim(run, args.train.keep_last, {"summary": overview(job), "cautions": cautions(data)})
    folder.store.write(f"writing in {folder.path}", lambda: writer.prepare(bool(folder.start)))
    if folder.start:
        changes.say_changes(run, folder.start.run, folder.start.state.step)
    elif folder.logged_step:
        log.warning("no checkpoint is left, so the run starts again; see %s", DISCARDED_FILE)
    return job


def _record(
    args: RunArguments, work: Workload, layout: Layout, source: str | None, old: RunRecord | None
) -> RunRecord:
    data = {"train": work.data.train.fingerprint(), "eval": work.data.eval.fingerprint()}
    goes_on = old and old.data_fingerprint == data
    return RunRecord(
        settings=args.settings(),
        steps=work.steps,
        layout=layout,
        data_fingerprint=data,
        source_fingerprint=source,
        id=old.id if old and goes_on else changes.identify(args.settings(), data, source),
        given=old.given if old else sorted(args.given),
        held_out=pack_rows(work.held_out),
        architecture={key: getattr(work.config, key) for key in ARCHITECTURE},
    )


def _fit_to_memory(demand: Demand, layout: Layout, ranks: Ranks) -> Setup:
    memory = min(ranks.gather(device_memory(ranks.device, ranks_on_this_node())))
    setup = fit(demand, Setup(**vars(layout)), memory)
    demand.args.train.micro_batch_size = setup.micro_batch_size
    demand.args.model.activation_checkpointing = setup.recompute
    for note in shortfalls(demand, setup, memory):
        log.warning("%s", note)
    host = device_memory(torch.device("cpu"), ranks_on_this_node())
    if (offloaded := demand.host_memory(setup)) > host:
        log.warning(
            "each rank offloads %.0f GB, but its share of the host's memory is %.0f",
            offloaded / 1e9,
            host / 1e9,
        )
    return setup


def _freeze(skeleton: Skeleton, args: RunArguments, steps: int, folder: RunFolder) -> set[str]:
    """Freeze what the options choose or, once its step has come, return it as released."""
    until, start = args.freeze.until_step, folder.start
    if until and until >= steps:
        raise UserError(f"--freeze.until_step is {until}, but the run ends at step {steps}")
    if until and start and start.state.step >= until:
        return skeleton.frozen
    for name in skeleton.frozen:
        skeleton.model.get_parameter(name).requires_grad_(False)
    return set()


def _is_done(args: RunArguments, steps: int, folder: RunFolder) -> bool:
    start, train = folder.start, args.train
    step, stale = (start.state.step, start.state.stale_evals) if start else (0, 0)
    finished = step >= steps or 0 < train.early_stopping <= stale
    if folder.earlier and folder.finished and not start:
        if folder.earlier.settings["train.save"] != "none":
            raise UserError(
                f"the run in {folder.path} has finished, but no sound checkpoint of it is left"
                + "".join(f"\n  {fault}" for fault in folder.store.damaged.values())
                + "\nPut one back or, to train it again, name another --output_dir"
            )
        finished = steps == folder.earlier.steps
        step = folder.logged_step * finished
    if not finished and step < (train.stop_at_step or steps):
        return False
    if folder.is_new_branch:
        raise UserError(
            f"--resume_from is at step {step}, which leaves no step to train; "
            "make the run longer with --train.max_steps or --train.epochs"
        )
    if finished:
        best = f" Its best checkpoint is {folder.store.best.path}" if folder.store.best else ""
        log.info("The run in %s has already finished, at step %d.%s", folder.path, step, best)
    else:
        log.info("The run is at step %d already; leave out --train.stop_at_step to go on.", step)
    if start:  # A kill may have come between the last save and its pruning.
        folder.store.clear_up()
        folder.store.prune(start.run.settings["train.keep_last"])
    return True
