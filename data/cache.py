"""Tokenized data on disk: written once, however many ranks ask, and then memory-mapped."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import tokenizers
import xxhash
from filelock import FileLock
from tqdm import tqdm
from transformers import PreTrainedTokenizerFast

from config.errors import UserError
from config.logs import log
from data.corpus import Corpus
from data.encoding import Encoder
from data.examples import Examples
from data.lengths import Example, fit_to_length
from data.sources import cache_folder
from data.workers import encode_all

WRITE_TOKENS = 2**19
SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.int32()),
        "length": pa.int32(),
        "spans": pa.list_(pa.int32()),
        "digest": pa.uint64(),
        "opens_record": pa.bool_(),
        "running_text": pa.bool_(),
        "file": pa.int32(),
        "place": pa.string(),
        "rejected_at": pa.int32(),
        "scored": pa.int32(),
        "checksum": pa.uint64(),
    }
)


def tokenize(
    corpus: Corpus, tokenizer: PreTrainedTokenizerFast, seq_len: int, special_tokens_in_text: bool
) -> Examples:
    try:
        entry = cache_folder() / _key(corpus, tokenizer, seq_len, special_tokens_in_text)
        with FileLock(entry.with_suffix(".lock")):
            if not entry.exists():
                _write(entry, corpus, Encoder(tokenizer, special_tokens_in_text), seq_len)
    except OSError as error:
        raise UserError(
            f"the data could not be tokenized into {datasets.config.HF_DATASETS_CACHE}: {error}. "
            "HF_DATASETS_CACHE moves that folder"
        ) from error
    dataset = datasets.Dataset.from_file(str(entry / "examples.arrow"))
    counts = Counter(json.loads((entry / "counts.json").read_text()))
    return Examples(dataset, np.arange(len(dataset)), corpus.files, counts)


def _key(corpus: Corpus, tokenizer: PreTrainedTokenizerFast, *settings: object) -> str:
    """A hash of all that affects the result, this package's code included."""
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    rules = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizers.__version__
    named = tokenizer.bos_token, tokenizer.eos_token
    return xxhash.xxh3_128_hexdigest(
        repr((corpus.content_hash(), code, rules, named, settings)).encode()
    )


def _write(entry: Path, corpus: Corpus, encoder: Encoder, seq_len: int) -> None:
    draft = entry.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    counts: Counter[str] = Counter()
    others = f" and {len(corpus.files) - 1:,} more files" if len(corpus.files) > 1 else ""
    log.info("Tokenizing %s%s", corpus.files[0].name, others)
    try:
        with (
            closing(encode_all(corpus.items(), encoder, _is_few(corpus))) as encoded,
            open(draft / "examples.arrow", "wb") as file,
            tqdm(unit=" tokens", unit_scale=True, leave=False, **_progress_style()) as progress,
        ):
            with pa.ipc.new_stream(file, SCHEMA) as writer:
                for group in _groups(fit_to_length(encoded, seq_len, corpus.max_records, counts)):
                    writer.write_batch(_as_batch(group))
                    progress.update(sum(example.length for example in group))
            file.flush()
            os.fsync(file.fileno())
        (draft / "counts.json").write_text(json.dumps(counts))
        draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _is_few(corpus: Corpus) -> bool:
    return corpus.max_records is not None and corpus.max_records <= 10_000


def _progress_style() -> dict[str, float]:
    """A log file gets a line now and then, not a bar."""
    return {"delay": 1} if os.isatty(2) else {"delay": 30, "mininterval": 30, "maxinterval": 60}


def _groups(examples: Iterable[Example]) -> Iterator[list[Example]]:
    group: list[Example] = []
    tokens = 0
    for example in examples:
        group.append(example)
        if (tokens := tokens + example.length) >= WRITE_TOKENS:
            yield group
            group, tokens = [], 0
    if group:
        yield group


def _as_batch(group: list[Example]) -> pa.RecordBatch:
    scored = [sum(e.spans[1::2]) - sum(e.spans[::2]) for e in group]
    checksums = [xxhash.xxh3_64_intdigest(e.ids.tobytes() + repr(e.spans).encode()) for e in group]
    return pa.record_batch([*map(list, zip(*group, strict=True)), scored, checksums], schema=SCHEMA)
