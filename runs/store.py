"""A run's checkpoints. Each appears whole, by a rename, and only then may another be pruned."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import safetensors.numpy

from config.files import DRAFT, STATE_FILE, drafted, remove, sync
from config.logs import log
from data.checksums import Digest, OutputFolder, digests
from data.loader import balanced_shards
from model.weights import DTYPES
from model.writers import ModelWriter
from parallel.ranks import Ranks
from runs.checkpoint import TASK_FILE, Checkpoint, DamagedError, best_of
from runs.lock import FolderLock
from runs.metrics import METRICS_FILE
from runs.optimizer_state import ENGINE_TAG, PLAIN_FILE, torch_save
from runs.run_file import read_run_file
from runs.snapshot import Snapshot
from runs.state import RunRecord, TrainState

T = TypeVar("T")
DAMAGED, LINKS = "damaged-", ("best", "latest")
OUR_NAME = re.compile(r"step-\d+(_loss-[\d.]+|_score--?[\d.]+)?")
OUR_DRAFT = re.compile(
    rf"{DRAFT}(\w+-)?(step-\d+.*|base|best|latest|probe|run.json|config.yaml|metrics.jsonl|losses.pkl)"
)


class Found(NamedTuple):
    own: list[Checkpoint]  # By step.
    damaged: dict[Path, str]


def find_checkpoints(folder: Path) -> Found:
    """One that was renamed by hand is still the run's; one that came from another run is not."""
    run, found = read_run_file(folder), Found([], {})
    for path in sorted(folder.iterdir()):
        if path.is_symlink() or not path.is_dir() or path.name.startswith((".", DAMAGED)):
            continue
        try:
            checkpoint = Checkpoint.open(path)
        except DamagedError as error:
            had_state = any((path / name).exists() for name in (STATE_FILE, PLAIN_FILE, ENGINE_TAG))
            if had_state and OUR_NAME.fullmatch(path.name):
                found.damaged[path] = str(error)
            continue
        if run and checkpoint.run.id != run["id"]:
            log.warning("%s is another run's checkpoint, and is left alone", path)
        else:
            found.own.append(checkpoint)
    found.own.sort(key=lambda c: (c.state.step, c.path.name not in LINKS))
    return found


class CheckpointStore:
    """Every rank calls each method, and holds the same list. The first rank renames and deletes."""

    def __init__(self, folder: Path, ranks: Ranks, lock: FolderLock) -> None:
        self.folder, self.ranks, self.lock = folder, ranks, lock
        self.checkpoints: list[Checkpoint] = []  # By step.
        self.damaged: dict[Path, str] = {}
        self.start: Checkpoint | None = None  # Where training takes up; at a branch, another run's.
        self.run: RunRecord  # These two are set when the folder is claimed.
        self.writer: ModelWriter

    @property
    def latest(self) -> Checkpoint | None:
        return self.checkpoints[-1] if self.checkpoints else None

    @property
    def best(self) -> Checkpoint | None:
        return best_of(self.checkpoints)

    @property
    def last_resumable(self) -> Checkpoint | None:
        return next((c for c in reversed(self.checkpoints) if c.resumable), None)

    def best_until(self, step: int) -> Checkpoint | None:
        return best_of([c for c in self.checkpoints if c.state.step <= step])

    def read(self) -> None:
        """Find the checkpoints, passing over damaged ones until the latest and best are sound."""
        self.checkpoints, self.damaged = self.ranks.on_first(
            f"reading {self.folder}", lambda: find_checkpoints(self.folder)
        )
        sound: list[Checkpoint | None] = [None]
        while unchecked := [c for c in (self.latest, self.best) if c and c not in sound]:
            try:
                self.verify(unchecked[0])
                sound.append(unchecked[0])
            except DamagedError as error:
                self.checkpoints.remove(unchecked[0])
                self.damaged[unchecked[0].path] = str(error)

    def has_only_weights_of(self, step: int) -> bool:
        """Whether a checkpoint of that step is damaged, but in no weight."""
        for path in self.damaged:
            with suppress(DamagedError):
                (checkpoint := Checkpoint.open(path)).verify_weights()
                if checkpoint.state.step == step:
                    return True
        return False

    def write(self, doing: str, action: Callable[[], T]) -> T:
        """Change the folder, on the first rank, if it is still the one that was opened."""

        def checked() -> T:
            self.lock.check()
            return action()

        return self.ranks.on_first(doing, checked)

    def clear_up(self) -> None:
        """Remove what a kill left, and set damaged checkpoints aside."""
        renamed = self.write(f"clearing up {self.folder}", self._clear_up)
        self.checkpoints = [replace(c, path=renamed.get(c.path, c.path)) for c in self.checkpoints]
        self.damaged = {}

    def verify(self, checkpoint: Checkpoint) -> None:
        with self.ranks.reading(checkpoint.path):
            checkpoint.verify(list(checkpoint.files))

    def save(self, state: TrainState, snapshot: Snapshot) -> None:
        settings, weights = self.run.settings, iter(snapshot.weights)
        with self._writing(state, self.run) as draft:
            with self.ranks.together(f"saving {draft.path}"):
                try:
                    if self.ranks.is_first:
                        sync(self.folder / METRICS_FILE)
                        if arrays := snapshot.task_state:
                            (draft.path / TASK_FILE).write_bytes(safetensors.numpy.save(arrays))
                    self.writer.write(draft, weights, DTYPES[settings["train.save_dtype"]])
                finally:
                    for _ in weights:  # Gathering takes every rank, even if the writer has failed.
                        pass
            with self.ranks.together(f"saving {draft.path}"):
                for name, content in snapshot.optimizer_files.items():
                    torch_save(content, draft, name, snapshot.after_write)
        self.prune(settings["train.keep_last"], state.settled_step)
        log.debug("Saved %s", self.checkpoints[-1].path.name)

    def take_copy(self, checkpoint: Checkpoint) -> None:
        names = [name for name in checkpoint.files if (checkpoint.path / name).is_file()]
        sizes = np.array([checkpoint.files[name]["bytes"] for name in names])
        with (
            self._writing(checkpoint.state, checkpoint.run) as draft,
            self.ranks.together(f"copying {checkpoint.path}"),
        ):
            for index in balanced_shards(sizes, draft.ranks)[draft.rank]:
                with (
                    (checkpoint.path / names[index]).open("rb") as old,
                    draft.open(names[index]) as new,
                ):
                    shutil.copyfileobj(old, new)

    def prune(self, keep_last: int, settled: int) -> None:
        """Spare the best, the newest, the renamed and the kept ones, and point the links."""
        stale = self._stale(keep_last, settled)
        self.checkpoints = [c for c in self.checkpoints if c not in stale]
        self.write(f"pruning {self.folder}", lambda: self._tidy(stale))

    def settle(self, step: int) -> None:
        if self._stale(keep_last := self.run.settings["train.keep_last"], step):
            self.prune(keep_last, step)

    def discard(self, first: int) -> None:
        """Those from step `first` on. One that the user has renamed or added to is set aside."""
        undone = [c for c in reversed(self.checkpoints) if c.state.step >= first]
        self.checkpoints = [c for c in self.checkpoints if c not in undone]

        def remove_all() -> None:
            self._tidy([c for c in undone if OUR_NAME.fullmatch(c.path.name)])
            for path in filter(Path.exists, (c.path for c in undone)):
                aside = _rename_uniquely(path, DAMAGED + path.name)
                log.warning("%s is undone, and is set aside as %s", path, aside.name)
            sync(self.folder)

        self.write(f"rolling back {self.folder}", remove_all)

    def _stale(self, keep_last: int, settled: int) -> list[Checkpoint]:
        """Those after the `settled` step may yet prove ruined, so they displace no earlier one."""
        ours = [c for c in self.checkpoints if OUR_NAME.fullmatch(c.path.name)]
        sound = [c for c in self.checkpoints if c.state.step <= settled]
        spared = [self.best, best_of(sound), *sound[-1:]]
        if self.checkpoints and settled < self.checkpoints[-1].run.steps:  # The run goes on.
            spared += [c for c in sound if c.resumable][-1:]
        return [c for c in ours[:-keep_last] if c in sound and c not in spared and not c.is_kept]

    @contextmanager
    def _writing(self, state: TrainState, run: RunRecord) -> Iterator[OutputFolder]:
        """A folder for all ranks to write into. It becomes a checkpoint if the block succeeds."""
        value = state.eval_loss if run.best_by == "loss" else state.eval_score
        measured = "" if value is None else f"_{run.best_by}-{value:.4f}"
        path = self.folder / f"step-{state.step:06d}{measured}"
        doing, drafting = f"saving {path}", ExitStack()

        def publish() -> None:
            checkpoint.write_state(draft)
            sync(draft / STATE_FILE)
            drafting.close()
            sync(self.folder)

        with drafting:
            draft = self.write(doing, lambda: drafting.enter_context(drafted(path)))
            self.write(doing, draft.mkdir)
            yield (folder := OutputFolder(draft, self.ranks.rank, self.ranks.size))
            checkpoint = Checkpoint(path, replace(state), run, self._flush(folder, doing))
            self.write(doing, publish)
        self.checkpoints = sorted([*self.checkpoints, checkpoint], key=lambda c: c.state.step)

    def _clear_up(self) -> dict[Path, Path]:
        for draft in [path for path in self.folder.iterdir() if OUR_DRAFT.fullmatch(path.name)]:
            remove(draft)
        for path, fault in self.damaged.items():
            aside = _rename_uniquely(path, DAMAGED + path.name)
            log.warning("%s. It is set aside as %s", fault, aside.name)
        # As `scp -r` leaves them. They would go stale.
        copies = [c.path for c in self.checkpoints if c.path.name in LINKS]
        return {path: _rename_uniquely(path, f"copy-of-{path.name}") for path in copies}

    def _flush(self, draft: OutputFolder, doing: str) -> dict[str, Digest]:
        """Each rank flushes what it wrote. The first also reads back what libraries wrote."""
        own = dict(draft.written)
        known = {path for paths in self.ranks.gather(list(own)) for path in paths}
        with self.ranks.together(doing):
            others = sorted({*draft.path.rglob("*")} - known) if self.ranks.is_first else []
            files = [path for path in others if path.is_file()]
            own |= zip(files, digests(files), strict=True)
            for path in {*own, *others}:
                sync(path)
        named = {str(path.relative_to(draft.path)): digest for path, digest in own.items()}
        return {
            name: digest for share in self.ranks.gather(named) for name, digest in share.items()
        }

    def _tidy(self, stale: list[Checkpoint]) -> None:
        for name, target in zip(LINKS, (self.best, self.latest), strict=True):
            if (link := self.folder / name).exists() and not link.is_symlink():  # The user's own.
                continue
            with suppress(OSError):  # The links are for people. Some file systems have none.
                if target:
                    with drafted(link) as draft:
                        draft.symlink_to(target.path.name)
                else:
                    link.unlink(missing_ok=True)
        for checkpoint in filter(Checkpoint.holds_only_its_own, stale):
            # Renamed first, so that a kill leaves no half-deleted checkpoint in view.
            remove(checkpoint.path.rename(self.folder / f"{DRAFT}{checkpoint.path.name}"))


def _rename_uniquely(path: Path, name: str) -> Path:
    names = (f"{name}.{number}" if number else name for number in count())
    return path.rename(next(p for p in map(path.with_name, names) if not p.exists()))
