"""Text to token ids, where only a template can write a special token.

The tokenizer is copied and told to read every special token's spelling as plain text. Each special
token gets a secret alias instead, which is put in for the spellings that the template wrote.
"""

import re
import secrets
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

Ids = NDArray[np.int32]
# Data that was made for one family of models is trained on others.
USUAL_STOPS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<｜end▁of▁sentence｜>", "</s>"),
)


class Codec:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        opening = self.backend.encode("a").ids[:1]
        self.bos: list[int] = opening if opening == [tokenizer.bos_token_id] else []
        self.eos: int = tokenizer.eos_token_id
        self.vocabulary_size = max(self.backend.get_vocab().values()) + 1
        self._stops = (tokenizer.eos_token, *USUAL_STOPS)

        added = self.backend.get_added_tokens_decoder()
        special = {index: token for index, token in added.items() if token.special}
        secret = f"\ufdd0{secrets.token_hex(8)}"
        self._guard, self._seam = f"{secret}-\ufdd1", f"{secret}+\ufdd1"
        self._aliases = {token.content: f"{secret}{i}\ufdd1" for i, token in special.items()}
        spellings = sorted(self._aliases, key=len, reverse=True)
        self._spellings = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._ending = re.compile(rf"(?:{secret}\d+\ufdd1|.)\Z", re.DOTALL)

        self.backend.encode_special_tokens = True
        aliases = [AddedToken(self._seam, normalized=False)]
        for token in special.values():
            edges = {"lstrip": token.lstrip, "rstrip": token.rstrip}
            aliases.append(AddedToken(self._aliases[token.content], normalized=False, **edges))
        self.backend.add_tokens(aliases)
        self._real_ids = np.arange(max(self.backend.get_vocab().values()) + 1, dtype=np.int32)
        for index, token in special.items():
            self._real_ids[self.backend.token_to_id(self._aliases[token.content])] = index
        self._encode_one = lru_cache(maxsize=4096)(lambda text: self._encode([text])[0])

    def spells_special(self, text: str) -> bool:
        return bool(self._spellings.search(text))

    def without_stop(self, reply: str, end_of_turn: str | None = None) -> str:
        """A reply less the stop tokens that close it, unless nothing else would be left."""
        stops = [
            s for s in (end_of_turn, *self._stops) if s and not (s == "</s>" and "<s>" in reply)
        ]
        while stop := next(filter(reply.rstrip().endswith, stops), None):
            if not (rest := reply.rstrip().removesuffix(stop)).strip():
                break
            reply = rest
        return reply

    def hidden(self, spelling: str) -> str:
        """So that neither a template nor `activate` finds it."""
        return self._guard.join(spelling)

    def guard(self, value: Any) -> Any:
        """Users' text, or a structure of it, with its special spellings hidden from `activate`."""
        if isinstance(value, str):
            return self._spellings.sub(lambda found: self.hidden(found[0]), value)
        if isinstance(value, dict):
            return {self.guard(key): self.guard(inner) for key, inner in value.items()}
        return [self.guard(inner) for inner in value] if isinstance(value, list) else value

    def activate(self, text: str) -> str:
        """Make the unguarded spellings count as special tokens."""
        aliased = self._spellings.sub(lambda found: self._aliases[found[0]], text)
        return aliased.replace(self._guard, "")

    def encode(self, texts: Sequence[str], before: Sequence[str]) -> list[Ids]:
        """Each text as it is tokenized after its `before`, but never merged with that.

        Tokenized alone, a text would get SentencePiece's leading space.
        """
        leads = [found[0] if (found := self._ending.search(text[-40:])) else "" for text in before]
        joined = self._encode([lead + text for lead, text in zip(leads, texts, strict=True)])
        encoded = []
        for lead, text, ids in zip(leads, texts, joined, strict=True):
            own = self._encode_one(lead)
            apart = ids[: len(own)] == own
            ids = ids[len(own) :] if apart else self._encode([self._seam + text])[0][1:]
            encoded.append(self._real_ids[np.array(ids, dtype=np.int32)])
        return encoded

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [e.ids for e in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
