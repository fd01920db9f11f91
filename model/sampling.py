"""Generating tokens, one at a time, with a key-value cache."""

from collections.abc import Collection, Iterator, Sequence

import torch

from model.attention import KeyValueCache
from model.llama import Llama


@torch.inference_mode()
def generate(
    model: Llama,
    prompt: Sequence[int],
    *,
    max_new_tokens: int,
    temperature: float,
    stop_ids: Collection[int],
    vocab_size: int,
    seed: int,
) -> Iterator[int]:
    """The tokens after `prompt`, up to a stop token. Ids from `vocab_size` up are never chosen."""
    device = model.lm_head.weight.device
    generator = torch.Generator(device).manual_seed(seed)
    caches = [KeyValueCache() for _ in range(model.config.n_layers)]
    input_ids = torch.tensor(prompt, device=device)
    for _ in range(max_new_tokens):
        positions = torch.arange(len(input_ids), device=device) + caches[0].length
        hidden = model.model(input_ids, positions, caches)
        logits = model.lm_head(hidden[-1])[:vocab_size].float()
        if temperature == 0:
            input_ids = logits.argmax()[None]
        else:
            probabilities = ((logits - logits.max()) / temperature).softmax(-1)
            input_ids = torch.multinomial(probabilities, 1, generator=generator)
        token = int(input_ids)
        if token in stop_ids:
            return
        yield token
