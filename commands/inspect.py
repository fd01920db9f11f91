"""`inspect`: the examples as the model will see them, and what is trained in each."""

import json
import re
from itertools import groupby, pairwise

import numpy as np
from rich.console import Console
from rich.text import Text
from tokenizers import Tokenizer

from config.arguments import RunArguments
from config.checks import check_data
from config.logs import log
from config.verbs import InspectArguments
from data.examples import Examples
from data.splits import Splits
from data.statistics import account, cautions, describe, describe_training
from data.tokens.lengths import Example
from runs.sources import open_source
from tasks import TASKS
from trainer.data import load_data

SHOWN_CHARACTERS = 600
LABELLED = {None: "", True: "; labelled good", False: "; labelled bad"}


def run(args: RunArguments, own: InspectArguments) -> None:
    check_data(args)
    kind = TASKS[args.task].records if "task" in args.given else None
    source = open_source(args.model) if args.model.source else None
    vocabulary, splits = load_data(args, kind, source)
    examples = splits.train.with_all_rows()  # Before the split.
    backend = vocabulary.tokenizer.backend_tokenizer

    if own.json:
        log.info("%s", "\n".join(account(splits, whole=True)))
        for note in cautions(splits):
            log.warning("%s", note)
        for index in range(len(examples)):
            print(json.dumps(_as_json(_as_trained(examples[index]), backend)))
        return
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for example in map(_as_trained, examples.spread(own.show).take()):
        about = f"{example.length} tokens, trained ones in ⟦ ⟧{LABELLED[example.label]}"
        console.print(f"--- {example.place}: {about}", style="bold")
        for name, side in _sides(example).items():
            console.print(Text(name and f"{name}:\n", "bold") + _coloured(side, backend) + "\n")
    console.print("\n".join(account(splits, whole=True)))
    console.print("\n".join([*_counts(examples, splits), *_histogram(examples)]))
    for note in cautions(splits):
        console.print(f"warning: {note}", style="yellow")


def _as_trained(example: Example) -> Example:
    """A bare prompt's tokens are measured, and never trained."""
    return example._replace(spans=[]) if example.asked == len(example.ids) else example


def _decode(backend: Tokenizer, example: Example, start: int, end: int) -> str:
    return backend.decode(example.ids[start:end].tolist(), skip_special_tokens=False)


def _sides(example: Example) -> dict[str, Example]:
    """A pair's two documents by name; any other example under no name."""
    if not (cut := example.rejected_at):
        return {"": example}
    first = [edge for edge in example.spans if edge <= cut]
    second = [edge - cut for edge in example.spans[len(first) :]]
    return {
        "chosen": Example(example.ids[:cut], cut, first),
        "rejected": Example(example.ids[cut:], example.length - cut, second),
    }


def _as_json(example: Example, backend: Tokenizer) -> dict[str, object]:
    if example.rejected_at:
        return {name: _as_json(side, backend) for name, side in _sides(example).items()}
    spans = zip(example.spans[::2], example.spans[1::2], strict=True)
    return {
        "input_ids": example.ids[: example.length].tolist(),
        "text": _decode(backend, example, 0, example.length),
        "targets": [_decode(backend, example, start, end) for start, end in spans],
        **({} if example.label is None else {"label": example.label}),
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


def _counts(examples: Examples, splits: Splits) -> list[str]:
    counts, digests, seq_len = examples.counts, examples.record_digests(), splits.seq_len
    return [
        f"Records     {counts['records']:,}" + " in the sample" * bool(splits.stream),
        f"Train       {describe_training(splits)}",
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
