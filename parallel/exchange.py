"""Between whole tensors, each on one rank, and the parts of them that all ranks hold.

So a rank reads, writes and sends only its share of a model, and holds one tensor at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from model.weights import Weights
from optim.parts import Part
from parallel.ranks import Ranks
from parallel.splitting import Slice, joined

Shares = Sequence[Sequence[str]]  # The names of each rank's tensors.
NOTHING = torch.zeros(0)


class Exchange:
    def __init__(
        self, ranks: Ranks, shapes: Mapping[str, torch.Size], parts: dict[str, Part]
    ) -> None:
        self.ranks, self.shapes, self.parts = ranks, shapes, parts
        self.spans = ranks.gather({n: range(p.start, p.start + p.size) for n, p in parts.items()})

    def gather(self, shares: Shares) -> Iterator[tuple[str, Tensor | None]]:
        """This rank's share, in fp32. A tensor of which there are no parts is None."""
        step = self.ranks.tensor
        for names in self._rounds(shares):
            own = names[self.ranks.rank]
            parts = map(self.parts.get, names)
            sent = [part.in_buffer(part.flat).cpu() if part else NOTHING for part in parts]
            pieces = self.ranks.all_to_all(sent, [len(spans.get(own, ())) for spans in self.spans])
            if own in self.parts:
                slices = [
                    torch.cat(pieces[t::step]).view(self.parts[own].shape) for t in range(step)
                ]
                yield own, joined(own, slices, self.shapes[own])
            elif own:
                yield own, None

    def scatter(self, shares: Shares, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """This rank's part of every tensor. It reads the `weights` of its share only."""
        step = self.ranks.tensor
        for names in self._rounds(shares):
            sent = [NOTHING] * self.ranks.size
            if own := names[self.ranks.rank]:
                whole = weights(own, self.shapes[own]).float()
                slices = [Slice(t, step).of(own, whole).flatten() for t in range(step)]
                spans = (spans[own] for spans in self.spans)
                sent = [slices[rank % step][s.start : s.stop] for rank, s in enumerate(spans)]
            pieces = self.ranks.all_to_all(sent, [self.parts[n].size if n else 0 for n in names])
            yield from ((name, piece) for name, piece in zip(names, pieces, strict=True) if name)

    def _rounds(self, shares: Shares) -> Iterator[tuple[str, ...]]:
        return zip_longest(*shares, *[()] * (self.ranks.size - len(shares)), fillvalue="")
