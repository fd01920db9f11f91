"""One job's hold on a run folder."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from config.errors import RunError, UserError
from config.files import is_run_folder
from config.logs import log

LOCK_FILE = ".lock"


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / LOCK_FILE
        self._held: os.stat_result | None = None

    @contextmanager
    def holding(self) -> Iterator[None]:
        """A lock file that this made is removed again, unless a run has come of it."""
        is_new = not self._file.exists()
        with self._file.open("a") as file:
            try:
                # The kernel frees this lock when its holder dies, however that happens.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    raise UserError(
                        f"another job is running in --output_dir {self.folder}; "
                        "wait for it, or name another folder"
                    ) from error
                log.warning("%s cannot be locked (%s): run one job in it", self.folder, error)
            self._held = os.fstat(file.fileno())
            try:
                yield
            except UserError:
                if is_new and self._is_in_place():
                    self._file.unlink()
                raise
            finally:
                if is_new and self._is_in_place() and not is_run_folder(self.folder):
                    self._file.unlink()

    def check(self) -> None:
        """Under the old name of a folder that was moved, there may be another run by now."""
        if not self._is_in_place():
            raise RunError(
                f"{self.folder} was moved or deleted while the run was under way, so nothing more "
                "is written. Repeat the command with the folder's new name as --output_dir"
            )

    def _is_in_place(self) -> bool:
        with suppress(OSError):
            return bool(self._held and os.path.samestat(self._held, self._file.stat()))
        return False
