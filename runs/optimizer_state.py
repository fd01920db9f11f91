"""The optimizer's state in a checkpoint. It is read by parameter name, from any layout.

The files are memory-mapped and only read, and one parameter's state is put together at a time.
"""

import math
import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, cast

import torch
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from config.errors import UserError
from data.checksums import OutputFolder
from optim.parts import Part
from parallel.splitting import Slice, joined
from runs.checkpoint import Checkpoint

PLAIN_FILE, ENGINE_TAG = "checkpoint.pt", "engine"
Moments = Iterator[tuple[str, dict[str, Tensor]]]
Parts = Iterator[tuple[str, dict[str, Tensor], int, int]]  # Name, flat state, start, size.


def read_moments(
    checkpoint: Checkpoint,
    shapes: dict[str, torch.Size],
    own: Slice,
    parts: dict[str, Part] | None = None,
) -> Moments:
    """`shapes` are those of the whole parameters. Of each, the `own` slice is given.

    Values outside this rank's `parts` may be left unset, so that it need not read every file.
    """
    count = checkpoint.run.layout.tensor
    wanted = {name: range(shape.numel()) for name, shape in shapes.items()}
    cut = {name: Slice(0, count).shape(name, shape) for name, shape in shapes.items()}
    if count == own.count:
        wanted |= {name: range(p.start, p.start + p.size) for name, p in (parts or {}).items()}
        yield from _of_tensor_rank(checkpoint, own.index, cut, wanted)
        return
    for slices in zip(
        *(_of_tensor_rank(checkpoint, index, cut, wanted) for index in range(count)), strict=True
    ):
        (name,), states = {name for name, _ in slices}, [state for _, state in slices]
        moments = {
            key: own.of(name, joined(name, [state[key] for state in states], shapes[name]))
            for key in states[0]
            if key != "step"
        }
        yield name, {"step": states[0]["step"], **moments}


def set_moments(
    optimizer: torch.optim.Optimizer, whole: Tensor, moments: dict[str, Tensor]
) -> None:
    state = optimizer.state[whole]
    for key, value in moments.items():
        if key not in state:  # Offloaded moments have their place already.
            state[key] = torch.empty_like(value, device=whole.device)
        state[key].copy_(value)


def _of_tensor_rank(
    checkpoint: Checkpoint, index: int, shapes: dict[str, torch.Size], wanted: dict[str, range]
) -> Moments:
    stage, engine = checkpoint.run.layout.stage, checkpoint.path / ENGINE_TAG
    if stage is None:
        saved = _load(checkpoint.path / PLAIN_FILE)
        return _whole(saved["optimizer_state_dict"], saved["parameter_groups"])
    first = _load(min(engine.glob(f"*mp_rank_{index:02d}_model_states.pt"), key=_rank))
    if stage == 0:
        return _whole(first["optimizer"], first["parameter_groups"])
    files = sorted(engine.glob(f"*mp_rank_{index:02d}_optim_states.pt"), key=_rank)
    shards = [_load(file)["optimizer_state_dict"] for file in files]
    if stage == 3:
        pieces = (piece for shard in shards for piece in _stage_3_parts(shard, first, len(shards)))
    else:
        pieces = (piece for shard in shards for piece in _stage_2_parts(shard))
    return _joined(pieces, shapes, wanted)


def _whole(optimizer: dict[str, Any], groups: list[list[str]]) -> Moments:
    names = [name for group in groups for name in group]
    return ((names[index], dict(state)) for index, state in optimizer["state"].items())


def _stage_2_parts(shard: dict[str, Any]) -> Parts:
    """Stages 1 and 2 cut each group's flat buffer across ranks, and record where the cuts fall."""
    for group, state in shard["base_optimizer_state"]["state"].items():
        for name, fragment in shard["param_slice_mappings"][group].items():
            yield name, state, fragment.start, fragment.numel


def _stage_3_parts(shard: dict[str, Any], model: dict[str, Any], ranks: int) -> Parts:
    """Stage 3 gives each rank an equal, padded slice of every parameter."""
    for group, state in shard["optimizer_state_dict"]["state"].items():
        start = 0
        for name, shape in model["param_shapes"][group].items():
            size = math.ceil(math.prod(shape) / ranks)
            yield name, state, start, size
            start += size


def _joined(parts: Parts, shapes: dict[str, torch.Size], wanted: dict[str, range]) -> Moments:
    by_name: dict[str, list[dict[str, Tensor]]] = {}
    for name, state, start, size in parts:
        sliced = {key: v if key == "step" else v[start : start + size] for key, v in state.items()}
        by_name.setdefault(name, []).append(sliced)
    for name, slices in by_name.items():
        keys = sorted(slices[0].keys() - {"step"})
        whole = {
            k: _laid_end_to_end([s[k] for s in slices], shapes[name], wanted[name]) for k in keys
        }
        yield name, {"step": slices[0]["step"], **whole}


def _laid_end_to_end(pieces: list[Tensor], shape: torch.Size, wanted: range) -> Tensor:
    whole, start = torch.empty(sum(map(len, pieces))), 0
    for piece in pieces:
        if start < wanted.stop and wanted.start < start + len(piece):
            whole[start : start + len(piece)] = piece
        start += len(piece)
    return whole[: shape.numel()].view(shape)


class _Inert:
    """Stands in for each of DeepSpeed's classes that a file names. It only takes their fields."""

    def __init__(self, *_: object) -> None:
        pass


def _load(file: Path) -> dict[str, Any]:
    """No code is run, since a checkpoint may have come from anywhere."""
    try:
        named = get_unsafe_globals_in_checkpoint(file)
        with safe_globals([(_Inert, name) for name in named if name.startswith("deepspeed.")]):
            return torch.load(file, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{file} holds more than an optimizer's state; it is not opened, since that could "
            "run code"
        ) from error


def _rank(file: Path) -> int:
    found = re.search(r"pp_rank_(\d+)", file.name)
    return int(found[1]) if found else 0


def torch_save(
    state: Any, folder: OutputFolder, name: str, after_write: Callable[[], None] = lambda: None
) -> None:
    """torch.save, but a full disk raises the OSError that says so."""
    try:
        with folder.open(name) as file:

            def write(data: bytes) -> None:
                file.write(data)
                after_write()

            torch.save(state, cast(IO[bytes], SimpleNamespace(write=write, flush=file.flush)))
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
