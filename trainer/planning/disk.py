"""The room that a run needs on the disk."""

import shutil
from typing import NamedTuple

from config.arguments import TrainArguments
from config.errors import UserError
from model.weights import DTYPES
from runs.state import LEAD
from runs.store import CheckpointStore
from trainer.planning.plan import Plan


class DiskNeed(NamedTuple):
    checkpoints: int  # At once.
    each: int  # In bytes.
    offloaded: int

    @property
    def total(self) -> int:
        return self.checkpoints * self.each + self.offloaded


def disk_need(train: TrainArguments, plan: Plan, step: int = 0, present: int = 0) -> DiskNeed:
    """From a `step` on, beside the checkpoints that are `present` and may be pruned."""
    spec, trained, steps = plan.estimate.model, plan.estimate.trained, plan.rates.steps
    offloaded = plan.estimate.moments * plan.setup.on_disk
    if train.save == "none":
        return DiskNeed(0, 0, offloaded)
    each = DTYPES[train.save_dtype].itemsize * sum(spec.shapes[n].numel() for n in spec.saved)
    if train.save == "all":  # Weights and two moments.
        each += 12 * trained
    intervals = plan.eval_every, train.save_every, train.save_every_epochs * plan.steps_per_epoch
    saves = 1 + sum((steps - step - 1) // interval for interval in intervals if interval)
    # The newest, the best, and the one being written before any is pruned.
    unsettled = sum((LEAD + 1) // interval for interval in intervals if interval)
    more = max(min(max(train.keep_last, unsettled) + 2 - present, saves), 1)
    if every := train.keep_every:
        more += (steps - 1) // every - step // every
    return DiskNeed(more, each, offloaded)


def check_disk(train: TrainArguments, plan: Plan, store: CheckpointStore) -> None:
    step = store.start.state.step if store.start else 0
    need = disk_need(train, plan, step, sum(not c.is_kept for c in store.checkpoints))
    if (free := store.ranks.broadcast(shutil.disk_usage(store.folder).free)) < need.total:
        besides = f", and {need.offloaded / 1e6:,.0f} MB for --optim.offload" * bool(need.offloaded)
        sparser = ", or a larger --train.keep_every" * bool(train.keep_every)
        raise UserError(
            f"the disk of {store.folder} has {free / 1e6:,.0f} MB free, but the run needs room for "
            f"{need.checkpoints} more checkpoints of {need.each / 1e6:,.0f} MB{besides}. Free "
            "some, or use another --output_dir, a lower --train.keep_last or --train.save model"
            + sparser
        )
