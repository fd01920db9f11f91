"""What a sink is told, and by whom."""

from collections.abc import Callable
from contextlib import suppress

from runs.metrics import Metrics
from runs.store import CheckpointStore


class Sink:
    def rewind(self, step: int) -> None:
        """Training takes up after `step`, so forget the later lines; at 0, all of them."""

    def advance(self, line: Metrics) -> None:
        """Every step's line, also one that is not logged."""

    def log(self, line: Metrics) -> None:
        pass

    def settle(self, step: int) -> None:
        """No rollback will change the lines up to this step."""

    def close(self) -> None:
        pass


class Sinks:
    """All of a run's. Every rank calls this, so that all stop if the first cannot write."""

    def __init__(self, sinks: list[Sink], store: CheckpointStore) -> None:
        self.sinks, self.store = sinks if store.ranks.is_first else [], store

    def rewind(self, step: int) -> None:
        self._write(lambda sink: sink.rewind(step))

    def advance(self, line: Metrics) -> None:
        for sink in self.sinks:
            sink.advance(line)

    def settle(self, step: int) -> None:
        for sink in self.sinks:
            sink.settle(step)

    def log(self, line: Metrics) -> None:
        self._write(lambda sink: sink.log(line))

    def close(self) -> None:
        for sink in self.sinks:
            with suppress(OSError):  # The write that failed has said so.
                sink.close()

    def _write(self, tell: Callable[[Sink], None]) -> None:
        doing = f"writing metrics in {self.store.folder}"
        self.store.write(doing, lambda: list(map(tell, self.sinks)))
