"""The only training loop, for every task. By itself it trains in plain PyTorch, on one device.

A loader hands it steps, and a task turns each micro-batch into summed losses. It knows neither by
name: see data/loader.py and tasks/base.py. Every rank runs all of this.
"""

import gc
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import compress

import torch
from more_itertools import mark_ends
from torch import Tensor, nn

from config.arguments import OptimArguments, TrainArguments
from config.errors import LlamatrainError
from config.logs import log
from data.checksums import OutputFolder
from data.loader import Loader, Step
from model.build import ModelSpec
from model.weights import DTYPES, Weights, fill
from optim.groups import build_optimizer, parameter_groups
from optim.muon import AdamW
from optim.offload import Offload
from optim.schedules import Schedule, build_scheduler
from parallel.runner import ModelRunner, compile_model
from runs.checkpoint import Checkpoint
from runs.metrics import Metrics
from runs.optimizer_state import PLAIN_FILE, read_moments, set_moments, torch_save
from runs.sinks import Sink
from runs.sources import open_folder, open_source
from runs.state import TrainState
from runs.store import CheckpointStore
from tasks.base import Task
from trainer import guards
from trainer.evaluation import Evaluator
from trainer.planning.plan import Plan
from trainer.planning.speed import Meter
from trainer.signals import STOPS, SignalHandler, Stop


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
    sinks: list[Sink]

    def __post_init__(self) -> None:
        plan, self.ranks = self.plan, self.checkpoints.ranks
        self.sinks = self.sinks if self.ranks.is_first else []
        size, in_step = plan.setup.micro_batch_size, plan.setup.stage == 3
        self.runner = ModelRunner(nn.Identity(), self.ranks, size, in_step)
        self.scaling = guards.LossScaling(**plan.deepspeed.loss_scaling if plan.deepspeed else {})
        self.load(self.checkpoints.start)  # This gives the runner its model.

    # The loop

    def train(self, loader: Loader, signals: SignalHandler) -> Stop | None:
        """Train to the end, or to a stop, which is returned."""
        args, plan = self.args, self.plan
        loader.load_state_dict(self.state.loader)
        with signals.listening(), closing(self), closing(loader):
            self.to_sinks(lambda sink: sink.rewind(self.state.step))
            if self.state.step == 0:
                self.log(self.position() | self.evaluate())
            elif self.state.has_new_data:
                guards.start_again(self.state, self.evaluator(self.runner))
            while True:
                state, epoch = self.state, self.state.epoch
                line, outcome = self.take_step(loader, signals)
                best_before = state.best_shortfall(args.best_by)
                last = state.step == plan.rates.steps
                if evaluating := last or self.due(plan.eval_every) or bool(state.unevaluated):
                    state.unevaluated = line
                    with self.saving_at_a_fault():
                        line, state.unevaluated = line | self.evaluate(), {}
                if evaluating or outcome.skipped or self.due(plan.log_every):
                    self.log(line)
                guards.count_step(state, line["train_loss"], outcome.skipped, args.max_bad_steps)

                leaving = self.finished or bool(outcome.stop) or state.step == args.stop_at_step
                unfreezing = state.step == self.spec.freeze.until_step
                is_best = state.best_shortfall(args.best_by) != best_before
                if leaving or unfreezing or is_best or outcome.overdue or self.save_is_due(epoch):
                    self.save_if_sound(line, or_fail=leaving or unfreezing)
                if leaving:
                    return None if self.finished else outcome.stop
                if unfreezing:
                    self.unfreeze()

    def take_step(self, loader: Loader, signals: SignalHandler) -> tuple[Metrics, guards.Outcome]:
        if line := self.state.unevaluated:  # It was taken, and a fault ended its evaluation.
            return line, guards.Outcome({}, 0.0, None, overdue=True)
        began = time.perf_counter()
        with self.saving_at_a_fault():
            step = next(loader)
        outcome = self.agree(*self.train_step(step), step, signals)
        return self.advance(loader, step, outcome, time.perf_counter() - began), outcome

    @contextmanager
    def saving_at_a_fault(self) -> Iterator[None]:
        try:
            yield
        except LlamatrainError:  # A stream's or a scoring function's, which all ranks get at once.
            if self.state.step > (latest.state.step if (latest := self.checkpoints.latest) else 0):
                self.save_if_sound({}, or_fail=False)
            raise

    def train_step(self, step: Step) -> tuple[dict[str, Tensor], Tensor]:
        """One update. Returns this rank's sums, and the gradient's norm."""
        totals: dict[str, Tensor] = {}
        for _, last, batch in mark_ends(step.batches):
            sums = self.task.sums(self.runner.module, batch)
            totals = {name: totals.get(name, 0) + value.detach() for name, value in sums.items()}
            # 1 + 0 * loss is NaN if the loss is not finite, so the gradient's check finds that too.
            loss = sums["loss"] * (1 + 0 * sums["loss"].detach()) / step.divisor
            self.backward(loss, last)
        grad_norm = self.update()
        with warnings.catch_warnings(action="ignore"):  # It objects if the first update is skipped.
            self.scheduler.step()
        return totals, grad_norm

    def agree(
        self, sums: dict[str, Tensor], grad_norm: Tensor, step: Step, signals: SignalHandler
    ) -> guards.Outcome:
        """Sum the metrics over the ranks, with their votes to save or to stop, in one message."""
        ranks = self.ranks
        overdue = 0 < 60 * self.args.save_every_minutes < time.monotonic() - self.saved_at
        votes = torch.tensor([overdue, *signals.votes()]).to(ranks.device, non_blocking=True)
        shares = ranks.without_repeats(torch.stack([*sums.values()]).float()) / step.divisor
        agreed = torch.cat([grad_norm[None], ranks.sum(torch.cat([votes, shares]))])
        norm, to_save, *rest = agreed.tolist()  # The step's one wait for the device.
        to_stop, means = rest[: len(STOPS)], dict(zip(sums, rest[len(STOPS) :], strict=True))
        return guards.Outcome(means, norm, next(compress(STOPS, to_stop), None), bool(to_save))

    def advance(
        self, loader: Loader, step: Step, outcome: guards.Outcome, seconds: float
    ) -> Metrics:
        """Move the state past a step. Returns the step's line of metrics."""
        state, means = self.state, dict(outcome.means)
        loss = means.pop("loss")
        state.step, state.epoch, state.loader = state.step + 1, loader.epoch, loader.state_dict()
        state.tokens += sum(example.length for example in step.examples)
        state.train_loss = loss if math.isfinite(loss) else None
        state.eval_loss = state.eval_score = None

        line = self.position() | {"lr": self.plan.rates.peak * self.schedule(state.step)}
        line |= {"train_loss": loss, **means, **step.metrics, "grad_norm": outcome.grad_norm}
        line |= self.meter.read(step.examples, seconds)
        line |= guards.count_skip(state, outcome.skipped, step.examples, self.scaling)
        for sink in self.sinks:
            sink.advance(line)
        return line

    def evaluate(self) -> Metrics:
        line = self.evaluator(self.runner)
        guards.count_evaluation(
            self.state, line, self.args.best_by, self.spec.freeze.until_step or 0
        )
        return line

    @property
    def finished(self) -> bool:
        out_of_patience = 0 < self.args.early_stopping <= self.state.stale_evals
        return out_of_patience or self.state.step == self.plan.rates.steps

    def due(self, *intervals: int | None) -> bool:
        return any(self.state.step % interval == 0 for interval in intervals if interval)

    def save_is_due(self, epoch_before: float) -> bool:
        every = self.args.save_every_epochs or math.inf
        new_epochs = self.state.epoch // every > epoch_before // every
        return new_epochs or self.due(self.args.save_every, self.args.keep_every)

    @property
    def accumulation_steps(self) -> int:
        return self.runner.accumulation_steps(self.task.examples_in_step)

    def position(self) -> Metrics:
        return {"step": self.state.step, "epoch": self.state.epoch, "tokens": self.state.tokens}

    def log(self, line: Metrics) -> None:
        self.to_sinks(lambda sink: sink.log(line))

    def to_sinks(self, tell: Callable[[Sink], None]) -> None:
        """If the first rank cannot write, all ranks stop."""
        doing = f"writing metrics in {self.checkpoints.folder}"
        self.checkpoints.write(doing, lambda: list(map(tell, self.sinks)))

    def close(self) -> None:
        for sink in self.sinks:
            with suppress(OSError):  # The write that failed has said so.
                sink.close()

    # Saving and loading

    def save_if_sound(self, line: Metrics, or_fail: bool) -> None:
        """A bad step may be one odd batch, so a fixed sample of the training data decides."""
        state = self.state
        if self.finished and guards.was_hardly_trained(state):
            raise guards.failure(state, math.nan, skipped=True)
        if "sample_loss" in line or state.bad_streak:
            loss = line.get("sample_loss") or self.evaluator.sample_loss(self.runner)
            if guards.has_diverged(loss, state):
                if or_fail:
                    raise guards.failure(state, loss, skipped=False)
                log.warning("step %d is not saved: its loss of %.3g has diverged", state.step, loss)
                return
        if self.args.save != "none":
            self.save()
        self.saved_at = time.monotonic()

    def save(self) -> None:
        weights, task_state = self.master_weights(), self.task.state_dict()
        self.checkpoints.save(self.state, weights, task_state, self.save_optimizer)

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
            trial = self.evaluator.data.train.spread(setup.micro_batch_size).take()
            compile_model(self.model, setup.compiled_blocks, self.runner, trial, self.task.output)
        if checkpoint:
            self.load_optimizer(checkpoint)
            self.task.load_state_dict(checkpoint.task_state())
            best = self.checkpoints.best  # The checkpoint's own best may have been set aside.
            self.state.best_eval_loss = best.state.eval_loss if best else None
            self.state.best_eval_score = best.state.eval_score if best else None
        self.scaling.start(self.state, setup.precision)
        self.scheduler = build_scheduler(self.optimizer, self.schedule, self.state.step)
        self.saved_at = time.monotonic()

    def unfreeze(self) -> None:
        """Released weights need a new optimizer, so resume from the checkpoint just saved."""
        log.info("The frozen weights are released")
        latest = self.checkpoints.checkpoints[-1]
        self.spec = self.spec.continued_from(open_folder(str(latest.path), self.spec.args))
        self.unload()
        gc.collect()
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

    def save_optimizer(self, folder: OutputFolder) -> None:
        """The usual torch.save. Its weights are for users' scripts; we load the model file's."""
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
        torch_save(state, folder, PLAIN_FILE, self.release_moments)

    def load_optimizer(self, checkpoint: Checkpoint) -> None:
        """The moments are found by parameter name, so any layout may have saved them."""
        for name, moments in read_moments(checkpoint, self.spec.shapes, self.ranks.slice):
            set_moments(self.optimizer, self.model.get_parameter(name), moments)
            self.release_moments()

    def release_moments(self) -> None:
        if self.offload:
            self.offload.release()
