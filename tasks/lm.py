"""Next-token prediction: the mean loss of the scored tokens, in text or in chats."""

import math

from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from data.batch import Batch
from data.examples import Examples
from data.records.schemas import CHATS_OR_TEXT
from data.statistics import scored_bytes
from data.tokens.lengths import Example
from tasks.base import Task


class LanguageModelling(Task):
    about = "next-token prediction"
    records, output, unit = CHATS_OR_TEXT, "loss", "tokens"

    def sums(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return {"loss": model(batch, self.output)}

    def count(self, examples: list[Example]) -> int:
        return sum(example.scored for example in examples)

    def in_other_units(
        self, loss: float, examples: Examples, tokenizer: PreTrainedTokenizerFast
    ) -> dict[str, float]:
        bits = loss * int(examples.scored.sum()) / math.log(2)
        size = max(scored_bytes(examples, tokenizer), 1)
        return {"perplexity": math.exp(min(loss, 700)), "bits_per_byte": bits / size}
