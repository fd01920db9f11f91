"""The same loop on DeepSpeed's engine."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from model.splitting import split_axis
from model.weights import fill
from optim.muon import Muon
from trainer import zero
from trainer.checkpoint import Checkpoint
from trainer.guards import LossScaling
from trainer.hardware import DTYPES, return_freed_memory
from trainer.moments import ENGINE_TAG, read_moments
from trainer.parallel import Groups, split_sequences, split_tensors
from trainer.sft import SFTrainer


class DeepSpeedTrainer(SFTrainer):
    """On stage 0 nothing is partitioned: the engine averages gradients, and the update is the plain
    one. The engine's own would write a NaN gradient into the weights."""

    def set_up(self) -> nn.Module:
        file, args = self.job.deepspeed, self.job.args
        assert file
        self.partitioned = file.stage > 0
        self.scaling = LossScaling(**file.loss_scaling)
        if file.stage == 3 and self.ranks.device.type == "cpu":
            return_freed_memory()
        self.mesh = Groups(self.ranks)
        config, dtype = (
            file.engine_config(args, self.model.config.dim, self.passes),
            DTYPES[args.train.precision],
        )
        if not self.partitioned:
            super().set_up()
        else:
            each = [zero.Partitioner(config, self.mesh)] if file.stage == 3 else []
            fill(self.model, self.own_weights, self.ranks.device, dtype, *each)
            self.optimizer = self.new_optimizer()
        if self.ranks.tensor > 1:
            split_tensors(self.model, self.mesh)
        if self.ranks.sequence > 1:
            split_sequences(self.model, self.mesh)
        self.engine = zero.start_engine(self.model, self.optimizer, config, self.mesh)
        # A frozen weight has no master, and a rank may hold only a part of it, or a rounded one.
        frozen = (
            name for name in self.job.saved if not self.model.get_parameter(name).requires_grad
        )
        self.frozen = self.job.keep_weights({name: self.shapes[name] for name in frozen})
        if self.partitioned:
            self.adopt_partitions()
        return self.engine

    def adopt_partitions(self) -> None:
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        shapes = {name: self.ranks.slice.shape(name, shape) for name, shape in self.shapes.items()}
        self.parts = zero.find_parts(self.engine, trained, shapes)
        if self.args.precision != "fp32":  # The engine made its masters from rounded weights.
            for name, part in self.parts.items():
                part.take(part.flat, self.own_weights(name, self.shapes[name]))
        if isinstance(self.optimizer, Muon):
            self.optimizer.share_out(self.parts.values(), self.ranks.device)

    def backward(self, loss: Tensor, last: bool) -> None:
        if self.state.loss_scale and self.partitioned:
            self.engine.optimizer.loss_scale = self.state.loss_scale
        elif self.state.loss_scale:
            loss = loss * self.state.loss_scale
        self.engine.set_gradient_accumulation_boundary(last)
        # The engine averages over ranks and passes. This loss is already a share of the step's.
        self.engine.backward(loss * (self.ranks.size // self.ranks.tensor) * self.passes)

    def update(self) -> Tensor:
        if not self.partitioned:
            return super().update()
        self.engine.step()
        norm = self.engine.get_global_grad_norm() if self.engine.was_step_applied() else torch.inf
        return torch.as_tensor(norm, dtype=torch.float32, device=self.ranks.device)

    def gradient_norm(self) -> Tensor:
        if self.ranks.tensor == 1:
            return super().gradient_norm()
        counted = [
            p.grad
            for name, p in self.model.named_parameters()
            if p.grad is not None and (self.ranks.slice.index == 0 or split_axis(name) is not None)
        ]
        square = nn.utils.get_total_norm(counted).to(self.ranks.device).square()
        torch.distributed.all_reduce(square, group=self.mesh.tensor)
        return square.sqrt()

    def master_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name in self.job.saved:
            parameter, shape = self.model.get_parameter(name), self.shapes[name]
            if parameter.requires_grad:
                own = zero.get_master(parameter) if self.partitioned else parameter
                yield name, self.mesh.join(name, own.to(self.ranks.device), shape)
            elif self.ranks.is_first:
                yield name, self.frozen(name, shape)

    def save_state(self, folder: Path) -> None:
        with zero.deferred_write_errors(self.engine):
            names = {"parameter_groups": [group.names for group in self.groups]}
            self.engine.save_checkpoint(
                folder, ENGINE_TAG, names, save_latest=False, exclude_frozen_parameters=True
            )

    def load_state(self, checkpoint: Checkpoint) -> None:
        same_groups = checkpoint.state.step != self.job.args.freeze.until_step
        if not self.partitioned:
            super().load_state(checkpoint)
        elif checkpoint.run.layout == self.job.run.layout and same_groups:
            # Each rank reads its own shard only.
            loaded, _ = self.engine.load_checkpoint(
                checkpoint.path, ENGINE_TAG, load_module_strict=False
            )
            assert loaded, "a missing folder is the one fault that DeepSpeed does not raise"
        else:
            for name, moments in read_moments(
                checkpoint, self.shapes, self.ranks.slice, self.parts
            ):
                part = self.parts[name]
                state = self.optimizer.state[part.flat]
                state["step"] = moments.pop("step").to(part.flat.device, copy=True)
                for key, whole in moments.items():
                    if key not in state:
                        state[key] = torch.zeros_like(part.flat)
                    part.take(state[key], whole)

    def close(self) -> None:
        self.engine.destroy()
