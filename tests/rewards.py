"""Scoring functions for tests, as a user would write them."""

import sys


def spaces(completions, **_):
    texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
    return [text.count(" ") / 4 for text in texts]


def some_groups(prompts, completion_ids, **_):
    """Prompts of even length get no signal."""
    return [
        sum(ids) % 3 * (len(str(p)) % 2) for p, ids in zip(prompts, completion_ids, strict=True)
    ]


def always_a_signal(completion_ids, **_):
    return list(map(sum, completion_ids))


def constant(completions, **_):
    return [1] * len(completions)


async def by_column(completions, Level):
    return [None if level == "skip" else float(level) for level in Level]


def faulty(completions, fault, **_):
    """It behaves until a record asks for a fault."""
    if "raise" in fault:
        raise KeyError("oops")
    if "exit" in fault:
        sys.exit(0)
    scores = [{"nan": float("nan"), "text": "1", "none": None}.get(f, 0.5) for f in fault]
    return scores[1:] if "count" in fault else scores
