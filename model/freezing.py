"""Which parameters the --freeze options mean, and how far down a gradient then flows."""

import re
from collections.abc import Collection

from config.arguments import FreezeArguments
from config.errors import UserError
from model.llama import Llama


def choose_frozen(model: Llama, args: FreezeArguments) -> set[str]:
    count, layers = model.config.n_layers, args.layers or []
    for index in layers:
        if not 0 <= index < count:
            raise UserError(
                f"--freeze.layers has {index}, but the model has layers 0 to {count - 1}"
            )
        if layers.count(index) > 1:
            raise UserError(f"--freeze.layers has {index} twice")
    if (args.all_but_last or 0) > count:
        raise UserError(
            f"--freeze.all_but_last is {args.all_but_last}, but the model has {count} layers"
        )

    last_only = args.all_but_last is not None
    layers = [*layers, *range(count - (args.all_but_last or 0) if last_only else 0)]
    patterns = {
        rf"\.layers\.({'|'.join(map(str, layers))})\.": bool(layers),
        r"embed_tokens": args.embeddings or last_only,
        r"^lm_head": args.head or last_only,
        r"^score": args.head,
        r"norm\.weight$": args.norms,
    }
    # A tied weight has two names, and either freezes it.
    frozen = {
        parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if any(on and re.search(pattern, name) for pattern, on in patterns.items())
    }
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    names = {name for name, parameter in trained.items() if parameter in frozen}
    if len(names) == len(trained):
        raise UserError("the --freeze options leave nothing to train")
    return names


def lowest_trained_layer(trained: Collection[str], layers: int) -> int:
    """No gradient flows below it."""
    if any("embed_tokens" in name for name in trained):
        return 0
    return min((layer for layer in map(layer_of, trained) if layer is not None), default=layers)


def layer_of(name: str) -> int | None:
    found = re.search(r"\.layers\.(\d+)\.", name)
    return int(found[1]) if found else None
