"""DeepSpeed's engine and its partitioned state. Every use of a private name is in this module."""

import sys
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from config.deepspeed_import import deepspeed
from config.errors import UserError
from optim.parts import Part
from parallel.splitting import Slice

ZERO_OPTIMIZATION = deepspeed.runtime.zero.config.ZERO_OPTIMIZATION
DistributedAttention = import_module("deepspeed.sequence.layer").DistributedAttention

# This op is compiled on first use on a CPU: half a minute, and an error with no compiler.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# It says this of Muon, which the tests here cover on every stage.
deepspeed.utils.logger.addFilter(lambda record: "untested optimizer" not in record.getMessage())


def refuse_slow_fp16(stage: int) -> None:
    if not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError(
            f"--train.precision is fp16, which DeepSpeed's ZeRO-{stage} cannot do on this "
            "device (fp16.enabled in a DeepSpeed file asks for it too); use bf16 or fp32"
        )


class Partitioner:
    """Hands blank parameters to ZeRO-3 one at a time, which keeps room for this rank's part."""

    def __init__(self, config: dict[str, Any], groups: Any) -> None:
        self.config, self.groups = config, groups
        self.first: Any = None

    def __call__(self, parameter: nn.Parameter) -> None:
        # ZeRO would first send each one whole to all ranks.
        with (
            patch.object(deepspeed.comm, "broadcast", lambda *_: None),
            redirect_stdout(sys.stderr),
        ):
            if self.first is not None:
                self.first.convert_to_zero_parameters(param_list=[parameter])
                return
            self.first = parameter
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
    # For fp32 sums of bf16 gradients on stage 1, DeepSpeed would take another optimizer, with
    # another checkpoint format. ZeRO's own sums them so too, as it does with offload.
    wrapper = ZERO_OPTIMIZATION if config["zero_optimization"].get("stage") else None
    choice = patch.object(
        deepspeed.DeepSpeedEngine, "_do_optimizer_sanity_check", lambda *_: wrapper
    )
    with redirect_stdout(sys.stderr), choice:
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


def equal_part(shape: torch.Size, group: Any) -> tuple[int, int]:
    """The start and the size of this rank's part, as ZeRO-3 cuts a parameter, less its padding."""
    return Slice(dist.get_rank(group), dist.get_world_size(group)).span(shape.numel())


def live_part(parameter: Any, shape: torch.Size, group: Any) -> Part:
    """What ZeRO-3 keeps of a parameter to compute with."""
    return Part(shape, parameter.ds_tensor, 0, *equal_part(shape, group))


def master_parts(
    engine: Any, trained: dict[str, nn.Parameter], shapes: dict[str, torch.Size], group: Any
) -> dict[str, Part]:
    """Where this rank's share of each parameter lies in the optimizer's flat buffers."""
    zero, parts = engine.optimizer, {}
    if not engine.zero_optimization_stage():  # Each rank has all, and answers for a part.
        for name, parameter in trained.items():
            start, size = equal_part(shapes[name], group)
            parts[name] = Part(shapes[name], parameter, start, start, size)
    elif engine.zero_optimization_stage() == 3:
        for name, parameter in trained.items():
            index, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            flat = zero.fp32_partitioned_groups_flat[index]
            parts[name] = Part(shapes[name], flat, offset, *equal_part(shapes[name], group))
    else:
        groups = zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True)
        flats = {id(parameter): flat for members, flat in groups for parameter in members}
        for name, parameter in trained.items():
            where = 0, 0, 0
            if mapping := parameter._hp_mapping:  # type: ignore[attr-defined]
                in_flat, in_whole = mapping.hp_fragment_address, mapping.lp_fragment_address
                where = in_flat.start, in_whole.start, in_whole.numel
            parts[name] = Part(shapes[name], flats[id(parameter)], *where)
    return parts


def checkpoint_files(engine: Any, folder: Path, tag: str, state: dict[str, Any]) -> dict[str, Any]:
    """What the engine's save writes on this rank, by relative path. We write it after the save's
    barriers, where the others would wait for a slow disk, or hang on a full one."""
    files: dict[str, Any] = {}

    def keep(state_dict: Any, path: str) -> None:
        # On stages 0 to 2 this is one more copy of the whole model.
        lean = state_dict | {"module": {}} if "module" in state_dict else state_dict
        files[str(Path(path).relative_to(folder))] = lean

    with patch.multiple(engine.checkpoint_engine, save=keep, makedirs=lambda *_, **__: None):
        engine.save_checkpoint(folder, tag, state, False, exclude_frozen_parameters=True)
    return files
