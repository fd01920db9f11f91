"""The optimizer, and which parameters it treats alike."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn

from config.arguments import OptimArguments
from optim.muon import AdamW, Muon


class Group(NamedTuple):
    names: list[str]
    settings: dict[str, Any]


def parameter_groups(
    model: nn.Module, args: OptimArguments, lr: float, released: Collection[str]
) -> list[Group]:
    """Released weights get groups of their own, since their count of steps starts later."""
    muon_decay = args.weight_decay if args.muon_weight_decay is None else args.muon_weight_decay
    kinds: dict[str, dict[str, Any]] = {
        "decayed": {"lr": lr, "weight_decay": args.weight_decay},
        "undecayed": {"lr": lr, "weight_decay": 0.0},
        "muon": {
            "lr": lr if args.muon_lr is None else args.muon_lr,
            "weight_decay": muon_decay,
            "muon_momentum": args.muon_momentum,
            "muon_steps": args.muon_steps,
        },
    }

    def kind_of(name: str, parameter: nn.Parameter) -> str:
        if parameter.ndim < 2 or "embed_tokens" in name:
            return "undecayed"
        return "muon" if args.name == "muon" and ".layers." in name else "decayed"

    names = {(late, kind): list[str]() for late in (False, True) for kind in kinds}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            names[name in released, kind_of(name, parameter)].append(name)
    return [Group(members, kinds[kind]) for (_, kind), members in names.items() if members]


def moment_names(settings: dict[str, Any]) -> tuple[str, ...]:
    """What the optimizer keeps for each parameter of a group, beside the count of steps."""
    return ("momentum",) if "muon_steps" in settings else ("exp_avg", "exp_avg_sq")


def build_optimizer(
    model: nn.Module, groups: list[Group], args: OptimArguments, fast_bf16: bool
) -> AdamW:
    listed = [
        # With its initial_lr, a schedule can start at any step.
        {"params": [*map(model.get_parameter, names)], "initial_lr": settings["lr"], **settings}
        for names, settings in groups
    ]
    if args.name == "adamw":
        return AdamW(listed, betas=args.betas, eps=args.eps, fused=True)
    muon = Muon(listed, betas=args.betas, eps=args.eps, fused=True)
    muon.dtype = torch.bfloat16 if fast_bf16 else torch.float32
    return muon
