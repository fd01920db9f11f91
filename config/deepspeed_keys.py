"""The keys of a DeepSpeed file that work here. Any other is refused, so none is ignored."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Rule = tuple[Callable[[Any], bool], str]


def one_of(*allowed: Any) -> Rule:
    def holds(value: Any) -> bool:
        return (value.lower() if isinstance(value, str) else value) in allowed

    return holds, " or ".join(str(value).lower() for value in allowed)


def or_auto(rule: Rule) -> Rule:
    return lambda value: value == "auto" or rule[0](value), f'{rule[1]} or "auto"'


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


NUMBER: Rule = (_is_number, "a number")
WHOLE: Rule = (lambda v: type(v) is int and v >= 0, "a whole number")
COUNT: Rule = (lambda v: type(v) is int and v > 0, "a whole number above 0")
PAIR: Rule = (lambda v: type(v) is list and len(v) == 2 and all(map(_is_number, v)), "two numbers")
SWITCH = one_of(True, False)
ZERO = "zero_optimization."
SCHEDULERS = {
    "WarmupLR": "warmup_min_lr warmup_max_lr",
    "WarmupDecayLR": "warmup_min_lr warmup_max_lr total_num_steps",
    "WarmupCosineLR": "warmup_min_ratio cos_min_ratio total_num_steps",
}


def _each(prefix: str, names: str, rule: Rule) -> dict[str, Rule]:
    return {prefix + name: rule for name in names.split()}


RULES: dict[str, Rule] = {
    **_each("", "train_batch_size train_micro_batch_size_per_gpu", or_auto(COUNT)),
    "gradient_accumulation_steps": or_auto(COUNT),
    "gradient_clipping": or_auto(NUMBER),
    "steps_per_print": NUMBER,
    **_each("", "wall_clock_breakdown memory_breakdown dump_state", SWITCH),
    **_each("", "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", SWITCH),
    "prescale_gradients": one_of(False),
    **_each(
        "", "communication_data_type data_types.grad_accum_dtype", one_of("fp32", "bf16", "fp16")
    ),
    "tensor_parallel.autotp_size": WHOLE,
    **_each("", "bf16.enabled fp16.enabled fp16.auto_cast", or_auto(SWITCH)),
    **_each("fp16.", "loss_scale loss_scale_window initial_scale_power", NUMBER),
    **_each("fp16.", "hysteresis min_loss_scale", NUMBER),
    "fp16.consecutive_hysteresis": SWITCH,
    "optimizer.type": one_of("adamw", "adam"),
    **_each("optimizer.params.", "lr eps weight_decay", or_auto(NUMBER)),
    "optimizer.params.betas": or_auto(PAIR),
    "optimizer.params.torch_adam": SWITCH,
    **_each("optimizer.params.", "adam_w_mode bias_correction", one_of(True)),
    "scheduler.type": (lambda v: isinstance(v, str) and v in SCHEDULERS, " or ".join(SCHEDULERS)),
    **_each("scheduler.params.", "warmup_min_lr warmup_max_lr", or_auto(NUMBER)),
    **_each("scheduler.params.", "warmup_num_steps total_num_steps", or_auto(WHOLE)),
    **_each("scheduler.params.", "warmup_min_ratio cos_min_ratio", NUMBER),
    "scheduler.params.warmup_type": one_of("log", "linear"),
    "zero_optimization.stage": (lambda v: type(v) is int and v in range(4), "0, 1, 2 or 3"),
    **_each(ZERO, "reduce_bucket_size stage3_prefetch_bucket_size", or_auto(NUMBER)),
    **_each(ZERO, "stage3_param_persistence_threshold", or_auto(NUMBER)),
    **_each(ZERO, "allgather_bucket_size sub_group_size", NUMBER),
    **_each(ZERO, "stage3_max_live_parameters stage3_max_reuse_distance", NUMBER),
    **_each(ZERO, "allgather_partitions overlap_comm reduce_scatter contiguous_gradients", SWITCH),
    **_each(ZERO, "round_robin_gradients gather_16bit_weights_on_model_save", SWITCH),
    **_each(ZERO, "stage3_gather_16bit_weights_on_model_save", SWITCH),
    **_each(ZERO, "offload_optimizer.pin_memory offload_param.pin_memory", SWITCH),
    **_each(ZERO, "offload_optimizer.device offload_param.device", one_of("cpu", "none")),
}


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves by dotted key."""
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            leaves |= flatten(value, f"{prefix}{key}.")
        else:
            leaves[prefix + key] = value
    return leaves


def respelled(tree: Any) -> Any:
    """The file as DeepSpeed's own classes read it: with their names for its keys, their types
    for its values, and without keys that only state a default. A block they refuse stays."""
    from config.deepspeed_import import deepspeed

    if not isinstance(tree, dict):
        return tree
    runtime, found = deepspeed.runtime, dict(tree)
    if "bf16" not in found and "bfloat16" in found:
        found["bf16"] = found.pop("bfloat16")
    readers = {
        "zero_optimization": runtime.zero.config.get_zero_config,
        "fp16": runtime.precision_config.get_float16_config,
        "bf16": runtime.precision_config.get_bfloat16_config,
    }
    for block in readers.keys() & found.keys():
        with suppress(ValueError, TypeError, AssertionError):
            read = readers[block](tree)
            names = {name: spec.alias or name for name, spec in type(read).model_fields.items()}
            autos = flatten({block: found[block]}).items()
            found[block] = _stated(read, f"{block}.") | {
                names.get(own := key.removeprefix(f"{block}."), own): value
                for key, value in autos
                if value == "auto"
            }
    return found


def _stated(read: Any, prefix: str) -> dict[str, Any]:
    stated = {}
    for name, spec in type(read).model_fields.items():
        key, value = spec.alias or name, getattr(read, name, None)
        if name not in read.model_fields_set or value is None:
            continue
        if hasattr(value, "model_fields_set"):
            stated[key] = _stated(value, f"{prefix}{key}.")
        elif prefix + key in RULES or value != spec.default:
            stated[key] = value
    return stated


def find_faults(tree: Any) -> list[str]:
    if not isinstance(tree, dict):
        return ["it must hold a JSON object"]
    leaves = flatten(tree)
    faults = []
    for key, value in leaves.items():
        if key not in RULES:
            block = key.partition(".")[0]
            whole = not any(known.startswith(f"{block}.") for known in RULES)
            faults.append(f"{block if whole else key} is not supported; remove it")
        elif not RULES[key][0](value):
            faults.append(f"{key} is {json.dumps(value)}, but must be {RULES[key][1]}")
    if "scheduler" in tree and not faults:
        faults += _scheduler_faults(tree["scheduler"])
    stage = leaves.get("zero_optimization.stage", 0)
    for part, least in (("offload_optimizer", 1), ("offload_param", 3)):
        if not faults and leaves.get(f"zero_optimization.{part}.device") == "cpu" and stage < least:
            faults.append(f"zero_optimization.{part} needs stage {least} or more, not {stage}")
    return faults


def _scheduler_faults(block: dict[str, Any]) -> list[str]:
    if "type" not in block:
        return ["scheduler.type is missing"]
    takes = [*SCHEDULERS[block["type"]].split(), "warmup_num_steps", "warmup_type"]
    extra = [key for key in block.get("params", {}) if key not in takes]
    return [f"scheduler.params.{key} is not a setting of {block['type']}" for key in extra]
