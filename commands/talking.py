"""What `generate` and `chat` share: a model that is ready to be prompted."""

import math
from functools import cached_property

from config.arguments import RunArguments
from config.logs import log
from config.verbs import SamplingArguments
from data.prompts import Prompt
from model.sampling import Sampling, TokenSource
from trainer.hardware import DTYPES, choose_precision
from trainer.loading import (
    load_model,
    open_source,
    require_head,
    stop_ids,
    tokenizer_for_use,
    vocabulary_size,
)
from trainer.ranks import alone
from trainer.speaking import Speaker

USUAL_LENGTH = 256


class Talker(Speaker):
    def __init__(self, args: RunArguments, own: SamplingArguments, raw: bool) -> None:
        self.args, self.own, self.model = args, own, open_source(args.model)
        require_head(self.model, reward=False)
        self.tokenizer = tokenizer_for_use(args.data, self.model)
        chat = bool(self.tokenizer.chat_template) and not raw
        super().__init__(self.tokenizer, self.model.config, chat, args.data.special_tokens_in_text)
        self.thinking = own.thinking

    def encode(self, prompt: Prompt) -> list[int]:
        if self.own.system is not None and prompt.messages[0]["role"] != "system":
            system = {"role": "system", "content": self.own.system}
            prompt = prompt._replace(messages=[system, *prompt.messages])
        return super().encode(prompt)

    def check_room(self, ids: list[int], where: str) -> None:
        if not (asked := self.own.max_new_tokens):
            self.room(ids, where)
            return
        self.config.check_length(len(ids) + asked, "--max_new_tokens")
        if 0 < self.config.context < len(ids):
            log.warning("%s is longer than the model's context of %d", where, self.config.context)

    @property
    def sampling(self) -> Sampling:
        own, context = self.own, self.config.usable_context
        limit = context if context and not own.max_new_tokens else math.inf
        return Sampling(own.max_new_tokens or USUAL_LENGTH, own.temperature, own.top_p, limit)

    @cached_property
    def source(self) -> TokenSource:
        """Loads the weights, so a faulty prompt is refused before that."""
        device, tokenizer = alone().device, self.tokenizer
        dtype = DTYPES[choose_precision(self.args.train.precision, device)]
        model, stops = (
            load_model(self.model, device, dtype),
            stop_ids(tokenizer, self.model, self.chat),
        )
        return TokenSource(model, self.config.n_layers, device, stops, vocabulary_size(tokenizer))
