"""train.py, printing the kernels that take most of its last step."""

import sys
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

import train
from trainer.sft import SFTrainer

SHOWN = 20


def main() -> None:
    on_gpu, train_step = torch.cuda.is_available(), SFTrainer.train_step
    profiler = profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])

    def profiled(trainer: SFTrainer, step: Any) -> Any:
        if trainer.state.step + 1 < trainer.plan.rates.steps:
            return train_step(trainer, step)
        with profiler:  # It waits for the device as it ends.
            return train_step(trainer, step)

    with patch.object(SFTrainer, "train_step", profiled):
        train.main(sys.argv[1:])
    kind = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    rows = sorted(
        ((getattr(e, kind), e.count, e.key) for e in profiler.key_averages()), reverse=True
    )
    total = sum(microseconds for microseconds, _, _ in rows)
    print("| Kernel | Calls | ms | Of all kernels' time |\n|---|---|---|---|")
    for microseconds, calls, name in rows[:SHOWN]:
        print(
            f"| `{name[:90]}` | {calls} | {microseconds / 1e3:.1f} | {microseconds / total:.1%} |"
        )


if __name__ == "__main__":
    main()
