"""Runs of earlier formats. No other module knows how they differ."""

import json
from typing import Any

import numpy as np
import xxhash

from data.checksums import Digest
from data.examples import Examples, Indices
from data.records.fields import IN_MESSAGE, NOTED, USED, Note
from data.splits import Splits
from runs.state import FORMAT_VERSION, RunRecord, unpack_rows

# Format 1 did not store which options were given. Any other option was null, false or 0.
DEFAULTS_1 = {
    **{"task": "lm", "data.eval_fraction": 0.05, "data.template_date": "2024-07-26"},
    **{"train.epochs": 1.0, "train.batch_size": 8, "train.eval_examples": 2000, "dpo.beta": 0.1},
    **{"optim.name": "adamw", "optim.schedule": "noam", "optim.weight_decay": 0.1},
    **{"optim.betas": [0.9, 0.95], "optim.eps": 1e-8, "optim.grad_clip": 1.0},
    **{"optim.muon_momentum": 0.95, "optim.muon_steps": 5},
}
COMPUTED_1 = ("optim.lr", "optim.warmup_steps", "data.seq_len", "train.eval_every")
IDENTITY_1 = "seed task optim.name optim.lr train.batch_size lora.rank model.dim"
# What format 1 passed over, or trained letter for letter.
REREAD_NOTES_1 = (Note.UNPACKED, Note.JOINED_CALLS, Note.CLOSING_STOP, Note.EMPTY_THOUGHT)
REREAD_FIELDS_1 = {
    *("reasoning_content", "reasoning", "thinking", "system_message"),
    *(IN_MESSAGE + key for key in ("reasoning", "thinking", "loss", "train", "training", "masked")),
    *(IN_MESSAGE + key for key in ("trainable", "step_loss_mask", "loss_weight", "loss_scale")),
    *(IN_MESSAGE + key for key in ("sample_weight", "content[].thinking", "content[].reasoning")),
}


def upgraded(raw: dict[str, Any], logged_step: int = 0) -> dict[str, Any]:
    """A state.json, or a run.json with the last step of its metrics, in today's format."""
    if raw["format_version"] == 1:
        settings = raw["settings"]
        changed = (k for k, v in settings.items() if (v != DEFAULTS_1[k] if k in DEFAULTS_1 else v))
        identity = map(settings.get, IDENTITY_1.split())
        facts = raw["data_fingerprint"], raw["source_fingerprint"], *identity
        raw = raw | {
            "id": xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True).encode()),
            "given": [key for key in changed if key not in COMPUTED_1],
            "held_out": None,  # It can be worked out only from the examples.
            "architecture": {},
            "files": {name: _as_one_block(**facts) for name, facts in raw.get("files", {}).items()},
            "overflows": max(-raw.get("steps_at_scale", 0), 0),
            "steps_at_scale": max(raw.get("steps_at_scale", 0), 0),
            "finished": logged_step >= raw["steps"],
        }
    if raw["format_version"] <= 2:
        raw = raw | {"sources": {}, "shards": "", "sample": 0, "task_fingerprint": ""}
        raw |= {"origin": [0, 0.0], "loader": _as_places(raw)}
    if raw["format_version"] <= 3:
        ending = {"ending": {"kind": "finished", "why": ""}} if raw.get("finished") else {}
        raw = raw | ending | {"commit": None, "system": ""}
    return raw | {"format_version": FORMAT_VERSION}


def _as_places(raw: dict[str, Any]) -> dict[str, Any]:
    """The place in the data was the step alone, and the sources were not told apart."""
    if not raw.get("step"):
        return {}
    epoch, steps = divmod(raw["step"], round(raw["step"] / raw["epoch"]))
    fingerprint, size = raw["data_fingerprint"]["train"], raw["settings"]["train.batch_size"]
    members = [["", fingerprint, 0]]  # Only a part of a pool needs the counts.
    place = {"members": members, "pool": members, "salt": 0, "epoch": epoch, "taken": steps * size}
    return {"data": fingerprint, "places": [place]}


def _as_one_block(bytes: int, checksum: str) -> Digest:
    return Digest(bytes=bytes, block=max(bytes, 1), checksums=[checksum])


def held_out_rows(run: RunRecord, examples: Examples) -> Indices:
    if run.held_out is not None:
        return unpack_rows(run.held_out)
    # Format 1 held out the tail of all running text, and the records with the lowest digests.
    running, digests = examples.column("running_text"), examples.column("digest")
    windows, records = np.flatnonzero(running), np.unique(digests[~running])
    fraction = run.settings["data.eval_fraction"]

    def share(count: int) -> int:
        return min(max(round(count * fraction), 1), count - 1) if fraction and count else 0

    held = ~running & np.isin(digests, records[: share(len(records))])
    held[windows[len(windows) - share(len(windows)) :]] = True
    return np.flatnonzero(held)


def read_differently(run: RunRecord, data: Splits) -> list[str]:
    """What in this data the run's version may have read in another way."""
    if run.held_out is not None:
        return []
    named = run.settings["data.prompt_field"] and run.settings["data.response_field"]
    fields = REREAD_FIELDS_1 | ({"system", "system_prompt"} if named else set())
    found = []
    for examples in (data.train,) if data.is_held_out else (data.train, data.eval):
        for (kind, name), seen in examples.tally.of().items():
            if name in {USED: fields, NOTED: REREAD_NOTES_1}.get(kind, ()):
                what = f"the field {name}" if kind == USED else name
                first = f"{examples.corpus.files[seen.file]}, {seen.place}"
                found.append(f"{seen.records:,} records, from {first} on, have {what}")
        for source in examples.corpus.sources:
            if source.left_out or len(source.files) > 1:
                found.append(
                    f"{source.name} now gives {len(source.files):,} files, and leaves out "
                    f"{len(source.left_out):,}; the inspect verb names them"
                )
    return found
