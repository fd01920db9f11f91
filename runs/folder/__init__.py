"""The run folder, and where a command takes up its run. Nothing in it changes before `claim`."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from config.arguments import RunArguments
from config.errors import LlamatrainError, first_line, tell_caller
from config.logs import log, near
from model.writers import ModelWriter
from parallel.ranks import Ranks
from runs.endings import Ending, Rollback, rollbacks_in
from runs.folder.access import check_shared, enter
from runs.folder.branch import branch_start, take_over
from runs.lock import FolderLock
from runs.metrics import last_logged_step, read_metrics, replace_metrics
from runs.report.page import REPORT_FILE, write_report
from runs.run_file import read_run_file, write_config_file, write_run_file
from runs.sinks.run_log import RunLog
from runs.state import RunRecord
from runs.store import CheckpointStore

TOO_LARGE_FILE = "out-of-memory.log"
REPORT_SECONDS = 2  # For the first rank, before the launcher ends it along with one that failed.


class RunFolder:
    def __init__(self, path: Path, ranks: Ranks, resume_from: str | None) -> None:
        self.path, self.ranks, self.lock = path, ranks, FolderLock(path)
        self.checkpoints = CheckpointStore(path, ranks, self.lock)
        self.earlier: RunRecord | None = None  # The run that this command must agree with.
        self.logged_step, self.finished = 0, False
        self.rollbacks: list[Rollback] = []
        self.cautions: list[str] = []  # Warnings that each command works out anew.
        self.too_large: list[str] = []
        self.has_rolled_back = False  # In this command.
        self._resume_from, self._is_claimed = resume_from, False
        self.log = RunLog(path)

    @classmethod
    @contextmanager
    def open(cls, args: RunArguments, ranks: Ranks) -> Iterator["RunFolder"]:
        assert args.output_dir
        folder = cls(Path(args.output_dir), ranks, args.resume_from)
        with ExitStack() as stack:
            log.addHandler(stack.enter_context(closing(folder.log)))
            stack.callback(log.removeHandler, folder.log)
            try:
                opening = partial(enter, folder.path, folder.lock, stack)
                ranks.on_first(f"opening --output_dir {folder.path}", opening)
                tell_caller(output_dir=str(folder.path))
                check_shared(folder.checkpoints)
                folder._find_start()
                yield folder
                folder.write_report()
                ranks.gather(None)  # A launcher ends all ranks as soon as one exits with an error.
            except (Exception, KeyboardInterrupt) as error:
                if isinstance(error, LlamatrainError):
                    log.error("error: %s", error)
                folder._end_badly(Ending.of(error))
                raise

    @property
    def is_new_branch(self) -> bool:
        return bool(self.checkpoints.start and not self.checkpoints.latest)

    def claim(
        self, run: RunRecord, writer: ModelWriter, notes: dict[str, Any], place: dict[str, Any]
    ) -> None:
        """Make the folder this run's, with `notes` for the report, at a `place` in its data."""
        store, doing = self.checkpoints, f"writing in {self.path}"
        store.run, store.writer, self.cautions = run, writer, notes["cautions"]
        self.rollbacks = store.write(doing, lambda: self._write_opening_files(run, notes))
        self._is_claimed = True
        store.clear_up()
        if store.start and self.is_new_branch:
            take_over(store, store.start, place)
        settled = store.start.state.settled_step if store.start else 0
        store.prune(run.settings["train.keep_last"], settled)
        store.write(doing, lambda: writer.prepare(resuming=bool(store.start)))

    def note(self, **notes: Any) -> None:
        """Add to run.json."""
        self.checkpoints.write(f"writing in {self.path}", lambda: self._write_notes(notes))

    def _write_notes(self, notes: dict[str, Any]) -> None:
        if stored := read_run_file(self.path):
            has_all = self._is_claimed and self.ranks.is_first
            said = {"warnings": self.log.warnings} if has_all else {}
            write_run_file(self.path, RunRecord.from_json(stored), stored | said | notes)

    def roll_back(self, event: Rollback) -> None:
        self.note(rollbacks=[each._asdict() for each in (*self.rollbacks, event)])
        self.has_rolled_back = True
        self._find_start()

    def end_at_once(self, cause: str, details: str) -> None:
        """From any rank and any thread, with no word to the others."""
        text = f"error: {cause}\n{details}"
        with suppress(OSError):
            os.write(2, text.encode())
        self.log.append(text)
        tell_caller(error=f"{cause}\n{details}")
        with suppress(OSError):
            if self._is_claimed:
                self._write_notes({"ending": Ending("failed", cause)._asdict()})
                write_report([self.path], self.path / REPORT_FILE)

    def write_report(self) -> None:
        """The checkpoints are safe by now, so no fault here fails the run."""
        try:
            if self.ranks.is_first:
                self.lock.check()
                write_report([self.path], self.path / REPORT_FILE)
                log.info("Report: %s", near(self.path / REPORT_FILE))
        except Exception as error:
            log.warning("the report is not written: %s", first_line(error))

    def _end_badly(self, ending: Ending) -> None:
        """A command that has not claimed the folder leaves it as it is."""
        with suppress(OSError, LlamatrainError):
            if self._is_claimed and not self.ranks.is_first:
                time.sleep(REPORT_SECONDS)  # The other ranks may be beyond any collective call.
            elif self._is_claimed:
                self.lock.check()
                self._write_notes({"ending": ending._asdict()})
                self.write_report()

    def _find_start(self) -> None:
        store = self.checkpoints
        store.read()
        store.start = store.last_resumable if self.has_rolled_back else store.latest
        found = self.ranks.on_first(f"reading {self.path}", self._read_run)
        stored, self.logged_step, self.too_large = found
        if stored and self.logged_step:  # A run that never logged a step leaves nothing to protect.
            self.earlier, self.finished = RunRecord.from_json(stored), stored["finished"]
        if self._resume_from:
            store.start = branch_start(self._resume_from, store, self.earlier)
        if store.start:
            self.earlier = store.start.run

    def _read_run(self) -> tuple[dict[str, Any] | None, int, list[str]]:
        file = self.path / TOO_LARGE_FILE
        too_large = file.read_text(errors="replace").splitlines() if file.exists() else []
        return read_run_file(self.path), last_logged_step(self.path), too_large

    def _write_opening_files(self, run: RunRecord, notes: dict[str, Any]) -> list[Rollback]:
        resumes, own = [], read_run_file(self.path) or {}
        own = own if own.get("id") == run.id else {}
        self.log.open(own.get("warnings", []))
        notes = notes | {"rollbacks": own.get("rollbacks", []), "warnings": self.log.warnings}
        if start := self.checkpoints.start:
            home, step = start.path.parent, start.state.step
            stored = read_run_file(home) or {}
            resumes = [resume for resume in stored.get("resumes", []) if resume["step"] < step]
            if branch := stored.get("summary", {}).get("Branch"):
                notes = notes | {"summary": {"Branch": branch} | notes["summary"]}
            resumes += [{"step": step, "layout": str(run.layout)}] * (not self.has_rolled_back)
        write_run_file(self.path, run, notes | {"resumes": resumes, "finished": False})
        write_config_file(self.path, run)
        if start and self.is_new_branch:
            replace_metrics(self.path, read_metrics(home, step))
        return rollbacks_in(notes)
