"""The options for training methods and for model parallelism."""

from dataclasses import dataclass

from config.arguments.metadata import branched, free, judged, option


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
        "Train the embeddings and the head in full too. New tokens' rows are trained anyway.",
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
class DistillArguments:
    """Distillation"""

    teacher: str | None = judged(
        None, "The model to learn from, in any form that model.source takes."
    )
    temperature: float = option(1.0, "Softens both models' distributions.", above=0)


@dataclass(frozen=True)
class GrpoArguments:
    """GRPO; train.batch_size counts its prompts"""

    reward: list[str] | None = branched(
        None, "Scoring functions, summed: exact, contains, number, FILE.py:NAME or a reward model."
    )
    group_size: int = option(8, "Replies to each prompt.", least=2)
    max_new_tokens: int = branched(512, "Most tokens in a reply.", least=1)
    temperature: float = option(1.0, "Of the replies, and of their log-probabilities.", above=0)
    beta: float = option(0.0, "Weight of a KL term that holds the model to its source.", least=0)
    updates: int = option(1, "Steps on each batch of rollouts.", least=1)


@dataclass(frozen=True)
class ParallelArguments:
    """Ranks that work on the same examples"""

    tensor: int = free(1, "Split each matrix over this many ranks, best within a node.", least=1)
    sequence: int = free(1, "Split a long context's tokens over this many ranks.", least=1)
