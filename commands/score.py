"""`score`: a reward model's score for each conversation, or for both sides of each pair."""

import json

import numpy as np

from config.arguments import RunArguments
from config.errors import UserError
from config.verbs import ScoreArguments
from runs.sources import open_source
from trainer.inference import load_runner, open_examples


def run(args: RunArguments, own: ScoreArguments) -> None:
    if not args.data.eval:
        raise UserError("--data.eval is missing: name the file to score")
    source = open_source(args.model)
    source.require_head(reward=True)
    seq_len = args.data.seq_len or source.config.usable_context
    examples, *_ = open_examples(args, source, None, seq_len)
    counts, opens = examples.counts, examples.column("opens_record")
    if counts["cut"] or counts["dropped"] or not (opens.all() or counts["divided"]):
        raise UserError(
            f"a record is longer than --data.seq_len {seq_len}, and a reward for a part of it "
            "would mislead; raise that option"
        )
    # Where a template divides a conversation, its last example holds all of it.
    whole = examples.select(np.roll(opens, -1)).take()
    rewards = load_runner(args, source, examples).per_document(whole, "rewards")
    for example, (first, second) in zip(whole, rewards.tolist(), strict=True):
        found = {"chosen": first, "rejected": second} if example.rejected_at else {"reward": first}
        print(json.dumps({"record": example.place, **found}))
