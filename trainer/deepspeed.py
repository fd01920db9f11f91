"""The same loop on DeepSpeed's engine. Only what an engine changes is overridden."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from model.formats.meta import MetaSource
from model.weights import Weights, fill, split_axis
from optim.muon import Muon
from parallel import zero
from parallel.mesh import Mesh, split_sequences, split_tensors
from runs.checkpoint import Checkpoint
from runs.optimizer_state import ENGINE_TAG, read_moments, torch_save
from trainer.sft import SFTrainer


class DeepSpeedTrainer(SFTrainer):
    """On stage 0 nothing is partitioned: the engine averages gradients, and the update is the plain
    one. The engine's own would write a NaN gradient into the weights."""

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.ranks)

    def set_up(self, weights: Weights) -> nn.Module:
        file, setup, shapes = self.plan.deepspeed, self.plan.setup, self.spec.shapes
        assert file
        self.partitioned = file.stage > 0
        sizes = setup.micro_batch_size, self.accumulation_steps
        config = file.engine_config(
            setup.precision, *sizes, self.optim.grad_clip, self.spec.config.dim
        )

        def own_weights(name: str, _: torch.Size) -> Tensor:
            return self.ranks.slice.of(name, weights(name, shapes[name]))

        if self.partitioned:
            each = [zero.Partitioner(config, self.mesh)] if file.stage == 3 else []
            fill(self.model, own_weights, self.ranks.device, self.dtype, *each)
            self.optimizer = self.new_optimizer()
        else:
            super().set_up(own_weights)
        if self.ranks.tensor > 1:
            split_tensors(self.model, self.mesh)
        if self.ranks.sequence > 1:
            split_sequences(self.model, self.mesh)
        self.engine = zero.start_engine(self.model, self.optimizer, config, self.mesh)
        if self.partitioned:
            self.adopt_partitions(own_weights)
        # A frozen weight has no master, and a rank may hold only a part of it, or a rounded one. So
        # it is saved from the source. A view takes no memory, and outlives the pruning of its file.
        frozen = [n for n in self.spec.saved if not self.model.get_parameter(n).requires_grad]
        source = self.spec.source
        mapped = self.ranks.is_first and source and not isinstance(source, MetaSource)
        views = {name: weights(name, shapes[name]) for name in frozen if mapped}
        self.frozen = lambda name: views[name] if mapped else weights(name, shapes[name])
        return self.engine

    def adopt_partitions(self, own_weights: Weights) -> None:
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        shapes = {name: self.ranks.slice.shape(name, s) for name, s in self.spec.shapes.items()}
        self.parts = zero.find_parts(self.engine, trained, shapes)
        if self.dtype != torch.float32:  # The engine made its masters from rounded weights.
            for name, part in self.parts.items():
                part.take(part.flat, own_weights(name, part.shape))
        if isinstance(self.optimizer, Muon):
            self.optimizer.share_out(self.parts.values(), self.ranks.device)

    def unload(self) -> None:
        self.engine.destroy()
        del self.engine, self.frozen
        self.parts = {}
        super().unload()

    def backward(self, loss: Tensor, last: bool) -> None:
        if self.state.loss_scale and self.partitioned:
            self.engine.optimizer.loss_scale = self.state.loss_scale
        elif self.state.loss_scale:
            loss = loss * self.state.loss_scale
        self.engine.set_gradient_accumulation_boundary(last)
        # The engine averages over ranks and micro-batches, but this loss is a share already.
        averaged = self.ranks.size // self.ranks.tensor
        self.engine.backward(loss * averaged * self.accumulation_steps)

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
        for name in self.spec.saved:
            parameter, shape = self.model.get_parameter(name), self.spec.shapes[name]
            if parameter.requires_grad:
                own = zero.get_master(parameter) if self.partitioned else parameter
                yield name, self.mesh.join(name, own.to(self.ranks.device), shape)
            elif self.ranks.is_first:
                yield name, self.frozen(name)

    def save_optimizer(self, folder: Path) -> None:
        with zero.deferred_write_errors(self.engine, torch_save):
            names = {"parameter_groups": [group.names for group in self.groups]}
            self.engine.save_checkpoint(
                folder, ENGINE_TAG, names, save_latest=False, exclude_frozen_parameters=True
            )

    def load_optimizer(self, checkpoint: Checkpoint) -> None:
        same_groups = checkpoint.state.step != self.spec.freeze.until_step
        if not self.partitioned:
            super().load_optimizer(checkpoint)
        elif checkpoint.run.layout == self.plan.setup.layout and same_groups:
            # Each rank reads its own shard only.
            loaded, _ = self.engine.load_checkpoint(
                checkpoint.path, ENGINE_TAG, load_module_strict=False
            )
            assert loaded, "a missing folder is the one fault that DeepSpeed does not raise"
        else:
            saved = read_moments(checkpoint, self.spec.shapes, self.ranks.slice, self.parts)
            for name, moments in saved:
                part = self.parts[name]
                state = self.optimizer.state[part.flat]
                state["step"] = moments.pop("step").to(part.flat.device, copy=True)
                for key, whole in moments.items():
                    if key not in state:
                        state[key] = torch.zeros_like(part.flat)
                    part.take(state[key], whole)
