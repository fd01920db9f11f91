"""The model that a run trains, before it has weights: its shapes, and which of them change."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from config.arguments import FreezeArguments, LoraArguments, ModelArguments, RunArguments
from config.errors import UserError
from config.logs import log
from model.config import LlamaConfig
from model.formats.adapter import AdapterSource
from model.formats.source import ModelSource
from model.freezing import choose_frozen
from model.llama import Llama
from model.lora import add_adapters
from model.vocabulary import Vocabulary
from model.weights import EMBEDDING, HEAD, Weights, empty_model, extended, fill, random_weights


@dataclass(frozen=True)
class ModelSpec:
    args: ModelArguments
    lora: LoraArguments
    freeze: FreezeArguments
    seed: int
    source: ModelSource | None
    vocabulary: Vocabulary
    config: LlamaConfig

    def empty(self, step: int | None = 0) -> Llama:
        """A model on the meta device, frozen as it is after `step`. With None, nothing is."""
        model, source = empty_model(self.config), self.source
        if self.lora.rank:
            had_them = isinstance(source, AdapterSource) and source.has_embeddings
            new = bool(self.vocabulary.added or self.vocabulary.unused)
            add_adapters(model, self.lora, self.lora.train_embeddings or new or had_them)
        for name in self.frozen - self.released(step) if step is not None else ():
            model.get_parameter(name).requires_grad_(False)
        return model

    def weights(self) -> Weights:
        """Its first weights: the source's, or new ones."""
        if not (source := self.source):
            return random_weights(self.seed)
        if isinstance(source, AdapterSource) and self.lora.rank:
            return extended(source.to_continue(self.lora), self.seed, self.vocabulary.added)
        return extended(source.tensors(), self.seed, self.vocabulary.added)

    def on_source(self, source: ModelSource, device: torch.device, dtype: torch.dtype) -> Llama:
        """This model with another's weights, for use."""
        added = range(source.config.vocab_size, self.config.vocab_size)
        weights = extended(source.tensors(), self.seed, added)
        return fill(empty_model(self.config), weights, device, dtype)

    def continued_from(self, checkpoint: ModelSource) -> "ModelSpec":
        known = replace(self.vocabulary, added=range(0), unused=())
        return replace(self, source=checkpoint, vocabulary=known)

    def released(self, step: int) -> set[str]:
        """The parameters that were frozen at first, and are not after `step`."""
        return self.frozen if 0 < (self.freeze.until_step or 0) <= step else set()

    @cached_property
    def skeleton(self) -> Llama:
        return self.empty(None)

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: parameter.shape for name, parameter in self.skeleton.named_parameters()}

    @property
    def parameters(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @cached_property
    def saved(self) -> list[str]:
        """The parameters that a checkpoint's model file holds: under LoRA, not the base's."""
        return [name for name, p in self.skeleton.named_parameters() if p.requires_grad]

    @cached_property
    def frozen(self) -> set[str]:
        return choose_frozen(self.skeleton, self.freeze)

    @cached_property
    def trained(self) -> set[str]:
        """At any step."""
        return set(self.saved) - (set() if self.freeze.until_step else self.frozen)


def build_model(
    args: RunArguments, source: ModelSource | None, vocabulary: Vocabulary, seq_len: int, head: str
) -> ModelSpec:
    """The source's model, grown to hold the vocabulary and `seq_len`, or a new LLaMA-2."""
    reward = head == "reward"
    if source:
        config = _grown(source, args.model, vocabulary.size, seq_len, reward)
    else:
        config = LlamaConfig.from_arguments(args.model, vocabulary.size, seq_len)
    config = replace(config, reward=reward)
    spec = ModelSpec(args.model, args.lora, args.freeze, args.seed, source, vocabulary, config)
    _check_freezing(spec)
    if vocabulary.unused and args.lora.rank and not args.lora.train_embeddings:
        log.info("The embeddings are trained too, to learn %s", " ".join(vocabulary.unused))
    return spec


def _grown(
    source: ModelSource, args: ModelArguments, tokens: int, seq_len: int, reward: bool
) -> LlamaConfig:
    config = source.config
    if not reward:
        source.require_head(reward=False)
    config.check_length(seq_len, "--data.seq_len")
    if 0 < config.context < seq_len and not args.rope_theta:
        log.warning(
            "--data.seq_len %d is beyond the model's context of %d; "
            "--model.rope_factor or a larger --model.rope_theta makes that easier to learn",
            *(seq_len, config.context),
        )
    tokens, context = max(tokens, config.vocab_size), max(seq_len, config.context)
    return replace(config, vocab_size=tokens, context=context)


def _check_freezing(spec: ModelSpec) -> None:
    config, source, vocabulary = spec.config, spec.source, spec.vocabulary
    if config.reward and spec.freeze.head and not (source and source.config.reward):
        raise UserError("--freeze.head would keep a new reward head at zero, so nothing is learnt")
    if spec.freeze.until_step and not spec.frozen:
        raise UserError("--freeze.until_step is given, but no --freeze option freezes anything")
    for_good = set(spec.saved) - spec.trained
    if vocabulary.added and for_good & {EMBEDDING, HEAD}:
        raise UserError("tokens are added, so --freeze must let the embeddings and the head train")
    head = EMBEDDING if config.tie_embeddings else HEAD
    if vocabulary.unused and not config.reward and head in for_good:
        raise UserError(
            f"the model has not learnt the chat template's {' '.join(vocabulary.unused)}, so the "
            "--freeze options must let its head train; or use --data.chat_template builtin"
        )
