"""From a conversation to its text, divided into what is read and what is trained.

Each reply is trained after the very prompt that generation would build for it. Replies share one
sequence while each prompt continues the text before it. Where a template rewrites earlier turns,
as Qwen3's and Mistral's can, a new sequence starts.
"""

import json
import re
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerFast

from config.errors import UserError
from data.records.fields import IGNORED, IN_MESSAGE, NOTED, USED, Mark, Note
from data.records.messages import Conversation, Message
from data.tokens.chat_template import end_of_turn, render, shows_reasoning
from data.tokens.codec import Codec

# Prompt, reply, prompt, reply, ..., and what the template writes after the last reply.
Segments = list[str]
OPEN, CLOSE = "<think>", "</think>"
THINKS_IN_PROMPT = re.compile(rf"{OPEN}\s*({CLOSE}\s*)?\Z")
EMPTY_THOUGHT = re.compile(rf"{OPEN}\s*{CLOSE}\n*")


class Turn(NamedTuple):
    stem: str  # The prompt, less any think block that it opens.
    prompt: str
    reply: str  # Up to and with its end-of-turn token.
    tail: str  # The white space after that.


class ChatWriter:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, codec: Codec) -> None:
        self.tokenizer, self.codec = tokenizer, codec
        self.end = end_of_turn(tokenizer)
        self.shows_reasoning = shows_reasoning(tokenizer)

    def prompt(self, messages: list[Message], thinking: bool = True, tools: Any = None) -> str:
        """Without `thinking`, it is the prompt that a reply with no reasoning is trained after."""
        messages = self._prepared(messages, set())
        if thinking:
            return self.codec.activate(
                render(self.tokenizer, messages, self.codec.guard(tools), ask=True)
            )
        plain = {"role": "assistant", "content": "."}
        return self.codec.activate(self._turn([*messages, plain], self.codec.guard(tools)).prompt)

    def write(self, chat: Conversation, marks: set[Mark], as_one: bool = False) -> list[Segments]:
        """What is worth telling the user is added to `marks`."""
        if not chat.trained:
            return []
        messages, tools = self._prepared(chat.messages, marks), self.codec.guard(chat.tools)
        turns = [self._turn(messages[: index + 1], tools) for index in chat.trained]
        for start, index, turn in zip([-1, *chat.trained], chat.trained, turns, strict=False):
            for message in messages[start + 1 : index]:
                _check_shown(message, turn.prompt, marks, trained=False)
            _check_shown(messages[index], turn.reply, marks, trained=True)
            if EMPTY_THOUGHT.fullmatch(turn.prompt, len(turn.stem)):
                marks.add((NOTED, Note.EMPTY_THOUGHT))
        first = messages[: chat.trained[0]]
        if tools and render(self.tokenizer, first, ask=True).startswith(turns[0].stem):
            raise _dropped("its tools", "tools")

        sequences = _sequences(turns)
        if as_one and len(sequences) > 1:
            sequences = _sequences([*(self._within(t, turns[-1]) for t in turns[:-1]), turns[-1]])
            for index, reply in zip(chat.trained, sequences[0][1::2], strict=True):
                _check_shown(messages[index], reply, marks, trained=True)
        return [[self.codec.activate(text) for text in segments] for segments in sequences]

    def _prepared(self, messages: list[Message], marks: set[Mark]) -> list[Message]:
        """The messages as the template gets them, with users' text guarded."""
        prepared = []
        for message in messages:
            opening, thought, closing, answer = "", "", "", message["content"]
            if message["role"] == "assistant":
                if (content := self.codec.without_stop(answer, self.end)) != answer:
                    marks.add((NOTED, Note.CLOSING_STOP))
                # A think block's tags are structure, and may be special tokens.
                opening, thought, closing, answer = _parts(content)
            texts = [message | {"content": answer}, thought]
            guarded, thought = found = self.codec.guard(texts)
            if found != texts:
                marks.add((NOTED, Note.SPELLED_IN_CHAT))
            answer = guarded["content"].replace(CLOSE, self.codec.hidden(CLOSE))
            guarded["content"] = opening + thought + closing + answer
            if closing and guarded.pop("reasoning_content", "").strip() not in thought:
                raise UserError("a reply has reasoning in a field, and other reasoning in its text")
            if "reasoning_content" in guarded and not self.shows_reasoning:
                guarded["content"] = _block(guarded.pop("reasoning_content")) + answer
            prepared.append(guarded)
        return prepared

    def _turn(self, messages: list[Message], tools: Any) -> Turn:
        """The last message, as a reply to those before it."""
        *before, message = messages
        prompt = render(self.tokenizer, before, tools, ask=True)
        stem = _stem(prompt)
        text, tail = self._written_after(stem, messages, tools)
        _, thought, closing, answer = _parts(message["content"])
        if closing and CLOSE not in text:  # DeepSeek's templates hide all reasoning.
            bare = [*before, message | {"content": answer.lstrip("\n")}]
            text = _block(thought) + self._written_after(stem, bare, tools)[0]
        elif thought.strip() and (empty := EMPTY_THOUGHT.match(text)):  # Written beside its own.
            text = text[empty.end() :]
        thinks = closing or "reasoning_content" in message
        if stem != prompt and not text.startswith(OPEN):
            text = f"{OPEN}\n{text}" if thinks else _block("") + text
        if not thinks and (empty := EMPTY_THOUGHT.match(text)):
            return Turn(stem, stem + empty[0], text[empty.end() :], tail)
        if not (stem + text).startswith(prompt):
            return Turn(stem, f"{stem}{OPEN}\n", text.removeprefix(OPEN).lstrip("\n"), tail)
        return Turn(stem, prompt, text[len(prompt) - len(stem) :], tail)

    def _written_after(self, stem: str, messages: list[Message], tools: Any) -> tuple[str, str]:
        whole = render(self.tokenizer, messages, tools)
        if not whole.startswith(stem) and messages[0]["role"] == "system" and len(messages) > 2:
            # Mistral shows the system message only while a reply is being asked for.
            stem = render(self.tokenizer, messages[1:-1], tools, ask=True)
            whole = render(self.tokenizer, messages[1:], tools)
        if not whole.startswith(stem):
            raise UserError(
                "the chat template writes a reply after other text than it prompts with, so the "
                "reply cannot be located; give another with --data.chat_template"
            )
        reply, end, tail = whole[len(stem) :].partition(self.end or "\0")
        if not end and not self.codec.spells_special(reply):
            raise UserError("the chat template ends this reply with no special token to stop on")
        return reply + end, "" if tail.strip() else tail

    def _within(self, turn: Turn, last: Turn) -> Turn:
        """An earlier reply as the last one's prompt shows it."""
        reply, end, _ = last.prompt[len(turn.stem) :].partition(self.end or "\0")
        if not (end and last.prompt.startswith(turn.stem)):
            raise UserError("the chat template cannot write this side of a pair as one sequence")
        return Turn(turn.stem, turn.stem, reply + end, "")


def _sequences(turns: list[Turn]) -> list[Segments]:
    sequences: list[Segments] = []
    written = ""
    for _, prompt, reply, tail in turns:
        if not sequences or not prompt.startswith(written):
            sequences.append([""])
            written = ""
        sequences[-1][-1:] = [prompt[len(written) :], reply, tail]
        written = prompt + reply
    return sequences


def _stem(prompt: str) -> str:
    opened = THINKS_IN_PROMPT.search(prompt, max(len(prompt) - 40, 0))
    return prompt[: opened.start()] if opened else prompt


def _parts(content: str) -> tuple[str, str, str, str]:
    """A reply's opening tag, its reasoning, the closing tag, and its answer."""
    thought, closing, answer = content.partition(CLOSE)
    start = thought.index(OPEN) + len(OPEN) if thought.lstrip().startswith(OPEN) else 0
    # A model whose prompt opens the block writes no opening tag. A sentence may mention either.
    if not (closing and (start or thought.endswith("\n") or answer.startswith("\n"))):
        return "", "", "", content
    return thought[:start], thought[start:], closing, answer


def _block(thought: str) -> str:
    return OPEN + "\n" + thought.strip("\n") + f"\n{CLOSE}\n\n"


def _check_shown(message: Message, text: str, marks: set[Mark], trained: bool) -> None:
    def shown(part: str) -> bool:
        if part.strip() in text:
            return True
        # A template may write a part as JSON, or lay out its white space anew.
        forms = (part, json.dumps(part, ensure_ascii=False)[1:-1])
        return any("".join(form.split()) in "".join(text.split()) for form in forms)

    _, thought, _, answer = _parts(message["content"])
    # Hiding the reasoning of earlier turns is what reasoning models' templates are meant to do.
    if not shown(answer):
        raise _dropped(f"the text of a {message['role']} message")
    if trained and not (shown(thought) and shown(message.get("reasoning_content", ""))):
        raise _dropped("a reply's reasoning")
    if not all(shown(call["function"]["name"]) for call in message.get("tool_calls", [])):
        raise _dropped("a tool call")
    if "name" in message:
        marks.add((USED if shown(message["name"]) else IGNORED, f"{IN_MESSAGE}name"))


def _dropped(what: str, field: str = "") -> UserError:
    return UserError(
        f"the chat template would drop {what}; give one that shows it with --data.chat_template "
        "(builtin shows everything)" + f", or add --data.ignore_fields {field}" * bool(field)
    )
