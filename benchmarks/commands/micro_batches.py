"""The default micro-batch size against others. Each step is taken at every size in turn, in one
process, so a machine whose speed drifts treats them alike.

python -m benchmarks.commands.micro_batches FLAGS, with the flags of a run in plain PyTorch
"""

import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import train
from benchmarks.measure import with_our_allocator
from data.loader import Step
from trainer.sft import SFTrainer


def main() -> None:
    seconds, default = defaultdict[int, float](float), []

    def train_step(trainer: SFTrainer, step: Step, take: Any = SFTrainer.train_step) -> Any:
        default.append(own := trainer.runner.micro_batch_size)
        sizes = {min(size, trainer.args.batch_size) for size in (own // 2 or 1, own, 2 * own)}
        for size in sorted(sizes, reverse=trainer.state.step % 2 == 0):
            runner = replace(trainer.runner, micro_batch_size=size)
            cut = trainer.task.step(runner, step.examples, [*runner.micro_batches(step.examples)])
            began = time.perf_counter()
            found = take(trainer, cut)
            found[1].item()  # A GPU has finished by then.
            if trainer.state.step:  # The first warms up.
                seconds[size] += time.perf_counter() - began
        return found

    with patch.object(SFTrainer, "train_step", train_step), tempfile.TemporaryDirectory() as folder:
        train.main([*sys.argv[1:], "--train.save", "none", "--output_dir", folder])
    for size in sorted(seconds):
        speed = seconds[default[0]] / seconds[size]
        print(f"micro-batch {size}: {seconds[size]:.1f} s, {speed:.3f} times the default's speed")


if __name__ == "__main__":
    with_our_allocator(main)
