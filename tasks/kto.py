"""KTO: a good reply should become likelier than replies do in general, and a bad one less so.

"In general" is the KL term: the same gain, for each prompt of a step with another one's reply.
"""

from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from config.arguments import RunArguments
from config.errors import UserError
from config.logs import log
from data.batch import Batch
from data.examples import Examples, Indices
from data.order.steps import Order
from data.records.controls import LABELS
from data.records.fields import Row, as_truth
from data.records.messages import Conversation
from data.records.pairs import Replies, is_pair
from data.records.rows import Columns
from data.records.schemas import RecordKind, read_chat_or_text
from data.splits import Splits, named_parts
from data.tokens.lengths import Example
from parallel.runner import ModelRunner
from tasks.base import Host
from tasks.reference import WithReference


def read_labelled(row: Row, named: Columns) -> Replies:
    """A chat in any shape. Its label is about the replies after the last user's message."""
    if is_pair(row):
        raise UserError("this is a preference pair; use --task dpo, or label each reply by itself")
    labels = {name: row.take(name) for name in filter(row.find, LABELS)}
    if len(truths := set(map(as_truth, labels.values()))) != 1 or None in truths:
        found = f"this one has {labels}" if labels else f"the columns are {list(row.values)}"
        raise UserError(f"--task kto needs a label or kto_tag that is true or false; {found}")
    chat = read_chat_or_text(row, named)
    if not isinstance(chat, Conversation) or not chat.trained:
        raise UserError("--task kto needs a prompt and a reply that is scored")
    before = enumerate(chat.messages[: chat.trained[-1]])
    asked = max((index for index, message in before if message["role"] == "user"), default=-1)
    return Replies([replace(chat, trained=[i for i in chat.trained if i > asked])], *truths)


class FixedSteps(Order):
    """A branch goes back to where a step of its size begins; with other data, to the start."""

    def load_state_dict(self, state: dict[str, Any], old_shards: Set[int] = frozenset()) -> None:
        super().load_state_dict(state if state.get("data") == self.data.fingerprint else {})
        self.cursors[0].taken -= self.cursors[0].taken % self.batch_size


class Kto(WithReference):
    about = "KTO on labelled replies"
    records, unit = RecordKind("labelled replies", read_labelled), "replies"

    def __init__(self, args: RunArguments) -> None:
        super().__init__(args)
        self.args = args.kto

    def extras(self, examples: list[Example], runner: ModelRunner) -> dict[str, np.ndarray]:
        mismatched = list(map(self.mismatch, examples, examples[-1:] + examples[:-1]))
        gains = runner.per_document(mismatched, self.output) - self.reference(mismatched)
        good = np.array([example.label for example in examples])
        return {
            "reference": self.reference(examples)[:, 0],
            "kl": np.full(len(examples), max(gains[:, 0].mean(), 0)),
            "sign": np.where(good, 1, -1),
            "weight": np.where(good, self.args.desirable_weight, self.args.undesirable_weight),
        }

    def sums(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        extras = batch.extras
        gains = model(batch, self.output)[: batch.size] - extras["reference"]
        margins = extras["sign"] * self.args.beta * (gains - extras["kl"])
        losses, right = extras["weight"] * (-margins).sigmoid(), margins > 0
        values = {"loss": losses, "accuracy": right, "margin": margins, "kl": extras["kl"]}
        return {name: value.sum().float() for name, value in values.items()}

    def mismatch(self, prompt: Example, reply: Example) -> Example:
        shift = prompt.spans[0] - reply.spans[0]
        ids = np.concatenate([prompt.ids[: prompt.spans[0]], reply.ids[reply.spans[0] :]])
        spans = [min(edge + shift, self.seq_len) for edge in reply.spans]
        checksum = self.joint_checksum(prompt.checksum, reply.checksum)
        return Example(ids[: self.seq_len], min(len(ids), self.seq_len), spans, checksum=checksum)

    def joint_checksum(self, prompt: int, reply: int) -> int:
        return (3 * prompt + reply + self.seq_len) % 2**64

    # Examples share their step with the same others in every epoch, as in TRL, so that all
    # mismatched replies are known before the first step.

    order_class = FixedSteps

    def shuffle(self, examples: int, epoch: int) -> Indices:
        return super().shuffle(examples, 0)

    def probe(self, data: Splits) -> Examples:
        """The reference knows how these are mismatched."""
        return data.train_sample

    def eval_steps(self, examples: Examples) -> list[Indices]:
        size = self.batch_size
        return np.split(np.arange(len(examples)), range(size, len(examples), size))

    def to_measure(self, data: Splits) -> Iterator[tuple[np.ndarray, Callable[[int], Example]]]:
        yield from super().to_measure(data)
        shuffled = data.train.select(self.shuffle(len(data.train), 0))
        measured = (*named_parts(data.evaluated).values(), *named_parts(data.train_sample).values())
        yield from map(self.mismatches, (shuffled, *measured))

    def mismatches(self, examples: Examples) -> tuple[np.ndarray, Callable[[int], Example]]:
        others = np.concatenate([np.roll(step, 1) for step in self.eval_steps(examples)])
        own = examples.column("checksum")
        joint = np.fromiter(map(self.joint_checksum, own.tolist(), own[others].tolist()), np.uint64)
        return joint, lambda index: self.mismatch(examples[index], examples[others[index]])

    def prepare(self, data: Splits, host: Host) -> None:
        self.seq_len = data.seq_len
        good = int(data.train.column("label").sum())
        bad = len(data.train) - good
        pulls = good * self.args.desirable_weight, bad * self.args.undesirable_weight
        if max(pulls) > 2 * min(pulls):
            advice = "--kto.desirable_weight and --kto.undesirable_weight can even that out"
            log.warning("%d replies are labelled good and %d bad; %s", good, bad, advice)
        super().prepare(data, host)
