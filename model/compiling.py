"""Compiling the blocks and the loss. Attention stays outside, so all lengths fit one graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from config.errors import first_line
from config.logs import log
from model.llama import Llama


class Compiler:
    """Once one function fails to compile, as with no C compiler, all of them run as written."""

    def __init__(self) -> None:
        from torch._functorch import config

        # A failure within the backward pass would come too late to fall back.
        config.force_non_lazy_backward_lowering = True
        self.failed = False

    def __call__(
        self, function: Callable[..., Any], when: Callable[[], bool] = lambda: True
    ) -> Callable[..., Any]:
        compiled = torch.compile(function, dynamic=True)

        def call(x: Tensor, *rest: Any) -> Any:
            # Lengths 0 and 1 would each need their own graph.
            if len(x) > 1 and when() and not self.failed:
                try:
                    return compiled(x, *rest)
                except torch._dynamo.exc.TorchDynamoException as error:
                    self.failed = True
                    log.warning(
                        "compiling failed, so the run goes on without: %s", first_line(error)
                    )
            return function(x, *rest)

        return call


def compile_model(model: Llama, blocks: bool) -> None:
    """The modules stay, so parameters keep their names. Evaluation is too short to gain."""
    compiler = Compiler()
    for block in model.model.layers if blocks else []:
        for half in ("before_attention", "after_attention"):
            setattr(block, half, compiler(getattr(block, half), when=torch.is_grad_enabled))
    if not model.config.reward:
        model.lm_head.softmax = compiler(model.lm_head.softmax)
