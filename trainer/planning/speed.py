"""The arithmetic in a step, and the share of the device's peak that it amounts to."""

import re
from collections.abc import Collection

import numpy as np
import torch

from data.examples import Indices
from data.tokens.lengths import Example
from model.freezing import layer_of, lowest_trained_layer
from model.llama import Llama
from parallel.ranks import Ranks

# The makers' figures for dense half precision, in TFLOP/s. The first match counts.
PEAKS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL|H200 NVL": 835,
    "H100|H200|H800|GH200": 989,
    "A100|A800": 312,
    "L40S": 362,
    "RTX 4090": 165,
    "A40": 150,
    "A10|V100": 125,
    "L4": 121,
    "RTX 3090": 71,
    "T4": 65,
}


class Arithmetic:
    """Counts the matrix products that training needs: none that are recomputed or masked out."""

    def __init__(self, model: Llama, trained: Collection[str]) -> None:
        config, lowest = model.config, lowest_trained_layer(trained, model.config.n_layers)
        self.per_token = self.per_scored = 0
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2 and (layer := layer_of(name)) is not None:
                passes = 1 + (layer >= lowest) + (name in trained)
                self.per_token += 2 * passes * parameter.numel()
        if not config.reward:
            head = "model.embed_tokens.weight" if config.tie_embeddings else "lm_head.weight"
            self.per_scored = (6 if head in trained else 4) * config.vocab_size * config.dim
        layer_passes = config.n_layers + 2 * (config.n_layers - lowest)
        self.per_square = 2 * config.n_heads * config.head_dim * layer_passes

    def flops(self, lengths: Indices, scored: Indices, documents: int = 1) -> float:
        """Of examples that each hold so many `documents`."""
        squares = float((lengths.astype(float) ** 2).sum()) / documents
        linear = self.per_token * int(lengths.sum()) + self.per_scored * int(scored.sum())
        return linear + self.per_square * squares


class Meter:
    """A step's speed, as metrics."""

    def __init__(self, model: Llama, documents: int, precision: str, ranks: Ranks) -> None:
        trained = {name for name, p in model.named_parameters() if p.requires_grad}
        self.arithmetic, self.documents, self.ranks = Arithmetic(model, trained), documents, ranks
        self.peak = peak_flops(ranks.device, precision)

    def read(self, examples: list[Example], seconds: float) -> dict[str, float]:
        lengths, scored = np.array([(e.length, e.scored) for e in examples]).reshape(-1, 2).T
        flops = self.arithmetic.flops(lengths, scored, self.documents) / seconds / self.ranks.size
        line = {"tokens_per_second": int(lengths.sum()) / seconds, "tflops": flops / 1e12}
        if self.peak:
            line["mfu"] = flops / self.peak
        if self.ranks.device.type == "cuda":
            line["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9
        return line


def peak_flops(device: torch.device, precision: str) -> float | None:
    if device.type != "cuda" or precision == "fp32":
        return None
    name = torch.cuda.get_device_name(device)
    peaks = (peak for gpu, peak in PEAKS.items() if re.search(rf"\b({gpu})\b", name))
    return next((1e12 * peak for peak in peaks), None)
