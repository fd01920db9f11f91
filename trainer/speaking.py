"""From prompts to text: what `generate`, `chat` and the samples of a run share."""

from collections.abc import Iterator, Sequence

from transformers import PreTrainedTokenizerFast

from config.errors import UserError
from data.encoding import Encoder
from data.prompts import Prompt
from model.config import LlamaConfig
from model.sampling import Sampling, TokenSource


class Speaker:
    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, config: LlamaConfig, chat: bool, special: bool
    ) -> None:
        """With `special`, plain text may spell special tokens."""
        self.encoder, self.config, self.chat = Encoder(tokenizer, special), config, chat
        self.thinking = True
        self._decode = tokenizer.backend_tokenizer.decode

    def encode(self, prompt: Prompt) -> list[int]:
        if not self.chat and len(prompt.messages) > 1:
            raise UserError(
                f"{prompt.where}: a system message or several turns need a model with a chat "
                "template, and no --raw"
            )
        if self.chat:
            return self.encoder.chat_prompt(prompt.messages, self.thinking)
        return self.encoder.text_prompt(prompt.messages[0]["content"])

    def room(self, ids: Sequence[int], where: str) -> int:
        """The tokens that can follow a prompt within the positions that the model has learnt."""
        context = self.config.usable_context
        if 0 < context <= len(ids):
            raise UserError(
                f"{where} has {len(ids)} tokens, which fill the model's context of {context}"
            )
        return context - len(ids) if context else 2**31

    def stream(
        self, source: TokenSource, ids: list[int], seed: int, sampling: Sampling
    ) -> Iterator[str]:
        tokens: list[int] = []
        text, shown = "", 0
        for _, token in source([ids], [seed], sampling):
            tokens.append(token)
            text = self._text(ids, tokens)
            if not text.endswith("\ufffd"):  # A character may take several tokens.
                yield text[shown:]
                shown = len(text)
        yield text[shown:]

    def answer(
        self,
        source: TokenSource,
        prompts: list[list[int]],
        seeds: Sequence[int],
        sampling: Sampling,
    ) -> list[str]:
        replies: list[list[int]] = [[] for _ in prompts]
        for index, token in source(prompts, seeds, sampling):
            replies[index].append(token)
        return [self._text(*both) for both in zip(prompts, replies, strict=True)]

    def _text(self, prompt: list[int], tokens: list[int]) -> str:
        # Decoded after the prompt, since SentencePiece drops the space that a text starts with.
        lead = [] if self.chat else prompt
        return self._decode([*lead, *tokens], False)[len(self._decode(lead, False)) :]
