"""Tokenizers: a published one, bytes, a SentencePiece file, or a new BPE for the user's corpus."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from config.errors import UserError, first_line
from config.logs import log
from data.files.cache_entries import cached
from data.model_hub import HUB_NAME, HubFiles
from data.records.corpus import Corpus, Piece
from data.records.invalid import Invalid
from data.records.messages import Conversation
from data.records.pairs import Replies
from data.records.prompts import Question
from data.records.token_ids import TokenIds

BOS, EOS = "<s>", "</s>"
BPE_SAMPLE_CHARS = 200_000_000
HUB_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "chat_template.jinja", "config.json"),
    *("special_tokens_map.json", "added_tokens.json"),
)
OLDER_HUB_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
PROBE = "It's 2 o'clock:\n\tnaïve  café, ﬁ 東京 🦙"


def load_tokenizer(name: str, corpus: Corpus | None = None) -> PreTrainedTokenizerFast:
    if name == "bytes":
        return _wrap(_byte_tokenizer(), BOS, EOS)
    if size := bpe_size(name):
        return _wrap(_trained_bpe(name, size, corpus), BOS, EOS)
    path = Path(name).expanduser()
    if (path / "tokenizer.model").is_file() and not any(path.glob("tokenizer*.json")):
        path = path / "tokenizer.model"
    if path.is_file() and path.suffix != ".json":
        return _from_sentencepiece(path)
    folder = path.parent if path.is_file() else path
    place, commit = (str(folder), None) if path.exists() else _download(name)
    try:
        tokenizer = _from_transformers(place, revision=commit, local_files_only=True)
    except Exception as error:  # transformers and tokenizers each have their own.
        raise UserError(f"--data.tokenizer {name} cannot be loaded: {first_line(error)}") from error
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or tokenizer.eos_token is None:
        raise UserError(f"--data.tokenizer {name} needs a tokenizer.json and an eos_token")
    # transformers saves these with the tokenizer; they describe this machine, not the tokenizer.
    for key in ("is_local", "local_files_only"):
        tokenizer.init_kwargs.pop(key, None)
    return tokenizer


def _from_transformers(place: str, **where: Any) -> Any:
    """Where the files name their class, the model's own config class need not be imported."""
    config = None
    if get_tokenizer_config(place, **where).get("tokenizer_class"):
        raw = PreTrainedConfig.get_config_dict(place, **where)[0]
        named = {key: raw[key] for key in ("model_type", "model_name") if key in raw}
        config = PreTrainedConfig(name_or_path=place, **named)
    return AutoTokenizer.from_pretrained(place, config=config, trust_remote_code=False, **where)


def _download(name: str) -> tuple[str, str | None]:
    """From the hub, as a name and a commit. transformers would take an outage for a lack."""
    model, _, revision = name.partition("@")
    if not HUB_NAME.fullmatch(model):
        raise UserError(f"--data.tokenizer {name} does not exist")
    hub = HubFiles(model, revision or None)
    names = (*HUB_FILES, *(() if hub.find("tokenizer.json") else OLDER_HUB_FILES))
    if not list(filter(None, map(hub.find, names))):
        raise UserError(f"--data.tokenizer {model} is no local path, and no tokenizer on the hub")
    return model, hub.commit


def bpe_size(name: str) -> int | None:
    """The tokens that a name such as bpe:4096 asks for."""
    if not name.startswith("bpe:"):
        return None
    size = name.removeprefix("bpe:")
    if not size.isdecimal() or not 258 <= int(size) <= 2**20:
        raise UserError(f"--data.tokenizer is {name}, but the size must be from 258 to {2**20}")
    return int(size)


def is_byte_level(tokenizer: PreTrainedTokenizerFast) -> bool:
    return tokenizer.backend_tokenizer.decoder.decode(["Ġa"]) == " a"


def check_extends(tokenizer: PreTrainedTokenizerFast, own: PreTrainedTokenizerFast) -> bool:
    """Whether `tokenizer` has all of a model's `own` tokens; False if it lacks only added ones.

    Any other difference is refused: a model's embeddings mean nothing under other ids.
    """
    vocabulary, added = tokenizer.get_vocab(), own.get_added_vocab()
    differing = [(i, token) for token, i in own.get_vocab().items() if vocabulary.get(token) != i]
    for index, token in sorted(differing):
        if token not in added or index < len(vocabulary):
            raise UserError(
                f"--data.tokenizer does not fit the model, whose token {index} is {token!r}; "
                "leave the option out to use the model's own tokenizer"
            )
    return not differing


def _wrap(backend: Tokenizer, bos: str, eos: str) -> PreTrainedTokenizerFast:
    backend.add_special_tokens([bos, eos])
    opening = [(bos, backend.token_to_id(bos))]
    backend.post_processor = processors.TemplateProcessing(
        f"{bos} $A", f"{bos} $A {bos} $B", opening
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token=eos
    )


def _byte_level(model: models.BPE, split_words: bool) -> Tokenizer:
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split_words)
    backend.decoder = decoders.ByteLevel()
    return backend


def _byte_tokenizer() -> Tokenizer:
    """A token's id is its byte."""
    # The byte-level alphabet keeps printable bytes, and moves the others above 255, in order.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    moved = (letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(moved): byte for byte in range(256)}
    return _byte_level(models.BPE(vocabulary, []), split_words=False)


def _trained_bpe(name: str, size: int, corpus: Corpus | None) -> Tokenizer:
    if corpus is None:
        raise UserError(f"--data.tokenizer {name} is trained on --data.train, which is missing")

    def write(folder: Path) -> None:
        log.info("Training a tokenizer of %s tokens", size)
        backend = _byte_level(models.BPE(), split_words=True)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = BpeTrainer(vocab_size=size - 2, initial_alphabet=alphabet, show_progress=False)
        texts = (text for files in corpus.parts for text in _sample(corpus, files))
        backend.train_from_iterator(texts, trainer)
        (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")

    entry = cached(f"bpe-{size}-{corpus.content_hash}", write)
    backend = Tokenizer.from_file(str(entry / "tokenizer.json"))
    if (found := backend.get_vocab_size() + 2) < size:
        log.warning("the data has too little variety for %s; it gave %d tokens", name, found)
    return backend


def _sample(corpus: Corpus, files: range) -> Iterator[str]:
    seen = 0
    for item in corpus.items(files):
        content = item.content
        if isinstance(content, Invalid):
            continue
        if isinstance(content, TokenIds):
            raise UserError(f"{item.where} has ids; give the --data.tokenizer that made them")
        for part in content.sides if isinstance(content, Replies) else [content]:
            if isinstance(part, Conversation | Question):
                yield from (message["content"] for message in part.messages)
            else:
                yield part.text if isinstance(part, Piece) else "".join(part)
        if (seen := seen + item.characters) > BPE_SAMPLE_CHARS / len(corpus.parts):
            return


def _from_sentencepiece(path: Path) -> PreTrainedTokenizerFast:
    """transformers' conversion ignores the pieces' scores, and so splits runs of spaces wrongly."""
    try:
        original = SentencePieceProcessor(str(path))
    except (OSError, RuntimeError) as error:
        raise UserError(f"--data.tokenizer {path} is no SentencePiece model") from error
    ids = {original.id_to_piece(index): index for index in range(len(original))}
    controls = [p for p, i in ids.items() if original.is_control(i) or original.is_unknown(i)]
    ranked = sorted(ids.keys() - controls, key=lambda p: (-original.get_score(ids[p]), ids[p]))
    halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]

    unknown = original.id_to_piece(original.unk_id())
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    backend.add_special_tokens(controls)
    bos, eos = original.bos_id(), original.eos_id()
    if min(bos, eos) < 0 or backend.encode(PROBE).ids != original.encode(PROBE):
        raise UserError(
            f"--data.tokenizer {path} is not of LLaMA's kind (BPE, no normalisation, BOS and EOS); "
            "name a folder with its tokenizer.json"
        )
    return _wrap(backend, original.id_to_piece(bos), original.id_to_piece(eos))
