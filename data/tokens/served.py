"""A default system prompt in a saved chat template, for every program that serves the model."""

import copy
import re
from collections.abc import Callable

from transformers import PreTrainedTokenizerFast

from data.tokens.chat_template import TODAY

ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})
OPENING = "{{#- The system prompt of the training run from source {source} -#}}\n"
DEFAULT = """\
{{%- if messages and messages[0]['role'] != 'system' -%}}
    {{%- set messages = [{{'role': 'system', 'content': "{text}"}}] + messages -%}}
{{%- endif %}}
"""


def stays_text(tokenizer: PreTrainedTokenizerFast, system: str) -> bool:
    """In a template, a special token's spelling would become that token."""
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return not (any(token in system for token in special) or TODAY.search(system) or "\0" in system)


def with_system(
    tokenizer: PreTrainedTokenizerFast, system: str, source: str | None
) -> PreTrainedTokenizerFast:
    """A copy. `source`, a fingerprint, tells this run's prompt from one that its source brought."""
    start = OPENING.format(source=source) + DEFAULT.format(text=system.translate(ESCAPES))
    return _with_templates(copy.copy(tokenizer), lambda template: start + template)


def without_own_system(
    tokenizer: PreTrainedTokenizerFast, source: str | None
) -> PreTrainedTokenizerFast:
    """A resumed run reads its records through the template that it started with."""
    own = re.compile(rf"\A{re.escape(OPENING.format(source=source))}(.*\n){{3}}")
    return _with_templates(tokenizer, lambda template: own.sub("", template))


def _with_templates(
    tokenizer: PreTrainedTokenizerFast, change: Callable[[str], str]
) -> PreTrainedTokenizerFast:
    if isinstance(own := tokenizer.chat_template, str):
        tokenizer.chat_template = change(own)
    elif own:
        tokenizer.chat_template = {name: change(template) for name, template in own.items()}
    return tokenizer
