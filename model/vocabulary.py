"""A model's tokenizer: where it comes from, which tokens are new, and which end a reply."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerFast

from config.arguments import DataArguments
from config.errors import UserError
from data.records.corpus import Corpus
from data.tokens.chat_template import end_of_turn, learnt_tokens, prepare_tokenizer, template_tokens
from data.tokens.tokenizer import check_extends, load_tokenizer
from model.formats.source import ModelSource


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: PreTrainedTokenizerFast
    size: int
    chats: bool  # Whether prompts go through the chat template.
    stop_ids: list[int]
    # Tokens whose rows the source has not learnt:
    added: range = range(0)  # Its tokenizer lacks them, though it may have spare rows.
    unused: Collection[str] = ()  # The template's, where it was never trained on chats with them.


def open_vocabulary(
    args: DataArguments, source: ModelSource | None, corpus: Corpus | None, chats: bool
) -> Vocabulary:
    own = load_tokenizer(name) if source and (name := source.tokenizer_name) else None
    if args.tokenizer or not source:
        tokenizer = load_tokenizer(args.tokenizer or "bytes", corpus)
    elif own is None:
        raise UserError(f"--model.source {source.name} has no tokenizer; give --data.tokenizer")
    else:
        tokenizer = own
    if own is not None and own is not tokenizer:
        tokenizer = tokenizer if check_extends(tokenizer, own) else own
    if not source:
        prepare_tokenizer(tokenizer, args, chats)
        stops = _stop_ids(tokenizer, source, chats)
        return Vocabulary(tokenizer, vocabulary_size(tokenizer), chats, stops)
    own = tokenizer if own is None else own
    known = _known_rows(own, source)
    learnt = learnt_tokens(own, source.stop_ids) if chats else set()
    prepare_tokenizer(tokenizer, args, chats)
    unused = sorted(template_tokens(tokenizer) - learnt) if chats else []
    added = range(known, vocabulary_size(tokenizer))
    stops = _stop_ids(tokenizer, source, chats)
    return Vocabulary(tokenizer, added.stop, chats, stops, added, unused)


def served_vocabulary(
    args: DataArguments, source: ModelSource, corpus: Corpus | None, chats: bool
) -> Vocabulary:
    """A run's config.yaml names its template, but only the saved one has its system prompt."""
    found = open_vocabulary(args, source, corpus, chats)
    if added := found.added:
        raise UserError(
            f"the tokenizer has {added.stop:,} tokens, but {source.name} has only "
            f"{added.start:,}; check --data.tokenizer and --data.chat_template"
        )
    if args.chat_template and (name := source.tokenizer_name):
        saved = load_tokenizer(name).chat_template
        if isinstance(saved, str) and saved.endswith(str(found.tokenizer.chat_template)):
            found.tokenizer.chat_template = saved
    return found


def trained_vocabulary(args: DataArguments, source: ModelSource, raw: bool = False) -> Vocabulary:
    """For generating and exporting. A model with a chat template is prompted through it."""
    found = served_vocabulary(args, source, None, chats=False)
    chats = bool(found.tokenizer.chat_template) and not raw
    return replace(found, chats=chats, stop_ids=_stop_ids(found.tokenizer, source, chats))


def added_to(source: ModelSource, vocabulary: Vocabulary) -> range:
    """What a run added at its start. To a resumed run's `vocabulary`, no token is new any more."""
    own = load_tokenizer(name) if (name := source.tokenizer_name) else vocabulary.tokenizer
    return range(_known_rows(own, source), vocabulary.size)


def vocabulary_size(tokenizer: PreTrainedTokenizerFast) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def _known_rows(tokenizer: PreTrainedTokenizerFast, source: ModelSource) -> int:
    return min(vocabulary_size(tokenizer), source.config.vocab_size)


def _stop_ids(
    tokenizer: PreTrainedTokenizerFast, source: ModelSource | None, chats: bool
) -> list[int]:
    """The tokens that end generation: the end of a turn, of a text, and the source's own."""
    end = end_of_turn(tokenizer) if chats else None
    ours = [tokenizer.get_vocab()[token] for token in (end, tokenizer.eos_token) if token]
    inherited = source.stop_ids if source and source.tokenizer_name else []
    return list(dict.fromkeys([*ours, *inherited]))
