"""From checked arguments to a job: tokenizer, data, model, and the claim on the run folder."""

from dataclasses import replace

from config.arguments import RunArguments
from config.deepspeed_file import DeepSpeedFile
from config.defaults import default_seq_len, fill_from_data
from config.errors import UserError
from config.logs import log
from data.splits import find_corpora, load_splits
from model.formats.tensors import EMBEDDING, HEAD
from model.freezing import choose_frozen
from model.llama import Llama
from model.lora import add_adapters
from model.weights import empty_model
from trainer import changes
from trainer.hardware import choose_micro_batch_size, choose_precision
from trainer.job import Job
from trainer.loading import fit_config, stop_ids
from trainer.ranks import Ranks
from trainer.room import check_disk
from trainer.run_folder import RunFolder
from trainer.starting import Origin
from trainer.state import Layout, RunRecord
from trainer.stops import StopWatch
from trainer.writers import AdapterWriter, ModelWriter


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

    corpus, eval_corpus = find_corpora(args.data, pairs=args.task != "lm")
    assert corpus
    chats = corpus.has_chats() or bool(eval_corpus and eval_corpus.has_chats())
    args.data.seq_len = args.data.seq_len or default_seq_len(chats, origin.context)
    tokenizer = origin.tokenizer(corpus, chats)
    data = load_splits(corpus, eval_corpus, tokenizer, args.data)
    data = replace(data, eval=data.eval.spread(args.train.eval_examples))

    config = fit_config(args, origin.source, tokenizer)
    steps = fill_from_data(args, len(data.train), config.dim)
    if not args.train.micro_batch_size:
        args.train.micro_batch_size = choose_micro_batch_size(args, config, data.train, ranks)
    fingerprints = {"train": data.train.fingerprint(), "eval": data.eval.fingerprint()}
    run = RunRecord(args.settings(), steps, layout, fingerprints, origin.fingerprint())
    added_tokens = bool(origin.source and config.vocab_size > origin.source.config.vocab_size)
    changes.refuse_other_run(run, folder, added_tokens)
    if _is_done(args, steps, folder):
        return None

    weights, model = origin.weights(), empty_model(config, args.model.activation_checkpointing)
    writer = ModelWriter(config, tokenizer, stop_ids(tokenizer, origin.source, chats))
    if origin.source and args.lora.rank:
        writer = AdapterWriter.over(origin.source, writer, args.lora, folder.path)
        add_adapters(model, args.lora, writer.embeddings)
    if config.reward and args.freeze.head and not (origin.source and origin.source.config.reward):
        raise UserError(
            "--freeze.head would keep a new reward head at zero, so nothing could learn"
        )
    saved = [name for name, p in model.named_parameters() if p.requires_grad]
    released = _freeze(model, args, steps, folder, added_tokens)
    job = Job(
        args, run, model, weights, released, saved, writer, data, folder, ranks, stops, deepspeed
    )
    check_disk(job)
    folder.claim(run, args.train.keep_last)
    ranks.on_first(f"writing in {folder.path}", lambda: writer.prepare(bool(folder.start)))
    if folder.start:
        changes.say_changes(run, folder.start.run, folder.start.state.step)
    return job


def _freeze(
    model: Llama, args: RunArguments, steps: int, folder: RunFolder, added_tokens: bool
) -> set[str]:
    """Freeze what the options choose or, once its step has come, return it as released."""
    frozen = choose_frozen(model, args.freeze)
    until, start = args.freeze.until_step, folder.start
    if until and not frozen:
        raise UserError(
            "--freeze.until_step is given, but no other --freeze option freezes anything"
        )
    if until and until >= steps:
        raise UserError(f"--freeze.until_step is {until}, but the run ends at step {steps}")
    if until and start and start.state.step >= until:
        return frozen
    if added_tokens and not until and frozen & {EMBEDDING, HEAD}:
        raise UserError(
            "tokens are added, so the --freeze options must let embeddings and head train"
        )
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    return set()


def _is_done(args: RunArguments, steps: int, folder: RunFolder) -> bool:
    start, train = folder.start, args.train
    step = start.state.step if start else folder.logged_step if train.save == "none" else 0
    stale = start.state.stale_evals if start else 0
    finished = step >= steps or 0 < train.early_stopping <= stale
    if not finished and step < (train.stop_at_step or steps):
        return False
    if start and not folder.store.latest:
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
        folder.store.prune(start.run.settings["train.keep_last"])
    return True
