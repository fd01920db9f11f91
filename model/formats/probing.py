"""A model's output on a fixed text, with one module's weights in memory at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from model.attention import WithinDocuments
from model.config import LlamaConfig
from model.weights import LowRank, empty_model

TOKENS, STRIDE = 16, 61  # Far-apart positions show a wrong rope setting with few tokens.


@torch.no_grad()
def probe(
    config: LlamaConfig,
    read: Callable[[str], Tensor],
    update: Callable[[str], LowRank | None] = lambda name: None,
) -> Tensor:
    """An adapter's `update` is computed beside its matrix, as in training."""
    model = empty_model(config)
    names = {parameter: name for name, parameter in model.named_parameters()}

    def hold(own: dict[str, str], loaded: bool, module: nn.Module, *_: Any) -> None:
        for attribute, name in own.items():
            setattr(module, attribute, nn.Parameter(read(name).float()) if loaded else None)

    def adapt(change: LowRank, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output + change(inputs[0])

    for path, module in model.named_modules():
        if change := update(f"{path}.weight"):
            module.register_forward_hook(partial(adapt, change))
        own = {attribute: names[p] for attribute, p in module.named_parameters(recurse=False)}
        module.register_forward_pre_hook(partial(hold, own, True))
        module.register_forward_hook(partial(hold, own, False))
    ids = torch.linspace(0, config.vocab_size - 1, TOKENS, dtype=torch.float64).long()
    attend = WithinDocuments([TOKENS], torch.tensor([0, TOKENS]))
    hidden = model.model(ids, torch.arange(TOKENS) * STRIDE, [attend] * config.n_layers)
    return (model.score if config.reward else model.lm_head)(hidden)
