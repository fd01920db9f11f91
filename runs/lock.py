"""One job's hold on a run folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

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
        # The kernel frees it when its holder dies, however that happens. A soft lock would stay.
        lock = FileLock(self._file, timeout=0, fallback_to_soft=False)
        try:
            lock.acquire()
        except Timeout as error:
            raise UserError(
                f"another job is running in --output_dir {self.folder}; "
                "wait for it, or name another folder"
            ) from error
        except OSError as error:
            self._file.touch()
            log.warning("%s cannot be locked (%s): run one job in it at a time", self.folder, error)
        self._held, refused = self._file.stat(), False
        try:
            yield
        except UserError:
            refused = True
            raise
        finally:
            if is_new and self._is_in_place() and (refused or not is_run_folder(self.folder)):
                self._file.unlink()
            lock.release()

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
