"""`score`: a reward model's score for each conversation, or for both sides of each pair."""

import json

import numpy as np

from commands.measuring import set_up
from config.arguments import RunArguments
from config.errors import UserError
from config.verbs import ScoreArguments
from trainer.evaluation import per_document
from trainer.loading import open_source, require_head


def run(args: RunArguments, own: ScoreArguments) -> None:
    if not args.data.eval:
        raise UserError("--data.eval is missing: name the file to score")
    source = open_source(args.model)
    require_head(source, reward=True)
    args.data.seq_len = args.data.seq_len or source.config.usable_context
    bench, _ = set_up(args, source, pairs=None)
    counts, opens = bench.examples.counts, bench.examples.column("opens_record")
    if counts["cut"] or counts["dropped"] or not (opens.all() or counts["divided"]):
        raise UserError(
            f"a record is longer than --data.seq_len {args.data.seq_len}, and a reward for a part "
            "of it would mislead; raise that option"
        )
    # Where a template divides a conversation, its last example holds all of it.
    examples = bench.examples.select(np.roll(opens, -1))
    bench = bench._replace(examples=examples)
    places = examples.places(range(len(examples)))
    rows = zip(places, examples.column("rejected_at"), per_document(*bench).tolist(), strict=True)
    for place, is_pair, (first, second) in rows:
        rewards = {"chosen": first, "rejected": second} if is_pair else {"reward": first}
        print(json.dumps({"record": place, **rewards}))
