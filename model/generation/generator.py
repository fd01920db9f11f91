"""From prompts to text: what `generate`, `chat` and the samples of a run share."""

import math
from collections.abc import Iterator, Sequence

from config.errors import UserError
from config.logs import log
from config.verbs import SamplingArguments
from data.records.messages import Message
from data.records.prompts import Prompt
from data.tokens.encoding import Encoder
from model.config import LlamaConfig
from model.generation.decoding import Reply, TokenSource
from model.generation.sampling import Sampling
from model.vocabulary import Vocabulary

USUAL_LENGTH = 256


class Generator:
    def __init__(
        self, config: LlamaConfig, vocabulary: Vocabulary, args: SamplingArguments, special: bool
    ) -> None:
        """With `special`, plain text may spell special tokens."""
        self.config, self.vocabulary, self.args = config, vocabulary, args
        self.encoder = Encoder(vocabulary.tokenizer, special)
        context = config.usable_context if not args.max_new_tokens else 0
        length = args.max_new_tokens or USUAL_LENGTH
        self.sampling = Sampling(length, args.temperature, args.top_p, context or math.inf)

    def messages_of(self, prompt: Prompt) -> list[Message]:
        if self.args.system is None or prompt.messages[0]["role"] == "system":
            return prompt.messages
        return [{"role": "system", "content": self.args.system}, *prompt.messages]

    def encode(self, prompt: Prompt) -> list[int]:
        messages = self.messages_of(prompt)
        if self.vocabulary.chats:
            return self.encoder.chat_prompt(messages, self.args.thinking)
        if len(messages) > 1:
            raise UserError(
                f"{prompt.where}: a system message or several turns need a model with a chat "
                "template, and no --raw"
            )
        return self.encoder.text_prompt(messages[0]["content"])

    def room(self, ids: Sequence[int], where: str) -> int:
        """The tokens that can follow a prompt within the positions that the model has learnt."""
        context = self.config.usable_context
        if 0 < context <= len(ids):
            raise UserError(
                f"{where} has {len(ids)} tokens, which fill the model's context of {context}"
            )
        return context - len(ids) if context else 2**31

    def check_room(self, ids: list[int], where: str) -> None:
        if not (asked := self.args.max_new_tokens):
            self.room(ids, where)
            return
        self.config.check_length(len(ids) + asked, "--max_new_tokens")
        if 0 < self.config.context < len(ids):
            log.warning("%s is longer than the model's context of %d", where, self.config.context)

    def stream(self, source: TokenSource, ids: list[int], seed: int) -> Iterator[str]:
        tokens: list[int] = []
        text, shown = "", 0
        for _, token in source([ids], [seed % 2**32], self.sampling):
            tokens.append(token)
            text = self._text(ids, tokens)
            if not text.endswith("\ufffd"):  # A character may take several tokens.
                yield text[shown:]
                shown = len(text)
        yield text[shown:]

    def text_of(self, prompt: list[int], reply: Reply) -> str:
        return self._text(prompt, reply.ids if reply.cut_short else reply.ids[:-1])

    def _text(self, prompt: list[int], tokens: list[int]) -> str:
        # Decoded after the prompt, since SentencePiece drops the space that a text starts with.
        lead = [] if self.vocabulary.chats else prompt
        decode = self.vocabulary.tokenizer.backend_tokenizer.decode
        return decode([*lead, *tokens], False)[len(decode(lead, False)) :]
