"""The only training loop, for every task. By itself it trains in plain PyTorch, on one device.

A loader hands it steps, and a task turns each micro-batch into summed losses. It knows neither by
name: see data/loader.py and tasks/base.py. Every rank runs all of this.
"""

import gc
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from more_itertools import mark_ends
from torch import Tensor, nn

from config.arguments import OptimArguments, TrainArguments
from config.errors import LlamatrainError
from config.logs import log
from data.loader import Loader, Step
from model.build import ModelSpec
from model.compiling import Compiler
from model.weights import DTYPES, Weights, fill
from optim.groups import build_optimizer, parameter_groups
from optim.muon import AdamW
from optim.offload import Offload
from optim.schedules import Schedule, build_scheduler
from parallel.runner import ModelRunner, try_compiled
from runs.checkpoint import Checkpoint
from runs.endings import Rollback
from runs.metrics import Metrics
from runs.optimizer_state import PLAIN_FILE, read_moments, set_moments
from runs.sinks.base import Sink, Sinks
from runs.snapshot import Snapshot
from runs.sources import open_folder, open_source
from runs.state import TrainState
from runs.store import CheckpointStore
from tasks.base import Task
from trainer.evaluation import Evaluator
from trainer.guards import memory, numbers
from trainer.guards.spikes import Spike, SpikeGuard, count_loss
from trainer.guards.stalls import Watchdog
from trainer.outcome import Outcome, agree
from trainer.planning.plan import Plan
from trainer.planning.speed import Meter
from trainer.saving import Saver
from trainer.signals import SignalHandler, Stop


@dataclass
class SFTrainer:
    args: TrainArguments
    optim: OptimArguments
    spec: ModelSpec  # What `load` makes the model from.
    task: Task
    schedule: Schedule
    plan: Plan
    evaluator: Evaluator
    checkpoints: CheckpointStore
    destinations: list[Sink]

    def __post_init__(self) -> None:
        plan, self.ranks = self.plan, self.checkpoints.ranks
        self.sinks = Sinks(self.destinations, self.checkpoints)
        self.saver = Saver(self.args, self.checkpoints, plan.setup)
        self.sample_loss = partial(self.measure, self.evaluator.sample_loss)
        probe = partial(self.measure, self.evaluator.probe)
        self.spikes = SpikeGuard(max(self.args.max_bad_steps // 4, 1), self.sample_loss, probe)
        self.is_updating, self.step_seconds = False, 0.0
        size, in_step = plan.setup.micro_batch_size, plan.setup.stage == 3
        self.runner = ModelRunner(nn.Identity(), self.ranks, size, in_step)
        self.scaling = numbers.LossScaling(**plan.deepspeed.loss_scaling if plan.deepspeed else {})
        self.load(self.checkpoints.start)  # This gives the runner its model.

    # The loop

    def train(
        self, loader: Loader, rollbacks: list[Rollback], signals: SignalHandler, watchdog: Watchdog
    ) -> Stop | Spike | None:
        """Train to the end; or to a stop or a spike, which is returned."""
        args, plan, start = self.args, self.plan, self.checkpoints.start
        memory.retrying(self, lambda: memory.rehearse(self))
        self.measure(lambda _: self.task.prepare(self.evaluator.data, self))
        if start and start.run.steps != plan.rates.steps:
            self.spikes.change_length(self.state, rollbacks)
        left_out = {step for event in rollbacks for step in event.left_out}
        loader.load_state_dict(self.state.loader)
        watchdog.updates_to_see = plan.estimate.sizes.updates  # One of these samples replies.
        with (
            signals.listening(watchdog.kill_others),
            closing(self.sinks),
            closing(loader),
            self.saver,
        ):
            self.sinks.rewind(self.state.step)
            if self.state.step == 0:
                self.sinks.log(self.evaluate(self.position()))
            elif self.state.has_new_data:
                numbers.start_again(self.state, self.measure(self.evaluator))
            while True:
                state, epoch = self.state, self.state.epoch
                with watchdog.timing_step():
                    line, outcome = self.take_step(loader, state.step + 1 in left_out, signals)
                watchdog.updates_to_see -= bool(outcome.means)
                self.saver.tidy(state, outcome.saving)
                best_before = state.best_shortfall(args.best_by)
                last = state.step == plan.rates.steps
                if evaluating := last or self.due(plan.eval_every) or bool(state.unevaluated):
                    state.unevaluated = line
                    with self.saving_at_a_fault():
                        line, state.unevaluated = self.evaluate(line), {}
                if evaluating or outcome.skipped or not outcome.means or self.due(plan.log_every):
                    self.sinks.log(line)

                leaving = self.finished or bool(outcome.stop) or state.step == args.stop_at_step
                unfreezing = state.step == self.spec.freeze.until_step
                if spike := self.spikes(state, line, now=self.finished or unfreezing):
                    return spike
                numbers.count_step(state, line, outcome.skipped, args.max_bad_steps)
                if self.finished or unfreezing:
                    state.change_course()
                self.sinks.settle(state.settled_step)
                is_best = state.best_shortfall(args.best_by) != best_before
                if leaving or unfreezing or is_best or outcome.overdue or self.save_is_due(epoch):
                    self.save_if_sound(line, at_once=leaving or unfreezing)
                if leaving:
                    return None if self.finished else outcome.stop
                if unfreezing:
                    self.unfreeze()

    def take_step(
        self, loader: Loader, left_out: bool, signals: SignalHandler
    ) -> tuple[Metrics, Outcome]:
        if line := self.state.unevaluated:  # It was taken, and a fault ended its evaluation.
            return line, Outcome({}, overdue=True)
        began, task_state = time.perf_counter(), self.task.state_dict()

        def attempt() -> tuple[Step, Outcome]:
            with self.saving_at_a_fault():
                step = next(loader)
            if left_out:
                return step, Outcome({})
            sums, grad_norm = self.train_step(step)
            votes = [self.saver.is_overdue, self.saver.is_busy, *signals.votes()]
            return step, agree(self.ranks, sums, grad_norm, step.divisor, votes)

        def undo() -> None:
            loader.load_state_dict(self.state.loader)
            self.task.load_state_dict(task_state)

        step, outcome = memory.retrying(self, attempt, undo)
        self.is_updating, self.step_seconds = False, time.perf_counter() - began
        with warnings.catch_warnings(action="ignore"):  # It objects if the first update is skipped.
            self.scheduler.step()
        return self.advance(loader, step, outcome), outcome

    def train_step(self, step: Step) -> tuple[dict[str, Tensor], Tensor]:
        """One update. Returns this rank's sums, and the gradient's norm."""
        totals: dict[str, Tensor] = {}
        for _, last, batch in mark_ends(step.batches):
            sums = self.task.sums(self.runner.module, batch)
            totals = {name: totals.get(name, 0) + value.detach() for name, value in sums.items()}
            # 1 + 0 * loss is NaN if the loss is not finite, so the gradient's check finds that too.
            loss = sums["loss"] * (1 + 0 * sums["loss"].detach()) / step.divisor
            self.backward(loss, last)
        self.saver.before_update()
        self.is_updating = True
        return totals, self.update()

    def advance(self, loader: Loader, step: Step, outcome: Outcome) -> Metrics:
        """Move the state past a step. Returns the step's line of metrics."""
        state = self.state
        state.step, state.epoch, state.loader = state.step + 1, loader.epoch, loader.state_dict()
        state.tokens += sum(example.length for example in step.examples)
        state.eval_loss = state.eval_score = None
        line = self.position() | {"lr": self.plan.rates.peak * self.schedule(state.step)}
        line |= numbers.count_outcome(state, outcome, step, self.scaling)
        if outcome.means:
            line |= self.meter.read(step.examples, self.step_seconds)
            count_loss(state, line["train_loss"])
        self.sinks.advance(line)
        return line

    def evaluate(self, line: Metrics) -> Metrics:
        line = line | self.measure(self.evaluator)
        frozen_until = self.spec.freeze.until_step or 0
        numbers.count_evaluation(self.state, line, self.args.best_by, frozen_until)
        return line

    @property
    def finished(self) -> bool:
        out_of_patience = 0 < self.args.early_stopping <= self.state.stale_evals
        return out_of_patience or self.state.step == self.plan.rates.steps

    def due(self, *intervals: int | None) -> bool:
        return any(self.state.step % interval == 0 for interval in intervals if interval)

    def position(self) -> Metrics:
        return {"step": self.state.step, "epoch": self.state.epoch, "tokens": self.state.tokens}

    def measure(self, what: Callable[[ModelRunner], Any]) -> Any:
        return memory.retrying(self, lambda: what(self.runner))

    # Saving and loading

    def save_is_due(self, epoch_before: float) -> bool:
        every = self.args.save_every_epochs or math.inf
        new_epochs = self.state.epoch // every > epoch_before // every
        return new_epochs or self.due(self.args.save_every, self.args.keep_every)

    @contextmanager
    def saving_at_a_fault(self) -> Iterator[None]:
        try:
            yield
        except LlamatrainError:  # A stream's or a scoring function's, which all ranks get at once.
            self.saver.wait()
            if self.state.step > (latest.state.step if (latest := self.checkpoints.latest) else 0):
                self.save_if_sound({}, at_once=True)
            raise

    def save_if_sound(self, line: Metrics, at_once: bool) -> None:
        if numbers.is_worth_saving(self.state, line, self.sample_loss, self.finished):
            self.saver.save(self.state, self.snapshot, None if at_once else self.step_seconds)

    def snapshot(self) -> Snapshot:
        files = self.optimizer_files() if self.args.save == "all" else {}
        return Snapshot(self.master_weights(), self.task.state_dict(), files, self.release_moments)

    def load(self, checkpoint: Checkpoint | None) -> None:
        """Make the model, optimizer and schedule as they were at a checkpoint, or at step 0.

        The weights are the spec's, whose source is that checkpoint.
        """
        setup, folder = self.plan.setup, self.checkpoints.folder
        self.state = replace(checkpoint.state) if checkpoint else TrainState()
        self.model, released = self.spec.empty(self.state.step), self.spec.released(self.state.step)
        self.model.model.recompute = setup.recompute
        self.groups = parameter_groups(self.model, self.optim, self.plan.rates.peak, released)
        self.meter = Meter(self.model, self.task.records.documents, setup.precision, self.ranks)
        with self.ranks.reading("the model"):
            weights = self.spec.weights()
        self.spec.four_bit.swap_into(self.model)
        self.runner.module = self.set_up(weights)
        with self.ranks.together("reading the model"):
            self.spec.four_bit.fill(self.model, self.ranks.device)
        with self.ranks.together(f"making room for --optim.offload in {folder}"):
            self.offload = Offload(self.optimizer, folder) if setup.on_disk else None
        if setup.compiled:
            compiler, data = Compiler(self.model, setup.compiled_blocks), self.evaluator.data
            self.measure(partial(try_compiled, compiler, data.train, self.task.output))
        if checkpoint:
            self.load_optimizer(checkpoint)
            self.task.load_state_dict(checkpoint.task_state())
            best = self.checkpoints.best_until(self.state.step)  # Its own may have been set aside.
            self.state.best_eval_loss = best.state.eval_loss if best else None
            self.state.best_eval_score = best.state.eval_score if best else None
        self.scaling.start(self.state, setup.precision)
        self.scheduler = build_scheduler(self.optimizer, self.schedule, self.state.step)

    def unfreeze(self) -> None:
        """Released weights need a new optimizer, so resume from the checkpoint just saved."""
        log.info("The frozen weights are released")
        latest = self.checkpoints.checkpoints[-1]
        self.spec = self.spec.continued_from(open_folder(str(latest.path), self.spec.args))
        self.unload()
        self.load(latest)

    def source_model(self, to_keep: bool = False) -> ModelRunner:
        """The model as the run found it. Past step 0, or to keep, each rank loads it whole."""
        if self.state.step == 0 and not to_keep:
            return self.runner
        model = self.spec.on_source(open_source(self.spec.args), self.ranks.device, self.dtype)
        return replace(self.runner, module=model, ranks=replace(self.ranks, tensor=1, sequence=1))

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.plan.setup.precision]

    def new_optimizer(self) -> AdamW:
        fast_bf16 = self.dtype == torch.bfloat16 and self.plan.machine.fast_bf16
        return build_optimizer(self.model, self.groups, self.optim, fast_bf16)

    # What DeepSpeedTrainer does in its own way

    def set_up(self, weights: Weights) -> nn.Module:
        """Give the model its weights and an optimizer. Returns what to call with a batch."""
        self.model.autocast_dtype = None if self.dtype == torch.float32 else self.dtype
        fill(self.model, weights, self.ranks.device, torch.float32)
        self.optimizer = self.new_optimizer()
        return self.model

    def unload(self) -> None:
        del self.model, self.optimizer, self.scheduler, self.offload, self.runner.module
        gc.collect()

    def backward(self, loss: Tensor, last: bool) -> None:
        (loss * (self.state.loss_scale or 1.0)).backward()

    def update(self) -> Tensor:
        """Clip and apply the gradient, if it is finite. Returns its norm before clipping."""
        scale, limit = self.state.loss_scale or 1.0, self.optim.grad_clip or math.inf
        norm = self.gradient_norm() / scale
        # The fused optimizer divides by `grad_scale`, which clips, and skips on `found_inf`.
        self.optimizer.grad_scale = scale * ((norm + 1e-6) / limit).clamp(min=1)
        self.optimizer.found_inf = (~norm.isfinite()).float()
        (self.offload or self.optimizer).step()
        self.optimizer.zero_grad()
        return norm

    def gradient_norm(self) -> Tensor:
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        return nn.utils.get_total_norm(gradients)

    def master_weights(self) -> Iterator[tuple[str, Tensor]]:
        """This rank's share of what the model file holds, in fp32."""
        return ((name, self.model.get_parameter(name)) for name in self.spec.saved)

    def optimizer_files(self) -> dict[str, Any]:
        """For torch.save. Its weights are for users' scripts; we load the model file's."""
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
        return {PLAIN_FILE: state}

    def load_optimizer(self, checkpoint: Checkpoint) -> None:
        """The moments are found by parameter name, so any layout may have saved them."""
        for name, moments in read_moments(checkpoint, self.spec.shapes, self.ranks.slice):
            set_moments(self.optimizer, self.model.get_parameter(name), moments)
            self.release_moments()

    def release_moments(self) -> None:
        if self.offload:
            self.offload.release()
