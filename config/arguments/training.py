"""The options for the loop and the optimizer."""

from dataclasses import dataclass
from typing import Any, Literal

from config.arguments.metadata import branched, free, judged, option

Precision = Literal["auto", "fp32", "bf16", "fp16"]


@dataclass(frozen=True)
class TrainArguments:
    """The length of the run, its batches, and what it logs and saves"""

    max_steps: int | None = judged(None, "Optimizer steps in the run; overrides epochs.", least=1)
    epochs: float = judged(
        1.0,
        "Passes over the training data. Unless this or a rate is given, fine-tuning on little data "
        "makes up to 4, to have 20 steps.",
        above=0,
    )
    batch_size: int = branched(8, "Examples in one step, over all ranks.", least=1)
    micro_batch_size: int | None = free(
        None,
        "Examples in one forward pass; changes memory and speed, never the result. "
        "Default: as many as fit and still gain speed; see the plan verb.",
        least=1,
    )
    precision: Precision = free(
        "auto", "auto is bf16 where the hardware is fast at it, else fp32. Master weights are fp32."
    )
    compile: bool | None = free(
        None, "Compile the blocks and the loss. Default: for a long run in bf16 on a GPU."
    )
    log_every: int | None = free(
        None,
        "Steps between lines of metrics. Default: a hundredth of the run, from 1 to 10.",
        least=1,
    )
    eval_every: int | None = free(
        None,
        "Steps between evaluations; 0 evaluates only at the start and the end. "
        "Default: a tenth of the run, from 50 to 1000; in a short run, a fifth of it.",
        least=0,
    )
    eval_examples: int = judged(
        2000,
        "Most examples to score, fixed and evenly spaced. Unless this is given, a stream holds out "
        "only as many as 8 steps take, or 64 for each weight.",
        least=1,
    )
    eval_metric: str | None = branched(
        None,
        "A scoring function for greedy replies to the eval prompts: exact, contains, number, "
        "FILE.py:NAME or a reward model. Default under GRPO: its rewards.",
    )
    best_by: Literal["loss", "score"] = option(
        "loss", "What the best checkpoint and early stopping follow; always score under GRPO."
    )
    report_to: list[str] | None = free(None, "Trackers to send the metrics to: wandb, mlflow.")
    save: Literal["all", "model", "none"] = free(
        "all", "What checkpoints hold. model is smaller but cannot be resumed; none saves nothing."
    )
    save_dtype: Literal["fp32", "bf16", "fp16"] = free(
        "fp32", "Type of the saved weights. Only model-only checkpoints may differ from fp32."
    )
    save_every: int = free(1000, "Steps between checkpoints; 0 is off.", least=0)
    save_every_epochs: int = free(0, "Epochs between checkpoints; 0 is off.", least=0)
    save_every_minutes: float = free(30.0, "Most minutes between checkpoints; 0 is off.", least=0)
    keep_last: int = free(2, "Newest checkpoints to keep beside the best.", least=1)
    keep_every: int = free(0, "Steps between checkpoints that are never pruned; 0 is off.", least=0)
    stop_at_step: int | None = free(None, "Pause at this step: save and exit 0.", least=1)
    time_limit_minutes: float | None = free(
        None, "Save and exit 124 once this command has run for so long.", above=0
    )
    early_stopping: int = free(
        0, "Finish after this many evaluations in a row with no new best; 0 is off.", least=0
    )
    max_bad_steps: int = free(
        20,
        "Fail after this many steps in a row that were skipped or had a diverged loss. "
        "A loss that jumps has a quarter as many to come back.",
        least=1,
    )
    rollbacks: int = free(
        6, "Most returns to an earlier checkpoint, after the loss jumps and stays up.", least=0
    )
    hang_minutes: float | None = free(
        None,
        "End the job once a step, or a rank, stalls for so long; 0 is off. "
        "Default: 5, or ten times the longest step so far if that is more.",
        least=0,
    )
    sample_prompt: list[str] | None = free(None, "Prompts to answer at each evaluation.")
    sample_tokens: int = free(
        100,
        "Most tokens in such an answer. "
        "A reply that is scored may also have twice the longest answer's.",
        least=1,
    )


@dataclass(frozen=True)
class OptimArguments:
    """The optimizer and its schedule"""

    name: Literal["adamw", "muon"] = option(
        "adamw", "muon is Muon for the blocks' matrices, and AdamW for the rest."
    )
    lr: float | None = branched(
        None,
        "Peak learning rate. Default: 0.02 / sqrt(dim) for a new model, and up to twice that for "
        "a width under 256 on the default schedule; 0.08 / dim, "
        "at most 2e-4, for a pretrained one, and less on under 320 examples; "
        "ten times that, at most 5e-4, with LoRA; "
        "a twentieth for DPO and KTO, and a seventh for GRPO.",
        least=0,
    )
    schedule: Literal["noam", "cosine", "linear", "wsd", "constant", "deepspeed"] = branched(
        "noam",
        "The rate after warm-up. Unless it is named here, noam closes with a cool-down. "
        "A DeepSpeed file's scheduler block selects deepspeed.",
    )
    warmup_steps: int | None = branched(
        None, "Steps of linear warm-up. Default: a tenth of the run, from 1 to 2000.", least=0
    )
    decay_steps: int | None = judged(
        None,
        "Length of the closing cool-down of wsd or noam. Default: a fifth of the run.",
        least=1,
    )
    min_lr_ratio: float = branched(
        0.0, "The decay's floor, as a share of the peak.", least=0, most=1
    )
    weight_decay: float = option(0.1, "Decoupled decay; norms and embeddings get none.", least=0)
    betas: tuple[float, float] = option(
        (0.9, 0.95), "AdamW's two decay rates, as '[0.9, 0.95]'.", least=0, below=1
    )
    eps: float = option(1e-8, "AdamW's epsilon.", above=0)
    grad_clip: float = option(1.0, "Limit on the gradient's norm; 0 is off.", least=0)
    offload: bool = free(
        False,
        "Keep the optimizer's moments, half of a run's state, in a file in the run folder. "
        "For plain PyTorch on a CPU. Each step rewrites the file.",
    )
    muon_lr: float | None = branched(None, "Muon's peak rate. Default: lr.", least=0)
    muon_momentum: float = option(0.95, "Muon's Nesterov momentum.", least=0, below=1)
    muon_weight_decay: float | None = option(None, "Muon's decay. Default: weight_decay.", least=0)
    muon_steps: int = option(5, "Newton-Schulz steps in each Muon update.", least=1, most=100)
    deepspeed_scheduler: dict[str, Any] | None = branched(
        None, "The scheduler block that the deepspeed schedule follows; taken from the file."
    )
