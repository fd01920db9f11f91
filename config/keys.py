"""Keys in JSON and YAML. Of two equal ones, a parser would drop the first in silence."""

from collections.abc import Iterable
from typing import Any

from config.errors import UserError


def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UserError(f"the key {key!r} is there twice; keep one")
        found[key] = value
    return found
