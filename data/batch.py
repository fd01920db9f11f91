"""A micro-batch: examples laid end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from data.examples import Indices
from data.tokens.lengths import Example

# Every rank must run the same number of micro-batches. One with no example left gets this.
DUMMY = Example(np.zeros(1, np.int32), 1, [])
WORTH_SHARING = 0.02  # Of the tokens. Below it, copying for attention costs more than is saved.


@dataclass
class Batch:
    size: int  # In examples, not counting a dummy. A pair is one example of two documents.
    input_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each document
    lengths: tuple[int, ...]  # Of the documents; on the host, so reading them waits for nothing.
    boundaries: Tensor  # [documents + 1]
    scored: Tensor  # [scored], the tokens whose successor is a target
    targets: Tensor  # [scored]
    offset: int  # Of these tokens among all those of the documents.
    shared: tuple[Tensor, Tensor] | None  # As `share_prefixes` gives them.
    extras: dict[str, Tensor]  # [size] or [scored]: what the task's loss needs beside the tokens.

    def to(self, device: torch.device) -> "Batch":
        def move(tensor: Tensor) -> Tensor:
            return tensor.pin_memory().to(device, non_blocking=True)

        return self if device.type == "cpu" else Batch(**tree_map_only(Tensor, move, vars(self)))


def collate(examples: Sequence[Example], part: int = 0, parts: int = 1) -> Batch:
    """Under sequence parallelism, a rank gets one of `parts` equal stretches of the tokens."""
    size, examples = len(examples), examples or [DUMMY]
    sides = ((e.rejected_at, e.length - e.rejected_at) for e in examples)
    lengths = tuple(length for both in sides for length in both if length)
    boundaries = np.cumsum([0, *lengths])
    scored, targets = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    offsets = np.cumsum([0, *(example.length for example in examples)])
    for offset, example in zip(offsets, examples, strict=False):
        for start, end in zip(example.spans[::2], example.spans[1::2], strict=True):
            scored.append(np.arange(start, end) + offset - 1)  # The one place where labels shift.
            targets.append(example.ids[start:end].astype(np.int64))

    width = -(-int(boundaries[-1]) // parts)
    first, rows = part * width, np.concatenate(scored) - part * width
    own = (rows >= 0) & (rows < width)

    def stretch(pieces: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([*pieces, np.zeros(parts, np.int64)])[first : first + width]

    def tensor(values: np.ndarray, dtype: type = np.int64) -> Tensor:
        return torch.from_numpy(values.astype(dtype))

    ids = stretch([example.ids[: example.length] for example in examples])
    shared = share_prefixes(ids, boundaries.tolist()) if parts == 1 else None
    return Batch(
        size=size,
        input_ids=tensor(ids),
        positions=tensor(stretch([np.arange(length) for length in lengths])),
        lengths=lengths,
        boundaries=tensor(boundaries, np.int32),
        scored=tensor(rows[own]),
        targets=tensor(np.concatenate(targets)[own]),
        offset=first,
        shared=(tensor(shared[0]), tensor(shared[1])) if shared else None,
        extras={},
    )


def share_prefixes(ids: np.ndarray, boundaries: Sequence[int]) -> tuple[Indices, Indices] | None:
    """The tokens to compute and, for every token, which of those stands for it.

    A token's state depends only on the tokens before it, so a beginning that documents share, as a
    system prompt or a pair's prompt, is computed once.
    """
    spans = sorted(pairwise(boundaries), key=lambda span: ids[slice(*span)].tobytes())
    stand_ins = np.arange(len(ids))
    # Once sorted, a document shares most with its neighbour.
    for (before, before_end), (start, end) in pairwise(spans):
        most = min(before_end - before, end - start)
        same = ids[before : before + most] == ids[start : start + most]
        common = int(np.argmin(np.append(same, False)))
        stand_ins[start : start + common] = stand_ins[before : before + common]
    computed, rows = np.unique(stand_ins, return_inverse=True)
    return (computed, rows) if len(computed) < (1 - WORTH_SHARING) * len(ids) else None
