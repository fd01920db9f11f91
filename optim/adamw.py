"""AdamW, and which parameters decay."""

import torch
from torch import nn

from config.arguments import OptimArguments


def parameter_groups(model: nn.Module) -> list[list[str]]:
    """The names of the trained parameters: those that decay, then those that do not."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    decayed = [name for name, p in trained.items() if p.ndim > 1 and "embed_tokens" not in name]
    return [decayed, [name for name in trained if name not in set(decayed)]]


def build_optimizer(model: nn.Module, args: OptimArguments) -> torch.optim.AdamW:
    assert args.lr is not None
    decays = (args.weight_decay, 0.0)
    groups = [
        # With its initial_lr, a schedule can start at any step.
        {"params": [*map(model.get_parameter, names)], "weight_decay": decay, "initial_lr": args.lr}
        for names, decay in zip(parameter_groups(model), decays, strict=True)
    ]
    return torch.optim.AdamW(groups, args.lr, args.betas, args.eps, fused=True)
