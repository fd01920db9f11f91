"""A default system prompt in a saved chat template, for every program that serves the model."""

import copy
from collections.abc import Callable

from transformers import PreTrainedTokenizerFast

from data.tokens.chat_template import TODAY

ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
DEFAULT = """\
{{%- if messages and messages[0]['role'] != 'system' -%}}
    {{%- set messages = [{{'role': 'system', 'content': "{text}"}}] + messages -%}}
{{%- endif %}}
"""


def stays_text(tokenizer: PreTrainedTokenizerFast, system: str) -> bool:
    """In a template, a special token's spelling would become that token."""
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return not (any(token in system for token in special) or TODAY.search(system) or "\0" in system)


def with_system(tokenizer: PreTrainedTokenizerFast, system: str) -> PreTrainedTokenizerFast:
    """A copy. Any default that the template has already is never reached."""
    return _with_templates(copy.copy(tokenizer), lambda template: _opening(system) + template)


def without_system(tokenizer: PreTrainedTokenizerFast, system: str) -> PreTrainedTokenizerFast:
    """A resumed run reads its records through the template that it started with."""
    return _with_templates(tokenizer, lambda template: template.removeprefix(_opening(system)))


def _opening(system: str) -> str:
    return DEFAULT.format(text=system.translate(ESCAPES))


def _with_templates(
    tokenizer: PreTrainedTokenizerFast, change: Callable[[str], str]
) -> PreTrainedTokenizerFast:
    if isinstance(own := tokenizer.chat_template, str):
        tokenizer.chat_template = change(own)
    elif own:
        tokenizer.chat_template = {name: change(template) for name, template in own.items()}
    return tokenizer
