"""The keys and values of the sequences that are being generated."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from data.batch import share_prefixes
from model.attention import Attend, WithinDocuments, over_shared

SPARE_TOKENS = 64


class Pass(NamedTuple):
    """What the model reads at once: a token of each running sequence, and then new prompts."""

    input_ids: Tensor
    positions: Tensor
    scored: Tensor | None  # Each sequence's last token, unless those are all.


class KeyValueCache:
    """The running sequences fill its first slots, and those that join take the next."""

    def __init__(self, layers: int, slots: int, device: torch.device) -> None:
        self.slots, self.device = slots, device
        self.lengths: list[int] = []
        self.stores = [torch.empty(0)] * layers  # [2, slots, kv_heads, room, head_dim]
        self.attends: list[Attend] = [partial(self._attend, layer) for layer in range(layers)]

    def prepare(self, tokens: list[int], prompts: Sequence[tuple[int, ...]]) -> Pass:
        """Equal prompts, and beginnings that prompts share, are read once."""
        tensor, count = partial(torch.tensor, device=self.device), len(tokens)
        positions, self.running = list(self.lengths), count
        self.lengths = [length + 1 for length in self.lengths]
        self.seen, self.visible = max(self.lengths, default=0), None
        if len(set(self.lengths)) > 1:
            slots = torch.arange(self.seen, device=self.device)
            self.visible = slots <= tensor(positions)[:, None, None, None]
        self.places = tensor(range(count)), tensor(positions)
        self.among_prompts: Attend | None = None
        if not prompts:
            return Pass(tensor(tokens), self.places[1], None)

        distinct = list(dict.fromkeys(prompts))
        lengths, ids = list(map(len, distinct)), np.fromiter(chain(*distinct), np.int64)
        ends = np.cumsum([0, *lengths])
        computed, rows = share_prefixes(ids, ends.tolist()) or [np.arange(len(ids))] * 2
        within = WithinDocuments(lengths, tensor(ends, dtype=torch.int32))
        self.among_prompts = over_shared(within, tensor(computed), tensor(rows))
        own_rows = dict(zip(distinct, np.split(count + rows, ends[1:-1]), strict=True))
        self.sources = tensor([*range(count), *chain(*(own_rows[p].tolist() for p in prompts))])
        owners = [slot for slot, prompt in enumerate(prompts, count) for _ in prompt]
        counting = chain(*(range(len(prompt)) for prompt in prompts))
        self.places = tensor([*range(count), *owners]), tensor([*positions, *counting])
        self.lengths += map(len, prompts)
        positions += np.concatenate([*map(np.arange, lengths)])[computed].tolist()
        last = [*range(count), *(int(own_rows[prompt][-1]) for prompt in prompts)]
        return Pass(tensor(tokens + ids[computed].tolist()), tensor(positions), tensor(last))

    def keep(self, slots: list[int]) -> list[int]:
        """The last of these move into the others' slots. Returns them in their new order."""
        kept, movers = set(slots), [slot for slot in slots if slot >= len(slots)]
        holes = [slot for slot in range(len(slots)) if slot not in kept]
        for store in self.stores if holes else ():
            store[:, holes] = store[:, movers]
        moved = dict(zip(holes, movers, strict=True))
        order = [moved.get(slot, slot) for slot in range(len(slots))]
        self.lengths = [self.lengths[slot] for slot in order]
        return order

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        store, count, (owners, positions) = self.stores[layer], self.running, self.places
        if store.ndim == 1:
            store = k.new_zeros(2, self.slots, k.shape[1], 0, k.shape[2])
        if (lacking := max(self.lengths) - store.shape[3]) > 0:
            store = self.stores[layer] = pad(store, (0, 0, 0, lacking + SPARE_TOKENS))
        new = torch.stack([k, v], 1)
        store[:, owners, :, positions] = new[self.sources] if self.among_prompts else new
        parts = []
        if count:  # The query heads that share a key head attend as if they were so many tokens.
            grouped = q[:count].unflatten(1, (k.shape[1], -1))
            keys, values = store[:, :count, :, : self.seen]
            parts += [
                scaled_dot_product_attention(grouped, keys, values, self.visible).flatten(1, 2)
            ]
        if self.among_prompts:
            parts += [self.among_prompts(q[count:], k[count:], v[count:])]
        return parts[0] if len(parts) == 1 else torch.cat(parts)
