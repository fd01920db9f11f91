"""The options for the model and the data."""

from dataclasses import dataclass
from typing import Literal

from config.arguments.metadata import branched, free, judged, option


@dataclass(frozen=True)
class ModelArguments:
    """The model: one that exists, or the shape of a new one"""

    source: str | None = judged(
        None,
        "A hub name, a model folder (transformers' or Meta's), a checkpoint, a run folder (its "
        "best checkpoint) or a torch.save state dict. Training without it makes a new model.",
    )
    revision: str | None = judged(None, "A branch, tag or commit of a source on the hub.")
    quantize: Literal["nf4", "none"] | None = option(
        None,
        "nf4 keeps the blocks' matrices in 4 bits, as a frozen base for LoRA (QLoRA). "
        "Default: as the source was published or, for an adapter, trained.",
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
    prompt_format: str | None = judged(
        None, "A prompt built from columns, as '{Product}: {Message}'. \\n is a line break."
    )
    response_field: str | None = judged(None, "The column that holds the response.")
    messages_field: str | None = judged(None, "The column that holds a list of messages.")
    system_field: str | None = judged(None, "The column that holds the system prompt.")
    system: str | None = judged(None, "A system prompt for the records that have none.")
    reasoning_field: str | None = judged(None, "The column, or reply's key, with the reasoning.")
    ignore_fields: list[str] | None = judged(None, "Columns and messages' keys to pass over.")
    sheet: str | None = judged(None, "Which sheet of a workbook to read, if several are filled.")
    skip_invalid: bool = free(False, "Count bad records, such as blank replies, and go on.")
