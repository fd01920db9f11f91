"""DPO: a reward model's loss, where a reply's reward is how much likelier it has become."""

import numpy as np
from torch import Tensor, nn

from config.arguments import RunArguments
from data.batch import Batch
from data.records.schemas import PAIRS
from data.tokens.lengths import Example
from parallel.runner import ModelRunner
from tasks.reference import WithReference
from tasks.reward import chosen_leads, preference_sums


class Dpo(WithReference):
    about = "DPO on pairs"
    records, unit = PAIRS, "pairs"

    def __init__(self, args: RunArguments) -> None:
        super().__init__(args)
        self.beta = args.dpo.beta

    def extras(self, examples: list[Example], runner: ModelRunner) -> dict[str, np.ndarray]:
        chosen, rejected = self.reference(examples).T
        return {"reference_lead": chosen - rejected}

    def sums(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        leads = chosen_leads(model(batch, self.output), batch)
        return preference_sums(self.beta * (leads - batch.extras["reference_lead"]))
