"""The only training loop. By itself it trains in plain PyTorch, on one device."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from config.logs import log
from data.byte_counts import other_units
from data.examples import Examples, Indices
from data.order import Order, passes_needed
from model.compiling import Compiler
from model.weights import fill
from optim.groups import build_optimizer, parameter_groups
from optim.offload import Offload
from optim.schedules import build_scheduler
from trainer import guards
from trainer.checkpoint import Checkpoint
from trainer.evaluation import measure, training_sample
from trainer.files import torch_save
from trainer.hardware import DTYPES, choose_precision, keep_freed_memory
from trainer.history import Metrics
from trainer.job import Job
from trainer.moments import PLAIN_FILE, read_moments
from trainer.objectives import build_objective
from trainer.progress import Progress
from trainer.speed import Meter
from trainer.state import TrainState
from trainer.stops import STOPS, Stop


class Outcome(NamedTuple):
    """What the ranks agree on after a step."""

    means: dict[str, float]  # The objective's.
    grad_norm: float
    stop: Stop | None
    save_by_clock: bool

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class SFTrainer:
    def __init__(self, job: Job) -> None:
        self.job, self.args, self.ranks, self.model = job, job.args.train, job.ranks, job.model
        self.micro_batch_size = job.setup.micro_batch_size
        self.passes = passes_needed(
            self.args.batch_size, job.ranks.data_size, self.micro_batch_size
        )
        self.order = Order(len(job.data.train), self.args.batch_size, job.args.seed)
        self.groups = parameter_groups(job.model, job.args.optim, job.released)
        self.shapes = {name: p.shape for name, p in job.model.named_parameters()}
        self.scaling = guards.LossScaling()
        self.meter = Meter(job.model, job.data.train, job.args, job.ranks)
        self.model.model.recompute = job.setup.recompute
        self.module = self.set_up()
        with self.ranks.together(f"making room for --optim.offload in {job.folder.path}"):
            self.offload = Offload(self.optimizer, job.folder.path) if job.setup.on_disk else None
        if job.setup.compiled:
            self.compile()

        start = job.folder.start
        self.state = replace(start.state) if start else TrainState()
        if start:
            self.load_state(start)
            best = job.folder.store.best  # The run's own best may have been set aside.
            self.state.best_eval_loss = best.state.eval_loss if best else None
        if self.args.precision == "fp16":
            self.scaling.start(self.state)
        else:
            self.state.loss_scale = None
        self.schedule = job.schedule
        self.scheduler = build_scheduler(self.optimizer, self.schedule, self.state.step)
        self.saved_at = time.monotonic()
        self.objective = build_objective(job, self.module)

    # The loop

    def train(self) -> Stop | None:
        """Train to the end, or to a stop, which is returned."""
        if self.ranks.device.type == "cpu" and self.job.setup.stage != 3:
            keep_freed_memory()
        args, state = self.args, self.state
        pauses = args.stop_at_step, self.job.args.freeze.until_step
        save_intervals = args.save_every, args.save_every_epochs * self.order.steps_per_epoch
        progress = Progress(state.step, self.job.run.steps, self.ranks.is_first)
        with closing(progress), self.job.stops.listening():
            if state.step == 0:
                self.report(self.position() | self.evaluate(), progress)
            while True:
                began, indices = time.perf_counter(), self.order.step(state.step + 1)
                outcome = self.train_step(indices)
                line = self.advance(indices, outcome, time.perf_counter() - began)
                progress.advance(line)

                evaluating = state.step == self.job.run.steps or self.due(args.eval_every)
                best_before = state.best_eval_loss
                if evaluating:
                    line |= self.evaluate()
                if evaluating or outcome.skipped or self.due(args.log_every):
                    self.report(line, progress)
                guards.count_step(state, line["train_loss"], outcome.skipped, args.max_bad_steps)

                leaving = self.finished or bool(outcome.stop) or state.step in pauses
                is_best = state.best_eval_loss != best_before
                if leaving or is_best or outcome.save_by_clock or self.due(*save_intervals):
                    self.save_if_sound(line, leaving)
                if leaving:
                    return None if self.finished else outcome.stop

    @property
    def finished(self) -> bool:
        out_of_patience = 0 < self.args.early_stopping <= self.state.stale_evals
        return out_of_patience or self.state.step == self.job.run.steps

    def due(self, *intervals: int | None) -> bool:
        return any(self.state.step % interval == 0 for interval in intervals if interval)

    def train_step(self, indices: Indices) -> Outcome:
        examples, ranks, names = self.job.data.train, self.ranks, self.objective.names
        count = self.objective.count(examples, indices)
        hands = ranks.hands(examples, indices, self.passes)
        total = torch.zeros(len(names), device=ranks.device)
        for number, hand in enumerate(hands, 1):
            sums = self.objective.sums(self.module, examples, hand)
            total += sums.detach()
            # The factor is NaN if the loss is not finite, so checking the gradient finds both.
            self.backward(sums[0] * (1 + 0 * sums[0].detach()) / count, last=number == len(hands))
        grad_norm = self.update()
        with warnings.catch_warnings(action="ignore"):  # It objects if the first update is skipped.
            self.scheduler.step()

        overdue = 0 < 60 * self.args.save_every_minutes < time.monotonic() - self.saved_at
        votes = torch.tensor([overdue, *self.job.stops.votes()])
        means = ranks.once(total) / count
        shared = ranks.sum(torch.cat([votes.to(ranks.device, non_blocking=True), means]))
        norm, overdue, *rest = torch.cat([grad_norm[None], shared]).tolist()  # The step's one wait.
        stop = next((stop for stop, voters in zip(STOPS, rest, strict=False) if voters), None)
        return Outcome(dict(zip(names, rest[len(STOPS) :], strict=True)), norm, stop, bool(overdue))

    def advance(self, indices: Indices, outcome: Outcome, seconds: float) -> Metrics:
        """Move the state past a step. Returns the step's line of metrics."""
        state, examples, means = self.state, self.job.data.train, dict(outcome.means)
        tokens, loss = int(examples.lengths[indices].sum()), means.pop("loss")
        state.step, state.tokens = state.step + 1, state.tokens + tokens
        state.epoch = state.step / self.order.steps_per_epoch
        state.train_loss, state.eval_loss = loss if math.isfinite(loss) else None, None

        line = self.position()
        line["lr"] = (self.job.args.optim.lr or 0) * self.schedule(state.step)
        line |= {"train_loss": loss, **means, "grad_norm": outcome.grad_norm}
        line |= self.meter.read(indices, seconds)
        if outcome.skipped:
            state.skipped_steps += 1
            line["skipped_steps"] = state.skipped_steps
            line["skipped_records"] = examples.places(indices)
        if state.loss_scale:
            line["loss_scale"] = state.loss_scale
            self.scaling.adjust(state, overflowed=outcome.skipped)
        return line

    def evaluate(self) -> Metrics:
        state, data = self.state, self.job.data
        line: Metrics = {"sample_loss": self.sample_loss()}
        if state.step == 0:
            state.start_sample_loss = line["sample_loss"]
        if self.job.samples:
            line["samples"] = self.job.samples.take(self.module, self.ranks)
        if not len(data.eval):
            return line
        means = self.measure(data.eval)
        loss = means["loss"]
        if self.job.eval_bytes:
            means |= other_units(loss, data.eval, self.job.eval_bytes)
        line |= {f"eval_{name}": value for name, value in means.items()}
        sound = math.isfinite(loss) and not guards.has_diverged(line["sample_loss"], state)
        state.eval_loss = loss if sound else None
        if state.step == 0:
            state.start_eval_loss = state.eval_loss
        elif sound and (state.best_eval_loss is None or loss < state.best_eval_loss):
            state.best_eval_loss, state.stale_evals = loss, 0
        elif state.step > (self.job.args.freeze.until_step or 0):  # Stop early only once released.
            state.stale_evals += 1
        return line

    def sample_loss(self) -> float:
        return self.measure(training_sample(self.job.data.train))["loss"]

    def measure(self, examples: Examples) -> dict[str, float]:
        return measure(self.objective, self.module, examples, self.micro_batch_size, self.ranks)

    def position(self) -> Metrics:
        return {"step": self.state.step, "epoch": self.state.epoch, "tokens": self.state.tokens}

    def report(self, line: Metrics, progress: Progress) -> None:
        self.job.folder.record(line)
        progress.show(line)

    def save_if_sound(self, line: Metrics, leaving: bool) -> None:
        """A bad step may be one odd batch, so the training sample decides about the weights."""
        state = self.state
        if self.finished and guards.was_hardly_trained(state):
            raise guards.failure(state, math.nan, skipped=True)
        if "sample_loss" in line or state.bad_streak:
            loss = line["sample_loss"] if "sample_loss" in line else self.sample_loss()
            if guards.has_diverged(loss, state):
                if leaving:
                    raise guards.failure(state, loss, skipped=False)
                log.warning("step %d is not saved: its loss of %.3g has diverged", state.step, loss)
                return
        if self.args.save != "none":
            self.save()
        self.saved_at = time.monotonic()

    def save(self) -> None:
        folder = self.job.folder
        with folder.store.writing(self.state, self.job.run) as draft:
            weights = self.master_weights()
            with self.ranks.together(f"saving {draft}"):
                try:
                    if self.ranks.is_first:
                        folder.history.flush()
                        self.objective.save(draft)
                        self.job.writer.write(draft, weights, DTYPES[self.args.save_dtype])
                finally:
                    for _ in weights:  # Gathering takes every rank, even if the writer has failed.
                        pass
            if self.args.save == "all":
                with self.ranks.together(f"saving {draft}"):
                    self.save_state(draft)
        folder.store.prune(self.args.keep_last)
        log.debug("Saved %s", folder.store.checkpoints[-1].path.name)

    def compile(self) -> None:
        """Every rank tries the same pass. If one fails, as with no C++ compiler, none compiles."""
        blocks, examples = self.job.setup.compiled_blocks, self.job.data.train
        compiler, trial = Compiler(self.model, blocks), examples.spread(self.micro_batch_size)
        with torch.set_grad_enabled(blocks):
            batch = self.ranks.batch(trial, np.arange(len(trial)))
            self.module(batch, per_document=True)
        for failure in filter(None, self.ranks.gather(compiler.failure)):
            compiler.give_up(failure)
        compiler.may_give_up = self.ranks.size == 1

    def own_weights(self, name: str, whole: torch.Size) -> Tensor:
        return self.ranks.slice.of(name, self.job.weights(name, whole))

    def new_optimizer(self) -> torch.optim.Optimizer:
        bf16 = self.args.precision == "bf16" == choose_precision("auto", self.ranks.device)
        return build_optimizer(self.model, self.groups, self.job.args.optim, fast_bf16=bf16)

    # What DeepSpeedTrainer does in its own way

    def set_up(self) -> nn.Module:
        """Give the model its weights and an optimizer. Returns what to call with a batch."""
        if self.args.precision != "fp32":
            self.model.autocast_dtype = DTYPES[self.args.precision]
        fill(self.model, self.own_weights, self.ranks.device, torch.float32)
        self.optimizer = self.new_optimizer()
        return self.model

    def backward(self, loss: Tensor, last: bool) -> None:
        (loss * (self.state.loss_scale or 1.0)).backward()

    def update(self) -> Tensor:
        """Clip and apply the gradient, if it is finite. Returns its norm before clipping."""
        scale, limit = self.state.loss_scale or 1.0, self.job.args.optim.grad_clip or math.inf
        norm = self.gradient_norm() / scale
        # The fused kernel divides by the one and skips on the other, with no wait for the device.
        vars(self.optimizer)["grad_scale"] = scale * ((norm + 1e-6) / limit).clamp(min=1)
        vars(self.optimizer)["found_inf"] = (~norm.isfinite()).float()
        (self.offload or self.optimizer).step()
        self.optimizer.zero_grad()
        return norm

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm(
            [p.grad for p in self.model.parameters() if p.grad is not None]
        )

    def master_weights(self) -> Iterator[tuple[str, Tensor]]:
        """What the model file holds, in fp32."""
        return ((name, self.model.get_parameter(name)) for name in self.job.saved)

    def save_state(self, folder: Path) -> None:
        trained = {name: p.detach() for name, p in self.model.named_parameters() if p.requires_grad}
        state = {
            "model_state_dict": trained,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "lr_scheduler_state_dict": self.scheduler.state_dict(),
            "parameter_groups": [group.names for group in self.groups],
            "step": self.state.step,
            "epoch": self.state.epoch,
            "loss": self.state.train_loss if self.state.eval_loss is None else self.state.eval_loss,
            "random_state": torch.get_rng_state(),
        }
        torch_save(state, folder / PLAIN_FILE, self.release_moments)

    def load_state(self, checkpoint: Checkpoint) -> None:
        """The weights came through `job.weights`; this adds the optimizer's moments, by name."""
        for name, moments in read_moments(checkpoint, self.shapes, self.ranks.slice):
            parameter = self.model.get_parameter(name)
            state = self.optimizer.state[parameter]
            for key, value in moments.items():
                if key not in state:  # Offloaded moments have their place already.
                    state[key] = torch.empty_like(value, device=parameter.device)
                state[key].copy_(value)
            self.release_moments()

    def release_moments(self) -> None:
        if self.offload:
            self.offload.release()

    def close(self) -> None:
        """Let go of the device's memory."""
