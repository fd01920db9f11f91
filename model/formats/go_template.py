"""A chat template in Go's language, since Ollama ignores a Jinja one that it does not recognise."""

import json
import re
from contextlib import suppress

from transformers import PreTrainedTokenizerFast

from config.errors import UserError
from data.tokens.chat_template import render


def go_template(tokenizer: PreTrainedTokenizerFast, lead: str, without: str) -> str | None:
    """For system, user and assistant text. None unless each turn has a fixed text around it.

    It starts with `lead`, and `without` the token that Ollama puts first.
    """

    def around(*roles: str) -> list[str]:
        turns = [{"role": role, "content": f"PROBE{index}"} for index, role in enumerate(roles)]
        text = lead + render(tokenizer, turns, ask=True).removeprefix(without)
        return re.split(r"PROBE\d", text)

    with suppress(UserError, ValueError):
        opening, ask, between, _ = pieces = around("user", "assistant", "user")
        before_system, after_system, _ = around("system", "user")
        longer = around("system", "user", "assistant", "user", "assistant", "user")
        expected = [before_system, after_system, ask, between, ask, between, ask]
        if longer == expected and pieces[-1] == ask and around("user") == [opening, ask]:
            return (
                f"{{{{ if .System }}}}{_text(before_system)}{{{{ .System }}}}{_text(after_system)}"
                f"{{{{ else }}}}{_text(opening)}{{{{ end }}}}{{{{ range .Messages }}}}"
                f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{_text(ask)}'
                f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{_text(between)}'
                "{{ end }}{{ end }}"
            )
    return None


def _text(piece: str) -> str:
    return "{{ " + json.dumps(piece, ensure_ascii=False).replace('\\"', "\\x22") + " }}"
