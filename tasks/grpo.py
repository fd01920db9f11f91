"""GRPO: sample a group of replies to each prompt, and make the better ones likelier."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from config.arguments import RunArguments
from config.logs import log
from data.batch import Batch
from data.loader import Loader
from data.order.steps import Order
from data.records.schemas import PROMPTS
from data.splits import Sizes, Splits
from data.tokens.lengths import Example
from model.build import ModelSpec
from model.generation.sampling import Sampling
from model.lora import without_adapters
from parallel.runner import ModelRunner
from runs.sources import is_adapter
from tasks.base import Host, Task
from tasks.replay import ReplayLoader, Rollouts
from tasks.scoring.functions import Scorer
from tasks.scoring.judge import Judge

CLIP, PATIENCE = 0.2, 3


class Grpo(Task):
    about = "GRPO on scored replies"
    records, output, unit = PROMPTS, "token_log_probabilities", "tokens"
    has_eval_loss = False

    def __init__(self, args: RunArguments) -> None:
        super().__init__(args)
        self.args, self.buffer = args.grpo, Rollouts.empty()
        self.scorer = Scorer("--grpo.reward", args.grpo.reward) if args.grpo.reward else None
        self.examples_in_step = self.batch_size * self.args.group_size
        self.signals: list[bool] = []  # Whether each batch since the command began had any.

    def sums(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        now, extras = self.log_probabilities(model, batch), batch.extras
        ratio = (now - extras.get("old", now.detach())).exp()
        gains = ratio * extras["advantage"], ratio.clamp(1 - CLIP, 1 + CLIP) * extras["advantage"]
        loss = -torch.minimum(*gains).sum()
        if not self.args.beta:
            return {"loss": loss}
        gap = extras["reference"] - now
        kl = (ratio * (gap.expm1() - gap)).sum()
        return {"loss": loss + self.args.beta * kl, "kl": kl}

    def eval_sums(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """The loss on the prompts themselves, which shows the guards when weights are ruined."""
        return {"loss": model(batch, "loss")}

    def count(self, examples: list[Example]) -> int:
        return max(sum(example.scored for example in examples), 1)

    def log_probabilities(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch, self.output, temperature=self.args.temperature)

    def roll_out(self, prompts: list[Example], number: int, runner: ModelRunner) -> Rollouts:
        """The `number` of a batch seeds its replies."""
        size = self.args.group_size
        asked = [prompt for prompt in prompts for _ in range(size)]
        seeds = [(self.seed, number, index) for index in range(len(asked))]
        replies, _, scores = self.judge(asked, seeds, runner)
        rewards = np.reshape(scores, (-1, size))
        has_signal = np.ptp(rewards, axis=1, keepdims=True) > 0
        spread = rewards.std(1, ddof=1, keepdims=True) + 1e-4
        advantages = (has_signal * (rewards - rewards.mean(1, keepdims=True)) / spread).ravel()
        # With no KL term, a reply with no advantage has no gradient.
        trained = np.flatnonzero((advantages != 0) | bool(self.args.beta))
        examples = [asked[index].answered(replies[index].ids) for index in trained]
        values = {"advantage": np.repeat(advantages[trained], [e.scored for e in examples])}
        if self.args.updates > 1:
            values["old"] = runner.per_token(examples, self.log_probabilities)
        if self.args.beta:
            with self.reference(runner) as reference:
                values["reference"] = reference.per_token(examples, self.log_probabilities)
        metrics = {
            "reward": fmean(scores),
            "reply_length": fmean(len(reply.ids) for reply in replies),
            "cut_short": fmean(reply.cut_short for reply in replies),
            "no_signal": float(1 - has_signal.mean()),
        }
        self.warn_of_no_signal(metrics)
        tokens = sum(len(reply.ids) for reply in replies)
        return Rollouts(examples, values, tokens, metrics, self.args.updates, self.settings)

    def warn_of_no_signal(self, metrics: dict[str, float]) -> None:
        self.signals.append(metrics["no_signal"] < 1)
        if self.signals == [False] * PATIENCE:
            log.warning(
                "no signal so far: in every group all replies had the same reward (the mean is "
                "%.3g, and %.0f%% were cut short), so nothing is learnt. Check --grpo.reward; "
                "raise --grpo.max_new_tokens, .temperature or .group_size; or fine-tune first",
                *(metrics["reward"], 100 * metrics["cut_short"]),
            )

    @contextmanager
    def reference(self, runner: ModelRunner) -> Iterator[ModelRunner]:
        if self.source:
            yield self.source
            return
        with without_adapters(runner.module):
            yield runner

    def loader(self, order: Order, runner: ModelRunner) -> Loader:
        return ReplayLoader(order, runner, self)

    def open(self, model: ModelSpec, data: Splits) -> None:
        args = self.args
        sampling = Sampling(args.max_new_tokens, args.temperature, context=data.seq_len)
        assert self.scorer
        self.judge = Judge(self.scorer, model.config, model.vocabulary, sampling)
        self.judge.check(data.train)
        self.settings = repr((args, self.batch_size, data.fingerprint, data.weights))
        # Without its adapters, a model is its source, unless that has some or more is trained.
        only_adapters = all(".lora_" in name for name in model.saved)
        has_new_ones = only_adapters and not is_adapter(model.args.source)
        self.needs_source = bool(args.beta) and not has_new_ones
        self.source_values = model.parameters * self.needs_source

    def sizes(self, data: Splits) -> Sizes:
        sizes, args = data.sizes, self.args
        lengths = np.minimum(sizes.lengths + args.max_new_tokens, data.seq_len)
        sizes = sizes._replace(
            group=args.group_size, updates=args.updates, frozen=self.source_values
        )
        return sizes._replace(lengths=lengths, scored=lengths - sizes.lengths)

    def prepare(self, data: Splits, host: Host) -> None:
        self.source = host.source_model(to_keep=True) if self.needs_source else None

    def unload(self) -> None:
        self.source = None

    def state_dict(self) -> dict[str, np.ndarray]:
        return self.buffer.as_arrays()

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        stored = Rollouts.from_arrays(state)
        self.buffer = stored if stored.made_by == self.settings else Rollouts.empty()
