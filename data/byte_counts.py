"""The bytes of text that tokens stand for, by which losses under two tokenizers compare."""

import math
import re
from collections import Counter

from transformers import PreTrainedTokenizerFast

from data.examples import Examples
from data.tokenizer import is_byte_level


def scored_bytes(examples: Examples, tokenizer: PreTrainedTokenizerFast) -> int:
    """Special tokens stand for none."""
    counts: Counter[int] = Counter()
    for example in (examples[index] for index in range(len(examples))):
        for start, end in zip(example.spans[::2], example.spans[1::2], strict=True):
            counts.update(example.ids[start:end].tolist())
    added, byte_level = tokenizer.added_tokens_decoder, is_byte_level(tokenizer)

    def size(index: int) -> int:
        if index in added:
            return 0 if added[index].special else len(added[index].content.encode())
        token = tokenizer.backend_tokenizer.id_to_token(index)
        if byte_level:
            return len(token)
        return 1 if re.fullmatch(r"<0x..>", token) else len(token.replace("▁", " ").encode())

    return sum(count * size(index) for index, count in counts.items())


def other_units(loss: float, examples: Examples, size: int) -> dict[str, float]:
    """A mean loss as perplexity, and as bits for each of `size` bytes."""
    bits = loss * int(examples.scored.sum()) / math.log(2)
    return {"perplexity": math.exp(min(loss, 700)), "bits_per_byte": bits / max(size, 1)}
