"""`evaluate`: a model's loss on some data, measured as training measures it."""

import json

from commands.measuring import set_up
from config.arguments import RunArguments
from config.errors import UserError
from config.verbs import EvaluateArguments
from data.byte_counts import other_units, scored_bytes
from trainer.evaluation import measure
from trainer.loading import open_source, require_head
from trainer.objectives import Objective, Reward


def run(args: RunArguments, own: EvaluateArguments) -> None:
    if args.task == "dpo":
        raise UserError("--task dpo is evaluated in its run only, where the reference is known")
    source = open_source(args.model)
    if args.task == "reward":
        require_head(source, reward=True)
    bench, tokenizer = set_up(args, source, pairs=source.config.reward)
    objective = (Reward if source.config.reward else Objective)(bench.ranks)
    found = measure(objective, *bench)
    if source.config.reward:
        found["pairs"] = len(bench.examples)
    else:
        found |= other_units(found["loss"], bench.examples, scored_bytes(bench.examples, tokenizer))
        found["tokens"] = int(bench.examples.scored.sum())
    plain = ", ".join(f"{name} {round(value, 5):,}" for name, value in found.items())
    print(json.dumps(found) if own.json else plain)
