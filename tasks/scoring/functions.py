"""Scoring functions: built-in ones, a user's with TRL's signature, and reward models."""

import asyncio
import inspect
import math
import re
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from config.arguments import DataArguments, ModelArguments
from config.errors import LlamatrainError, RunError, UserError, first_line
from config.scoring import BUILT_IN, python_function
from data.records.messages import Conversation
from data.records.prompts import Question
from data.tokens.encoding import Encoder
from data.tokens.lengths import Example
from model.vocabulary import open_vocabulary
from parallel.ranks import alone
from parallel.runner import ModelRunner
from runs.sources import open_source

# A minus sign counts unless it follows a number or a word, as in 5-3.
NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
)


class Attempt(NamedTuple):
    place: str
    question: Question
    reply: str
    ids: list[int]


Function = Callable[[Sequence[Attempt]], Any]


def last_number(text: str) -> Decimal | None:
    found = NUMBER.findall(text.replace("−", "-"))
    return Decimal(found[-1].replace(",", "")) if found else None


MATCHES: dict[str, Callable[[str, str], bool]] = {
    "exact": lambda reply, answer: reply.strip() == answer.strip(),
    "contains": lambda reply, answer: answer.strip().casefold() in reply.casefold(),
    "number": lambda reply, answer: last_number(reply) == last_number(answer),
}


class Scorer:
    """The sum of some functions. Each is loaded at once, so that a mistake in it costs no time."""

    def __init__(self, option: str, names: Sequence[str]) -> None:
        self.option, self.names = option, names
        self.functions = [_load(name, option) for name in names]

    def check(self, place: str, question: Question) -> None:
        for name in (name for name in self.names if name in BUILT_IN):
            if question.answer is None or (
                name == "number" and last_number(question.answer) is None
            ):
                lacking = "answer" if question.answer is None else "number in its answer"
                raise UserError(
                    f"{self.option} {name} compares replies with the answer, but {place} has no "
                    f"{lacking}; --data.response_field names its column"
                )

    def __call__(self, attempts: Sequence[Attempt]) -> list[float]:
        """A function's None adds nothing."""
        for attempt in attempts:
            self.check(attempt.place, attempt.question)
        each = [
            self._checked(n, f, attempts) for n, f in zip(self.names, self.functions, strict=True)
        ]
        for attempt, *scores in zip(attempts, *each, strict=True):
            if scores.count(None) == len(scores):
                raise RunError(
                    f"{self.option} {' '.join(self.names)} gave only None for {attempt.place}"
                )
        return [sum(filter(None, scores), 0.0) for scores in zip(*each, strict=True)]

    def _checked(self, name: str, function: Function, attempts: Sequence[Attempt]) -> list[Any]:
        who = f"{self.option} {name}"
        try:
            scores = function(attempts)
        except LlamatrainError:
            raise
        except (Exception, SystemExit) as error:
            for attempt in attempts if len(attempts) > 1 else ():  # To find the record.
                self._checked(name, function, [attempt])
            fault = f"{type(error).__name__}: {first_line(error)}"
            raise RunError(f"{who} failed on {_places(attempts)}: {fault}") from error
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(attempts):
            found = (
                f"{len(scores)} scores" if isinstance(scores, list | tuple) else repr(scores)[:40]
            )
            raise RunError(
                f"{who} gave {found} for the {len(attempts)} replies to {_places(attempts)}"
            )
        for attempt, score in zip(attempts, scores, strict=True):
            if not (score is None or (hasattr(score, "__float__") and math.isfinite(score))):
                raise RunError(
                    f"{who} gave {score!r:.40} for {attempt.place}, not a finite number or None"
                )
        return [None if score is None else float(score) for score in scores]


def _places(attempts: Sequence[Attempt]) -> str:
    first, *others = dict.fromkeys(attempt.place for attempt in attempts)
    return first + f" and {len(others)} more records" * bool(others)


def _load(name: str, option: str) -> Function:
    if name in BUILT_IN:
        return lambda attempts: [MATCHES[name](a.reply, a.question.answer or "") for a in attempts]
    try:
        return _from_file(*found) if (found := python_function(name)) else _reward_model(name)
    except UserError as error:
        said = str(error).replace("--model.source ", "")
        raise UserError(
            f"{option} takes {', '.join(BUILT_IN)}, FILE.py:NAME or a reward model: {said}"
        ) from error


def _from_file(path: Path, name: str) -> Function:
    spec = spec_from_file_location(f"llamatrain_scoring_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    if str(path.parent) not in sys.path:  # For its neighbours, which must not hide our modules.
        sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{path} cannot be run: {type(error).__name__}: {first_line(error)}"
        ) from error
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{path} has no function {name}")
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def call(attempts: Sequence[Attempt]) -> Any:
        questions = [attempt.question for attempt in attempts]
        names = dict.fromkeys(name for question in questions for name in question.columns)
        given: dict[str, Any] = {name: [q.columns.get(name) for q in questions] for name in names}
        given["prompts"] = [
            q.messages[-1]["content"] if q.is_text else q.messages for q in questions
        ]
        given["completion_ids"] = [attempt.ids for attempt in attempts]
        given["completions"] = [
            a.reply if a.question.is_text else [{"role": "assistant", "content": a.reply}]
            for a in attempts
        ]
        scores = function(**{k: v for k, v in given.items() if takes_all or k in parameters})
        return asyncio.run(scores) if inspect.iscoroutine(scores) else scores

    return call


def _reward_model(name: str) -> Function:
    """It reads each conversation through its own tokenizer and template, as `score` does."""
    source, ranks = open_source(ModelArguments(source=name)), alone()
    source.require_head(reward=True)
    encoder = Encoder(open_vocabulary(DataArguments(), source, None, chats=True).tokenizer, False)
    # In fp32, so that a score is the same beside any other replies.
    load = cache(lambda: ModelRunner(source.load(ranks.device, torch.float32), ranks, 8))

    def example(attempt: Attempt) -> Example:
        messages = [*attempt.question.messages, {"role": "assistant", "content": attempt.reply}]
        chat = Conversation(messages, attempt.question.tools, [len(messages) - 1])
        ids = np.concatenate(encoder.encode_side(chat, set()))
        source.config.check_length(len(ids), f"a reply to {attempt.place}")
        return Example(ids, len(ids), [])

    return lambda attempts: load().per_document(map(example, attempts), "rewards")[:, 0]
