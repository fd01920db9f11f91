"""LoRA, through peft."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch

from config.arguments import LoraArguments
from config.errors import UserError
from model.head import TokenTable
from model.kernels.four_bit import bitsandbytes
from model.llama import Llama
from model.weights import TOKEN_ROWS

LINEAR_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def lora_targets(args: LoraArguments) -> list[str]:
    for name in set(args.targets or []) - set(LINEAR_LAYERS):
        raise UserError(
            f"--lora.targets has {name}, which is none of {', '.join(LINEAR_LAYERS)}; "
            "for the embeddings and the head there is --lora.train_embeddings"
        )
    return sorted(set(args.targets or LINEAR_LAYERS))


def peft_config(args: LoraArguments, **more: Any) -> Any:
    bitsandbytes()  # Before peft imports it in the usual way.
    from peft import LoraConfig  # It takes seconds to import.

    return LoraConfig(r=args.rank, lora_alpha=args.alpha, target_modules=lora_targets(args), **more)


def add_adapters(model: Llama, args: LoraArguments, tables: bool, tokens: list[int]) -> None:
    """Leave only the adapters trainable, with a reward head, and with the embeddings and the head:
    whole if `tables`, or else the rows of some `tokens`."""
    settings = peft_config(args)
    from peft import inject_adapter_in_model

    config, model.config = model.config, {}  # type: ignore[assignment]
    with torch.device("meta"):  # peft would take our config for one of transformers'.
        inject_adapter_in_model(settings, model)
    model.config = config
    for module in model.modules():
        if hasattr(module, "lora_A"):
            module.forward = MethodType(_adapted, module)
        elif isinstance(module, TokenTable) and tokens:
            module.token_ids = torch.tensor(tokens)
            module.token_rows = torch.nn.Parameter(module.weight[: len(tokens)])
    model.tie_head()
    whole = r"^score|embed_tokens|^lm_head" if tables else rf"^score|{TOKEN_ROWS}"
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".lora_" in name or bool(re.search(whole, name)))


def _adapted(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """peft's own forward scales the wide output, which takes 7% of a step on a CPU. Under autocast
    it also keeps two more copies of its input."""
    out = layer.base_layer(x)
    narrow = layer.lora_A["default"](x) * layer.scaling["default"]  # [tokens, rank]
    return out + layer.lora_B["default"](narrow)


@contextmanager
def without_adapters(model: torch.nn.Module) -> Iterator[None]:
    """They still run, so that ZeRO-3 meets the modules that it expects."""
    scales: list[Any] = [layer.scaling for layer in model.modules() if hasattr(layer, "lora_A")]
    with ExitStack() as stack:
        for scale in scales:
            stack.callback(scale.update, dict(scale))
            scale.update(dict.fromkeys(scale, 0.0))
        yield
