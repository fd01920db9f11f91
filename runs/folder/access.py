"""Whether a folder may hold a run: none of the user's files are in it, and all ranks see it."""

import secrets
import time
from contextlib import ExitStack
from pathlib import Path

from config.errors import UserError
from config.files import DRAFT, made
from runs.lock import FolderLock
from runs.run_file import read_run_file
from runs.store import CheckpointStore, find_checkpoints

JOB_LOGS = (".log", ".out", ".err")  # A shell or a scheduler may have put these there first.
SHARING_SECONDS = 10  # A network file system may be slow to show a new folder.


def enter(folder: Path, lock: FolderLock, stack: ExitStack) -> None:
    """Make the folder if need be, and hold its lock until the `stack` is closed."""
    try:
        stack.enter_context(made(folder))
        if not read_run_file(folder):
            _refuse_users_files(folder)
        stack.enter_context(lock.holding())
    except OSError as error:
        raise UserError(f"--output_dir {folder} cannot be used: {error.strerror}") from error


def check_shared(store: CheckpointStore) -> None:
    """Each rank saves its own shard, and must find the others' after any change of layout."""
    ranks, doing = store.ranks, f"writing in {store.folder}"
    if ranks.size == 1:
        return
    probe = store.folder / ranks.broadcast(f"{DRAFT}{secrets.token_hex(8)}-probe")
    store.write(doing, probe.mkdir)
    deadline = time.monotonic() + SHARING_SECONDS
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = ranks.gather(probe.exists())
    store.write(doing, probe.rmdir)
    if not all(seen):
        raise UserError(
            f"rank {seen.index(False)} does not see the --output_dir of rank 0; "
            "name a folder on a file system that all nodes share"
        )


def _refuse_users_files(folder: Path) -> None:
    names = [path.name for path in folder.iterdir() if path.suffix not in JOB_LOGS]
    if others := sorted(name for name in names if not name.startswith((".", "lost+found"))):
        found = find_checkpoints(folder).own
        onward = f". To go on from there, add --resume_from {found[-1].path}" if found else ""
        raise UserError(
            f"--output_dir {folder} is not a run folder, but holds {others[0]}; "
            f"name an empty or a new folder{onward}"
        )
