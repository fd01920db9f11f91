"""The ways in which a command ends early, each with a message and no traceback."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

CALLER = "LLAMATRAIN_CALLER"


class LlamatrainError(Exception):
    exit_code = 1


class UserError(LlamatrainError):
    """A mistake in a command or its files. The message names the place and the mend."""

    exit_code = 2


class RunError(LlamatrainError):
    """A run that cannot go on: a failed save, a diverged loss, no memory."""


class DivergedError(RunError):
    pass


OUT_OF_MEMORY = """out of memory. These options help, and leave the result as it is:
  --train.micro_batch_size 1            fewer examples in one forward pass
  --model.activation_checkpointing      recompute activations in the backward pass
  --deepspeed_config zero3              under a launcher: share the model out among the ranks
  --deepspeed_config zero3_offload      keep the weights and the optimizer in the host's memory
A shorter --data.seq_len helps too, but makes it another run. The plan verb finds what fits."""


def first_line(error: BaseException) -> str:
    """A library's message, short enough to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    words = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)


@contextmanager
def reported() -> Iterator[None]:
    """Turn an expected error into its message and exit code."""
    try:
        yield
    except LlamatrainError as error:
        _fail(error)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # Piped into `head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        _fail(RunError(OUT_OF_MEMORY))


def tell_caller(**facts: str) -> None:
    """api.py runs a command as a child process, and names a file for what it needs to know."""
    if path := os.environ.get(CALLER):
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps(facts) + "\n")


def _fail(error: LlamatrainError) -> NoReturn:
    tell_caller(error=str(error))
    if CALLER not in os.environ:
        sys.stderr.write(f"error: {error}\n")
    sys.exit(error.exit_code)
