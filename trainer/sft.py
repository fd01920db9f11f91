"""The only training loop. By itself it trains in plain PyTorch, on one device."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from config.logs import log
from data.examples import Examples
from data.order import Order, deal, passes_needed
from model.weights import fill
from optim.groups import build_optimizer, parameter_groups
from optim.schedules import build_schedule, build_scheduler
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
from trainer.state import TrainState
from trainer.stops import STOPS, Stop


class SFTrainer:
    def __init__(self, job: Job) -> None:
        self.job, self.args, self.ranks, self.model = job, job.args.train, job.ranks, job.model
        assert self.args.micro_batch_size
        self.micro_batch_size = self.args.micro_batch_size
        self.passes = passes_needed(self.args.batch_size, self.ranks.size, self.micro_batch_size)
        self.order = Order(len(job.data.train), self.args.batch_size, job.args.seed)
        self.groups = parameter_groups(job.model, job.args.optim, job.released)
        self.shapes = {name: p.shape for name, p in job.model.named_parameters()}
        self.scaling = guards.LossScaling()
        self.module = self.set_up()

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
        self.schedule = build_schedule(job.args.optim, job.run.steps)
        self.scheduler = build_scheduler(self.optimizer, self.schedule, self.state.step)
        self.objective = build_objective(job, self.module)
        self.saved_at = time.monotonic()

    # The loop

    def train(self) -> Stop | None:
        """Train to the end, or to a stop, which is returned."""
        if self.ranks.device.type == "cpu":
            keep_freed_memory()
        progress = Progress(self.state.step, self.job.run.steps, self.ranks.is_first)
        with closing(progress), self.job.stops.listening():
            if self.state.step == 0:
                self.report(self.position() | self.evaluate(), progress)
            while True:
                line, stop, save_is_due = self.train_step()
                progress.advance(line)
                step, at_end = self.state.step, self.state.step == self.job.run.steps
                if at_end or _every(self.args.eval_every, step):
                    line |= self.evaluate()
                if (
                    "sample_loss" in line
                    or "skipped_records" in line
                    or _every(self.args.log_every, step)
                ):
                    self.report(line, progress)
                skipped = "skipped_records" in line
                guards.count_step(self.state, line["train_loss"], skipped, self.args.max_bad_steps)

                pauses = (self.args.stop_at_step, self.job.args.freeze.until_step)
                leaving = self.finished or bool(stop) or step in pauses
                is_best = "eval_loss" in line and self.state.stale_evals == 0
                if leaving or is_best or save_is_due:
                    self.save_if_sound(line, leaving)
                if leaving:
                    return None if self.finished else stop

    @property
    def finished(self) -> bool:
        out_of_patience = 0 < self.args.early_stopping <= self.state.stale_evals
        return out_of_patience or self.state.step == self.job.run.steps

    def train_step(self) -> tuple[Metrics, Stop | None, bool]:
        """One update. Also what the ranks then agree on: whether to stop, and whether to save."""
        began, state, examples = time.perf_counter(), self.state, self.job.data.train
        indices = self.order.step(state.step + 1)
        count, tokens = (
            self.objective.count(examples, indices),
            int(examples.lengths[indices].sum()),
        )
        hands = deal(indices, examples.lengths, self.ranks.rank, self.ranks.size, self.passes)

        total = torch.zeros(len(self.objective.names), device=self.ranks.device)
        for number, hand in enumerate(hands, 1):
            sums = self.objective.sums(self.module, examples, hand)
            total += sums.detach()
            # The factor is NaN if the loss is not finite, so checking the gradient finds both.
            self.backward(sums[0] * (1 + 0 * sums[0].detach()) / count, last=number == len(hands))
        grad_norm = self.update()
        with warnings.catch_warnings(action="ignore"):  # It objects if the first update is skipped.
            self.scheduler.step()

        # The step's one wait for the device.
        by_clock = 0 < 60 * self.args.save_every_minutes < time.monotonic() - self.saved_at
        votes = torch.tensor([by_clock, *self.job.stops.votes()]).to(
            total.device, non_blocking=True
        )
        shared = self.ranks.sum(torch.cat([votes, total / count]))
        norm, by_clock, *rest = torch.cat([grad_norm[None], shared]).tolist()
        stops, (loss, *others) = rest[: len(STOPS)], rest[len(STOPS) :]

        state.step, state.tokens = state.step + 1, state.tokens + tokens
        state.epoch = state.step / self.order.steps_per_epoch
        state.train_loss, state.eval_loss = loss if math.isfinite(loss) else None, None
        lr = (self.job.args.optim.lr or 0) * self.schedule(state.step)
        line = self.position() | {"lr": lr, "train_loss": loss, "grad_norm": norm}
        line |= zip(self.objective.names[1:], others, strict=True)
        line["tokens_per_second"] = tokens / (time.perf_counter() - began)
        if not math.isfinite(norm):
            line["skipped_steps"] = state.skipped_steps + 1
            line["skipped_records"] = examples.places(indices)
        if state.loss_scale:
            line["loss_scale"] = state.loss_scale
            self.scaling.adjust(state, overflowed=not math.isfinite(norm))
        intervals = (self.args.save_every, self.args.save_every_epochs * self.order.steps_per_epoch)
        save_is_due = bool(by_clock) or any(_every(interval, state.step) for interval in intervals)
        return line, next((s for s, n in zip(STOPS, stops, strict=True) if n), None), save_is_due

    def evaluate(self) -> Metrics:
        state, data = self.state, self.job.data
        line = {"sample_loss": self.sample_loss()}
        if state.step == 0:
            state.start_sample_loss = line["sample_loss"]
        if not len(data.eval):
            return line
        line |= {f"eval_{name}": value for name, value in self.measure(data.eval).items()}
        loss = line["eval_loss"]
        sound = math.isfinite(loss) and not guards.has_diverged(line["sample_loss"], state)
        state.eval_loss = loss if sound else None
        if state.step == 0:
            state.start_eval_loss = state.eval_loss
        elif sound and (state.best_eval_loss is None or loss < state.best_eval_loss):
            state.best_eval_loss, state.stale_evals = loss, 0
        else:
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
        if state.skipped_steps == state.step == self.job.run.steps:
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

    def new_optimizer(self) -> torch.optim.Optimizer:
        bf16 = self.args.precision == "bf16" == choose_precision("auto", self.ranks.device)
        return build_optimizer(self.model, self.groups, self.job.args.optim, fast_bf16=bf16)

    # What DeepSpeedTrainer does in its own way

    def set_up(self) -> nn.Module:
        """Give the model its weights and an optimizer. Returns what to call with a batch."""
        if self.args.precision != "fp32":
            self.model.autocast_dtype = DTYPES[self.args.precision]
        fill(self.model, self.job.weights, self.ranks.device, torch.float32)
        self.optimizer = self.new_optimizer()
        return self.model

    def backward(self, loss: Tensor, last: bool) -> None:
        (loss * (self.state.loss_scale or 1.0)).backward()

    def update(self) -> Tensor:
        """Clip and apply the gradient, if it is finite. Returns its norm before clipping."""
        scale, limit = self.state.loss_scale or 1.0, self.job.args.optim.grad_clip or math.inf
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients) / scale
        # The fused kernel divides by the one and skips on the other, with no wait for the device.
        vars(self.optimizer)["grad_scale"] = scale * ((norm + 1e-6) / limit).clamp(min=1)
        vars(self.optimizer)["found_inf"] = (~norm.isfinite()).float()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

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
        torch_save(state, folder / PLAIN_FILE)

    def load_state(self, checkpoint: Checkpoint) -> None:
        """The weights came through `job.weights`; this adds the optimizer's moments, by name."""
        for name, moments in read_moments(checkpoint, self.shapes):
            parameter = self.model.get_parameter(name)
            state = {key: value.to(parameter.device, copy=True) for key, value in moments.items()}
            self.optimizer.state[parameter] = state

    def close(self) -> None:
        """Let go of the device's memory."""


def _every(interval: int | None, step: int) -> bool:
    return bool(interval) and step % (interval or 1) == 0
