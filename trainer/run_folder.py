"""The run folder: who may write in it, and where a command takes up the run."""

import errno
import fcntl
import json
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import IO, Any

import yaml

from config.arguments import RunArguments
from config.errors import LlamatrainError, UserError
from config.logs import log
from trainer.checkpoint import STATE_FILE, Checkpoint, best_of
from trainer.files import replace_file
from trainer.history import History, Metrics, read_metrics
from trainer.ranks import Ranks
from trainer.state import FORMAT_VERSION, RunRecord
from trainer.store import PARTIAL, CheckpointStore, readable_checkpoints

RUN_FILE, LOCK_FILE = "run.json", ".lock"
JOB_LOGS = (".log", ".out", ".err")  # A shell or a scheduler may have put these there first.
SHARING_SECONDS = 10  # A network file system may be slow to show a new folder.


class RunFolder:
    def __init__(self, path: Path, ranks: Ranks) -> None:
        self.path, self.ranks = path, ranks
        self.store = CheckpointStore(path, ranks)
        self.history = History(path)
        self.start: Checkpoint | None = None  # Where training takes up.
        self.earlier: RunRecord | None = None  # The run that this command must agree with.
        self.logged_step = 0
        self._lock: IO[str] | None = None
        # Holds the log back until the folder is known to be this run's.
        self._log = MemoryHandler(capacity=0, flushOnClose=False)

    @classmethod
    @contextmanager
    def open(cls, args: RunArguments, ranks: Ranks) -> Iterator["RunFolder"]:
        assert args.output_dir
        folder = cls(Path(args.output_dir), ranks)
        log.addHandler(folder._log)
        try:
            ranks.on_first(f"opening --output_dir {folder.path}", folder._enter)
            folder._check_shared()
            folder._find_start(args.resume_from)
            yield folder
        except LlamatrainError as error:
            log.error("error: %s", error)
            raise
        finally:
            folder._leave()

    def claim(self, run: RunRecord, keep_last: int, notes: dict[str, Any]) -> None:
        """Make the folder this run's, with a history that ends where training takes up.

        The `notes` are kept for the report.
        """
        self.ranks.on_first(
            f"writing in {self.path}", lambda: self._write_opening_files(run, notes)
        )
        if self.start and not self.store.latest:
            before = readable_checkpoints(self.start.path.parent)
            best = best_of([c for c in before if c.state.step <= self.start.state.step])
            self.store.take_copy(self.start)
            if best and best.state.step < self.start.state.step:
                self.store.take_copy(best)
            self.store.recover()
        self.store.prune(keep_last)

    def take_up_latest(self) -> None:
        """Go on, within one command, as a repeated command would."""
        self.start = self.store.latest
        self.earlier = self.start.run if self.start else None

    def record(self, line: Metrics) -> None:
        self.ranks.on_first(f"writing metrics in {self.path}", lambda: self.history.append(line))

    def _enter(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = [p.name for p in self.path.iterdir() if p.suffix not in JOB_LOGS]
            others = sorted(name for name in names if not name.startswith((".", "lost+found")))
            if others and not self._stored_run() and not readable_checkpoints(self.path):
                raise UserError(
                    f"--output_dir {self.path} is not a run folder, but holds {others[0]}; "
                    "name an empty or a new folder"
                )
            lock = (self.path / LOCK_FILE).open("a")
        except OSError as error:
            raise UserError(f"--output_dir {self.path} cannot be used: {error.strerror}") from error
        try:
            # The kernel frees this lock when its holder dies, however that happens.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                lock.close()
                raise UserError(
                    f"another job is running in --output_dir {self.path}; "
                    "wait for it, or name another folder"
                ) from error
            log.warning("%s cannot be locked (%s): run one job in it at a time", self.path, error)
        self._lock = lock

    def _check_shared(self) -> None:
        """Each rank saves its own shard, and must find the others' after any change of layout."""
        if self.ranks.size == 1:
            return
        probe = self.path / self.ranks.gather(f"{PARTIAL}{secrets.token_hex(8)}")[0]
        self.ranks.on_first(f"writing in {self.path}", probe.mkdir)
        deadline = time.monotonic() + SHARING_SECONDS
        while not probe.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        seen = self.ranks.gather(probe.exists())
        self.ranks.on_first(f"writing in {self.path}", probe.rmdir)
        if not all(seen):
            raise UserError(
                f"rank {seen.index(False)} does not see the --output_dir of rank 0; "
                "name a folder on a file system that all nodes share"
            )

    def _find_start(self, resume_from: str | None) -> None:
        self.store.recover()
        self.start = self.store.latest
        self.earlier, self.logged_step = self.ranks.on_first(f"reading {self.path}", self._read_run)
        if resume_from:
            chosen = Path(resume_from).resolve()
            if chosen.parent == self.path.resolve():
                raise UserError(
                    "--resume_from needs a new --output_dir, so that the later checkpoints survive"
                )
            if self.earlier and self.earlier.settings["resume_from"] != resume_from:
                raise UserError(f"--resume_from needs a new --output_dir; {self.path} holds a run")
            if not self.start:
                if not (chosen / STATE_FILE).is_file():
                    raise UserError(f"--resume_from {resume_from} is no checkpoint folder")
                self.start = Checkpoint.open(chosen)
                self.store.verify(self.start)
        if self.start:
            self.earlier = self.start.run

    def _read_run(self) -> tuple[RunRecord | None, int]:
        """A run that never logged a step leaves nothing to protect."""
        step = max((line["step"] for line in read_metrics(self.path)), default=0)
        return self._stored_run() if step else None, step

    def _stored_run(self) -> RunRecord | None:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            return RunRecord.from_json(json.loads((self.path / RUN_FILE).read_bytes()))
        return None

    def _resumes(self, run: RunRecord) -> list[dict[str, Any]]:
        if not self.start:
            return []
        earlier, step = [], self.start.state.step
        with suppress(FileNotFoundError, ValueError, KeyError):
            earlier = json.loads((self.start.path.parent / RUN_FILE).read_bytes())["resumes"]
        return [
            *(e for e in earlier if e["step"] < step),
            {"step": step, "layout": str(run.layout)},
        ]

    def _write_opening_files(self, run: RunRecord, notes: dict[str, Any]) -> None:
        raw = {
            "format_version": FORMAT_VERSION,
            **asdict(run),
            **notes,
            "resumes": self._resumes(run),
        }
        replace_file(self.path / RUN_FILE, json.dumps(raw, indent=2).encode())
        tree: dict[str, Any] = {}
        # A pause belongs to one command, not to the run.
        for key, value in (run.settings | {"train.stop_at_step": None}).items():
            group, _, name = key.rpartition(".")
            (tree.setdefault(group, {}) if group else tree)[name] = value
        replace_file(self.path / "config.yaml", yaml.safe_dump(tree, sort_keys=False).encode())

        lines = read_metrics(self.start.path.parent) if self.start else []
        step = self.start.state.step if self.start else 0
        self.history.restart_with([line for line in lines if line["step"] <= step])

        if self._log.target:
            return
        logging.raiseExceptions = False  # A full disk is reported by the write that matters.
        file = logging.FileHandler(self.path / "train.log", encoding="utf-8")
        file.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._log.setTarget(file)
        self._log.flush()

    def _leave(self) -> None:
        log.removeHandler(self._log)
        with suppress(OSError):
            if self._log.target:
                self._log.target.close()
            if self._lock and [path.name for path in self.path.iterdir()] == [LOCK_FILE]:
                (self.path / LOCK_FILE).unlink()
                self.path.rmdir()
        if self._lock:
            self._lock.close()
