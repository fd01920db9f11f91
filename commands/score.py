"""`score`: a reward model's score for each conversation, or for both sides of each pair."""

import json

from commands.measuring import set_up
from config.arguments import RunArguments, ScoreArguments
from config.errors import UserError
from trainer.evaluation import per_document
from trainer.loading import open_source, require_head


def run(args: RunArguments, own: ScoreArguments) -> None:
    if not args.data.eval:
        raise UserError("--data.eval is missing: name the file to score")
    source = open_source(args.model)
    require_head(source, reward=True)
    bench = set_up(args, source, pairs=None)
    examples = bench.examples
    places = examples.places(range(len(examples)))
    rows = zip(places, examples.column("rejected_at"), per_document(*bench).tolist(), strict=True)
    for place, is_pair, (first, second) in rows:
        rewards = {"chosen": first, "rejected": second} if is_pair else {"reward": first}
        print(json.dumps({"record": place, **rewards}))
