"""A DeepSpeed JSON file and the arguments, brought into agreement.

Each setting has one owner: a value that only the file gives is adopted into the arguments,
"auto" is filled from them, and a conflict is refused. The engine then gets the file's ZeRO
settings, with all the rest written from the arguments.
"""

import copy
import json
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from config.arguments import OPTIONS, RunArguments
from config.checks import check_limits
from config.deepspeed_keys import find_faults, flatten, respelled
from config.errors import UserError
from config.files import without_repeats

BUNDLED = Path(__file__).parent.parent / "ds_configs"
SHARED_SETTINGS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_clipping": "optim.grad_clip",
    "optimizer.params.lr": "optim.lr",
    "optimizer.params.betas": "optim.betas",
    "optimizer.params.eps": "optim.eps",
    "optimizer.params.weight_decay": "optim.weight_decay",
    # Last, since a scheduler's peak overrides the optimizer's rate, as in DeepSpeed.
    "scheduler.params.warmup_max_lr": "optim.lr",
    "scheduler.params.warmup_num_steps": "optim.warmup_steps",
}
OMITTED = {
    "optimizer.params.lr": 1e-3,
    "optimizer.params.betas": (0.9, 0.999),
    "optimizer.params.eps": 1e-8,
    "optimizer.params.weight_decay": 0.0,
    "scheduler.params.warmup_num_steps": 1000,
}
NO_SCALING_RULES = ("enabled", "auto_cast")


class DeepSpeedFile:
    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        if path.is_file():
            self.name = os.path.abspath(path)
        else:
            self.name = name.removeprefix("ds_configs/").removesuffix(".json")
            path = BUNDLED / f"{self.name}.json"
        if not path.is_file():
            bundled = ", ".join(sorted(file.stem for file in BUNDLED.glob("*.json")))
            raise UserError(f"--deepspeed_config {name} is no file, nor one of {bundled}")
        try:
            text = path.read_text(encoding="utf-8-sig")
            self.tree: dict[str, Any] = json.loads(text, object_pairs_hook=_without_comments)
        except (OSError, ValueError, UserError) as error:
            raise UserError(f"--deepspeed_config {name} is not valid JSON: {error}") from error
        if find_faults(self.tree):  # Only then is it worth the seconds to import DeepSpeed.
            self.tree = respelled(self.tree)
        if faults := dict.fromkeys(find_faults(self.tree)):
            raise UserError(f"--deepspeed_config {name}:\n  " + "\n  ".join(faults))
        self.values = {key: v for key, v in flatten(self.tree).items() if v != "auto"}
        self.stage: int = self.values.get("zero_optimization.stage", 0)
        self.zero: dict[str, Any] = self.tree.get("zero_optimization", {})
        self.sums: str = self.values.get("data_types.grad_accum_dtype", "").lower()

    @property
    def loss_scaling(self) -> dict[str, Any]:
        """The rules of the fp16 block. Where that is silent, DeepSpeed waits for two overflows."""
        rules = {k: v for k, v in self.tree.get("fp16", {}).items() if k not in NO_SCALING_RULES}
        return {"hysteresis": 2} | rules if "fp16" in self.tree else {}

    def adopt_into(self, args: RunArguments, ranks: int) -> RunArguments:
        """The arguments, with what the file says."""
        typed = args.settings()
        given = args.given - ({"train.precision"} if args.train.precision == "auto" else set())
        adopted = {"deepspeed_config": self.name}
        for file_key, key, value in self._settings(args.train.precision):
            if key in given and typed[key] != value:
                raise UserError(
                    f"--{key} is {typed[key]}, but {file_key} in {self.name} makes it {value}; "
                    'give it in one place only, or write "auto" in the file'
                )
            try:
                check_limits(key, value, OPTIONS[key].metadata["limits"])
            except UserError as error:
                raise UserError(f"{file_key} in {self.name}: {error}") from error
            adopted[key] = value
        omitted = {key: value for key, value in self._omitted() if key not in given}
        args = replace(args.with_settings(omitted | adopted), given=given.union(adopted))
        return self._with_accumulation(args, ranks)

    def engine_config(
        self, types: tuple[str, str], size: int, accumulation: int, clip: float, dim: int, live: int
    ) -> dict[str, Any]:
        """What `deepspeed.initialize` gets. The optimizer and its schedule stay ours.

        `types` are those of the weights and of the gradients' sums; `size` is the micro-batch's.
        """
        config = copy.deepcopy(self.tree)
        for key in ("optimizer", "scheduler", "tensor_parallel", "train_batch_size"):
            config.pop(key, None)
        # Stage 0 keeps fp32 weights under autocast, and is clipped and guarded like the plain path.
        precision, sums = types if self.stage else ("fp32", "fp32")
        config |= {
            "train_micro_batch_size_per_gpu": size,
            "gradient_accumulation_steps": accumulation,
            "gradient_clipping": clip if self.stage else 0.0,
            "bf16": {"enabled": precision == "bf16", "check_grad_overflow": True},
            "fp16": {"enabled": precision == "fp16", "loss_scale": 1},  # The trainer moves it.
            "data_types": {"grad_accum_dtype": sums},
            "timers": {"throughput": {"enabled": False}},  # It waits for the device in each pass.
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        if self.stage == 1 and sums == "fp32":  # It sends them once a step, so can afford that.
            config.setdefault("communication_data_type", "fp32")
        zero = config.setdefault("zero_optimization", {})
        # With it, DeepSpeed 0.20 maps names to the wrong slices, and saved weights are scrambled.
        zero.pop("round_robin_gradients", None)
        sizes = {  # As transformers fills them.
            "reduce_bucket_size": dim * dim,
            "stage3_prefetch_bucket_size": int(0.9 * dim * dim),
            "stage3_param_persistence_threshold": 10 * dim,
        }
        zero |= {key: size for key, size in sizes.items() if zero.get(key) == "auto"}
        if self.stage == 3:  # By default it gathers a billion weights ahead, and keeps as many.
            zero.setdefault("stage3_max_live_parameters", live)
            zero.setdefault("stage3_max_reuse_distance", 0)
        return config

    def _settings(self, precision: str) -> Iterator[tuple[str, str, Any]]:
        """Each key of the file that stands for an option, with that option and its value."""
        for file_key, key in SHARED_SETTINGS.items():
            if file_key in self.values:
                yield file_key, key, self.values[file_key]
        if "scheduler" in self.tree:
            yield "scheduler", "optim.schedule", "deepspeed"
            yield "scheduler", "optim.deepspeed_scheduler", self.tree["scheduler"]
        if (degree := self.values.get("tensor_parallel.autotp_size")) is not None:
            yield "tensor_parallel.autotp_size", "parallel.tensor", max(degree, 1)
        enabled = {kind: self.values.get(f"{kind}.enabled") for kind in ("bf16", "fp16")}
        if all(enabled.values()):
            raise UserError(f"bf16.enabled and fp16.enabled are both true in {self.name}")
        for kind, on in enabled.items():
            ruled_out = on is False and kind == precision.replace("auto", "bf16")
            if on or (ruled_out and not any(enabled.values())):
                yield f"{kind}.enabled", "train.precision", kind if on else "fp32"

    def _omitted(self) -> Iterator[tuple[str, Any]]:
        """What a block leaves out has DeepSpeed's default."""
        torch_adam = self.values.get("optimizer.params.torch_adam")
        for file_key, value in OMITTED.items():
            if file_key.partition(".")[0] in self.tree and file_key not in flatten(self.tree):
                key = SHARED_SETTINGS[file_key]
                yield key, 0.01 if torch_adam and key == "optim.weight_decay" else value

    def _with_accumulation(self, args: RunArguments, ranks: int) -> RunArguments:
        """Keep batch = micro-batch x accumulation x ranks, where the file fixes accumulation."""
        if (count := self.values.get("gradient_accumulation_steps")) is None:
            return args
        train, ranks = args.train, max(ranks // (args.parallel.tensor * args.parallel.sequence), 1)
        batch_is_set = "train.batch_size" in args.given
        micro = train.micro_batch_size or math.ceil(train.batch_size / (count * ranks))
        if batch_is_set and train.batch_size != micro * count * ranks:
            raise UserError(
                f"gradient_accumulation_steps in {self.name} is {count}, but {count} times {micro} "
                f"examples on {ranks} ranks do not make the batch of {train.batch_size} "
                '(--train.batch_size, train_batch_size); write "auto" for it'
            )
        if not batch_is_set and not train.micro_batch_size and train.batch_size % (count * ranks):
            raise UserError(
                f"gradient_accumulation_steps in {self.name} is {count}, which on {ranks} ranks "
                f"does not divide the batch of {train.batch_size}; set --train.batch_size"
            )
        train = replace(train, batch_size=micro * count * ranks, micro_batch_size=micro)
        return replace(args, train=train, given=args.given | {"train.batch_size"})


def _without_comments(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return without_repeats((key, value) for key, value in pairs if not key.startswith("_"))
