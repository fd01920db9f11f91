import os
import tempfile

# Before anything imports torch or datasets. Subprocesses inherit all three.
CACHE = tempfile.TemporaryDirectory(prefix="llamatrain-tests-")
os.environ["HF_DATASETS_CACHE"] = CACHE.name
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
# Exact comparisons need a CPU. The GPU tests are chosen with LLAMATRAIN_GPU_TESTS=1.
if os.environ.get("LLAMATRAIN_GPU_TESTS") != "1":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest  # noqa: E402
from helpers import chat_records, write_jsonl  # noqa: E402
from hypothesis import settings  # noqa: E402

from model.kernels.four_bit import bitsandbytes  # noqa: E402

bitsandbytes()  # Before the references import it, which would ask the hub for kernels.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """45 conversations of uneven length."""
    return write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", chat_records(45))


@pytest.fixture(scope="session")
def smollm():
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the hub is unreachable: {error}")
    return name


@pytest.fixture(scope="session")
def sentencepiece_file(tmp_path_factory):
    """A small SentencePiece model with LLaMA-2's settings."""
    from pydoc_data.topics import topics

    import sentencepiece

    path = tmp_path_factory.mktemp("sentencepiece") / "tokenizer.model"
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter("\n".join(list(topics.values())[:20]).splitlines()),
            model_writer=file,
            vocab_size=800,
            model_type="bpe",
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            minloglevel=2,
        )
    return path
