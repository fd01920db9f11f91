"""One rank's peak memory, computed from shapes."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

from data.splits import Sizes
from model.build import ModelSpec
from model.freezing import lowest_trained_layer
from model.head import chunk_rows
from model.kernels import four_bit
from model.kernels.products import SLICE_VALUES
from model.weights import EMBEDDING, HEAD
from optim.muon import BATCH_VALUES
from optim.offload import STEP_VALUES
from parallel.runner import SLOTS
from runs.state import Layout
from trainer.planning.speed import Arithmetic

# Measured: the libraries on a CPU; the context and the workspaces on a GPU. Then DeepSpeed's.
RUNTIME = {"cpu": (0.50e9, 0.15e9), "cuda": (1.0e9, 1.0e9)}
FRAGMENTS = 0.05  # What an allocator holds beyond the tensors.
RECOMPUTE_HOLES = 2.5  # Measured: in glibc's heap, a recomputed block leaves holes.
SHARED_SAVING = 0.8  # Of a shared token's activations. The rest are attention's copies.
State = tuple[float, float, float]


@dataclass(frozen=True)
class Setup(Layout):
    """A layout, with the other settings that decide memory and speed but not the result."""

    micro_batch_size: int = 1
    recompute: bool = False
    compiled: bool = False
    on_disk: bool = False  # The optimizer's moments.
    half_sums: bool = False  # Gradients are accumulated in the run's precision.
    quantized: bool = False

    @property
    def layout(self) -> Layout:
        return Layout(**{spec.name: getattr(self, spec.name) for spec in fields(Layout)})

    @property
    def compiled_blocks(self) -> bool:
        """The hooks of ZeRO-3 and of tensor parallelism, and unpacking, would cut their graphs."""
        return self.compiled and self.stage != 3 and self.tensor == 1 and not self.quantized

    @property
    def width(self) -> int:
        """The bytes in a value that is computed with."""
        return 4 if self.precision == "fp32" else 2

    @property
    def sum_width(self) -> int:
        return self.width if self.half_sums else 4

    def offloads(self, part: str) -> bool:
        """On a CPU, an offloaded part stays in the same memory."""
        place = (self.zero or {}).get(f"offload_{part}", {}).get("device")
        return place == "cpu" and self.device == "cuda"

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
class MemoryEstimate:
    """For a model and its training examples, whatever the hardware."""

    model: ModelSpec
    sizes: Sizes
    steps: int
    batch_size: int
    optimizer: str

    def flops(self) -> float:
        lengths, scored, *_ = self.sizes
        each = Arithmetic(self.model.skeleton, self.model.trained).flops(lengths, scored)
        return each / len(lengths) * self.steps * self.batch_size

    def share(self, setup: Setup) -> int:
        """One rank's examples in a step."""
        examples = min(self.batch_size, len(self.sizes.lengths) * self.sizes.group)
        return math.ceil(examples * setup.tensor * setup.sequence / setup.ranks)

    def peak_tokens(self, setup: Setup) -> int:
        """The tokens in the largest micro-batch that the run is likely to make."""
        mean, deviation, longest = self._spreads[setup.sequence == 1]
        size = min(setup.micro_batch_size, self.share(setup))
        draws = self.steps * self.batch_size / size
        unlucky = size * mean + deviation * math.sqrt(2 * size * math.log(max(draws, 2)))
        return round(min(size * longest, max(unlucky, longest + (size - 1) * mean)))

    def memory(self, setup: Setup) -> Memory:
        tokens = self.peak_tokens(setup) // setup.sequence
        by_stage = self._unpartitioned, self._stage_1_or_2, self._stage_1_or_2, self._stage_3
        state = [size / setup.tensor for size in by_stage[setup.stage or 0](setup)]
        state[0] += setup.width * self.sizes.frozen
        activations = self._activations(setup, tokens)
        no_accumulation = setup.micro_batch_size >= self.share(setup)
        if no_accumulation and setup.device == "cpu" and setup.zero is None and not setup.recompute:
            # Gradients come as activations go, and take about half of their places.
            activations -= min(activations, state[1]) / 2
        activations = max(activations, self._rollouts(setup))
        state[2] += self._muon_scratch(setup)
        head = self._head(setup, tokens)
        if setup.recompute and setup.device == "cuda":  # The head's is free before a block reruns.
            activations -= min(head, 1.5 * tokens * self._block(setup))
        parts = (*state, activations, head)
        base, deepspeed = RUNTIME[setup.device]
        runtime = base + deepspeed * (setup.zero is not None) + FRAGMENTS * sum(parts)
        return Memory(*map(round, (*parts, runtime)))

    def offloaded(self, setup: Setup) -> int:
        """What a GPU's rank keeps on the host. torch rounds pinned buffers up to powers of two."""

        def pinned(part: str, size: float) -> float:
            on = (setup.zero or {})[f"offload_{part}"].get("pin_memory")
            return 2 ** math.ceil(math.log2(max(size, 1))) if on else size

        total, own = 0.0, self.trained / setup.ranks
        if setup.offloads("param"):
            total += pinned("param", setup.width * self.parameters / setup.ranks)
        if setup.offloads("optimizer"):
            pieces = math.ceil(own / setup.size("sub_group_size", 1e9)) if setup.stage == 3 else 1
            masters = pieces * pinned("optimizer", 4 * own / pieces)  # And as much of gradients.
            total += self.moments / setup.ranks + 2 * masters
            total += pinned("optimizer", setup.sum_width * own)
        return round(total)

    def host_memory(self, setup: Setup) -> int:
        """A GPU's rank, at its start, a save or a resume. Weights pass through in a few fp32
        copies of one tensor, and the optimizer's state in one of ZeRO's buffers."""
        buffer = (
            self.trained / setup.ranks if setup.stage and not setup.offloads("optimizer") else 0
        )
        if setup.stage == 3:
            buffer = min(buffer, setup.size("sub_group_size", 1e9))
        frozen = sum(self._numels[name] for name in self.model.saved) - self.trained
        values = max(3 * max(self._numels.values()), buffer) + frozen / setup.ranks
        passing = RUNTIME["cpu"][0] + 4 * values
        return round(passing + self.offloaded(setup)) if setup.device == "cuda" else 0

    @cached_property
    def gathered(self) -> int:
        """How many weights ZeRO-3 may hold whole: those in use, and the next few."""
        block = self._count(".layers.0.")
        return block + max(2 * block, *self._numels.values())

    @cached_property
    def parameters(self) -> int:
        return sum(self._numels.values())

    @cached_property
    def trained(self) -> int:
        return sum(self._numels[name] for name in self.model.trained)

    @cached_property
    def _numels(self) -> dict[str, int]:
        return {name: shape.numel() for name, shape in self.model.shapes.items()}

    @cached_property
    def _spreads(self) -> list[tuple[float, float, int]]:
        """Of whole examples, and of them less the prompts that pairs or groups repeat. Nothing else
        is sure to be shared in every micro-batch."""
        sizes = self.sizes
        repeated = 1 - 1 / max(sizes.documents, min(sizes.group, 2))
        prompts = (sizes.lengths - sizes.scored) * repeated
        both = self.sizes.lengths, self.sizes.lengths - SHARED_SAVING * prompts
        return [(float(each.mean()), float(each.std()), int(each.max())) for each in both]

    @cached_property
    def moments(self) -> int:
        """AdamW keeps two fp32 values for a weight, and Muon one."""
        matrices = sum(self._numels[name] for name in self.model.trained if ".layers." in name)
        return 8 * self.trained - (4 * matrices if self.optimizer == "muon" else 0)

    def _muon_scratch(self, setup: Setup) -> int:
        """Four fp32 copies of the largest batch of like matrices, the gate's and the up's."""
        trained = self.model.trained if self.optimizer == "muon" else ()
        sizes = [self._numels[name] for name in trained if name.endswith(".up_proj.weight")]
        batch = min(2 * sum(sizes), STEP_VALUES if setup.on_disk else BATCH_VALUES)
        return 16 * max([batch, *sizes])

    def _rollouts(self, setup: Setup) -> int:
        """The keys and values of sequences being generated, before the step."""
        config, sequences = self.model.config, min(self.share(setup), SLOTS[setup.device])
        each = 2 * config.n_layers * config.n_kv_heads * config.head_dim * setup.width
        return each * sequences * int(self.sizes.lengths.max()) * (self.sizes.group > 1)

    def _count(self, part_of_name: str) -> int:
        return sum(size for name, size in self._numels.items() if part_of_name in name)

    def _weights(self, setup: Setup) -> float:
        """Their bytes, where none is partitioned."""
        packed, trained, source = self.model.four_bit.names, self.model.trained, self.model.source
        stored = 2 if source and "16" in source.stored_as["dtype"] else 4
        autocast = setup.width == 2 and not setup.stage

        def width(name: str) -> float:
            if name.replace(".base_layer.", ".") in packed:
                return four_bit.BYTES
            if autocast and name not in trained and ".base_layer." in name:
                return 2
            is_lean = name not in trained and (autocast or packed)
            kept = min(stored if is_lean else 4, 4 if autocast else setup.width)
            return kept + 2 * (autocast and kept == 4)  # Autocast adds a rounded copy.

        unpacked = setup.width * min(SLICE_VALUES[setup.device], self._count(".layers.0.mlp.up"))
        kept = sum(width(name) * size for name, size in self._numels.items())
        return kept + unpacked * bool(packed)

    # Each gives the bytes of the weights, the gradients and the optimizer, over all tensor peers.

    def _unpartitioned(self, setup: Setup) -> State:
        at_once = 8 * max(STEP_VALUES, *(self._numels[name] for name in self.model.trained))
        moments = min(at_once if setup.on_disk else math.inf, self.moments)
        return self._weights(setup), 4 * self.trained, moments

    def _stage_1_or_2(self, setup: Setup) -> State:
        own, bucket, optimizer = self._zero_shares(setup)
        whole = setup.sum_width * self.trained if setup.stage == 1 else 0
        if setup.offloads("optimizer") and setup.sum_width > setup.width:  # These sums stay.
            whole += 4 * self.trained * setup.tensor // setup.ranks
        # The update makes an fp32 copy of the rank's own gradients.
        gradients = whole + bucket + (setup.sum_width + 4) * own
        return self._weights(setup), gradients, optimizer

    def _stage_3(self, setup: Setup) -> State:
        own, bucket, optimizer = self._zero_shares(setup)
        ranks, largest = setup.ranks // setup.tensor, max(self._numels.values())
        reused = setup.size("stage3_max_reuse_distance", 0) / 2
        ahead = setup.tensor * setup.size(
            "stage3_max_live_parameters", self.gathered / setup.tensor
        )
        weights = min(max(reused, ahead, largest), self.parameters)  # Those that are gathered.
        if not setup.offloads("param"):
            weights = self.parameters / ranks + (weights if ranks > 1 else 0)
        update = 4 * min(own, setup.tensor * setup.size("sub_group_size", 1e9))
        gradients = setup.sum_width * own + setup.width * largest + bucket + update
        return setup.width * weights, gradients, optimizer

    def _zero_shares(self, setup: Setup) -> State:
        """The weights that a rank updates on its device; the bytes of its bucket and optimizer."""
        share = 0 if setup.offloads("optimizer") else setup.tensor / setup.ranks
        bucket = min(setup.tensor * setup.size("reduce_bucket_size", 5e8), self.trained)
        bucket *= setup.sum_width if setup.stage == 1 else setup.width
        bucket *= 2 if setup.stage != 3 and (setup.zero or {}).get("overlap_comm") else 1
        return share * self.trained, bucket, share * (4 * self.trained + self.moments)

    def _activations(self, setup: Setup, tokens: int) -> float:
        config, block = self.model.config, self._block(setup)
        layers = config.n_layers - lowest_trained_layer(self.model.trained, config.n_layers)
        recomputed = block * (RECOMPUTE_HOLES if setup.device == "cpu" else 1)
        kept = layers * self._residual(setup) + recomputed if setup.recompute else layers * block
        return tokens * (kept + block / 2)

    def _residual(self, setup: Setup) -> int:
        in_half = setup.stage or (setup.quantized and setup.precision == "bf16")
        return self.model.config.dim * (setup.width if in_half else 4)

    def _block(self, setup: Setup) -> float:
        """The bytes that a block's backward pass needs, for each token."""
        config, cpu, width = self.model.config, setup.device == "cpu", setup.width
        queries, keys = (heads * config.head_dim for heads in (config.n_heads, config.n_kv_heads))
        attention = 3 * queries + 2 * keys if cpu else 4 * queries
        outer, inner = 2 * config.dim, 3 * config.ffn_dim + attention
        if not (setup.compiled_blocks or (cpu and width == 4)):  # Norms and gates keep each step.
            outer, inner = outer + 3 * config.dim, inner + config.ffn_dim * (not setup.compiled)
        return 2 * self._residual(setup) + width * (outer + inner / setup.tensor)

    def _head(self, setup: Setup, tokens: int) -> float:
        config = self.model.config
        if config.reward:
            return 0
        trained = (EMBEDDING if config.tie_embeddings else HEAD) in self.model.trained
        scored = min(tokens, self._most_scored * setup.micro_batch_size)
        vocabulary = config.vocab_size // setup.tensor
        logits = vocabulary * min(scored, chunk_rows(vocabulary, setup.device, trained))
        width = 4 if setup.precision == "fp32" else 2 if setup.compiled and setup.tensor == 1 else 6
        width += 12 * self.sizes.soft_targets  # Both models' log p, and the teacher's p.
        return width * logits + 4 * config.dim * (vocabulary * trained + 2 * scored)

    @cached_property
    def _most_scored(self) -> int:
        return int(self.sizes.scored.max())
