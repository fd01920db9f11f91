"""Train with TRL or with transformers' Trainer, and print a line of JSON for each step.

Takes one argument: a JSON object with `kind`, `model`, `data`, `lora_rank` and training arguments.
"""

import json
import re
import sys
import time
from typing import Any

import torch
from datasets import load_dataset
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from model.kernels.four_bit import bitsandbytes

COMMON = {
    "num_train_epochs": 1,
    "lr_scheduler_type": "constant",
    "train_sampling_strategy": "sequential",
    "optim": "adamw_torch_fused",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class PrintSteps(TrainerCallback):
    began = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:  # Logging has waited for the device.
            line = {"seconds": time.perf_counter() - self.began, "loss": logs["loss"]}
            line["reward"] = logs.get("reward", 0)
            if torch.cuda.is_available():
                line["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9
            print("STEP", json.dumps(line))


def right_number(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    found = (re.findall(r"\d+", reply[0]["content"])[-1:] for reply in completions)
    return [float(last == [right]) for last, right in zip(found, answer, strict=True)]


def main() -> None:
    settings = COMMON | json.loads(sys.argv[1])
    kind, model, path, rank = map(settings.pop, ("kind", "model", "data", "lora_rank"))
    quantized = settings.pop("quantized")
    records = load_dataset("json", data_files=path, split="train", cache_dir=settings["output_dir"])
    given = {"train_dataset": records, "callbacks": [PrintSteps()]}
    if kind == "text":
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_cache=False)
        Trainer(loaded, args=TrainingArguments(**settings), **given).train()
        return

    bitsandbytes()
    import trl

    if quantized:
        given["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4"
        )
    if rank:
        from peft import LoraConfig

        given["peft_config"] = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    method = {"chats": "SFT", "pairs": "DPO", "labelled": "KTO", "prompts": "GRPO"}[kind]
    if kind == "prompts":
        given["reward_funcs"] = right_number
    trainer, config = getattr(trl, f"{method}Trainer"), getattr(trl, f"{method}Config")
    settings.setdefault("model_init_kwargs", {"dtype": "float32"})
    made = trainer(model, args=config(**settings), **given)
    for parameter in made.model.parameters() if quantized and not settings["bf16"] else ():
        if parameter.requires_grad:  # TRL may have made them bf16, which a CPU is slow at.
            parameter.data = parameter.data.float()
    made.train()


if __name__ == "__main__":
    main()
