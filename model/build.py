"""The model that a run trains, before it has weights: its shapes, and which of them change."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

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
from model.quantizing import FourBit
from model.vocabulary import Vocabulary, added_to
from model.weights import TOKEN_ROWS, Weights, empty_model, extended, fill, random_weights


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
        model = empty_model(self.config)
        if self.lora.rank:
            add_adapters(model, self.lora, self.trains_tables, self.token_ids)
        for name in self.frozen - self.released(step) if step is not None else ():
            model.get_parameter(name).requires_grad_(False)
        return model

    def weights(self) -> Weights:
        """Its first weights: the source's, or new ones."""
        if not (source := self.source):
            return random_weights(self.seed)
        adapter = self._adapter
        stored = adapter.to_continue(self.lora, self.trains_tables) if adapter else source.tensors()
        read = extended(stored, self.seed, self.vocabulary.added)

        def with_token_rows(name: str, shape: torch.Size) -> torch.Tensor:
            if (table := name.replace(TOKEN_ROWS, "weight")) == name:
                return read(name, shape)
            rows = read(table, self.shapes[table])[self.token_ids].float()
            if adapter and (learnt := adapter.tokens.get(table)):
                rows[[*map(self.token_ids.index, learnt)]] = stored(name).float()
            return rows

        return with_token_rows

    def on_source(self, source: ModelSource, device: torch.device, dtype: torch.dtype) -> Llama:
        """This model with another's weights, for use."""
        added = added_to(source, self.vocabulary)
        weights, four_bit = extended(source.tensors(), self.seed, added), source.four_bit()
        model = four_bit.swap_into(empty_model(self.config).requires_grad_(False))
        four_bit.fill(fill(model, weights, device, dtype), device)
        return model

    @cached_property
    def four_bit(self) -> FourBit:
        """The base's. An adapter that is trained further has parameters for its own part."""
        source = self._adapter.base if self._adapter else self.source
        return source.four_bit() if source and self.lora.rank else FourBit()

    @cached_property
    def trains_tables(self) -> bool:
        """Under LoRA, whether the embeddings and the head are trained whole."""
        return self.lora.train_embeddings or bool(self._adapter and self._adapter.has_embeddings)

    @cached_property
    def token_ids(self) -> list[int]:
        """Under LoRA, the tokens that have trained rows of their own."""
        known = self.vocabulary
        earlier = self._adapter.tokens.values() if self._adapter else ()
        unused = known.tokenizer.convert_tokens_to_ids([*known.unused]) if known.unused else ()
        ids = {*known.added, *unused, *chain(*earlier)}
        return sorted(ids) if self.lora.rank and not self.trains_tables else []

    @property
    def _adapter(self) -> AdapterSource | None:
        """One that this run trains further."""
        return self.source if isinstance(self.source, AdapterSource) and self.lora.rank else None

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
    _check_quantizing(spec, args)
    if vocabulary.unused and args.lora.rank and not args.lora.train_embeddings:
        log.info("The rows of these tokens are trained too: %s", " ".join(vocabulary.unused))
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


def _check_quantizing(spec: ModelSpec, args: RunArguments) -> None:
    source = spec.source
    if source and source.quantized and not (args.lora.rank or isinstance(source, AdapterSource)):
        raise UserError(
            f"--model.source {source.name} is in 4 bits, so it needs a --lora.rank; to train all "
            "of it, name its unquantized weights, or give --model.quantize none"
        )
    if spec.four_bit.names and args.parallel.tensor > 1:
        raise UserError("--parallel.tensor cannot split a base in 4 bits (--model.quantize nf4)")


def _check_freezing(spec: ModelSpec) -> None:
    config, source, vocabulary = spec.config, spec.source, spec.vocabulary
    if config.reward and spec.freeze.head and not (source and source.config.reward):
        raise UserError("--freeze.head would keep a new reward head at zero, so nothing is learnt")
    if spec.freeze.until_step and not spec.frozen:
        raise UserError("--freeze.until_step is given, but no --freeze option freezes anything")
    for_good = {name.rpartition(".")[0] for name in set(spec.saved) - spec.trained}
    if vocabulary.added and for_good & {"model.embed_tokens", "lm_head"}:
        raise UserError("tokens are added, so --freeze must let the embeddings and the head train")
    head = "model.embed_tokens" if config.tie_embeddings else "lm_head"
    if vocabulary.unused and not config.reward and head in for_good:
        raise UserError(
            f"the model has not learnt the chat template's {' '.join(vocabulary.unused)}, so the "
            "--freeze options must let its head train; or use --data.chat_template builtin"
        )
