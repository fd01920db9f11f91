"""How long a save holds up the loop: in the background, and written at once.

python -m benchmarks.commands.saves FLAGS, with the flags of a run that saves at several steps
"""

import sys
import tempfile
import time
from statistics import median
from typing import Any
from unittest.mock import patch

import train
from benchmarks.measure import with_our_allocator
from trainer.saving import Saver
from trainer.sft import SFTrainer


def held_up(flags: list[str], at_once: bool) -> tuple[float, float]:
    """The loop's seconds in a save and in waiting for it; and those in steps, which share the
    cores with the write."""
    waits: dict[int, float] = {}
    steps: dict[int, float] = {}

    def save(saver: Saver, state: Any, take: Any, seconds: Any, save: Any = Saver.save) -> None:
        began = time.perf_counter()
        save(saver, state, take, None if at_once else seconds)
        waits.update({state.step: time.perf_counter() - began} if seconds else {})

    def before_update(saver: Saver, wait: Any = Saver.before_update) -> None:
        began = time.perf_counter()
        wait(saver)
        if waits:
            waits[max(waits)] += time.perf_counter() - began

    def take_step(trainer: SFTrainer, *args: Any, take: Any = SFTrainer.take_step) -> Any:
        found = take(trainer, *args)
        steps[trainer.state.step] = trainer.step_seconds
        return found

    with (
        patch.multiple(Saver, save=save, before_update=before_update),
        patch.object(SFTrainer, "take_step", take_step),
        tempfile.TemporaryDirectory() as folder,
    ):
        train.main([*flags, "--output_dir", folder])
    return median(waits.values()), sum(seconds for step, seconds in steps.items() if step > 1)


def main() -> None:
    for name in ("at once", "in the background"):
        wait, stepping = held_up(sys.argv[1:], name == "at once")
        print(f"{name}: {wait:.2f} s a save; all steps after the first took {stepping:.1f} s")


if __name__ == "__main__":
    with_our_allocator(main)
