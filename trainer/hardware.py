"""The settings that depend on the machine: precision and the micro-batch size."""

import ctypes
import math
import os
import platform

import numpy as np
import psutil
import torch

from config.arguments import Precision, RunArguments
from config.errors import UserError
from data.examples import Examples
from model.config import LlamaConfig
from trainer.ranks import Ranks

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# More tokens than this in one pass make it no faster.
ENOUGH_TOKENS = {"cpu": 2048, "cuda": 16384}


def choose_precision(asked: Precision, device: torch.device) -> Precision:
    if device.type == "cuda":
        fast = torch.cuda.get_device_capability(device) >= (8, 0)
        if asked == "bf16" and not fast:
            raise UserError("--train.precision is bf16, which this GPU lacks; use fp16 or fp32")
    else:  # Without matrix units for it, bf16 is up to ten times slower than fp32.
        fast = bool(torch.cpu.get_capabilities().get("amx_bf16"))
    return asked if asked != "auto" else "bf16" if fast else "fp32"


def choose_micro_batch_size(
    args: RunArguments, config: LlamaConfig, examples: Examples, ranks: Ranks
) -> int:
    """As many of the longer examples as keep the activations within a quarter of the memory."""
    if ranks.device.type == "cuda":
        memory = torch.cuda.get_device_properties(ranks.device).total_memory
    else:
        memory = psutil.virtual_memory().total // ranks.size
    block = 12 * config.dim + 4 * config.ffn_dim
    if args.model.activation_checkpointing:
        values = config.n_layers * 2 * config.dim + block
    else:
        values = config.n_layers * block
    per_token = values * (4 if args.train.precision == "fp32" else 3)
    tokens = min(memory // 4 // per_token, ENOUGH_TOKENS[ranks.device.type])
    fits = max(tokens // int(np.percentile(examples.lengths, 75)), 1)

    share = math.ceil(args.train.batch_size / ranks.size)
    return min(ranks.gather(math.ceil(share / math.ceil(share / fits))))


def keep_freed_memory() -> None:
    """Tell glibc to reuse large blocks. By default it hands each activation back to the kernel,
    and every step pays again for zeroed pages."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        mmap_max, trim_threshold = -4, -1  # M_MMAP_MAX and M_TRIM_THRESHOLD in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
