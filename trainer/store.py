"""A run's checkpoints. Each appears whole, by a rename, and only then may another be pruned."""

import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeVar

from config.errors import UserError
from config.files import checksum, sync
from config.logs import log
from trainer.checkpoint import STATE_FILE, Checkpoint, DamagedError, best_of
from trainer.lock import FolderLock
from trainer.ranks import Ranks
from trainer.run_file import read_run_file
from trainer.state import RunRecord, TrainState

T = TypeVar("T")
PARTIAL, DAMAGED = ".partial-", "damaged-"
OUR_NAME = re.compile(r"step-\d+(_loss-[\d.]+)?")
OUR_DRAFT = re.compile(rf"{PARTIAL}(step-\d+.*|base|[0-9a-f]{{16}})")
LINKS = ("best", "latest")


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
            if OUR_NAME.fullmatch(path.name):
                found.damaged[path] = str(error)
            continue
        if run and checkpoint.run.id != run["id"]:
            log.warning("%s is another run's checkpoint, and is left alone", path)
        else:
            found.own.append(checkpoint)
    found.own.sort(
        key=lambda checkpoint: (checkpoint.state.step, checkpoint.path.name not in LINKS)
    )
    return found


class CheckpointStore:
    """Every rank calls each method, and holds the same list. The first rank renames and deletes."""

    def __init__(self, folder: Path, ranks: Ranks, lock: FolderLock) -> None:
        self.folder, self.ranks, self.lock = folder, ranks, lock
        self.checkpoints: list[Checkpoint] = []  # By step.
        self.damaged: dict[Path, str] = {}

    @property
    def latest(self) -> Checkpoint | None:
        return self.checkpoints[-1] if self.checkpoints else None

    @property
    def best(self) -> Checkpoint | None:
        return best_of(self.checkpoints)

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
        with self.ranks.together(f"reading {checkpoint.path}"):
            checkpoint.verify(sorted(checkpoint.files)[self.ranks.rank :: self.ranks.size])

    @contextmanager
    def writing(self, state: TrainState, run: RunRecord) -> Iterator[Path]:
        """A folder for all ranks to write into. It becomes a checkpoint if the block succeeds."""
        loss = "" if state.eval_loss is None else f"_loss-{state.eval_loss:.4f}"
        path = self.folder / f"step-{state.step:06d}{loss}"
        own = self.ranks.gather(secrets.token_hex(4))[0]
        draft, doing = path.with_name(f"{PARTIAL}{path.name}-{own}"), f"saving {path}"
        try:
            self.write(doing, draft.mkdir)
            yield draft
            checkpoint = Checkpoint(path, replace(state), run, self._flush(draft, doing))
            self.write(doing, lambda: self._publish(checkpoint, draft))
        finally:
            if self.ranks.is_first:
                shutil.rmtree(draft, ignore_errors=True)
        self.checkpoints = sorted([*self.checkpoints, checkpoint], key=lambda c: c.state.step)

    def take_copy(self, checkpoint: Checkpoint) -> None:
        with self.writing(checkpoint.state, checkpoint.run) as draft:
            skip = shutil.ignore_patterns(STATE_FILE)
            self.ranks.on_first(
                f"copying {checkpoint.path}",
                lambda: shutil.copytree(checkpoint.path, draft, ignore=skip, dirs_exist_ok=True),
            )

    def prune(self, keep_last: int) -> None:
        """Spare the best, the newest and any that were renamed, and point the links."""
        ours = [c for c in self.checkpoints if OUR_NAME.fullmatch(c.path.name)]
        stale = [c for c in ours[:-keep_last] if c is not self.best]
        self.checkpoints = [c for c in self.checkpoints if c not in stale]
        self.write(f"pruning {self.folder}", lambda: self._tidy(stale))

    def check_room(self, each: int, more: int, offloaded: int) -> None:
        def check() -> None:
            if (free := shutil.disk_usage(self.folder).free) < each * more + offloaded:
                besides = f", and {offloaded / 1e6:,.0f} MB for --optim.offload" * bool(offloaded)
                raise UserError(
                    f"the disk of {self.folder} has {free / 1e6:,.0f} MB free, but the run needs "
                    f"room for {more} more checkpoints of {each / 1e6:,.0f} MB{besides}. "
                    "Free some, or use another --output_dir, a lower --train.keep_last or "
                    "--train.save model"
                )

        self.ranks.on_first(f"measuring {self.folder}", check)

    def _clear_up(self) -> dict[Path, Path]:
        for draft in [path for path in self.folder.iterdir() if OUR_DRAFT.fullmatch(path.name)]:
            shutil.rmtree(draft)
        for path, fault in self.damaged.items():
            aside = _rename_uniquely(path, DAMAGED + path.name)
            log.warning("%s. It is set aside as %s", fault, aside.name)
        # As `scp -r` leaves them. They would go stale.
        copies = [c.path for c in self.checkpoints if c.path.name in LINKS]
        return {path: _rename_uniquely(path, f"copy-of-{path.name}") for path in copies}

    def _flush(self, draft: Path, doing: str) -> dict[str, dict[str, int | str]]:
        """Flush and checksum the files, each rank its share."""
        paths = self.ranks.on_first(doing, lambda: sorted(draft.rglob("*")))
        mine: dict[str, dict[str, int | str]] = {}
        with self.ranks.together(doing):
            for path in paths[self.ranks.rank :: self.ranks.size]:
                sync(path)
                if path.is_file():
                    facts: dict[str, int | str] = {
                        "bytes": path.stat().st_size,
                        "checksum": checksum(path),
                    }
                    mine[str(path.relative_to(draft))] = facts
        return {name: facts for share in self.ranks.gather(mine) for name, facts in share.items()}

    def _publish(self, checkpoint: Checkpoint, draft: Path) -> None:
        checkpoint.write_state(draft)
        sync(draft / STATE_FILE)
        sync(draft)
        draft.rename(checkpoint.path)
        sync(self.folder)

    def _tidy(self, stale: list[Checkpoint]) -> None:
        for name, target in zip(LINKS, (self.best, self.latest), strict=True):
            link, draft = self.folder / name, self.folder / f".{name}.link"
            if link.exists() and not link.is_symlink():  # The user's own.
                continue
            # The links are for people. Some file systems have none.
            with suppress(OSError):
                draft.unlink(missing_ok=True)
                if target:
                    draft.symlink_to(target.path.name)
                    os.replace(draft, link)
                else:
                    link.unlink(missing_ok=True)
        for checkpoint in stale:
            # Renamed first, so that a kill leaves no half-deleted checkpoint in view.
            with suppress(FileNotFoundError):
                doomed = checkpoint.path.rename(self.folder / f"{PARTIAL}{checkpoint.path.name}")
                shutil.rmtree(doomed)


def _rename_uniquely(path: Path, name: str) -> Path:
    names = (f"{name}.{number}" if number else name for number in count())
    return path.rename(next(p for p in map(path.with_name, names) if not p.exists()))
