"""How a scoring function is named."""

import re
from pathlib import Path

BUILT_IN = ("exact", "contains", "number")
KEYS = ("train.eval_metric", "grpo.reward")
SCORED_BY = (*KEYS, "grpo.max_new_tokens", "train.sample_tokens")  # Else scores do not compare.


def python_function(name: str) -> tuple[Path, str] | None:
    """The file and the function of FILE.py:NAME."""
    found = re.fullmatch(r"(.+\.py)(?::(.*))?", name)
    return (Path(found[1]).expanduser().absolute(), found[2] or "") if found else None
