"""Everything that a trainer is given."""

from dataclasses import dataclass

import torch

from config.arguments import RunArguments
from config.deepspeed_file import DeepSpeedFile
from data.splits import Splits
from model.llama import Llama
from model.weights import Weights
from optim.schedules import Schedule
from trainer.memory import Setup
from trainer.ranks import Ranks
from trainer.run_folder import RunFolder
from trainer.samples import Samples
from trainer.state import RunRecord
from trainer.stops import StopWatch
from trainer.writers import ModelWriter


@dataclass(frozen=True)
class Job:
    args: RunArguments
    run: RunRecord
    setup: Setup
    schedule: Schedule
    model: Llama  # On the meta device; the trainer fills it from `weights`.
    weights: Weights
    released: set[str]  # Parameters that were frozen in earlier steps.
    saved: list[str]  # Parameters that the model file holds.
    writer: ModelWriter
    data: Splits
    chats: bool
    eval_bytes: int  # Of the eval data's scored text; 0 for pairs.
    samples: Samples | None
    folder: RunFolder
    ranks: Ranks
    stops: StopWatch
    deepspeed: DeepSpeedFile | None
    weights_may_vanish: bool  # As a checkpoint does when it is pruned.

    def keep_weights(self, shapes: dict[str, torch.Size]) -> Weights:
        """Weights for the first rank to save later. Views keep a file alive, and take no memory."""
        if not (self.weights_may_vanish and self.ranks.is_first):
            return self.weights
        kept = {name: self.weights(name, shape) for name, shape in shapes.items()}
        return lambda name, _: kept[name]
