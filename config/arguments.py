"""Every option: its default, its meaning, its limits, and whether a resume may change it.

Arguments are frozen. A default of None that is described as computed stays None here; its value
belongs to the run's plan or to its data.
"""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, Literal

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Resume = Literal["same", "any", "same result", "at a branch"]


def option(default: Any, text: str, resume: Resume = "same", **limits: float) -> Any:
    """A field with its help text. Limits are `least`, `most`, `above` and `below`."""
    return field(default=default, metadata={"help": text, "limits": limits, "resume": resume})


free = partial(option, resume="any")
# Judged by what it leads to: the same examples, the same weights, at least as many steps.
judged = partial(option, resume="same result")
# These may change at a branch, and so may what judged ones lead to, but for the model.
branched = partial(option, resume="at a branch")


@dataclass(frozen=True)
class ModelArguments:
    """The model: one that exists, or the shape of a new one"""

    source: str | None = judged(
        None,
        "A hub name, a model folder (transformers' or Meta's), a checkpoint, a run folder (its "
        "best checkpoint) or a torch.save state dict. Training without it makes a new model.",
    )
    dim: int | None = option(None, "Width of a new model. Default: 256.", least=2)
    n_layers: int | None = option(None, "Blocks in a new model. Default: 4.", least=1)
    n_heads: int | None = option(None, "Query heads in a new model. Default: 4.", least=1)
    n_kv_heads: int | None = option(None, "Key and value heads. Default: n_heads.", least=1)
    ffn_dim: int | None = option(
        None, "Feed-forward width. Default: 8/3 of dim, rounded up to a multiple of 32.", least=1
    )
    tie_embeddings: bool | None = option(None, "Use the embeddings as a new model's head too.")
    rope_theta: float | None = option(
        None,
        "Base of the rotary frequencies; a larger one suits a longer context. "
        "Default: the source's, or 10000.",
        above=1,
    )
    rope_factor: float | None = option(
        None, "Stretch the context linearly by this factor.", least=1
    )
    base: str | None = free(None, "Where an adapter's base model is now, if it has moved.")
    activation_checkpointing: bool | None = free(
        None,
        "Recompute each block in the backward pass: less memory, about a third more time. "
        "Default: only if the run would not fit without.",
    )


@dataclass(frozen=True)
class DataArguments:
    """The data, and how it becomes tokens"""

    train: list[str] | None = judged(
        None, "Training data: files, folders, globs, URLs or hub data sets."
    )
    weights: list[float] | None = branched(
        None,
        "Each source of train's share of the examples. Default: all are shuffled together.",
        least=0,
    )
    stream: bool = branched(False, "Tokenize as training goes, for a corpus of any size.")
    eval: list[str] | None = judged(
        None, "Evaluation data, in the same forms. Without it, part of train is held out."
    )
    eval_fraction: float | None = judged(
        None,
        "Share of each source to hold out; 0 trains with no evaluation. "
        "Default: 0.05, but no more than train.eval_examples.",
        least=0,
        below=1,
    )
    config: str | None = judged(None, "Which configuration of a hub data set to read.")
    split: str | None = judged(None, "Which split to train on. Default: train.")
    eval_split: str | None = judged(
        None, "Which split to evaluate on, of eval or else of train. Default: validation, or test."
    )
    tokenizer: str | None = judged(
        None,
        "A hub name, a folder, a SentencePiece tokenizer.model, bytes, or bpe:SIZE to train one "
        "on the data. Default: the source's, or bytes for a new model.",
    )
    seq_len: int | None = judged(
        None,
        "Most tokens in an example. Default: for chats the source's context, or 8192 for a new "
        "model; for text 1024, or the source's context if that is shorter.",
        least=2,
    )
    shift_windows: bool = branched(
        False, "Cut text files at other places in each epoch, so that less is learnt by heart."
    )
    max_examples: int | None = judged(
        None,
        "Read only the first N training records (windows, in a text file); "
        "with weights, of each source.",
        least=1,
    )
    chat_template: str | None = judged(None, "A Jinja file, or builtin, to replace the model's.")
    template_date: str = judged("2024-07-26", "The date that a chat template gets as today's.")
    add_tokens: list[str] | None = judged(None, "Tokens to add to the tokenizer and the model.")
    special_tokens_in_text: bool = judged(
        False,
        "In text, though never in chats, read a spelling such as <|endoftext|> as that token.",
    )
    text_field: str | None = judged(None, "The column that holds running text.")
    prompt_field: str | None = judged(None, "The column that holds the prompt.")
    response_field: str | None = judged(None, "The column that holds the response.")
    messages_field: str | None = judged(None, "The column that holds a list of messages.")
    system_field: str | None = judged(None, "The column that holds the system prompt.")
    reasoning_field: str | None = judged(None, "The column, or reply's key, with the reasoning.")
    ignore_fields: list[str] | None = judged(None, "Columns and messages' keys to pass over.")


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
        20, "Fail after this many steps in a row that were skipped or had a diverged loss.", least=1
    )
    sample_prompt: list[str] | None = free(None, "Prompts to answer at each evaluation.")
    sample_tokens: int = free(100, "Most tokens in such an answer.", least=1)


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
        "and a twentieth for DPO and KTO.",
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


@dataclass(frozen=True)
class LoraArguments:
    """LoRA"""

    rank: int = option(0, "Rank of the adapters; 0 trains the model itself.", least=0)
    alpha: float | None = option(None, "The scale is alpha / rank. Default: 2 x rank.", above=0)
    targets: list[str] | None = option(
        None, "Which linear layers of each block to adapt, such as q_proj v_proj. Default: all."
    )
    train_embeddings: bool = option(
        False,
        "Train the embeddings and the head in full too. Tokens that are new to the model imply it.",
    )


@dataclass(frozen=True)
class FreezeArguments:
    """Weights that stay as they are"""

    layers: list[int] | None = option(None, "Blocks to freeze, counted from 0, as '[0,1]'.")
    all_but_last: int | None = option(
        None, "Train only the last N blocks and the final norm (and a reward head).", least=0
    )
    embeddings: bool = option(False, "Freeze the embeddings, and so a tied head.")
    norms: bool = option(False, "Freeze every norm.")
    head: bool = option(False, "Freeze the head, and so embeddings that are tied to it.")
    until_step: int | None = option(None, "Release the frozen weights after this step.", least=1)


@dataclass(frozen=True)
class DpoArguments:
    """DPO"""

    beta: float = option(0.1, "How closely the model is held to its source.", above=0)


@dataclass(frozen=True)
class KtoArguments:
    """KTO"""

    beta: float = option(0.1, "How closely the model is held to its source.", above=0)
    desirable_weight: float = option(1.0, "Factor on the loss of a good reply.", least=0)
    undesirable_weight: float = option(1.0, "Factor on the loss of a bad reply.", least=0)


@dataclass(frozen=True)
class ParallelArguments:
    """Ranks that work on the same examples"""

    tensor: int = free(1, "Split each matrix over this many ranks, best within a node.", least=1)
    sequence: int = free(1, "Split a long context's tokens over this many ranks.", least=1)


@dataclass(frozen=True)
class RunArguments:
    """The run"""

    output_dir: str | None = free(
        None, "The run folder. Default: checkpoints/NAME, after the training data."
    )
    seed: int = option(
        0, "Decides new weights, the order of examples, and sampled text.", least=0, below=2**32
    )
    task: Literal["lm", "reward", "dpo", "kto"] = option(
        "lm", "Next-token prediction; a reward model or DPO, on pairs; KTO, on labelled replies."
    )
    resume_from: str | None = free(
        None,
        "Another run's checkpoint, to branch from in a new folder. The schedule, the length, "
        "the rate, the batch size, the data and its weights may change.",
    )
    deepspeed_config: str | None = free(
        None,
        "A DeepSpeed JSON file, or a bundled one: zero0, zero1, zero2, zero3, zero2_offload, "
        "zero3_offload. Default under a launcher: auto, the cheapest ZeRO stage that fits.",
    )
    deepspeed: bool = free(False, "Train with DeepSpeed even with no launcher and no file.")
    model: ModelArguments = ModelArguments()
    data: DataArguments = DataArguments()
    train: TrainArguments = TrainArguments()
    optim: OptimArguments = OptimArguments()
    lora: LoraArguments = LoraArguments()
    freeze: FreezeArguments = FreezeArguments()
    dpo: DpoArguments = DpoArguments()
    kto: KtoArguments = KtoArguments()
    parallel: ParallelArguments = ParallelArguments()
    # The keys that the user set, so that a default can give way and a choice cannot.
    given: frozenset[str] = field(default=frozenset(), compare=False)

    def settings(self) -> dict[str, Any]:
        """Every option's value by its dotted key, in the types that JSON has."""
        values = {key: attrgetter(key)(self) for key in OPTIONS}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}

    def with_settings(self, settings: dict[str, Any]) -> "RunArguments":
        groups: dict[str, dict[str, Any]] = {"": {}}
        for key, value in settings.items():
            group, _, name = key.rpartition(".")
            is_pair = isinstance(OPTIONS[key].default, tuple)
            groups.setdefault(group, {})[name] = tuple(value) if is_pair else value
        own = groups.pop("") | {g: replace(getattr(self, g), **v) for g, v in groups.items()}
        return replace(self, **own)


def options(group: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Each option below a dataclass: its dotted key, the dataclass that holds it, and its field."""
    for spec in fields(group):
        if is_dataclass(spec.type):
            yield from options(spec.type, f"{spec.name}.")
        elif "help" in spec.metadata:
            yield prefix + spec.name, group, spec


OPTIONS = {key: spec for key, _, spec in options(RunArguments)}
