"""Every option: its default, its meaning, its limits, and whether a resume may change it.

Arguments are frozen. A default of None that is described as computed stays None here; its value
belongs to the run's plan or to its data.
"""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from operator import attrgetter
from typing import Any, Literal

from config.arguments.inputs import DataArguments, ModelArguments
from config.arguments.metadata import free, option
from config.arguments.methods import (
    DistillArguments,
    DpoArguments,
    FreezeArguments,
    GrpoArguments,
    KtoArguments,
    LoraArguments,
    ParallelArguments,
)
from config.arguments.training import OptimArguments, TrainArguments


@dataclass(frozen=True)
class RunArguments:
    """The run"""

    output_dir: str | None = free(
        None, "The run folder. Default: checkpoints/NAME, after the training data."
    )
    seed: int = option(
        0, "Decides new weights, the order of examples, and sampled text.", least=0, below=2**32
    )
    task: Literal["lm", "reward", "dpo", "kto", "distill", "grpo"] = option(
        "lm",
        "Next-token prediction; a reward model or DPO, on pairs; KTO, on labelled replies; "
        "distillation from a teacher; GRPO, on prompts.",
    )
    resume_from: str | None = free(
        None,
        "Another run's checkpoint, to branch from in a new folder. The schedule, the length, "
        "the rate, the batch size, the data and its weights may change.",
    )
    deepspeed_config: str | None = free(
        None,
        "A DeepSpeed JSON file, or a bundled one: zero0, zero1, zero2, zero3, zero2_offload, "
        "zero3_offload. Default under a launcher: auto, the cheapest ZeRO stage that fits.",
    )
    deepspeed: bool = free(False, "Train with DeepSpeed even with no launcher and no file.")
    model: ModelArguments = ModelArguments()
    data: DataArguments = DataArguments()
    train: TrainArguments = TrainArguments()
    optim: OptimArguments = OptimArguments()
    lora: LoraArguments = LoraArguments()
    freeze: FreezeArguments = FreezeArguments()
    dpo: DpoArguments = DpoArguments()
    kto: KtoArguments = KtoArguments()
    distill: DistillArguments = DistillArguments()
    grpo: GrpoArguments = GrpoArguments()
    parallel: ParallelArguments = ParallelArguments()
    # The keys that the user set, so that a default can give way and a choice cannot.
    given: frozenset[str] = field(default=frozenset(), compare=False)

    def settings(self) -> dict[str, Any]:
        """Every option's value by its dotted key, in the types that JSON has."""
        values = {key: attrgetter(key)(self) for key in OPTIONS}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}

    def with_settings(self, settings: dict[str, Any]) -> "RunArguments":
        groups: dict[str, dict[str, Any]] = {"": {}}
        for key, value in settings.items():
            group, _, name = key.rpartition(".")
            is_pair = isinstance(OPTIONS[key].default, tuple)
            groups.setdefault(group, {})[name] = tuple(value) if is_pair else value
        own = groups.pop("") | {g: replace(getattr(self, g), **v) for g, v in groups.items()}
        return replace(self, **own)


def options(group: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Each option below a dataclass: its dotted key, the dataclass that holds it, and its field."""
    for spec in fields(group):
        if is_dataclass(spec.type):
            yield from options(spec.type, f"{spec.name}.")
        elif "help" in spec.metadata:
            yield prefix + spec.name, group, spec


OPTIONS = {key: spec for key, _, spec in options(RunArguments)}
FIXED = [key for key, spec in OPTIONS.items() if spec.metadata["resume"] == "same"]
BRANCHED = [key for key, spec in OPTIONS.items() if spec.metadata["resume"] == "at a branch"]
FREE = [key for key, spec in OPTIONS.items() if spec.metadata["resume"] == "any"]
