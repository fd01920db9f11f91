"""`inspect`: the examples as the model will see them, and what is trained in each."""

import json
import re
from itertools import groupby, pairwise

import numpy as np
from rich.console import Console
from rich.text import Text
from tokenizers import Tokenizer

from config.arguments import RunArguments
from config.defaults import default_seq_len
from config.errors import UserError
from config.logs import log
from config.verbs import InspectArguments
from data.examples import Examples
from data.lengths import Example
from data.splits import Splits, choose_held_out, find_corpora, load_examples
from data.summary import account, cautions, describe
from trainer.loading import open_source, open_tokenizer

SHOWN_CHARACTERS = 600


def run(args: RunArguments, own: InspectArguments) -> None:
    corpus, eval_corpus = find_corpora(
        args.data, args.task != "lm" if "task" in args.given else None
    )
    if not corpus:
        raise UserError("--data.train is missing: name the data to inspect")
    source = open_source(args.model) if args.model.source else None
    chats = corpus.has_chats() or bool(eval_corpus and eval_corpus.has_chats())
    tokenizer, _ = open_tokenizer(args.data, source, corpus, chats)
    context = source.config.usable_context if source else None
    args.data.seq_len = args.data.seq_len or default_seq_len(chats, context)
    examples, backend = load_examples(corpus, tokenizer, args.data), tokenizer.backend_tokenizer

    if eval_corpus:
        splits = Splits(examples, load_examples(eval_corpus, tokenizer, args.data))
    else:
        rows = choose_held_out(examples, args.data.eval_fraction, args.train.eval_examples)
        splits = Splits.holding_out(examples, rows)

    if own.json:
        log.info("%s", "\n".join(account(splits, whole=True)))
        for note in cautions(splits):
            log.warning("%s", note)
        for index in range(len(examples)):
            print(json.dumps(_as_json(examples[index], backend)))
        return
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    shown = examples.spread(own.show)
    for index, place in enumerate(shown.places(range(len(shown)))):
        console.print(
            f"--- {place}: {shown.lengths[index]} tokens, trained ones in ⟦ ⟧", style="bold"
        )
        for name, side in _sides(shown[index]).items():
            console.print(
                Text(name and f"{name}:\n", "bold") + _coloured(side, backend), end="\n\n"
            )
    console.print("\n".join(account(splits, whole=True)))
    console.print("\n".join([*_counts(examples, splits, args.data.seq_len), *_histogram(examples)]))
    for note in cautions(splits):
        console.print(f"warning: {note}", style="yellow")


def _decode(backend: Tokenizer, example: Example, start: int, end: int) -> str:
    return backend.decode(example.ids[start:end].tolist(), skip_special_tokens=False)


def _sides(example: Example) -> dict[str, Example]:
    """A pair's two documents by name; any other example under no name."""
    if not (cut := example.rejected_at):
        return {"": example}
    first = [edge for edge in example.spans if edge <= cut]
    second = [edge - cut for edge in example.spans[len(first) :]]
    return {
        name: example._replace(ids=ids, length=len(ids), spans=spans, rejected_at=0)
        for name, ids, spans in (
            ("chosen", example.ids[:cut], first),
            ("rejected", example.ids[cut:], second),
        )
    }


def _as_json(example: Example, backend: Tokenizer) -> dict[str, object]:
    if example.rejected_at:
        return {name: _as_json(side, backend) for name, side in _sides(example).items()}
    spans = zip(example.spans[::2], example.spans[1::2], strict=True)
    return {
        "input_ids": example.ids[: example.length].tolist(),
        "text": _decode(backend, example, 0, example.length),
        "targets": [_decode(backend, example, start, end) for start, end in spans],
    }


def _coloured(example: Example, backend: Tokenizer) -> Text:
    text = Text()
    for number, (start, end) in enumerate(pairwise([0, *example.spans, len(example.ids)])):
        part = _with_spellings_escaped(example.ids[start:end].tolist(), backend)
        # Control characters are spelled out, so that data cannot drive the terminal.
        part = re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], part)
        if len(part) > SHOWN_CHARACTERS:
            half = SHOWN_CHARACTERS // 2
            part = f"{part[:half]} [... {len(part) - 2 * half:,} characters ...] {part[-half:]}"
        text.append(*((f"⟦{part}⟧", "green") if number % 2 else (part, "dim")))
    return text


def _with_spellings_escaped(ids: list[int], backend: Tokenizer) -> str:
    """Text that only spells a special token gets a backslash, as in <\\|im_end|>."""
    special = {i: t.content for i, t in backend.get_added_tokens_decoder().items() if t.special}
    spellings = re.compile("|".join(map(re.escape, special.values())) or "(?!)")
    text = ""
    for is_special, run in groupby(ids, special.__contains__):
        part = backend.decode(list(run), skip_special_tokens=False)
        text += part if is_special else spellings.sub(lambda s: f"{s[0][0]}\\{s[0][1:]}", part)
    return text


def _counts(examples: Examples, splits: Splits, seq_len: int) -> list[str]:
    counts, digests = examples.counts, examples.record_digests()
    return [
        f"Records     {counts['records']:,}",
        f"Train       {describe(splits.train)}",
        f"Eval        {describe(splits.eval)}",
        f"Too long    {counts['cut']:,} cut and {counts['dropped']:,} dropped at seq_len {seq_len}",
        f"Duplicates  {len(digests) - len(np.unique(digests)):,}",
        f"Overlap     {splits.overlap():,} eval records are in the training data",
    ]


def _histogram(examples: Examples) -> list[str]:
    shortest, longest = int(examples.lengths.min()), int(examples.lengths.max())
    width = (longest - shortest) // 10 + 1
    heights = np.bincount((examples.lengths - shortest) // width)
    lines = ["Lengths in tokens"]
    for number, height in enumerate(heights):
        low, bar = shortest + number * width, "#" * int(np.ceil(40 * height / heights.max()))
        lines.append(f"{low:>7} - {min(low + width - 1, longest):<7} {bar} {height:,}")
    return lines
