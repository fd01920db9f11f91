"""train.log, and the warnings in it."""

import logging
from contextlib import suppress
from logging.handlers import MemoryHandler
from pathlib import Path

LOG_FILE, MOST_WARNINGS = "train.log", 30
RECORDED = {"is_recorded": True}  # The `extra` of a warning that the run keeps in another way.


class RunLog(MemoryHandler):
    """It holds the lines back until the folder is known to be this run's."""

    def __init__(self, folder: Path) -> None:
        super().__init__(capacity=0, flushOnClose=False)
        self.path = folder / LOG_FILE
        self.warnings: list[str] = []  # The distinct ones, over all of a run's commands.

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and not hasattr(record, "is_recorded"):
            self._keep([*self.warnings, record.getMessage()])
        super().emit(record)

    def open(self, earlier_warnings: list[str]) -> None:
        self._keep(earlier_warnings + self.warnings)
        if not self.target:
            logging.raiseExceptions = False  # A full disk is reported by the write that matters.
            file = logging.FileHandler(self.path, encoding="utf-8")
            file.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            self.setTarget(file)
            self.flush()

    def append(self, text: str) -> None:
        """From any rank."""
        if self.path.exists():
            with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.write(text)

    def close(self) -> None:
        with suppress(OSError):
            if self.target:
                self.target.close()
        super().close()

    def _keep(self, warnings: list[str]) -> None:
        self.warnings = list(dict.fromkeys(warnings))[-MOST_WARNINGS:]
