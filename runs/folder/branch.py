"""Starting a run from another run's checkpoint, with --resume_from."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from config.arguments import BRANCHED, RunArguments
from config.errors import UserError
from config.files import STATE_FILE
from config.logs import log
from runs.checkpoint import Checkpoint, best_of
from runs.state import RunRecord, TrainState
from runs.store import CheckpointStore, find_checkpoints


def branch_start(name: str, store: CheckpointStore, earlier: RunRecord | None) -> Checkpoint:
    """The named checkpoint or, once the branch has some, its own. `earlier` is in the folder."""
    path = Path(name).resolve()
    if path.parent == store.folder.resolve():
        raise UserError(
            "--resume_from needs a new --output_dir, so that the later checkpoints survive"
        )
    if earlier and earlier.settings["resume_from"] != name:
        raise UserError(f"--resume_from needs a new --output_dir; {store.folder} holds a run")
    if store.start:
        return store.start
    if not (path / STATE_FILE).is_file():
        raise UserError(f"--resume_from {name} is no checkpoint folder")
    store.verify(start := Checkpoint.open(path))
    return start


def take_over(store: CheckpointStore, start: Checkpoint, place: dict[str, Any]) -> None:
    """A branch gets its own copy of its start, and of the best checkpoint before that."""
    run, state = store.run, _first_state(start, store.run, place)
    store.start = replace(start, state=state)
    # Under our settings, so that the command can be repeated before the first save.
    settings = run.settings | {"train.save": "all"}
    ours = replace(run, layout=start.run.layout, system=start.run.system, settings=settings)
    before = find_checkpoints(start.path.parent).own
    best = best_of([c for c in before if c.state.step <= start.state.step])
    store.take_copy(replace(start, state=state, run=ours))
    if best and best.run.id == run.id and best.state.step < start.state.step:
        with suppress(UserError):  # Damaged.
            store.verify(best)
            store.take_copy(best)


def _first_state(start: Checkpoint, run: RunRecord, place: dict[str, Any]) -> TrainState:
    state = replace(start.state, loader=start.state.loader | place)
    if state.jumped_at:
        log.warning(
            "the loss was up since step %d; an earlier start may be sounder", state.jumped_at
        )
    if run.data_fingerprint != start.run.data_fingerprint:
        state.has_new_data = True
    had_stopped = 0 < run.settings["train.early_stopping"] <= state.stale_evals
    if state.has_new_data or not _is_same_course(run, start.run):
        state.stale_evals = 0
        state.change_course()
    state.stale_evals, state.floor_step = 0 if had_stopped else state.stale_evals, state.step
    if run.id != start.run.id:  # Its losses so far were measured on other examples.
        state.eval_loss = state.start_eval_loss = None
        state.eval_score = state.start_eval_score = None
        state.has_new_data = True
    return state


def _is_same_course(run: RunRecord, other: RunRecord) -> bool:
    theirs = RunArguments().settings() | other.settings
    return run.steps == other.steps and all(run.settings[key] == theirs[key] for key in BRANCHED)
