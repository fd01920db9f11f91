"""What is minimised. An objective gives sums and a count; the trainer divides, once for a step."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from config.logs import log
from data.examples import Examples, Indices
from model.weights import empty_model, extended, fill
from trainer.evaluation import per_document
from trainer.hardware import DTYPES
from trainer.job import Job
from trainer.loading import open_source
from trainer.ranks import Ranks

REFERENCE_FILE = "reference.safetensors"


class Objective:
    """Next-token prediction: the mean loss of the scored tokens."""

    names: tuple[str, ...] = ("loss",)

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def count(self, examples: Examples, indices: Indices) -> int:
        return int(examples.scored[indices].sum())

    def sums(self, module: nn.Module, examples: Examples, indices: Indices) -> Tensor:
        """One for each name, over one micro-batch."""
        return module(self.ranks.batch(examples, indices))[None]

    def save(self, folder: Path) -> None:
        """Write what a resume needs."""


class Reward(Objective):
    """The chosen side should outscore the rejected one (Bradley and Terry's model)."""

    names = ("loss", "accuracy", "margin")

    def count(self, examples: Examples, indices: Indices) -> int:
        return len(indices)

    def sums(self, module: nn.Module, examples: Examples, indices: Indices) -> Tensor:
        batch = self.ranks.batch(examples, indices)
        scores = module(batch, per_document=True)[: 2 * len(indices)].view(-1, 2)  # Less a filler.
        margins = self.margins(scores[:, 0] - scores[:, 1], examples, indices).float()
        return torch.stack([-logsigmoid(margins).sum(), (margins > 0).sum(), margins.sum()])

    def margins(self, leads: Tensor, examples: Examples, indices: Indices) -> Tensor:
        return leads


class Dpo(Reward):
    """The same loss, where a side's reward is how much likelier it is than under the source."""

    def __init__(self, job: Job, module: nn.Module) -> None:
        super().__init__(job.ranks)
        self.beta = job.args.dpo.beta
        splits, size = (job.data.train, job.data.eval), job.args.train.micro_batch_size or 1
        keys, ranks = np.concatenate([split.checksums for split in splits]), job.ranks
        if start := job.folder.start:
            self.reference = load_file(start.path / REFERENCE_FILE)
            if np.isin(keys, self.reference["checksums"]).all():
                return
            # A branch on other examples. Its weights have moved on, so each rank loads the source.
            source, model = open_source(job.args.model), empty_model(job.model.config)
            added = range(source.config.vocab_size, model.config.vocab_size)
            weights = extended(source.tensors(), job.args.seed, added)
            module = fill(model, weights, ranks.device, DTYPES[job.args.train.precision])
            ranks = replace(ranks, tensor=1, sequence=1)
        log.info("Measuring the source model's log-probabilities, once")
        values = np.concatenate([per_document(module, split, size, ranks) for split in splits])
        order = np.argsort(keys, kind="stable")
        self.reference = {"checksums": keys[order], "log_probabilities": values[order]}

    def margins(self, leads: Tensor, examples: Examples, indices: Indices) -> Tensor:
        rows = np.searchsorted(self.reference["checksums"], examples.checksums[indices])
        chosen, rejected = self.reference["log_probabilities"][rows].T
        before = torch.from_numpy(chosen - rejected).to(self.ranks.device, non_blocking=True)
        return self.beta * (leads - before)

    def save(self, folder: Path) -> None:
        (folder / REFERENCE_FILE).write_bytes(save(self.reference))


def build_objective(job: Job, module: nn.Module) -> Objective:
    if job.args.task == "dpo":
        return Dpo(job, module)
    return (Reward if job.args.task == "reward" else Objective)(job.ranks)
