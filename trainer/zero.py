"""DeepSpeed's engine and its partitioned state. Every use of a private name is in this module."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from trainer.files import torch_save

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
with redirect_stdout(sys.stderr):  # Its logger keeps the stream that it finds at import.
    import deepspeed
    from deepspeed import utils

# This op is compiled on first use on a CPU: half a minute, and an error with no compiler.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def supports_fp16() -> bool:
    return bool(deepspeed.get_accelerator().is_fp16_supported())


def start_engine(model: nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> Any:
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # In DeepSpeed's code.
    with redirect_stdout(sys.stderr):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    # A checkpoint holds data only, not copies of DeepSpeed's scripts.
    engine._copy_recovery_script = lambda folder: None
    return engine


def get_master(parameter: nn.Parameter) -> Tensor:
    """The whole fp32 weight. Every rank must ask."""
    return utils.safe_get_full_fp32_param(parameter)


def set_master(parameter: nn.Parameter, value: Tensor) -> None:
    if hasattr(parameter, "ds_tensor"):
        utils.safe_set_local_fp32_param(parameter, _own_part(parameter, value))
    else:
        utils.safe_set_full_fp32_param(parameter, value)


def set_moments(engine: Any, moments: Iterable[tuple[nn.Parameter, dict[str, Tensor]]]) -> None:
    """Give each rank its part of every parameter's optimizer state, one parameter at a time."""
    for number, (parameter, state) in enumerate(moments):
        step = state.pop("step")
        if number == 0:
            _create_state(engine, step, list(state))
        for key, value in state.items():
            if hasattr(parameter, "ds_tensor"):
                utils.safe_set_local_optimizer_state(parameter, _own_part(parameter, value), key)
            else:
                utils.safe_set_full_optimizer_state(parameter, value, key)


@contextmanager
def deferred_write_errors(engine: Any) -> Iterator[None]:
    """Raise a failed write only after the save's barriers, at which the other ranks would hang."""
    errors: list[OSError] = []

    def save(state_dict: Any, path: str) -> None:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            torch_save(state_dict, path)
        except OSError as error:
            errors.append(error)

    engine.checkpoint_engine.save = save
    engine.checkpoint_engine.makedirs = lambda *args, **kwargs: None
    yield
    if errors:
        raise errors[0]


def _own_part(parameter: Any, value: Tensor) -> Tensor:
    """Stage 3's slice for this rank. DeepSpeed's own setter fails where sizes do not divide."""
    size = parameter.ds_tensor.numel()
    part = value.flatten()[size * torch.distributed.get_rank() :][:size]
    return nn.functional.pad(part, (0, size - len(part)))


def _create_state(engine: Any, step: Tensor, keys: list[str]) -> None:
    """The setters write into state that an optimizer would only make in its first step."""
    zero = engine.optimizer
    stage_3 = engine.zero_optimization_stage() == 3
    for flat in (
        zero.fp32_partitioned_groups_flat if stage_3 else zero.single_partition_of_fp32_groups
    ):
        state = {key: torch.zeros_like(flat) for key in keys}
        zero.optimizer.state[flat] = {"step": step.to(flat.device, copy=True), **state}
    if not stage_3:
        zero._hp_optimizer_states_linked = False
        zero._lazy_init_hp_params_optimizer_state()
