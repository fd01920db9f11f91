"""`chat`: a conversation in the terminal."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import count

from config.arguments import RunArguments
from config.errors import UserError
from config.logs import log
from config.verbs import ChatArguments
from data.records.messages import Message
from data.records.prompts import Prompt
from model.generation.generator import USUAL_LENGTH, Generator
from trainer.inference import open_generator

WHERE = "the message"
HELP = "/reset forgets the conversation. Ctrl-C cuts a reply short. /exit or Ctrl-D ends."


def run(args: RunArguments, own: ChatArguments) -> None:
    generator, load = open_generator(args, own)
    if not generator.vocabulary.chats:
        raise UserError(
            f"--model.source {args.model.source} has no chat template, as it was not trained on "
            "chats; use generate, which continues a text"
        )
    source, seeds = load(), count(args.seed)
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
            messages, ids = _within_context(generator, history + Prompt.of(WHERE, line).messages)
            generator.check_room(ids, WHERE)
        except UserError as error:
            log.warning("%s", error)
            continue
        reply = ""
        with suppress(KeyboardInterrupt):
            for text in generator.stream(source, ids, next(seeds)):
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


def _within_context(
    generator: Generator, messages: list[Message]
) -> tuple[list[Message], list[int]]:
    """Forget the oldest turns, as far as a reply needs their room."""
    context = generator.config.usable_context
    limit = context - min(generator.args.max_new_tokens or USUAL_LENGTH, context // 2)
    while 0 < limit < len(generator.encode(Prompt(WHERE, messages))) and len(messages) > 1:
        log.info("The oldest turn is forgotten, to stay within the model's context.")
        messages = messages[2:]
    return messages, generator.encode(Prompt(WHERE, messages))
