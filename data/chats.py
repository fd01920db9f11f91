"""From a conversation to its text, divided into what is read and what is trained.

Each reply is trained after the very prompt that generation would build for it. Replies share one
sequence while each prompt continues the text before it. Where a template rewrites earlier turns,
as Qwen3's and Mistral's can, a new sequence starts.
"""

import json
from typing import Any

from transformers import PreTrainedTokenizerFast

from config.errors import UserError
from data.chat_template import end_of_turn, render
from data.codec import Codec
from data.messages import Conversation, Message

# Prompt, reply, prompt, reply, ..., and what the template writes after the last reply.
Segments = list[str]


class ChatWriter:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, codec: Codec) -> None:
        self.tokenizer, self.codec = tokenizer, codec
        self.end = end_of_turn(tokenizer)

    def prompt(self, messages: list[Message]) -> str:
        return self.codec.activate(render(self.tokenizer, self.codec.guard(messages), ask=True))

    def write(self, conversation: Conversation) -> list[Segments]:
        messages, tools = self.codec.guard([conversation.messages, conversation.tools])
        sequences: list[Segments] = []
        written, checked = "", 0
        for index in conversation.trained:
            prompt = render(self.tokenizer, messages[:index], tools, ask=True)
            reply, tail = self._reply(prompt, messages[: index + 1], tools)
            if not sequences or not prompt.startswith(written):
                sequences.append([""])
                written = ""
            sequences[-1][-1:] = [prompt[len(written) :], reply, tail]
            written = prompt + reply
            for message in messages[checked:index]:
                _check_shown(message, prompt, trained=False)
            _check_shown(messages[index], reply, trained=True)
            if (
                tools
                and not checked
                and prompt == render(self.tokenizer, messages[:index], ask=True)
            ):
                raise _dropped("its tools")
            checked = index + 1
        return [[self.codec.activate(text) for text in segments] for segments in sequences]

    def _reply(self, prompt: str, messages: list[Message], tools: Any) -> tuple[str, str]:
        """The last message up to and with its end-of-turn token, and the white space after it."""
        whole = render(self.tokenizer, messages, tools)
        if not whole.startswith(prompt) and messages[0]["role"] == "system" and len(messages) > 2:
            # Mistral shows the system message only while a reply is being asked for.
            prompt = render(self.tokenizer, messages[1:-1], tools, ask=True)
            whole = render(self.tokenizer, messages[1:], tools)
        if not whole.startswith(prompt):
            raise UserError(
                "the chat template writes a reply after other text than it prompts with, so the "
                "reply cannot be located; give another with --data.chat_template"
            )
        reply, end, tail = whole[len(prompt) :].partition(self.end or "\0")
        if not end and not self.codec.spells_special(reply):
            raise UserError("the chat template ends this reply with no special token to stop on")
        return reply + end, "" if tail.strip() else tail


def _check_shown(message: Message, text: str, trained: bool) -> None:
    def shown(part: str) -> bool:
        if part.strip() in text:
            return True
        # A template may write a part as JSON, or lay out its white space anew.
        forms = (part, json.dumps(part, ensure_ascii=False)[1:-1])
        return any("".join(form.split()) in "".join(text.split()) for form in forms)

    content = message["content"]
    # Hiding the reasoning of earlier turns is what reasoning models' templates are meant to do.
    if not shown(content if trained else content.rpartition("</think>")[2]):
        raise _dropped(f"the text of a {message['role']} message")
    if trained and not shown(message.get("reasoning_content", "")):
        raise _dropped("a reply's reasoning_content")
    if not all(shown(call["function"]["name"]) for call in message.get("tool_calls", [])):
        raise _dropped("a tool call")


def _dropped(what: str) -> UserError:
    return UserError(
        f"the chat template would drop {what}; give one that shows it with --data.chat_template "
        "(builtin shows everything)"
    )
