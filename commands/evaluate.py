"""`evaluate`: a model's loss on some data, measured as training measures it."""

import json

from config.arguments import RunArguments
from config.verbs import EvaluateArguments
from runs.sources import open_source
from tasks import task_to_measure
from trainer.inference import load_runner, open_examples


def run(args: RunArguments, own: EvaluateArguments) -> None:
    source = open_source(args.model)
    task = task_to_measure(args, source)
    examples, tokenizer = open_examples(args, source, task.records, args.data.seq_len)
    found = task.measure(examples, load_runner(args.train, source, examples))
    found |= task.in_other_units(found["loss"], examples, tokenizer)
    found[task.unit] = task.count(examples.take())
    plain = ", ".join(f"{name} {round(value, 5):,}" for name, value in found.items())
    print(json.dumps(found) if own.json else plain)
