"""A command's data: its tokenizer, its examples, and which of them are held out."""

from dataclasses import replace

from config.arguments import RunArguments
from config.defaults import default_seq_len
from config.errors import UserError
from data.examples import Examples
from data.records.corpus import Corpus
from data.records.schemas import RecordKind
from data.splits import Splits, choose_held_out, find_corpora, load_examples
from model.formats.source import ModelSource
from model.vocabulary import Vocabulary, open_vocabulary
from runs.folder import RunFolder
from runs.migrations import held_out_rows


def load_data(
    args: RunArguments,
    kind: RecordKind | None,
    source: ModelSource | None,
    run: RunFolder | None = None,
) -> tuple[Vocabulary, Splits]:
    """A `run` that is under way keeps its tokenizer and its split."""
    data, start = args.data, run and run.checkpoints.start
    corpus, eval_corpus = find_corpora(data, kind)
    if not corpus:
        raise UserError("--data.train is missing: name a file, a folder or a hub data set")
    chats = corpus.has_chats() or bool(eval_corpus and eval_corpus.has_chats())
    seq_len = data.seq_len or default_seq_len(chats, source.config.usable_context if source else 0)
    if start and start.run.settings["data.tokenizer"] == data.tokenizer:
        data = replace(data, tokenizer=None)  # It is in the checkpoint.
    vocabulary = open_vocabulary(data, source, corpus, chats)
    if start:  # What had to be learnt was decided when the run began.
        vocabulary = replace(vocabulary, unused=())

    def load(corpus: Corpus) -> Examples:
        return load_examples(corpus, vocabulary.tokenizer, seq_len, data.special_tokens_in_text)

    examples, most = load(corpus), args.train.eval_examples
    if eval_corpus:
        return vocabulary, Splits(examples, load(eval_corpus), seq_len, most)
    rows = held_out_rows(run.earlier, examples) if run and run.earlier else None
    if rows is None or len(rows) >= len(examples):
        rows = choose_held_out(examples, data.eval_fraction, most)
    return vocabulary, Splits(*examples.split_off(rows), seq_len, most)
