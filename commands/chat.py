"""`chat`: a conversation in the terminal."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import count

from commands.talking import USUAL_LENGTH, Talker
from config.arguments import RunArguments
from config.errors import UserError
from config.logs import log
from config.verbs import ChatArguments
from data.messages import Message
from data.prompts import Prompt

WHERE = "the message"
HELP = "/reset forgets the conversation. Ctrl-C cuts a reply short. /exit or Ctrl-D ends."


def run(args: RunArguments, own: ChatArguments) -> None:
    talker = Talker(args, own, raw=False)
    if not talker.chat:
        raise UserError(
            f"--model.source {args.model.source} has no chat template, as it was not trained on "
            "chats; use generate, which continues a text"
        )
    source, seeds = talker.source, count(args.seed)
    history: list[Message] = []
    log.info(HELP)
    for line in _lines():
        if line.strip() == "/reset":
            history = []
            continue
        if re.fullmatch(r"/\w+", line.strip()):
            log.info(HELP)
            continue
        try:
            messages, ids = _within_context(talker, [*history, {"role": "user", "content": line}])
            talker.check_room(ids, WHERE)
        except UserError as error:
            log.warning("%s", error)
            continue
        reply = ""
        with suppress(KeyboardInterrupt):
            for text in talker.stream(source, ids, next(seeds), talker.sampling):
                print(text, end="", flush=True)
                reply += text
        print(flush=True)
        history = [*messages, {"role": "assistant", "content": reply}]


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        import_module("readline")  # It gives `input` its line editing and its history.
    with suppress(EOFError):
        while (line := input("> " if interactive else "")).strip() != "/exit":
            if line.strip():
                yield line


def _within_context(talker: Talker, messages: list[Message]) -> tuple[list[Message], list[int]]:
    """Forget the oldest turns, as far as a reply needs their room."""
    context = talker.config.usable_context
    limit = context - min(talker.own.max_new_tokens or USUAL_LENGTH, context // 2)
    while 0 < limit < len(talker.encode(Prompt(WHERE, messages))) and len(messages) > 1:
        log.info("The oldest turn is forgotten, to stay within the model's context.")
        messages = messages[2:]
    return messages, talker.encode(Prompt(WHERE, messages))
