"""The works that are compared, and the settings with which each trainer enters."""

from dataclasses import dataclass, field
from typing import Any

from config.process import HEAP, RESTARTED

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What llamatrain does to glibc's allocator, as an environment.
OUR_HEAP = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "GLIBC_TUNABLES": HEAP,
}


@dataclass(frozen=True)
class Entrant:
    name: str
    flags: str | None = None  # For train.py. With none, this is a peer.
    settings: dict[str, Any] = field(default_factory=dict)  # For the peer's training arguments.
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Work:
    about: str
    kind: str  # chats, pairs, labelled, prompts or text
    batch_size: int
    lr: float
    entrants: list[Entrant]  # Ratios are taken with the first.
    shape: dict[str, int] | None = None  # Of a model with random weights; else it is SmolLM2.
    seq_len: int = 1024
    lora_rank: int = 0
    quantized: bool = False
    precision: str = "fp32"


def peers(name: str, batch_size: int, size: int, **settings: Any) -> list[Entrant]:
    """A peer with small micro-batches, which pad least, and with its defaults."""
    tuned = accumulating(size, batch_size) | {"gradient_checkpointing": False} | settings
    return [
        Entrant(f"{name}, tuned", settings=tuned),
        Entrant(f"{name}, tuned, with our allocator", settings=tuned, environment=OUR_HEAP),
        Entrant(f"{name}, defaults", settings=accumulating(batch_size, batch_size)),
    ]


def accumulating(size: int, batch_size: int) -> dict[str, Any]:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": batch_size // size}


def llama(dim: int, layers: int, heads: int, kv: int, ffn: int, vocabulary: int) -> dict[str, int]:
    return {
        "hidden_size": dim,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "intermediate_size": ffn,
        "vocab_size": vocabulary,
    }


OURS = Entrant("llamatrain", "")
WHOLE_STEP = Entrant("llamatrain, micro-batch 8", "--train.micro_batch_size 8")
COMPILED = Entrant("llamatrain, compiled", "--train.compile")
NOT_RECOMPUTED = {"gradient_checkpointing": False}
ROLLOUTS = {"max_completion_length": 32, "gradient_checkpointing": False, "shuffle_dataset": False}
RECOMPUTED = "--train.micro_batch_size 1 --model.activation_checkpointing"

WORKS = {
    "finetune": Work(
        "SmolLM2-135M, 8 chats a step",
        "chats",
        batch_size=8,
        lr=1e-4,
        entrants=[
            OURS,
            WHOLE_STEP,
            COMPILED,
            Entrant("llamatrain, lean", "--train.micro_batch_size 1 --optim.offload"),
            Entrant("llamatrain, leanest", f"{RECOMPUTED} --optim.offload"),
            Entrant("llamatrain, leanest in memory", RECOMPUTED),
            Entrant("llamatrain, ZeRO-2", "--deepspeed"),
            Entrant("llamatrain, not restarted", "", environment={RESTARTED: "1"}),
            Entrant("llamatrain, stock heap", "", environment={"MALLOC_MMAP_MAX_": "65536"}),
            *peers("TRL", 8, size=1),
            Entrant("TRL, leanest", settings=accumulating(1, 8)),
            Entrant("TRL, leanest, with our allocator", None, accumulating(1, 8), OUR_HEAP),
        ],
    ),
    "lora": Work(
        "the same with LoRA of rank 16",
        "chats",
        batch_size=8,
        lr=5e-4,
        lora_rank=16,
        entrants=[OURS, WHOLE_STEP, *peers("TRL", 8, size=1)],
    ),
    "qlora": Work(
        "the same on a base in 4 bits",
        "chats",
        batch_size=8,
        lr=5e-4,
        lora_rank=16,
        quantized=True,
        entrants=[
            OURS,
            *peers("TRL", 8, size=1),
            Entrant("TRL, micro-batch 2", None, accumulating(2, 8) | NOT_RECOMPUTED),
        ],
    ),
    "dpo": Work(
        "DPO on SmolLM2-135M, 4 pairs a step",
        "pairs",
        batch_size=4,
        lr=1e-6,
        entrants=[OURS, *peers("TRL", 4, size=1, precompute_ref_log_probs=True)],
    ),
    "kto": Work(
        "KTO on SmolLM2-135M, 8 replies a step",
        "labelled",
        batch_size=8,
        lr=1e-7,
        entrants=[OURS, *peers("TRL", 8, size=2, precompute_ref_log_probs=True)],
    ),
    "grpo": Work(
        "GRPO on SmolLM2-135M, 4 sums a step, with 8 replies of up to 32 tokens to each",
        "prompts",
        batch_size=4,
        lr=2e-5,
        entrants=[
            Entrant("llamatrain", "--grpo.reward number --grpo.max_new_tokens 32"),
            *(
                Entrant(f"TRL, micro-batch {size}", settings=accumulating(size, 32) | ROLLOUTS)
                for size in (8, 32)
            ),
        ],
    ),
    "pretrain": Work(
        "a new 15M model, 8 x 256 tokens a step",
        "text",
        batch_size=8,
        lr=3e-4,
        shape=llama(288, 6, 6, 6, 768, 32000),
        seq_len=256,
        entrants=[OURS, COMPILED, *peers("transformers", 8, size=1)],
    ),
}

LLAMA_1B = llama(2048, 16, 32, 8, 8192, 128256)
ON_A_GPU: dict[str, Any] = {"shape": LLAMA_1B, "seq_len": 4096, "precision": "bf16"}
NOT_COMPILED = Entrant("llamatrain, not compiled", "--train.compile false")


def gpu_peers(**settings: Any) -> list[Entrant]:
    common = {"gradient_checkpointing": False, "max_length": 4096} | settings
    names = {8: "TRL, best", 4: "TRL, micro-batch 4", 16: "TRL, micro-batch 16"}
    return [Entrant(name, None, accumulating(size, 32) | common) for size, name in names.items()]


GPU_WORKS = {
    "gpu": Work(
        "a new model of Llama 3.2 1B's shape, 32 x 4,096 tokens a step, in bf16",
        "text",
        batch_size=32,
        lr=1e-5,
        entrants=[
            COMPILED,
            NOT_COMPILED,
            Entrant(
                "transformers, best: compiled", None, accumulating(4, 32) | {"torch_compile": True}
            ),
            Entrant("transformers, not compiled", settings=accumulating(2, 32)),
        ],
        **ON_A_GPU,
    ),
    "gpu-chats": Work(
        "that model, 32 chats of uneven length a step",
        "chats",
        batch_size=32,
        lr=1e-5,
        entrants=[COMPILED, NOT_COMPILED, *gpu_peers()],
        **ON_A_GPU,
    ),
    "gpu-lora": Work(
        "the same with LoRA of rank 16",
        "chats",
        batch_size=32,
        lr=1e-5,
        lora_rank=16,
        entrants=[COMPILED, NOT_COMPILED, *gpu_peers(model_init_kwargs={"dtype": "bfloat16"})],
        **ON_A_GPU,
    ),
}
