"""A reward model: a pair's chosen side should outscore the other (Bradley and Terry's model)."""

from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from data.batch import Batch
from data.records.schemas import PAIRS
from tasks.base import Task


class Reward(Task):
    about = "a reward model on pairs"
    records, head, output, unit = PAIRS, "reward", "rewards", "pairs"

    def sums(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return preference_sums(chosen_leads(model(batch, self.output), batch))


def chosen_leads(scores: Tensor, batch: Batch) -> Tensor:
    """From [documents] to [pairs]. This drops the dummy example that an idle rank was given."""
    chosen, rejected = scores[: 2 * batch.size].view(-1, 2).T
    return chosen - rejected


def preference_sums(margins: Tensor) -> dict[str, Tensor]:
    margins = margins.float()
    wins = (margins > 0).sum().float()
    return {"loss": -logsigmoid(margins).sum(), "accuracy": wins, "margin": margins.sum()}
