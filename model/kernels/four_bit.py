"""A matrix in bitsandbytes' 4-bit form: a code for each value, and a scale for each block."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 64
BYTES = 0.5 + 4 / BLOCK  # For each value.
AT_ONCE = 2**20  # Values to quantize, so that the fp32 copies of them stay small.


@cache
def bitsandbytes() -> Any:
    """On some CPUs its import would fetch code from the hub and run it, if it found `kernels`."""
    modules: dict[str, Any] = sys.modules
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    hidden, modules["kernels"] = modules.get("kernels"), None
    try:
        return import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        modules.update({"kernels": hidden} if hidden else {})


@dataclass(frozen=True)
class Packed:
    shape: tuple[int, ...]
    codes: Tensor  # [blocks, block / 2], two to a byte
    scales: Tensor  # [blocks]
    kind: str = "nf4"

    @classmethod
    def of(cls, matrix: Tensor, device: torch.device) -> "Packed":
        blocks = -(-matrix.numel() // BLOCK)
        codes = torch.empty(blocks, BLOCK // 2, dtype=torch.uint8, device=device)
        scales, step = torch.empty(blocks, device=device), AT_ONCE // BLOCK
        parts = matrix.flatten().split(AT_ONCE), codes.split(step), scales.split(step)
        for values, own_codes, own_scales in zip(*parts, strict=True):
            values = pad(values.to(device, torch.float32), (0, -len(values) % BLOCK))
            found, state = bitsandbytes().functional.quantize_4bit(
                values, blocksize=BLOCK, quant_type="nf4"
            )
            own_codes.copy_(found.view_as(own_codes))
            own_scales.copy_(state.absmax)
        return cls(tuple(matrix.shape), codes, scales)

    @classmethod
    def published(cls, codes: Tensor, parts: Mapping[str, Tensor]) -> "Packed":
        """As transformers saves it. Scales that were quantized in turn are expanded."""
        functional = bitsandbytes().functional
        state = functional.QuantState.from_dict(dict(parts), codes.device)
        scales = state.absmax
        if state.nested:
            scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
        codes, width = codes.flatten().view(torch.uint8), state.blocksize // 2
        codes = pad(codes, (0, -len(codes) % width)).view(-1, width)
        return cls(tuple(state.shape), codes, scales.float().clone(), state.quant_type)

    def __len__(self) -> int:
        return self.shape[0]

    def to(self, device: torch.device) -> "Packed":
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def unpack(self, rows: slice = slice(None), dtype: torch.dtype = torch.float32) -> Tensor:
        first, last = (row * self.shape[1] for row in rows.indices(len(self))[:2])
        width = 2 * self.codes.shape[1]
        blocks = slice(first // width, -(-last // width))
        codes = self.codes[blocks]
        values = torch.ops.bitsandbytes.dequantize_4bit(
            codes, self.scales[blocks], width, self.kind, (len(codes), width), dtype
        )
        return values.flatten()[first % width :][: last - first].view(-1, self.shape[1])
