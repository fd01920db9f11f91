"""What one rank has to write of a checkpoint. Once it is `copied`, training may go on."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves


class Snapshot(NamedTuple):
    weights: Iterable[tuple[str, Tensor]]  # As the writer deals them. Each may be gathered in turn.
    task_state: dict[str, np.ndarray]
    optimizer_files: dict[str, Any]  # What torch.save is to write, by relative path.
    after_write: Callable[[], None] = lambda: None

    @property
    def optimizer_bytes(self) -> int:
        return sum(x.nbytes for x in tree_leaves(self.optimizer_files) if isinstance(x, Tensor))

    def copied(self) -> "Snapshot":
        """On the host. A tensor that two files hold is copied once."""
        copies: dict[object, Tensor] = {}

        def on_host(x: Tensor) -> Tensor:
            known = copies.get(_place(x))
            return x.detach().to("cpu", copy=True) if known is None else known

        tensors = [x for x in tree_leaves(self.optimizer_files) if isinstance(x, Tensor)]
        copies |= {_place(x): on_host(x) for x in tensors}
        files = copy.deepcopy(self.optimizer_files, {id(x): on_host(x) for x in tensors})
        return Snapshot([(name, on_host(x)) for name, x in self.weights], self.task_state, files)


def _place(x: Tensor) -> object:
    return x.data_ptr(), x.dtype, x.shape, x.stride()
