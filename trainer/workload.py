"""What a command trains, on what, and for how long. No weight is loaded to find out."""

from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerFast

from config.arguments import RunArguments
from config.defaults import default_seq_len, fill_from_data
from config.errors import UserError
from data.splits import Splits, find_corpora, load_splits
from model.config import LlamaConfig
from model.formats.adapter import AdapterSource
from model.formats.source import ModelSource
from model.formats.tensors import EMBEDDING, HEAD
from model.freezing import choose_frozen
from model.llama import Llama
from model.lora import add_adapters
from model.weights import empty_model
from trainer.loading import fit_config, vocabulary_size
from trainer.starting import Origin


@dataclass(frozen=True)
class Workload:
    tokenizer: PreTrainedTokenizerFast
    chats: bool
    data: Splits
    config: LlamaConfig
    steps: int

    @classmethod
    def read(cls, args: RunArguments, origin: Origin) -> "Workload":
        """Completes the arguments that depend on the data."""
        corpus, eval_corpus = find_corpora(args.data, pairs=args.task != "lm")
        assert corpus
        chats = corpus.has_chats() or bool(eval_corpus and eval_corpus.has_chats())
        args.data.seq_len = args.data.seq_len or default_seq_len(chats, origin.context)
        tokenizer = origin.tokenizer(corpus, chats)
        data = load_splits(corpus, eval_corpus, tokenizer, args.data)
        data = replace(data, eval=data.eval.spread(args.train.eval_examples))
        config = fit_config(args, origin.source, vocabulary_size(tokenizer))
        return cls(
            tokenizer, chats, data, config, fill_from_data(args, len(data.train), config.dim)
        )


@dataclass(frozen=True)
class Skeleton:
    """A model on the meta device, and which of its parameters the run changes."""

    model: Llama
    saved: list[str]  # Those that the model file holds.
    frozen: set[str]  # Those of them that the --freeze options choose.
    trained: set[str]  # Those that are trained at any step.

    @classmethod
    def build(
        cls, args: RunArguments, config: LlamaConfig, source: ModelSource | None
    ) -> "Skeleton":
        model, until = empty_model(config), args.freeze.until_step
        added_tokens = bool(source and config.vocab_size > source.config.vocab_size)
        if args.lora.rank:
            had_them = isinstance(source, AdapterSource) and source.has_embeddings
            add_adapters(model, args.lora, args.lora.train_embeddings or added_tokens or had_them)
        if config.reward and args.freeze.head and not (source and source.config.reward):
            raise UserError(
                "--freeze.head would keep a new reward head at zero, so nothing could learn"
            )
        saved = [name for name, p in model.named_parameters() if p.requires_grad]
        frozen = choose_frozen(model, args.freeze)
        if until and not frozen:
            raise UserError(
                "--freeze.until_step is given, but no other --freeze option freezes anything"
            )
        if added_tokens and not until and frozen & {EMBEDDING, HEAD}:
            raise UserError(
                "tokens are added, so the --freeze options must let embeddings and head train"
            )
        return cls(model, saved, frozen, set(saved) - (set() if until else frozen))
