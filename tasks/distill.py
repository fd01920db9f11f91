"""Distillation: the student learns a frozen teacher's distribution on each scored token."""

import torch
from torch import Tensor, nn

from config.arguments import DataArguments, ModelArguments, RunArguments
from config.errors import UserError
from data.batch import Batch
from data.splits import Sizes, Splits
from model.build import ModelSpec
from model.head import SoftTargets
from model.vocabulary import open_vocabulary
from model.weights import shapes_of
from runs.sources import open_source
from tasks.base import Host
from tasks.lm import LanguageModelling


class Distillation(LanguageModelling):
    """It is evaluated on the text itself, so its eval loss compares with that of `lm`."""

    about = "distillation from a teacher"

    def __init__(self, args: RunArguments) -> None:
        super().__init__(args)
        self.args = args.distill

    def sums(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            states = self.teacher(batch, "hidden")  # [scored, the teacher's dim]
        return {"loss": model(batch, self.output, soft=SoftTargets(states, self.differentiate))}

    def eval_sums(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return super().sums(model, batch)

    def differentiate(self, logits: Tensor, states: Tensor) -> Tensor:
        """Turn logits into the gradient of T² KL(teacher, student), and return minus that."""
        heat, size = self.args.temperature, self.tokens
        theirs = self.teacher.lm_head(states[:, 0])[:, :size].float().div_(heat).log_softmax(1)
        ours = logits.float().div_(heat).log_softmax(1)
        wanted = theirs.exp()
        scores = theirs.sub_(ours[:, :size]).mul_(wanted).sum(1, keepdim=True) * -(heat**2)
        ours.exp_()[:, :size] -= wanted
        logits.copy_(ours.mul_(heat))
        return scores

    def open(self, model: ModelSpec, data: Splits) -> None:
        name = self.args.teacher
        try:
            self.source = source = open_source(ModelArguments(source=name))
            source.require_head(reward=False)
            theirs = open_vocabulary(DataArguments(), source, None, chats=False).tokenizer
        except UserError as error:
            raise UserError(str(error).replace("--model.source", "--distill.teacher")) from error
        if differing := theirs.get_vocab().items() ^ model.vocabulary.tokenizer.get_vocab().items():
            token, index = min(differing, key=lambda entry: entry[::-1])
            raise UserError(
                f"--distill.teacher {name} has another vocabulary than the student: only one "
                f"has {token!r} as token {index}. A new student takes the teacher's by default"
            )
        source.config.check_length(data.seq_len, "--data.seq_len")
        # Any further rows of either head are spare.
        self.tokens = min(model.vocabulary.size, source.config.vocab_size)

    def sizes(self, data: Splits) -> Sizes:
        values = sum(shape.numel() for shape in shapes_of(self.source.config).values())
        return data.sizes._replace(frozen=values, soft_targets=True)

    def prepare(self, data: Splits, host: Host) -> None:
        with host.ranks.reading("the teacher"):
            self.teacher = self.source.load(host.ranks.device, host.dtype)

    def unload(self) -> None:
        del self.teacher

    def fingerprint(self) -> str:
        return self.source.tensors().fingerprint()
