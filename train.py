"""Pretrain a new LLaMA, or fine-tune one. With no arguments, run the quick-start recipe."""

import sys
from collections.abc import Sequence

from config.errors import reported
from config.launchers import adopt_launcher
from config.logs import start_logging
from config.parsing import parse_training
from config.process import run_program, tune_allocator
from trainer.signals import SignalHandler


def main(
    argv: Sequence[str] | None = None, prog: str = "python train.py", cli: str = "python cli.py"
) -> None:
    """Messages name this program as `prog`, and the one with the other commands as `cli`."""
    with reported():
        adopt_launcher()  # srun's or mpirun's.
        start_logging()
        given = parse_training(argv, prog, __doc__)
        signals = SignalHandler(given.train.time_limit_minutes)

        # torch is imported only now, so that --help and a mistyped option are answered at once.
        from model.build import build_model
        from optim.schedules import build_schedule
        from parallel.ranks import join_ranks
        from runs.folder import RunFolder
        from runs.resume import history_of, open_start, with_run_defaults
        from runs.sinks.local import LossHistory, MetricsFile, TensorBoard, Terminal
        from runs.sinks.trackers import Trackers
        from tasks import TASKS
        from trainer.claim import claim_run
        from trainer.data import load_data
        from trainer.evaluation import Evaluator
        from trainer.guards.spikes import Spike, roll_back
        from trainer.guards.stalls import Watchdog
        from trainer.planning.hardware import Machine
        from trainer.planning.plan import make_plan
        from trainer.sft import SFTrainer
        from trainer.summary import close_run

        with (
            Trackers(given) as trackers,
            join_ranks(given) as ranks,
            RunFolder.open(given, ranks) as run,
            Watchdog(given.train.hang_minutes, run) as watchdog,
        ):
            data = None
            while True:  # After a rollback the run resumes, just as a repeated command would.
                args = with_run_defaults(given, run)  # A run in the folder is continued.
                checkpoints = run.checkpoints
                with ranks.reading("the model and the data"):
                    task = TASKS[args.task](args)  # The records to read and the loss: lm, dpo, ...
                    source = open_start(args.model, checkpoints.start)  # None for a new model.
                    vocabulary, data = load_data(args, task.records, source, run, data)
                    model = build_model(args, source, vocabulary, data.seq_len, task.head)
                    task.open(model, data)  # What else it needs, such as a teacher.
                    evaluator = Evaluator(args, task, model, data)  # The best eval loss is kept.
                order = task.order(data, ranks, checkpoints.start)  # Each step's examples.
                machine, history = Machine.of(ranks), history_of(run, order)
                plan = make_plan(args, model, task.sizes(data), machine, history)
                schedule = build_schedule(args.optim, plan.rates)  # Noam by default, for LambdaLR.
                # Up to here, nothing is changed.
                if not claim_run(run, args, model, task, order, plan):
                    return

                tune_allocator(plan.setup.device, plan.setup.stage)
                # The loss history is a pickled DataFrame.
                sinks = [MetricsFile(run.path), LossHistory(run.path), TensorBoard(run.path)]
                sinks += [Terminal(plan.rates.steps), trackers]
                trainer_class = SFTrainer  # Its checkpoints go through torch.save.
                if plan.deepspeed:  # These go through the engine's. Its import takes seconds.
                    from trainer.deepspeed import DeepSpeedTrainer

                    trainer_class = DeepSpeedTrainer
                parts = model, task, schedule, plan, evaluator, checkpoints, sinks
                trainer = trainer_class(args.train, args.optim, *parts)
                loader = task.loader(order, trainer.runner)
                stop = trainer.train(loader, run.rollbacks, signals, watchdog)
                if not isinstance(stop, Spike):
                    break
                task.unload()
                trainer.unload()
                roll_back(run, stop, args.train.rollbacks)
            close_run(run, trainer, stop, cli)
    if stop:
        sys.exit(stop.exit_code)


if __name__ == "__main__":
    run_program(main, trains=True)
