"""run.json, which makes a folder a run's, and config.yaml, which repeats the run."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from config.files import RUN_FILE, is_run_folder, replace_file
from runs.checkpoint import refuse_newer
from runs.metrics import last_logged_step
from runs.migrations import upgraded
from runs.state import FORMAT_VERSION, RunRecord


def read_run_file(folder: Path) -> dict[str, Any] | None:
    """The run's record, with what the report shows and whether it has `finished`."""
    if not is_run_folder(folder):
        return None
    try:
        raw = json.loads((folder / RUN_FILE).read_bytes())
        refuse_newer(folder, raw["format_version"])
        raw = upgraded(raw, last_logged_step(folder))
        RunRecord.from_json(raw)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return raw


def write_run_file(folder: Path, run: RunRecord, notes: dict[str, Any]) -> None:
    raw = {"format_version": FORMAT_VERSION, **asdict(run), **notes}
    replace_file(folder / RUN_FILE, json.dumps(raw, indent=2).encode())


def write_config_file(folder: Path, run: RunRecord) -> None:
    tree: dict[str, Any] = {}
    # A pause belongs to one command, not to the run.
    for key, value in (run.settings | {"train.stop_at_step": None}).items():
        group, _, name = key.rpartition(".")
        (tree.setdefault(group, {}) if group else tree)[name] = value
    if run.settings["optim.decay_steps"] and "optim.decay_steps" not in run.given:
        follow = {"optim.schedule", "optim.decay_steps"} - set(run.given)
        tree["computed"] = {key: run.settings[key] for key in sorted(follow)}
    replace_file(folder / "config.yaml", yaml.safe_dump(tree, sort_keys=False).encode())
