"""The verbs' own options. `also_reads` lists the run's options that a verb's help shows."""

from dataclasses import dataclass
from typing import Any, Literal

from config.arguments.metadata import option

SOURCE = ("model.source", "model.revision", "model.base", "model.quantize")


@dataclass(frozen=True)
class InspectArguments:
    """The output"""

    also_reads = ("task", "model.source", "data.", "train.eval_examples")
    json: bool = option(False, "Print a line of JSON for every example.")
    show: int = option(3, "How many examples to show, without --json.", least=0)


@dataclass(frozen=True)
class EvaluateArguments:
    """The output"""

    also_reads = (
        *SOURCE,
        "data.",
        "train.precision",
        "train.micro",
        "train.eval_examples",
        "train.eval_metric",
        "train.sample_tokens",
    )
    json: bool = option(False, "Print one JSON object: loss, perplexity, tokens and any score.")


@dataclass(frozen=True)
class SamplingArguments:
    also_reads = ("seed", *SOURCE, "data.tokenizer", "data.chat_template", "train.precision")
    system: str | None = option(None, "A system message, for a model with a chat template.")
    max_new_tokens: int | None = option(
        None, "Most tokens in a reply. Default: 256, or what the model's context leaves.", least=1
    )
    thinking: bool = option(
        True, "false prompts a reasoning model with an empty think block, as plain replies train."
    )
    temperature: float = option(0.8, "0 is greedy; higher is more varied.", least=0)
    top_p: float = option(
        1.0, "Choose among the likeliest tokens that make up this share.", above=0, most=1
    )


@dataclass(frozen=True)
class GenerateArguments(SamplingArguments):
    """What to generate"""

    prompt: str | None = option(None, "The text to continue, or the message to answer.")
    prompts: str | None = option(
        None, "A file of prompts: a text file with one on each line, or records, as for training."
    )
    batch_size: int = option(32, "Prompts of the file to answer at once.", least=1)
    raw: bool = option(False, "Continue the prompt as plain text, even with a chat model.")


@dataclass(frozen=True)
class ChatArguments(SamplingArguments):
    """The replies"""


@dataclass(frozen=True)
class ReportArguments:
    """The report"""

    also_reads = ()
    runs: list[str] | None = option(None, "One or more run folders.")
    to: str | None = option(
        None, "The file to write. Default: report.html in the run's folder or, for several, here."
    )


@dataclass(frozen=True)
class ScoreArguments:
    """The output is a line of JSON for each record of --data.eval"""

    also_reads = (*SOURCE, "data.", "train.precision", "train.micro")


@dataclass(frozen=True)
class ExportArguments:
    """What to write"""

    also_reads = (*SOURCE, "data.tokenizer", "data.chat_template")
    format: Literal["hf", "gguf", "meta"] = option(
        "hf", "A transformers folder; a file for llama.cpp; or Meta's params.json and shards."
    )
    to: str | None = option(None, "A new folder to write or, for gguf, a new file.")
    dtype: Literal["fp32", "bf16", "fp16", "f16", "q8_0"] | None = option(
        None,
        "Type of the weights: fp32, bf16, fp16 (or f16), and for gguf q8_0. "
        "Default: fp32; for gguf f16.",
    )
    shards: int = option(1, "For meta: the number of consolidated.NN.pth files.", least=1)


@dataclass(frozen=True)
class PlanArguments:
    """The hardware to plan for, and the output"""

    also_reads = ("",)
    devices: int = option(1, "GPUs, or CPU ranks, over all nodes.", least=1)
    memory_gb: float | None = option(
        None, "Each device's memory, as on its label. Default: this machine's.", above=0
    )
    hardware: Literal["gpu", "cpu"] | None = option(
        None, "gpu or cpu. Default: gpu if memory_gb is given, else what this machine has."
    )
    json: bool = option(False, "Print one JSON object.")


VERBS: dict[str, tuple[str, Any]] = {
    "train": ("Pretrain a new LLaMA, or fine-tune one.", None),
    "inspect": ("Show exactly what would be trained from --data.train.", InspectArguments),
    "plan": ("Show a training command's steps, tokens and memory beforehand.", PlanArguments),
    "evaluate": ("Measure a model's loss on --data.eval.", EvaluateArguments),
    "generate": ("Continue a text or answer a message, or a file of them.", GenerateArguments),
    "chat": ("Hold a conversation in the terminal.", ChatArguments),
    "report": ("Write the curves and samples of runs as one HTML file.", ReportArguments),
    "score": ("Give each record of --data.eval a reward model's score.", ScoreArguments),
    "export": (
        "Write a model alone: as hf (transformers), gguf (llama.cpp) or meta.",
        ExportArguments,
    ),
}
