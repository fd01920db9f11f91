"""What a user should know about the data before it is trained on."""

from data.examples import Examples
from data.splits import Splits


def describe(examples: Examples) -> str:
    tokens, scored = examples.lengths.sum(), examples.scored.sum()
    return f"{len(examples):,} examples, {tokens:,} tokens, {scored:,} of them scored"


def losses_to_length(examples: Examples, name: str) -> list[str]:
    counts, notes = examples.counts, []
    if counts["cut"] or counts["dropped"]:
        notes.append(
            f"{name}: of {counts['records']:,} records, {counts['cut']:,} are cut at the "
            f"length limit and {counts['dropped']:,} are dropped. "
            f"--data.seq_len {counts['longest']} would keep them all whole"
        )
    return notes


def cautions(splits: Splits) -> list[str]:
    notes = losses_to_length(splits.train, "training data")
    if splits.eval.dataset is not splits.train.dataset:
        notes += losses_to_length(splits.eval, "eval data")
    if overlap := splits.overlap():
        notes.append(
            f"overlap: {overlap:,} of the {len(splits.eval.record_digests()):,} eval records are "
            "in the training data too, so the eval loss will look better than it is"
        )
    if divided := splits.train.counts["divided"]:
        notes.append(
            f"the chat template rewrites earlier turns, so {divided:,} conversations are trained "
            "as several examples, each reply after the prompt that generation builds for it"
        )
    if splits.train.counts["spelled_special"]:
        notes.append(
            "the text spells special tokens, which are read as plain text; "
            "if they are meant as tokens, add --data.special_tokens_in_text"
        )
    return notes
