"""What a run measures as it goes. No state of the run is touched."""

from config.arguments import RunArguments
from config.errors import UserError
from config.logs import log
from config.verbs import SamplingArguments
from data.examples import Examples
from data.records.prompts import Prompt
from data.splits import Splits
from data.statistics import thinks
from model.build import ModelSpec
from model.config import LlamaConfig
from model.generation.generator import Generator
from model.generation.sampling import Sampling
from model.vocabulary import Vocabulary
from parallel.runner import ModelRunner
from runs.metrics import Metrics
from tasks.base import Task
from tasks.scoring.functions import Scorer
from tasks.scoring.judge import Judge

OPTION, TEMPERATURE = "--train.sample_prompt", 0.6


class Evaluator:
    def __init__(self, args: RunArguments, task: Task, model: ModelSpec, data: Splits) -> None:
        self.task, self.data, self.tokenizer = task, data, model.vocabulary.tokenizer
        self.prompts, self.seed = args.train.sample_prompt or [], args.seed
        self.judged = eval_judge(
            args, task, model.config, model.vocabulary, data.evaluated, data.seq_len
        )
        if self.prompts:
            system = data.system or args.data.system
            how = SamplingArguments(system, temperature=TEMPERATURE, thinking=thinks(data.train))
            special = args.data.special_tokens_in_text
            self.generator = generator = Generator(model.config, model.vocabulary, how, special)
            self.ids = [generator.encode(Prompt.of(OPTION, text)) for text in self.prompts]
            room = min(args.train.sample_tokens, *(generator.room(ids, OPTION) for ids in self.ids))
            generator.sampling = Sampling(room, TEMPERATURE)

    def __call__(self, runner: ModelRunner) -> Metrics:
        line: Metrics = {"sample_loss": self.sample_loss(runner)}
        if self.prompts:
            line["samples"] = self.samples(runner)
        if self.judged:
            judge, asking = self.judged
            scores = judge.evaluate(asking, runner)
            line |= {f"eval_{name}": value for name, value in scores.items()}
        if len(examples := self.data.evaluated) and self.task.has_eval_loss:
            means = self.task.measure(examples, runner)
            means |= self.task.in_other_units(means["loss"], examples, self.tokenizer)
            line |= {f"eval_{name}": value for name, value in means.items()}
        return line

    def sample_loss(self, runner: ModelRunner) -> float:
        return self.task.measure(self.data.train_sample, runner)["loss"]

    def probe(self, runner: ModelRunner) -> float:
        return self.task.measure(self.task.probe(self.data), runner)["loss"]

    def samples(self, runner: ModelRunner) -> list[dict[str, str]]:
        writer, seeds = self.generator, [(self.seed + n) % 2**32 for n in range(len(self.ids))]
        replies = runner.generate(
            writer.config, writer.vocabulary, self.ids, seeds, writer.sampling
        )
        texts = map(writer.text_of, self.ids, replies)
        return [{"prompt": p, "reply": r} for p, r in zip(self.prompts, texts, strict=True)]


def eval_judge(
    args: RunArguments,
    task: Task,
    config: LlamaConfig,
    vocabulary: Vocabulary,
    examples: Examples,
    seq_len: int,
) -> tuple[Judge, Examples] | None:
    """What scores the eval replies, if anything does, and the examples that ask for one."""
    scorer = task.scorer
    if args.train.eval_metric:
        scorer = Scorer("--train.eval_metric", [args.train.eval_metric])
    if not (scorer and len(examples)):
        return None
    if not len(asking := examples.select(examples.column("asked") > 0)):
        raise UserError(f"{scorer.option} scores replies, but the eval data has no prompts")
    most = max(args.train.sample_tokens, 2 * int(asking.scored.max()))
    most = args.grpo.max_new_tokens if args.task == "grpo" else most
    if examples.counts["cut"] and (lost := len(examples) - len(asking)):
        log.warning("%d eval examples are not scored: --data.seq_len may cut them short", lost)
    judge = Judge(scorer, config, vocabulary, Sampling(most, context=seq_len))
    judge.check(asking)
    return judge, asking
