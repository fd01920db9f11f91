"""An option is a dataclass field, with its help, its limits and its rule for a resume."""

from dataclasses import field
from functools import partial
from typing import Any, Literal

Resume = Literal["same", "any", "same result", "at a branch"]


def option(default: Any, text: str, resume: Resume = "same", **limits: float) -> Any:
    """A field with its help text. Limits are `least`, `most`, `above` and `below`."""
    return field(default=default, metadata={"help": text, "limits": limits, "resume": resume})


free = partial(option, resume="any")
# Judged by what it leads to: the same examples, the same weights, at least as many steps.
judged = partial(option, resume="same result")
# These may change at a branch, and so may what judged ones lead to, but for the model.
branched = partial(option, resume="at a branch")
