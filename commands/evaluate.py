"""`evaluate`: a model's loss on some data, measured as training measures it."""

import json

from config.arguments import RunArguments
from config.errors import UserError
from config.verbs import EvaluateArguments
from runs.sources import open_source
from tasks import task_to_measure
from trainer.evaluation import eval_judge
from trainer.inference import load_runner, open_examples


def run(args: RunArguments, own: EvaluateArguments) -> None:
    source = open_source(args.model)
    task = task_to_measure(args, source)
    examples, vocabulary, seq_len = open_examples(args, source, task.records, args.data.seq_len)
    judged = eval_judge(args, task, source.config, vocabulary, examples, seq_len)
    if not (judged or task.has_eval_loss):
        raise UserError(f"--task {args.task} has no eval loss; give a --train.eval_metric")
    runner, found = load_runner(args, source, examples), {}
    if task.has_eval_loss:
        found = task.measure(examples, runner)
        found |= task.in_other_units(found["loss"], examples, vocabulary.tokenizer)
        found[task.unit] = task.count(examples.take())
    if judged:
        judge, asking = judged
        found |= {k: v for k, v in judge.evaluate(asking, runner).items() if k != "replies"}
    plain = ", ".join(f"{name} {round(value, 5):,}" for name, value in found.items())
    print(json.dumps(found) if own.json else plain)
