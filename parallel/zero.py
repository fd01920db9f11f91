"""DeepSpeed's engine and its partitioned state. Every use of a private name is in this module."""

import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from config.deepspeed_import import deepspeed
from config.errors import UserError
from optim.parts import Part

utils = deepspeed.utils
ColumnParallel = deepspeed.module_inject.layers.ColumnParallel
RowParallel = deepspeed.module_inject.layers.RowParallel
DistributedAttention = import_module("deepspeed.sequence.layer").DistributedAttention

# This op is compiled on first use on a CPU: half a minute, and an error with no compiler.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# It says this of Muon, which the tests here cover on every stage.
utils.logger.addFilter(lambda record: "untested optimizer" not in record.getMessage())


def refuse_slow_fp16(stage: int) -> None:
    if not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError(
            f"--train.precision is fp16, which DeepSpeed's ZeRO-{stage} cannot do on this "
            "device (fp16.enabled in a DeepSpeed file asks for it too); use bf16 or fp32"
        )


class Partitioner:
    """Hands parameters to ZeRO-3 one at a time, which then keeps this rank's share of each."""

    def __init__(self, config: dict[str, Any], groups: Any) -> None:
        self.config, self.groups = config, groups
        self.first: Any = None

    def __call__(self, parameter: nn.Parameter) -> None:
        if self.first is not None:
            self.first.convert_to_zero_parameters(param_list=[parameter])
            return
        self.first = parameter
        with redirect_stdout(sys.stderr):
            deepspeed.zero.Init(
                module=nn.ParameterList([parameter]),
                data_parallel_group=self.groups.zero,
                dtype=parameter.dtype,
                config_dict_or_path=self.config,
                mpu=self.groups,
            )


def start_engine(
    model: nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any], groups: Any
) -> Any:
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # In DeepSpeed's code.
    with redirect_stdout(sys.stderr):
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=config, mpu=groups
        )
    # A checkpoint holds data only, not copies of DeepSpeed's scripts.
    engine._copy_recovery_script = lambda folder: None
    if engine.zero_optimization_stage() in (1, 2):
        engine.optimizer.process_gradients = _in_fixed_order(
            engine.optimizer.process_gradients, [p for p in model.parameters() if p.requires_grad]
        )
    return engine


def _in_fixed_order(process: Callable[..., None], trained: list[nn.Parameter]) -> Any:
    """Hand gradients to ZeRO from the last parameter to the first, however they arrive.

    ZeRO sums buckets by position. A compiled block gives many gradients at once, and autograd
    then takes them in an order that depends on the rest of that rank's graph.
    """
    due, arrived = deque(reversed(trained)), dict[nn.Parameter, int]()

    def receive(parameter: nn.Parameter, group: int) -> None:
        assert parameter not in arrived, "a trained parameter got no gradient in the last pass"
        arrived[parameter] = group
        while due[0] in arrived:
            process(due[0], arrived.pop(due[0]))
            due.rotate(-1)

    return receive


def mark_as_split(parameter: Any, is_split: bool) -> None:
    """In the gradient's norm, DeepSpeed counts once what each tensor peer holds whole."""
    parameter.tensor_model_parallel = is_split


def get_master(parameter: nn.Parameter) -> Tensor:
    """The whole fp32 weight. Every rank must ask."""
    return utils.safe_get_full_fp32_param(parameter)


def find_parts(
    engine: Any, trained: dict[str, nn.Parameter], shapes: dict[str, torch.Size]
) -> dict[str, Part]:
    """Where this rank's share of each parameter lies in the optimizer's flat buffers."""
    zero, parts = engine.optimizer, {}
    if engine.zero_optimization_stage() == 3:
        for name, parameter in trained.items():
            group, offset, size = zero.grad_position[zero.get_param_id(parameter)]
            start = size * torch.distributed.get_rank(zero.dp_process_group)
            size = max(min(size, shapes[name].numel() - start), 0)  # The rest is padding.
            flat = zero.fp32_partitioned_groups_flat[group]
            parts[name] = Part(shapes[name], flat, offset, start, size)
        return parts
    groups = zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True)
    flats = {id(parameter): flat for group, flat in groups for parameter in group}
    for name, parameter in trained.items():
        where = 0, 0, 0
        if mapping := parameter._hp_mapping:  # type: ignore[attr-defined]
            in_flat, in_whole = mapping.hp_fragment_address, mapping.lp_fragment_address
            where = in_flat.start, in_whole.start, in_whole.numel
        parts[name] = Part(shapes[name], flats[id(parameter)], *where)
    return parts


@contextmanager
def deferred_write_errors(engine: Any, write: Callable[[Any, str], None]) -> Iterator[None]:
    """Raise a failed write only after the save's barriers, at which the other ranks would hang."""
    errors: list[OSError] = []

    def save(state_dict: Any, path: str) -> None:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write(state_dict, path)
        except OSError as error:
            errors.append(error)

    engine.checkpoint_engine.save = save
    engine.checkpoint_engine.makedirs = lambda *args, **kwargs: None
    yield
    if errors:
        raise errors[0]
