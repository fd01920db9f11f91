"""One rank's peak memory, computed from shapes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from config.arguments import RunArguments
from data.examples import Indices
from model.head import chunk_rows
from trainer.speed import Arithmetic, lowest_trained_layer
from trainer.state import Layout
from trainer.workload import Skeleton

# Measured: the libraries on a CPU; the context and the workspaces on a GPU. Then DeepSpeed's.
RUNTIME = {"cpu": (0.50e9, 0.15e9), "cuda": (1.0e9, 1.0e9)}
FRAGMENTS = 0.05  # What an allocator holds beyond the tensors.
# In glibc's heap, short-lived tensors leave holes between the kept ones. These are measured.
LORA_HOLES, RECOMPUTE_HOLES = 1.4, 3.5
# Compiling takes a GPU about half a minute, and saves a fifth of each step.
WORTH_COMPILING = 1e17


@dataclass(frozen=True)
class Setup(Layout):
    """A layout, with the other settings that decide memory and speed but not the result."""

    micro_batch_size: int = 1
    recompute: bool = False
    compiled: bool = False

    @property
    def compiled_blocks(self) -> bool:
        """The hooks of ZeRO-3 and of tensor parallelism would cut a block's graph into pieces."""
        return self.compiled and self.stage != 3 and self.tensor == 1

    def offloads(self, part: str) -> bool:
        return (self.zero or {}).get(f"offload_{part}", {}).get("device") == "cpu"

    def size(self, key: str, default: float) -> float:
        value = (self.zero or {}).get(key, default)
        return 0 if value == "auto" else value  # "auto" is one matrix, which hardly counts.


class Memory(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    head: int
    runtime: int


@dataclass(frozen=True)
class Demand:
    """A model and its training examples, whatever the hardware."""

    args: RunArguments
    skeleton: Skeleton
    lengths: Indices
    scored: Indices
    steps: int

    def worth_compiling(self, ranks: int) -> bool:
        flops = Arithmetic(self.skeleton.model, self.skeleton.trained).flops(
            self.lengths, self.scored
        )
        examples = self.steps * self.args.train.batch_size
        return flops / len(self.lengths) * examples / ranks > WORTH_COMPILING

    def share(self, setup: Setup) -> int:
        """One rank's examples in a step."""
        examples = min(self.args.train.batch_size, len(self.lengths))
        return math.ceil(examples * setup.tensor * setup.sequence / setup.ranks)

    def peak_tokens(self, setup: Setup) -> int:
        """The tokens in the largest pass that the run is likely to make."""
        mean, deviation, longest = self._spread
        size = min(setup.micro_batch_size, self.share(setup))
        draws = self.steps * self.args.train.batch_size / size
        unlucky = size * mean + deviation * math.sqrt(2 * size * math.log(max(draws, 2)))
        return round(min(size * longest, max(unlucky, longest + (size - 1) * mean)))

    def memory(self, setup: Setup) -> Memory:
        tokens = self.peak_tokens(setup) // setup.sequence
        parts = (*self._state(setup), self._activations(setup, tokens), self._head(setup, tokens))
        base, deepspeed = RUNTIME[setup.device]
        runtime = base + deepspeed * (setup.zero is not None) + FRAGMENTS * sum(parts)
        return Memory(*map(round, (*parts, runtime)))

    def host_memory(self, setup: Setup) -> int:
        """What a GPU's rank has offloaded."""
        kept = sum(self._state(setup))
        return round(sum(self._state(replace(setup, device="cpu"))) - kept)

    @cached_property
    def parameters(self) -> int:
        return sum(self._sizes.values())

    @cached_property
    def trained(self) -> int:
        return sum(self._sizes[name] for name in self.skeleton.trained)

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {name: p.numel() for name, p in self.skeleton.model.named_parameters()}

    @cached_property
    def _spread(self) -> tuple[float, float, int]:
        return float(self.lengths.mean()), float(self.lengths.std()), int(self.lengths.max())

    def _state(self, setup: Setup) -> tuple[float, float, float]:
        """Weights, gradients and the optimizer's state."""
        sizes = {name: size / setup.tensor for name, size in self._sizes.items()}
        total, trained = self.parameters / setup.tensor, self.trained / setup.tensor
        ranks = setup.ranks // setup.tensor
        width = 4 if setup.precision == "fp32" else 2
        matrices = sum(sizes[name] for name in self.skeleton.trained if ".layers." in name)
        moments = 8 * trained - 4 * matrices * (self.args.optim.name == "muon")
        if not setup.stage:  # Autocast keeps a rounded copy of each fp32 weight.
            rounded = sum(size for name, size in sizes.items() if ".base_layer." in name)
            copies = 0 if width == 4 else 2 * total - 4 * rounded
            return 4 * total + copies, 4 * trained, moments

        on_host = setup.device == "cuda" and setup.offloads("optimizer")
        optimizer = 0 if on_host else (4 * trained + moments) / ranks
        bucket = width * min(setup.size("reduce_bucket_size", 5e8), trained)
        own = 0 if on_host else trained / ranks
        if setup.stage < 3:  # The update makes an fp32 copy of the rank's own gradients.
            whole = width * trained * (setup.stage == 1)
            return width * total, whole + bucket + (width + 4) * own, optimizer
        block = sum(size for name, size in sizes.items() if ".layers.0." in name)
        reused = min(setup.size("stage3_max_reuse_distance", 0) / 2, total)
        gathered = max(reused, 2 * block, max(sizes.values())) * (ranks > 1)
        resident = 0 if setup.device == "cuda" and setup.offloads("param") else total / ranks
        update = 4 * min(own, setup.size("sub_group_size", 1e9))
        gradients = width * (own + max(sizes.values())) + bucket + update
        return width * (resident + gathered), gradients, optimizer

    def _activations(self, setup: Setup, tokens: int) -> float:
        config, cpu = self.skeleton.model.config, setup.device == "cpu"
        width = 4 if setup.precision == "fp32" else 2
        residual = config.dim * (width if setup.stage else 4)
        queries, keys = (heads * config.head_dim for heads in (config.n_heads, config.n_kv_heads))
        # The values that a block's backward pass needs, for each token.
        attention = 3 * queries + 2 * keys if cpu else 4 * queries
        outer, inner = 2 * config.dim, 3 * config.ffn_dim + attention
        if not setup.compiled_blocks:  # Each step of a norm and of the gate is kept.
            outer, inner = outer + 3 * config.dim, inner + config.ffn_dim
        block = 2 * residual + width * (outer + inner / setup.tensor)
        layers = config.n_layers - lowest_trained_layer(self.skeleton.trained, config.n_layers)
        recomputed = block * (RECOMPUTE_HOLES if cpu else 1)
        kept = layers * residual + recomputed if setup.recompute else layers * block
        return tokens * (kept + block / 2) * (LORA_HOLES if cpu and self.args.lora.rank else 1)

    def _head(self, setup: Setup, tokens: int) -> float:
        config = self.skeleton.model.config
        if config.reward:
            return 0
        scored = min(tokens, self._most_scored * setup.micro_batch_size)
        vocabulary = config.vocab_size // setup.tensor
        logits = vocabulary * min(scored, chunk_rows(vocabulary, setup.device))
        width = 4 if setup.precision == "fp32" else 2 if setup.compiled and setup.tensor == 1 else 6
        trained = any("embed_tokens" in n or "lm_head" in n for n in self.skeleton.trained)
        return width * logits + 4 * config.dim * (vocabulary * trained + 2 * scored)

    @cached_property
    def _most_scored(self) -> int:
        return int(self.scored.max())
