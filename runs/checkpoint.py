"""One checkpoint folder: its state.json, and whether its files are still what was written."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors.numpy import load_file

from config.errors import UserError
from config.files import STATE_FILE
from data.checksums import Digest, digests
from runs.migrations import upgraded
from runs.state import FORMAT_VERSION, RunRecord, TrainState

TASK_FILE = "reference.safetensors"
EDITABLE = (".json", ".jinja")


class DamagedError(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: TrainState
    run: RunRecord
    files: dict[str, Digest]  # By relative path, in the order of the ranks that wrote them.

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            raw = json.loads((path / STATE_FILE).read_bytes())
            version, sealed = int(raw["format_version"]), raw.pop("checksum", None)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DamagedError(f"{path} is damaged: {STATE_FILE} cannot be read") from error
        refuse_newer(path, version)
        if sealed != _seal(raw):
            raise DamagedError(f"{path} is damaged: {STATE_FILE} has changed")
        raw = upgraded(raw)
        return cls(path, TrainState.from_json(raw), RunRecord.from_json(raw), raw["files"])

    @property
    def resumable(self) -> bool:
        return self.run.settings["train.save"] == "all"

    @property
    def is_kept(self) -> bool:
        """By the option as it stood at the save, so that leaving it out later deletes nothing."""
        every = self.run.settings.get("train.keep_every", 0)
        return bool(every) and self.state.step % every == 0

    @property
    def shortfall(self) -> float | None:
        return self.state.shortfall(self.run.best_by)

    def write_state(self, folder: Path) -> None:
        raw = {"format_version": FORMAT_VERSION, **asdict(self.state), **asdict(self.run)}
        raw["files"] = self.files
        (folder / STATE_FILE).write_text(json.dumps(raw | {"checksum": _seal(raw)}, indent=2))

    def verify(self, names: list[str]) -> None:
        """People edit a model's settings, and that says nothing against its weights."""
        for name, fault in self._faults(names).items():
            if name != "generation_config.json" and not _is_editable(self.path / name):
                raise DamagedError(f"{self.path} is damaged: {name} {fault}")

    def verify_weights(self) -> None:
        self.verify([name for name in self.files if name.endswith(".safetensors")])

    def task_state(self) -> dict[str, np.ndarray]:
        return load_file(self.path / TASK_FILE) if TASK_FILE in self.files else {}

    def holds_only_its_own(self) -> bool:
        own = {STATE_FILE, *(Path(name).parts[0] for name in self.files)}
        return self.path.is_dir() and {p.name for p in self.path.glob("[!.]*")} <= own

    def edited(self) -> list[str]:
        return list(self._faults([name for name in self.files if name.endswith(EDITABLE)]))

    def _faults(self, names: list[str]) -> dict[str, str]:
        faults = {name: "is missing" for name in names if not (self.path / name).is_file()}
        there = [name for name in names if name not in faults]
        blocks = {self.path / name: self.files[name]["block"] for name in there}
        for name, found in zip(there, digests(list(blocks), blocks), strict=True):
            if found["bytes"] != (expected := self.files[name]["bytes"]):
                faults[name] = f"has {found['bytes']:,} bytes, not {expected:,}"
            elif found != self.files[name]:
                faults[name] = "fails its checksum"
        return faults


def refuse_newer(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, but this llamatrain reads up to "
            f"{FORMAT_VERSION}; upgrade it"
        )


def best_of(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    """The one with the lowest eval loss, or the highest score; the newest, if none has one."""
    if scored := [c for c in checkpoints if c.shortfall is not None]:
        return min(scored, key=lambda c: (c.shortfall, c.state.step, "step-" not in c.path.name))
    return max(checkpoints, key=lambda c: c.state.step, default=None)


def _is_editable(file: Path) -> bool:
    """A file of settings that can still be read."""
    try:
        text = file.read_text(encoding="utf-8-sig") if file.suffix in EDITABLE else ""
        return bool(json.loads(text) if file.suffix == ".json" else text) and "\0" not in text
    except (OSError, ValueError):
        return False


def _seal(raw: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(raw, sort_keys=True).encode())
