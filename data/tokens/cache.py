"""Tokenized data on disk: written once, however many ranks ask, and then memory-mapped."""

import ast
import inspect
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import tokenizers
import xxhash
from more_itertools import constrained_batches
from tqdm import tqdm
from transformers import PreTrainedTokenizerFast

from config.logs import log
from data.files.cache_entries import cached
from data.records.corpus import Corpus
from data.tokens.encoding import Encoder
from data.tokens.lengths import Example, fit_to_length
from data.tokens.tally import Tally
from data.tokens.workers import encode_all

WRITE_TOKENS = 2**19
TYPES = {
    **dict.fromkeys(("ids", "spans"), pa.list_(pa.int32())),
    **dict.fromkeys(("label", "opens_record", "running_text"), pa.bool_()),
    **dict.fromkeys(("checksum", "digest"), pa.uint64()),
    "place": pa.string(),
    "question": pa.large_string(),
}
SCHEMA = pa.schema({name: TYPES.get(name, pa.int32()) for name in (*Example._fields, "scored")})


class Table:
    """Arrow's own slice would go through all the batches before a row."""

    def __init__(self, table: pa.Table) -> None:
        self.table, self.batches = table, table.to_batches()
        self.starts = np.cumsum([0, *map(len, self.batches)])

    def __len__(self) -> int:
        return len(self.table)

    def row(self, index: int) -> pa.RecordBatch:
        batch = self.starts.searchsorted(index, side="right") - 1
        return self.batches[batch].slice(index - self.starts[batch], 1)

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()


def tokenize(
    corpus: Corpus, tokenizer: PreTrainedTokenizerFast, seq_len: int, special_tokens_in_text: bool
) -> tuple[Table, Tally]:
    def write(folder: Path) -> None:
        _write(folder, corpus, Encoder(tokenizer, special_tokens_in_text), seq_len)

    entry = cached(_key(corpus, tokenizer, seq_len, special_tokens_in_text), write)
    table = Table(pa.ipc.open_stream(pa.memory_map(str(entry / "examples.arrow"))).read_all())
    return table, Tally.from_json(json.loads((entry / "counts.json").read_bytes()))


def _key(corpus: Corpus, tokenizer: PreTrainedTokenizerFast, *settings: object) -> str:
    """A hash of all that affects the result, the code that reads data included."""
    rules = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizers.__version__
    named = sorted(tokenizer.special_tokens_map.items())
    code = *Path(__file__).parents[1].rglob("*.py"), Path(inspect.getfile(corpus.kind.read))
    facts = corpus.content_hash, _code_hash(frozenset(code)), rules, named, settings
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())


@cache
def _code_hash(files: frozenset[Path]) -> str:
    """Of what the code does: not of its comments, its layout or the names of its files."""

    def meaning(file: Path) -> str:
        tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                node.body = node.body[ast.get_docstring(node) is not None :]
        return ast.dump(tree)

    return xxhash.xxh3_128_hexdigest(repr(sorted(map(meaning, files))).encode())


def _write(folder: Path, corpus: Corpus, encoder: Encoder, seq_len: int) -> None:
    tally = Tally()
    others = f" and {len(corpus.files) - 1:,} more files" if len(corpus.files) > 1 else ""
    log.info("Tokenizing %s%s", corpus.files[0].name, others)
    few = corpus.max_records is not None and corpus.max_records <= 10_000
    # A log file gets a line now and then, not a bar.
    style = {"delay": 1} if os.isatty(2) else {"delay": 30, "mininterval": 30, "maxinterval": 60}
    with (
        open(folder / "examples.arrow", "wb") as file,
        pa.ipc.new_stream(file, SCHEMA) as writer,
        tqdm(unit=" tokens", unit_scale=True, leave=False, **style) as progress,
    ):
        for files in corpus.parts:
            with closing(encode_all(corpus.items(files), encoder, few)) as encoded:
                examples = fit_to_length(encoded, seq_len, corpus.max_records, tally, [])
                for batch in as_batches(examples):
                    writer.write_batch(batch)
                    progress.update(int(batch["length"].to_numpy().sum()))
    (folder / "counts.json").write_text(json.dumps(tally.as_json()))


def as_batches(examples: Iterable[Example]) -> Iterator[pa.RecordBatch]:
    for group in constrained_batches(examples, WRITE_TOKENS, None, lambda e: e.length, False):
        columns = [*map(list, zip(*group, strict=True)), [example.scored for example in group]]
        yield pa.record_batch(columns, schema=SCHEMA)
