"""Records that are tokenized already."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from config.errors import UserError
from data.records.fields import Note, Row
from data.records.messages import structured
from data.records.readers import Spelled

UNSCORED = -100


class TokenIds(NamedTuple):
    ids: NDArray[np.int64]
    spans: list[int] | None  # Start, end, start, end, ... of the labelled ids. None for a text.


def read_token_ids(row: Row) -> TokenIds:
    """As transformers takes them: `labels` line up with `input_ids`, and padding is masked."""
    ids = _numbers(row, "input_ids")
    real = _numbers(row, "attention_mask", len(ids)) > 0 if row.find("attention_mask") else ...
    if not row.find("labels"):
        return TokenIds(ids[real], None)
    labels = _numbers(row, "labels", len(ids))[real]
    ids, scored = ids[real], labels != UNSCORED
    for at in np.flatnonzero(scored & (labels != ids))[:1]:
        raise UserError(
            f"labels has {labels[at]} where input_ids has {ids[at]}. A label must be {UNSCORED} or "
            "the id at its own place: do not shift the labels"
        )
    scored[:1] = False  # Nothing predicts the first token.
    if not scored.any():
        row.note(Note.NO_LABEL)
    return TokenIds(ids, np.flatnonzero(np.diff(scored, prepend=False, append=False)).tolist())


def _numbers(row: Row, name: str, length: int | None = None) -> NDArray[np.int64]:
    value: Any = row.take(name)
    value = structured(value, name) if isinstance(value, str) and value.strip() else value
    kinds = set(map(type, value)) if isinstance(value, list) else set()
    numbers = (
        np.array(value, float) if kinds <= {int, bool, float, Spelled} and kinds else np.ones(0)
    )
    if not (len(numbers) and ((abs(numbers) < 2**31) & (numbers == numbers.round())).all()):
        raise UserError(f"{name} must be a list of whole numbers, such as [1, 450, 2]")
    if length not in (None, len(value)):
        raise UserError(f"{name} has {len(value):,} numbers, but input_ids has {length:,}")
    return numbers.astype(np.int64)
