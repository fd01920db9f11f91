"""DeepSpeed, imported quietly. That takes seconds, so this module is imported only when needed."""

import os
import sys
from contextlib import redirect_stdout

import torch

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
with redirect_stdout(sys.stderr):  # Its logger keeps the stream that it finds at import.
    import deepspeed as deepspeed
