"""One rank's share of a parameter, where ZeRO keeps parameters cut up in flat buffers."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Part:
    shape: torch.Size  # Of the whole parameter.
    flat: Tensor  # The optimizer's master buffer. Its gradient and state are laid out alike.
    offset: int  # In the buffer.
    start: int  # In the flattened parameter.
    size: int  # May be 0.

    def in_buffer(self, buffer: Tensor) -> Tensor:
        return buffer.detach().view(-1)[self.offset : self.offset + self.size]

    def in_whole(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1)[self.start : self.start + self.size]

    def take(self, buffer: Tensor, whole: Tensor) -> None:
        self.in_buffer(buffer).copy_(self.in_whole(whole))
