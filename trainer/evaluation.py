"""What a run measures as it goes. No state of the run is touched."""

from config.arguments import RunArguments
from config.verbs import SamplingArguments
from data.records.prompts import Prompt
from data.splits import Splits
from data.statistics import thinks
from model.build import ModelSpec
from model.generation.generator import Generator
from model.generation.sampling import Sampling
from parallel.runner import ModelRunner
from runs.metrics import Metrics
from tasks.base import Task

OPTION, TEMPERATURE = "--train.sample_prompt", 0.6


class Evaluator:
    def __init__(self, args: RunArguments, task: Task, model: ModelSpec, data: Splits) -> None:
        self.task, self.data, self.tokenizer = task, data, model.vocabulary.tokenizer
        self.prompts, self.seed = args.train.sample_prompt or [], args.seed
        if self.prompts:
            how = SamplingArguments(temperature=TEMPERATURE, thinking=thinks(data.train))
            special = args.data.special_tokens_in_text
            self.generator = generator = Generator(model.config, model.vocabulary, how, special)
            self.ids = [generator.encode(Prompt.of(OPTION, text)) for text in self.prompts]
            room = min(args.train.sample_tokens, *(generator.room(ids, OPTION) for ids in self.ids))
            generator.sampling = Sampling(room, TEMPERATURE)

    def __call__(self, runner: ModelRunner) -> Metrics:
        line: Metrics = {"sample_loss": self.sample_loss(runner)}
        if self.prompts:
            line["samples"] = self.samples(runner)
        if len(examples := self.data.evaluated):
            means = self.task.measure(examples, runner)
            means |= self.task.in_other_units(means["loss"], examples, self.tokenizer)
            line |= {f"eval_{name}": value for name, value in means.items()}
        return line

    def sample_loss(self, runner: ModelRunner) -> float:
        return self.task.measure(self.data.train_sample, runner)["loss"]

    def samples(self, runner: ModelRunner) -> list[dict[str, str]]:
        """Every rank generates the same, since ZeRO-3 and tensor parallelism need them all."""
        ranks, generator = runner.ranks, self.generator
        source = generator.tokens_from(runner.module, ranks.device, ranks.broadcast)
        with runner.evaluating():
            replies = generator.answer(source, self.ids, self.seed)
        return [{"prompt": p, "reply": r} for p, r in zip(self.prompts, replies, strict=True)]
