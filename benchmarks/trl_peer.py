"""Fine-tune with TRL's SFTTrainer, and print a line of JSON for each step.

Takes one argument: a JSON object with `model`, `data` and further SFTConfig settings.
"""

import json
import sys
import tempfile
import time
from typing import Any

from datasets import load_dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class PrintSteps(TrainerCallback):
    began = tokens = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:  # Logging has waited for the device.
            tokens, self.tokens = logs["num_tokens"] - self.tokens, logs["num_tokens"]
            seconds = time.perf_counter() - self.began
            print("STEP", json.dumps({"tokens": tokens, "seconds": seconds, "loss": logs["loss"]}))


def as_chat(record: dict[str, str]) -> dict[str, list[dict[str, str]]]:
    return {
        "prompt": [{"role": "user", "content": record["question"]}],
        "completion": [{"role": "assistant", "content": record["answer"]}],
    }


def main() -> None:
    settings = json.loads(sys.argv[1])
    model, path = settings.pop("model"), settings.pop("data")
    records = load_dataset("json", data_files=path, split="train")
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            output_dir=folder,
            num_train_epochs=1,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            model_init_kwargs={"dtype": "float32"},
            **settings,
        )
        chats = records.map(as_chat, remove_columns=records.column_names)
        SFTTrainer(model, args=config, train_dataset=chats, callbacks=[PrintSteps()]).train()


if __name__ == "__main__":
    main()
