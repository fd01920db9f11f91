"""Preference pairs: two ways to go on from one prompt."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from config.errors import UserError
from data.messages import Conversation


class Pair(NamedTuple):
    """Each side is a conversation or, as plain text, a prompt and its continuation."""

    chosen: Conversation | list[str]
    rejected: Conversation | list[str]


def chat_pair(chosen: Conversation, rejected: Conversation) -> Pair:
    """The prompt is the messages that both share. Two equal sides share all but their reply."""
    both = zip(chosen.messages, rejected.messages, strict=False)
    differing = (index for index, (a, b) in enumerate(both) if a != b)
    prompt = min(next(differing, len(chosen.messages)), chosen.trained[-1], rejected.trained[-1])
    if not prompt:
        raise UserError(
            "chosen and rejected start with different messages, so they share no prompt"
        )
    return Pair(
        *(replace(s, trained=[i for i in s.trained if i >= prompt]) for s in (chosen, rejected))
    )


def text_pair(chosen: str, rejected: str) -> Pair:
    """The prompt is the whole words that both start with."""
    shared = os.path.commonprefix([chosen, rejected])
    words = re.match(r".*\S(?=\s)", shared, re.DOTALL)
    cut = words.end() if words else 0
    return Pair(*([text[:cut], text[cut:]] for text in (chosen, rejected)))
