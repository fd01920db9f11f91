"""An exported model's README: the facts of its run, and no path of the machine that it ran on."""

import math
import os

import yaml

from model.formats.source import ModelSource
from model.weights import shapes_of
from runs.checkpoint import Checkpoint
from runs.sources import find_checkpoint


def model_card(title: str, source: ModelSource, tasks: dict[str, str]) -> str:
    """`tasks` has a few words on each."""
    config, checkpoint = source.config, find_checkpoint(source.name)
    task = "text-classification" if config.reward else "text-generation"
    header = {"library_name": "transformers", "pipeline_tag": task, "tags": ["llamatrain"]}
    facts = {
        "Parameters": f"{sum(map(math.prod, shapes_of(config).values())):,}",
        "Shape": f"width {config.dim}, {config.n_layers} layers, {config.vocab_size:,} tokens",
        "Context": f"{config.context:,} tokens",
    }
    if checkpoint:
        facts |= _of_the_run(checkpoint, tasks)
        if (base := checkpoint.run.settings["model.source"]) and _is_on_the_hub(base):
            header["base_model"] = base
    rows = "".join(f"| {name} | {text} |\n" for name, text in facts.items())
    return f"---\n{yaml.safe_dump(header)}---\n\n# {title}\n\n| | |\n|---|---|\n{rows}"


def _of_the_run(checkpoint: Checkpoint, tasks: dict[str, str]) -> dict[str, str]:
    settings, state = checkpoint.run.settings, checkpoint.state
    base, rank = settings["model.source"], settings["lora.rank"]
    data = [name if _is_on_the_hub(name) else "local files" for name in settings["data.train"]]
    origin = base and (base if _is_on_the_hub(base) else "a local model")
    is_branch = bool(settings.get("resume_from"))
    size = "" if is_branch else f" of {settings['train.batch_size']} examples"
    facts = {
        "Started from": origin or "random weights",
        "Method": tasks[settings["task"]] + f", with LoRA of rank {rank} merged in" * bool(rank),
        "Data": ", ".join(dict.fromkeys(data)),
        "Training": f"{state.step:,} steps{size}: "
        f"{state.tokens:,} tokens (epochs: {state.epoch:.3g})",
        "Optimizer": f"{settings['optim.name']}, {settings['optim.schedule']} schedule, "
        f"peak rate {settings['optim.lr']:g}",
    }
    if is_branch:
        facts["Branch"] = "the data and the optimizer are those of the run's last part"
    if state.eval_loss is not None and state.start_eval_loss is not None:
        facts["Eval loss"] = f"{state.eval_loss:.4f}, from {state.start_eval_loss:.4f}"
    if state.eval_score is not None and state.start_eval_score is not None:
        facts["Eval score"] = f"{state.eval_score:.4f}, from {state.start_eval_score:.4f}"
    return facts


def _is_on_the_hub(name: str) -> bool:
    """A run stores each local path as an absolute one."""
    return not os.path.isabs(name) and not any(sign in name for sign in "*?[~:")
