"""The source model's log-probabilities, measured once, so that no second model is in memory."""

from collections.abc import Callable, Iterator

import numpy as np

from config.arguments import RunArguments
from config.logs import log
from data.splits import Splits
from data.tokens.lengths import Example
from tasks.base import Host, Task


class WithReference(Task):
    output, has_reference = "log_probabilities", True

    def __init__(self, args: RunArguments) -> None:
        super().__init__(args)
        # By the examples' checksums, which are sorted.
        self._table = {"checksums": np.zeros(0, np.uint64), "log_probabilities": np.zeros((0, 2))}

    def reference(self, examples: list[Example]) -> np.ndarray:
        """[examples, 2], as `ModelRunner.per_document` gives them."""
        checksums = np.array([example.checksum for example in examples], np.uint64)
        return self._table["log_probabilities"][self._table["checksums"].searchsorted(checksums)]

    def to_measure(self, data: Splits) -> Iterator[tuple[np.ndarray, Callable[[int], Example]]]:
        """Sets of examples, each as their checksums and a way to get one."""
        for examples in (data.train, data.evaluated):
            yield examples.column("checksum"), examples.__getitem__

    def prepare(self, data: Splits, host: Host) -> None:
        source = None
        for checksums, example in self.to_measure(data):
            missing = np.flatnonzero(~np.isin(checksums, self._table["checksums"]))
            if not len(missing):  # A checkpoint has brought them.
                continue
            if not source:
                log.info("Measuring the source model's log-probabilities, once")
                source = host.source_model()
            found = source.per_document(map(example, missing.tolist()), self.output)
            new = {"checksums": checksums[missing], "log_probabilities": found}
            table = {name: np.concatenate([old, new[name]]) for name, old in self._table.items()}
            order = np.argsort(table["checksums"], kind="stable")
            self._table = {name: values[order] for name, values in table.items()}

    def state_dict(self) -> dict[str, np.ndarray]:
        return self._table

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self._table = state
