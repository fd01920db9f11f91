"""What depends on the machine: memory and precision."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from config.arguments.training import Precision
from config.errors import UserError
from parallel.ranks import Ranks


class Machine(NamedTuple):
    """The one at hand, or one to plan for."""

    ranks: int
    device: str
    memory: int  # Bytes that a rank has on its device.
    fast_bf16: bool

    @classmethod
    def of(cls, ranks: Ranks, neighbours: int = 0) -> "Machine":
        memory = min(ranks.gather(device_memory(ranks.device, neighbours or ranks.on_this_node)))
        if ranks.device.type == "cuda":
            fast = torch.cuda.get_device_capability(ranks.device) >= (8, 0)
        else:  # Without matrix units for it, bf16 is up to ten times slower than fp32.
            fast = bool(torch.cpu.get_capabilities().get("amx_bf16"))
        return cls(ranks.size, ranks.device.type, memory, fast)

    def precision(self, asked: Precision) -> str:
        if asked == "bf16" and self.device == "cuda" and not self.fast_bf16:
            raise UserError("--train.precision is bf16, which this GPU lacks; use fp16 or fp32")
        return asked if asked != "auto" else "bf16" if self.fast_bf16 else "fp32"


def free_memory(neighbours: int) -> int:
    """The host's bytes that one rank may still take."""
    own = device_memory(torch.device("cpu"), neighbours) - psutil.Process().memory_info().rss
    return min(own, psutil.virtual_memory().available // neighbours)


def device_memory(device: torch.device, neighbours: int) -> int:
    """The bytes that one rank has. On a CPU, the ranks of a machine share them."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    memory = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # A container's limit.
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory // neighbours
