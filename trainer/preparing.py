"""From checked arguments to a job: tokenizer, data, model, and the claim on the run folder."""

from dataclasses import replace

from config.arguments import RunArguments
from config.deepspeed_file import DeepSpeedFile
from config.defaults import default_seq_len, fill_from_data
from config.logs import log
from data.splits import find_corpora, load_splits
from model.weights import empty_model
from trainer import changes
from trainer.hardware import choose_micro_batch_size, choose_precision
from trainer.job import Job
from trainer.loading import ModelWriter, fit_config, stop_ids
from trainer.ranks import Ranks
from trainer.room import check_disk
from trainer.run_folder import RunFolder
from trainer.starting import Origin
from trainer.state import Layout, RunRecord
from trainer.stops import StopWatch


def prepare_job(
    args: RunArguments,
    deepspeed: DeepSpeedFile | None,
    folder: RunFolder,
    ranks: Ranks,
    stops: StopWatch,
) -> Job | None:
    """None if the folder's run has no step left for this command. Completes `args` on the way."""
    changes.refuse_other_settings(args, folder)
    origin = Origin.find(args, folder)
    args.train.precision = choose_precision(args.train.precision, ranks.device)
    zero = deepspeed.tree.get("zero_optimization", {}) if deepspeed else None
    layout = Layout(ranks.size, ranks.device.type, args.train.precision, zero)
    if folder.earlier:
        changes.keep_earlier_choices(args, folder.earlier, layout)

    corpus, eval_corpus = find_corpora(args.data)
    assert corpus
    chats = corpus.has_chats() or bool(eval_corpus and eval_corpus.has_chats())
    args.data.seq_len = args.data.seq_len or default_seq_len(chats, origin.context)
    tokenizer = origin.tokenizer(corpus, chats)
    data = load_splits(corpus, eval_corpus, tokenizer, args.data)
    data = replace(data, eval=data.eval.spread(args.train.eval_examples))

    config = fit_config(args.model, origin.source, tokenizer, args.data.seq_len)
    steps = fill_from_data(args, len(data.train), config.dim)
    if not args.train.micro_batch_size:
        args.train.micro_batch_size = choose_micro_batch_size(args, config, data.train, ranks)
    fingerprints = {"train": data.train.fingerprint(), "eval": data.eval.fingerprint()}
    run = RunRecord(args.settings(), steps, layout, fingerprints, origin.fingerprint())
    changes.refuse_other_run(run, folder)
    if _is_done(args, steps, folder):
        return None

    model = empty_model(config, args.model.activation_checkpointing)
    writer = ModelWriter(config, tokenizer, stop_ids(tokenizer, origin.source, chats))
    job = Job(args, run, model, origin.weights(), writer, data, folder, ranks, stops, deepspeed)
    check_disk(job)
    folder.claim(run, args.train.keep_last)
    if folder.start:
        changes.say_changes(run, folder.start.run, folder.start.state.step)
    return job


def _is_done(args: RunArguments, steps: int, folder: RunFolder) -> bool:
    latest, train = folder.store.latest, args.train
    step = latest.state.step if latest else folder.logged_step if train.save == "none" else 0
    stale = latest.state.stale_evals if latest else 0
    if step >= steps or 0 < train.early_stopping <= stale:
        best = f" Its best checkpoint is {folder.store.best.path}" if folder.store.best else ""
        log.info("The run in %s has already finished, at step %d.%s", folder.path, step, best)
    elif train.stop_at_step and step >= train.stop_at_step:
        log.info("The run is at step %d already; leave out --train.stop_at_step to go on.", step)
    else:
        return False
    folder.store.prune(train.keep_last)  # A kill may have come between the last save and this.
    return True
