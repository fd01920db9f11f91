"""What is trained on which records, with which loss: one file for each --task."""

from config.arguments import RunArguments
from config.errors import UserError
from model.formats.source import ModelSource
from tasks.base import Task
from tasks.distill import Distillation
from tasks.dpo import Dpo
from tasks.grpo import Grpo
from tasks.kto import Kto
from tasks.lm import LanguageModelling
from tasks.reward import Reward

TASKS: dict[str, type[Task]] = {
    "lm": LanguageModelling,
    "reward": Reward,
    "dpo": Dpo,
    "kto": Kto,
    "distill": Distillation,
    "grpo": Grpo,
}


def task_to_measure(args: RunArguments, source: ModelSource) -> Task:
    """For a model outside its run: the task of its head."""
    if TASKS[args.task].has_reference:
        raise UserError(f"--task {args.task} is evaluated in its run only, which has the reference")
    if args.task == "grpo":
        return Grpo(args)
    if TASKS[args.task].head == "reward":
        source.require_head(reward=True)
    return (Reward if source.config.reward else LanguageModelling)(args)
