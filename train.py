"""Pretrain a new LLaMA, or fine-tune one. With no arguments, run the quick-start recipe."""

import gc
import sys
from collections.abc import Sequence

from config.arguments import RunArguments
from config.deepspeed_file import DeepSpeedFile
from config.defaults import rank_count
from config.errors import UserError, reported
from config.logs import start_logging
from config.parsing import parse_arguments, without_local_rank
from config.process import as_process, restart_with_tuned_heap
from config.settling import settle
from trainer.stops import StopWatch


def main(
    argv: Sequence[str] | None = None, prog: str = "python train.py", verbs: str = "python cli.py"
) -> None:
    start_logging()
    with reported():
        flags = without_local_rank(sys.argv[1:] if argv is None else argv)
        args = parse_arguments(flags or ["--config", "quickstart"], prog, __doc__)
        if not args.data.train:
            raise UserError(
                "--data.train is missing: name a file, a folder or a hub data set. "
                "For a first try with no data, use --config quickstart"
            )
        deepspeed = settle(args, rank_count())
        if exit_code := run(args, deepspeed, StopWatch(args.train.time_limit_minutes), verbs):
            sys.exit(exit_code)


def run(args: RunArguments, deepspeed: DeepSpeedFile | None, stops: StopWatch, verbs: str) -> int:
    # torch is imported only now, so that --help and a mistyped option are answered at once.
    from commands.report import report_on_run
    from trainer import summary
    from trainer.preparing import prepare_job
    from trainer.ranks import join_ranks
    from trainer.run_folder import RunFolder
    from trainer.sft import SFTrainer

    trainer_class = SFTrainer
    if deepspeed:
        from trainer.deepspeed_trainer import DeepSpeedTrainer

        trainer_class = DeepSpeedTrainer

    with join_ranks(bool(deepspeed), args.parallel) as ranks, RunFolder.open(args, ranks) as folder:
        stop = None
        while job := prepare_job(args, deepspeed, folder, ranks, stops):
            summary.open_run(job)
            trainer = trainer_class(job)
            stop = trainer.train()
            if stop or trainer.finished or trainer.state.step == args.train.stop_at_step:
                if trainer.finished:
                    folder.finish(job.run)
                summary.close_run(job, trainer.state, trainer.finished, stop, verbs)
                break
            # It paused to release frozen weights, which takes a new optimizer: resume.
            trainer.close()
            del job, trainer
            gc.collect()
            folder.take_up_latest()
        if ranks.is_first:
            folder.lock.check()
            report_on_run(folder.path)
        ranks.gather(None)  # A launcher ends every rank as soon as one exits with an error code.
    return stop.exit_code if stop else 0


if __name__ == "__main__":
    restart_with_tuned_heap()
    as_process(main)
