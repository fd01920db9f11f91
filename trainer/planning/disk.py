"""How much disk a run's checkpoints will take."""

import shutil

from config.arguments import TrainArguments
from config.errors import UserError
from model.build import ModelSpec
from model.weights import DTYPES
from runs.store import CheckpointStore
from trainer.planning.plan import Plan


def check_disk(train: TrainArguments, model: ModelSpec, plan: Plan, store: CheckpointStore) -> None:
    if train.save == "none":
        return
    each = DTYPES[train.save_dtype].itemsize * sum(model.shapes[n].numel() for n in model.saved)
    trained = plan.estimate.trained
    if train.save == "all":  # Weights and two moments; ZeRO adds the live weights to the masters.
        each += (16 if plan.setup.stage else 12) * trained

    left = plan.rates.steps - (store.latest.state.step if store.latest else 0)
    intervals = plan.eval_every, train.save_every, train.save_every_epochs * plan.steps_per_epoch
    saves = 1 + sum((left - 1) // interval for interval in intervals if interval)
    # The newest, the best, and the one being written before any is pruned.
    more = max(min(train.keep_last + 2 - len(store.checkpoints), saves), 1)
    offloaded = 8 * trained * plan.setup.on_disk
    free = store.ranks.on_first(
        f"measuring {store.folder}", lambda: shutil.disk_usage(store.folder).free
    )
    if free < each * more + offloaded:
        besides = f", and {offloaded / 1e6:,.0f} MB for --optim.offload" * bool(offloaded)
        raise UserError(
            f"the disk of {store.folder} has {free / 1e6:,.0f} MB free, but the run needs room for "
            f"{more} more checkpoints of {each / 1e6:,.0f} MB{besides}. Free some, or use another "
            "--output_dir, a lower --train.keep_last or --train.save model"
        )
