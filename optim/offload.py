"""The optimizer's moments in a file, for a machine with too little memory to hold them."""

import mmap
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from more_itertools import constrained_batches

from optim.groups import moment_names

STEP_VALUES = 2**23  # Weights that are updated together, unless one tensor has more.


class Offload:
    """The moments are views of the mapped file, so saving and resuming need not know of it."""

    def __init__(self, optimizer: torch.optim.Optimizer, folder: Path) -> None:
        self.optimizer = optimizer
        groups = optimizer.param_groups
        moments = [(p, name) for g in groups for p in g["params"] for name in moment_names(g)]
        size, start = sum(parameter.nbytes for parameter, _ in moments), 0
        # With no name, the file goes with the process, however that ends.
        with tempfile.TemporaryFile(dir=folder, prefix=".moments-") as file:
            os.posix_fallocate(file.fileno(), 0, size)  # A full disk would later be a crash.
            self.mapped = mmap.mmap(file.fileno(), size)
        with suppress(OSError):  # Where the kernel has huge pages, they make a step far quicker.
            self.mapped.madvise(mmap.MADV_HUGEPAGE)
        for parameter, name in moments:
            # A storage for each, since torch.save touches a whole storage at once.
            span = memoryview(self.mapped)[start : start + parameter.nbytes]
            zeros = torch.frombuffer(span, dtype=parameter.dtype)
            optimizer.state[parameter] |= {"step": torch.zeros(()), name: zeros.view_as(parameter)}
            start += parameter.nbytes

    def step(self) -> None:
        """The optimizer's own step, on a few parameters at a time."""
        groups = self.optimizer.param_groups
        for group in groups:
            for parameters in constrained_batches(
                group["params"], STEP_VALUES, None, torch.numel, False
            ):
                self.optimizer.param_groups = [group | {"params": list(parameters)}]
                self.optimizer.step()
                self.release()
        self.optimizer.param_groups = groups

    def release(self) -> None:
        """Give up the pages that were touched. Their values stay, in the file."""
        self.mapped.madvise(mmap.MADV_DONTNEED)
