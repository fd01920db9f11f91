"""Giving a tokenizer its chat template, and the tokens that the template needs."""

import re
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from config.arguments import DataArguments
from config.errors import UserError, first_line
from config.logs import log
from data.records.messages import Message

BUILTIN = Path(__file__).parents[1] / "builtin.jinja"
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
MARKER = r"<\|[^|\s'\"]+\|>|<｜[^｜\s]+｜>|<(?:start|end)_of_turn>"


def prepare_tokenizer(tokenizer: PreTrainedTokenizerFast, args: DataArguments, chats: bool) -> None:
    """Idempotent, since a resumed run prepares its checkpoint's tokenizer again."""
    _add_tokens(tokenizer, args.add_tokens or [])
    if args.chat_template or (chats and not tokenizer.chat_template):
        tokenizer.chat_template = _read_template(args.chat_template or "builtin")
    if not chats and not args.chat_template:
        return
    # Written into the template, so that the saved model is prompted as it was trained.
    day = date.fromisoformat(args.template_date)

    def dated(template: str) -> str:
        return TODAY.sub(lambda call: repr(day.strftime(call[2])), template)

    own: Any = tokenizer.chat_template
    tokenizer.chat_template = (
        dated(own) if isinstance(own, str) else {name: dated(text) for name, text in own.items()}
    )
    if end_of_turn(tokenizer) is None:
        # A template from another family of models: its markers must become tokens.
        _add_tokens(tokenizer, re.findall(MARKER, _probe(tokenizer)))
    if end_of_turn(tokenizer) is None:
        raise UserError(
            "the chat template puts no special token after a reply, so the model would never "
            "learn to stop; end replies with {{ eos_token }} in --data.chat_template"
        )


def render(
    tokenizer: PreTrainedTokenizerFast, chat: list[Message], tools: Any = None, ask: bool = False
) -> str:
    """The chat as text; with `ask`, followed by the opening of a reply."""
    try:
        return tokenizer.apply_chat_template(chat, tools, add_generation_prompt=ask, tokenize=False)
    except (TemplateError, TypeError, ValueError) as error:
        raise UserError(
            f"the chat template fails: {first_line(error)} (--data.chat_template takes another)"
        ) from error


def end_of_turn(tokenizer: PreTrainedTokenizerFast) -> str | None:
    """The special token that the template writes after a reply."""
    after = _probe(tokenizer).partition("A-PROBE")[2].lstrip()
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return max(filter(after.startswith, special), key=len, default=None)


def shows_reasoning(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Whether the template writes a reply's reasoning_content."""
    return "R-PROBE" in _probe(tokenizer, reasoning_content="R-PROBE")


def template_tokens(tokenizer: PreTrainedTokenizerFast) -> set[str]:
    """The special tokens that the template writes around a turn."""
    text, added = _probe(tokenizer), tokenizer.added_tokens_decoder.values()
    return {token.content for token in added if token.special and token.content in text}


def learnt_tokens(tokenizer: PreTrainedTokenizerFast, stop_ids: list[int]) -> set[str]:
    """The special tokens that a model with these stop tokens was trained with.

    Base models come with chat tokens, and some with a template, but do not stop at its turns.
    """
    learnt = {tokenizer.bos_token, tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(stop_ids)}
    with suppress(UserError):
        if tokenizer.chat_template and end_of_turn(tokenizer) in learnt - {None}:
            return learnt | template_tokens(tokenizer)
    return learnt


def _probe(tokenizer: PreTrainedTokenizerFast, **more: str) -> str:
    reply = {"role": "assistant", "content": "A-PROBE", **more}
    return render(tokenizer, [{"role": "user", "content": "Q-PROBE"}, reply])


def _read_template(name: str) -> str:
    try:
        return (BUILTIN if name == "builtin" else Path(name)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"--data.chat_template {name} cannot be read: {error}") from error


def _add_tokens(tokenizer: PreTrainedTokenizerFast, tokens: list[str]) -> None:
    """Markers such as <|im_end|> become special; any other token is also read in users' text."""
    known = {token.content for token in tokenizer.added_tokens_decoder.values()}
    if new := [token for token in dict.fromkeys(tokens) if token not in known]:
        log.info("Adding tokens: %s", " ".join(new))
    for token in new:
        special = bool(re.fullmatch(MARKER, token))
        tokenizer.add_tokens([AddedToken(token, normalized=False, special=special)], special)
