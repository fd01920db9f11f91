"""The whole verdict on a GPU: the tests, then each timing with the card to itself, then a profile.

It needs no network. What does not fit into --minutes is stopped, and counts as failed.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from subprocess import SubprocessError

import torch

from benchmarks import measure
from benchmarks.compare import WARM_UP, compare, our_flags
from benchmarks.inputs import make_inputs
from benchmarks.works import GPU_WORKS, Work, llama

TESTS_SHARE = 0.45  # Of the time.
TIMED_STEPS = 3


def tests(seconds: float, rehearsal: bool) -> bool:
    workers = "2" if rehearsal else "6"
    command = f"-m pytest -q --tb=short -n {workers} --dist loadgroup tests/test_gpu.py".split()
    environment = os.environ | {"LLAMATRAIN_GPU_TESTS": "rehearsal" if rehearsal else "1"}
    with measure.within(seconds):
        print(measure.measure([sys.executable, *command], environment).output)
    return True


def kernels(work: Work, root: Path) -> bool:
    work = replace(work, batch_size=8)
    inputs, folder = make_inputs(work, WARM_UP + 1, None, root), tempfile.mkdtemp(dir=root)
    flags = our_flags(work, work.entrants[0], inputs, folder)
    print(f"\nA step of {work.batch_size} examples of the first work.\n")
    print(measure.measure([sys.executable, "-m", "benchmarks.kernels", *flags]).output)
    return True


def shrunk(work: Work) -> Work:
    seq_len = 64 if work.kind == "text" else work.seq_len
    return replace(work, shape=llama(32, 2, 4, 2, 64, 300), seq_len=seq_len)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--rehearsal", action="store_true", help="on a CPU, with tiny shapes")
    args = parser.parse_args()
    if not (args.rehearsal or torch.cuda.is_available()):
        raise SystemExit("torch sees no GPU; --rehearsal runs the same on a CPU")
    os.environ["HF_HUB_OFFLINE"] = "1"
    works = {name: shrunk(work) if args.rehearsal else work for name, work in GPU_WORKS.items()}
    verdicts, seconds = {}, 60 * args.minutes
    with tempfile.TemporaryDirectory() as folder, measure.within(seconds):
        timing = partial(compare, only="best", steps=WARM_UP + TIMED_STEPS, root=Path(folder))
        stages: dict[str, Callable[[], bool]] = {
            "tests": partial(tests, TESTS_SHARE * seconds, args.rehearsal),
            **{name: partial(timing, work) for name, work in works.items()},
            "kernels": partial(kernels, works["gpu"], Path(folder)),
        }
        for name, stage in stages.items():
            began = time.monotonic()
            try:
                verdict = "passed" if stage() else "FAILED: a peer failed, or has another loss"
            except SubprocessError as error:
                verdict = f"FAILED: {type(error).__name__}"
            verdicts[name] = f"{verdict}, in {time.monotonic() - began:.0f} s"
    print("", *(f"{name:12}{verdict}" for name, verdict in verdicts.items()), sep="\n")
    if any("FAILED" in verdict for verdict in verdicts.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
