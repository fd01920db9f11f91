"""The same loop on DeepSpeed's engine. Only what an engine changes is overridden."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from model.formats.meta import MetaSource
from model.formats.tensors import share_out
from model.weights import Weights, fill, split_axis
from optim.muon import Muon
from parallel import zero
from parallel.exchange import Exchange
from parallel.mesh import Mesh, split_sequences, split_tensors
from runs.checkpoint import Checkpoint
from runs.optimizer_state import ENGINE_TAG, read_moments
from trainer.sft import SFTrainer


class DeepSpeedTrainer(SFTrainer):
    """On stage 0 nothing is partitioned: the engine averages gradients, and the update is the plain
    one. The engine's own would write a NaN gradient into the weights."""

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.ranks)

    @property
    def accumulation_steps(self) -> int:
        return self.runner.accumulation_steps(self.task.examples_in_step)

    def set_up(self, weights: Weights) -> nn.Module:
        file, setup = self.plan.deepspeed, self.plan.setup
        ranks, shapes = self.ranks, self.spec.shapes
        assert file
        self.partitioned = file.stage > 0
        types = setup.precision, setup.precision if setup.half_sums else "fp32"
        sizes = setup.micro_batch_size, self.accumulation_steps
        widths = self.spec.config.dim, self.plan.estimate.gathered // ranks.tensor
        config = file.engine_config(types, *sizes, self.optim.grad_clip, *widths)
        sliced = {name: ranks.slice.shape(name, shape) for name, shape in shapes.items()}

        def own_weights(name: str, _: torch.Size) -> Tensor:
            if file.stage == 3:  # Blank for now, since no rank should read them all.
                return torch.zeros((), device=ranks.device).expand(sliced[name])
            return ranks.slice.of(name, weights(name, shapes[name]))

        if self.partitioned:
            each = [zero.Partitioner(config, self.mesh)] if file.stage == 3 else []
            fill(self.model, own_weights, ranks.device, self.dtype, *each)
            self.optimizer = self.new_optimizer()
        else:
            super().set_up(own_weights)
        if ranks.tensor > 1:
            split_tensors(self.model, self.mesh)
        if ranks.sequence > 1:
            split_sequences(self.model, self.mesh)
        ranks.gather(None)  # A node may be slow to read, and the engine's collectives wait briefly.
        self.engine = zero.start_engine(self.model, self.optimizer, config, self.mesh)

        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.parts = zero.master_parts(self.engine, trained, sliced, self.mesh.zero)
        if file.stage == 3:
            self.scatter_weights(weights, sliced)
        elif self.partitioned and self.dtype != torch.float32:  # Its masters are rounded weights.
            for name, part in self.parts.items():
                if part.size:
                    part.take(part.flat, own_weights(name, part.shape))
        if self.partitioned and isinstance(self.optimizer, Muon):
            self.optimizer.share_out(self.parts.values(), ranks.device)
        self.prepare_saves(weights)
        return self.engine

    def scatter_weights(self, weights: Weights, sliced: dict[str, torch.Size]) -> None:
        shapes, parameters = self.spec.shapes, self.model.named_parameters()
        live = {name: zero.live_part(p, sliced[name], self.mesh.zero) for name, p in parameters}
        exchange = Exchange(self.ranks, shapes, live)
        for name, values in exchange.scatter(share_out(shapes, self.ranks.size), weights):
            for part in filter(None, (live[name], self.parts.get(name))):
                part.in_buffer(part.flat).copy_(values)

    def prepare_saves(self, weights: Weights) -> None:
        """A frozen weight has no master, and a rank may hold only a rounded part of it. So it is
        saved from the source. A view takes no memory, and outlives the pruning of its file."""
        shapes, source, ranks = self.spec.shapes, self.spec.source, self.ranks
        self.exchange = Exchange(ranks, shapes, self.parts)
        self.shares = self.checkpoints.writer.shares(ranks.size)
        own = self.shares[ranks.rank] if ranks.rank < len(self.shares) else []
        mapped = source and not isinstance(source, MetaSource)
        views = {n: weights(n, shapes[n]) for n in own if mapped and n not in self.parts}
        if not ranks.is_first:  # On NFS, only the node that deletes a file keeps it readable.
            views = {name: view.clone() for name, view in views.items()}
        self.frozen = lambda name: views[name] if mapped else weights(name, shapes[name])

    def unload(self) -> None:
        self.engine.destroy()
        del self.engine, self.frozen, self.exchange, self.parts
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
        for name, whole in self.exchange.gather(self.shares):
            yield name, self.frozen(name) if whole is None else whole

    def optimizer_files(self) -> dict[str, Any]:
        names = {"parameter_groups": [group.names for group in self.groups]}
        return zero.checkpoint_files(self.engine, self.checkpoints.folder, ENGINE_TAG, names)

    def load_optimizer(self, checkpoint: Checkpoint) -> None:
        """By name on any layout, since the engine's own loading holds two whole models."""
        if not self.partitioned:
            return super().load_optimizer(checkpoint)
        saved = read_moments(checkpoint, self.spec.shapes, self.ranks.slice, self.parts)
        for name, moments in saved:
            part = self.parts[name]
            state = self.optimizer.state[part.flat]
            state["step"] = moments.pop("step").to(part.flat.device, copy=True)
            for key, whole in moments.items():
                if key not in state:
                    state[key] = torch.zeros_like(part.flat)
                part.take(state[key], whole)
