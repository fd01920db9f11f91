"""The keys and values of the sequences that are being generated."""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from model.attention import WithinDocuments


class Places:
    """Where each of the sequences being generated stands. All layers' caches share it."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self.device = lengths, device
        counts = torch.tensor(lengths, device=device)
        boundaries = pad(counts.cumsum(0), (1, 0))
        # Set while the prompts are read, all at once.
        self.prompts: WithinDocuments | None = WithinDocuments(lengths, boundaries.int())
        self.owners = torch.arange(len(lengths), device=device).repeat_interleave(counts)
        self.positions = torch.arange(sum(lengths), device=device) - boundaries[self.owners]
        self.last_rows: Tensor | None = boundaries[1:] - 1
        self.visible: Tensor | None = None

    def advance(self, going: list[int]) -> None:
        """Those that go on get one more token each."""
        self.lengths = [self.lengths[row] + 1 for row in going]
        self.prompts = self.last_rows = self.visible = None
        self.owners = torch.arange(len(going), device=self.device)
        self.positions = torch.tensor(self.lengths, device=self.device) - 1
        if len(set(self.lengths)) > 1:
            slots = torch.arange(max(self.lengths), device=self.device)
            self.visible = slots <= self.positions[:, None, None, None]


class KeyValueCache:
    """One layer's attention while generating: first the prompts, then a token for each."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self.store = torch.empty(0)  # [2, sequences, kv_heads, room, head_dim]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        at, longest = self.places, max(self.places.lengths)
        if at.prompts:
            self.store = k.new_zeros(2, len(at.lengths), k.shape[1], 0, k.shape[2])
        if (lacking := longest - self.store.shape[3]) > 0:
            self.store = pad(self.store, (0, 0, 0, lacking + 256))
        self.store[:, at.owners, :, at.positions] = torch.stack([k, v], 1)
        if at.prompts:
            return at.prompts(q, k, v)
        # The query heads that share a key head attend as if they were so many tokens.
        grouped = q.unflatten(1, (k.shape[1], -1))
        keys, values = self.store[:, :, :, :longest]
        return scaled_dot_product_attention(grouped, keys, values, at.visible).flatten(1, 2)

    def keep(self, rows: list[int]) -> None:
        if len(rows) < self.store.shape[1]:
            self.store = self.store[:, rows]
