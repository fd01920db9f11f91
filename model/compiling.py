"""Compiling the blocks and the loss. Attention stays outside, so all lengths fit one graph.

Ranks never take different paths through the model: all compile every pass, or none compiles any.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from config.errors import RunError, first_line
from config.logs import log
from model.kernels.pointwise import swiglu
from model.llama import Llama

LEAST_ROWS = 2  # Lengths 0 and 1 would each need a graph of their own.
NO_LIMITS = {"recompile_limit": 2**31, "accumulated_recompile_limit": 2**31}


class Compiler:
    def __init__(self, model: Llama, blocks: bool) -> None:
        """Without `blocks`, only what holds no parameter. The modules stay, with their names."""
        from torch._functorch import config

        # The trial is a forward pass, and must find a failure of the backward pass too.
        config.force_non_lazy_backward_lowering = True
        self.blocks = blocks
        self.failure: str | None = None
        self.may_give_up = True  # Until the ranks have agreed to compile.
        for block in model.model.layers:
            halves = (block, "before_attention"), (block, "after_attention")
            pointwise = (block.self_attn, "rotate"), (block.mlp, "swiglu")
            for owner, name in halves if blocks else pointwise:
                setattr(owner, name, self._compile_by_token(getattr(owner, name)))
        if not model.config.reward:
            model.lm_head.softmax = self._compile(model.lm_head.softmax)

    def try_pointwise(self, device: torch.device) -> None:
        self._compile(swiglu)(*torch.ones(2, 4, 8, device=device, requires_grad=True))

    def give_up(self, failure: str) -> None:
        if not self.may_give_up:
            raise RunError(
                f"compiling failed in the middle of the run: {failure} "
                "Repeat the command with --train.compile false"
            )
        if not self.failure:
            log.warning("compiling failed, so the run goes on without: %s", failure)
        self.failure = failure

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(function, dynamic=True)

        def call(*inputs: Any) -> Any:
            try:
                if not self.failure:
                    with torch._dynamo.config.patch(NO_LIMITS | {"suppress_errors": False}):
                        return compiled(*inputs)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.give_up(first_line(error))
            return function(*inputs)

        return call

    def _compile_by_token(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = self._compile(function)

        def call(*inputs: Any) -> Any:
            rows = len(inputs[0])
            if not torch.is_grad_enabled():  # Evaluation is too short to gain.
                return function(*inputs)
            if rows >= LEAST_ROWS:
                return compiled(*inputs)
            # It treats each token alone, so rows of zeros change nothing.
            return tree_map(lambda x: x[:rows], compiled(*tree_map(_padded, inputs)))

        return call


def _padded(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_zeros(LEAST_ROWS - len(x), *x.shape[1:])])
