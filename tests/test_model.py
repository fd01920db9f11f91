"""The network against transformers' LLaMA."""

import json
import math

import pytest
import torch
from helpers import ok, refused, tiny_run
from models import CPU, LLAMA3, ROPES, batch_of, documents, logits, ours, reference_logits
from references import random_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from config.arguments import ModelArguments
from data.batch import collate
from data.checksums import OutputFolder
from model import head
from model.config import LlamaConfig
from model.formats import tensors
from model.formats.config_json import write_config
from model.kernels import products
from model.rotary import frequencies
from model.weights import empty_model, fill, random_weights


def edit_config(folder, **changes):
    raw = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in raw.items() if v != "drop"}))


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_logits_match_transformers(tmp_path, kv_heads, tied, rope):
    reference = random_model(
        num_key_value_heads=kv_heads, tie_word_embeddings=tied, rope_parameters=dict(ROPES[rope])
    )
    reference.save_pretrained(tmp_path)
    for docs in (documents(300, 7, 1, 40), documents(9, 9, 9)):
        expected = reference_logits(reference, docs)
        torch.testing.assert_close(logits(ours(tmp_path), docs), expected, rtol=0, atol=1e-4)


def test_biases_and_an_own_head_width_match_transformers(tmp_path):
    reference = random_model(attention_bias=True, mlp_bias=True, head_dim=16)
    reference.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    docs = documents(20, 5)
    expected = reference_logits(reference, docs)
    torch.testing.assert_close(logits(ours(tmp_path), docs), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_a_relative_matches_transformers_before_and_after_a_save(tmp_path, family):
    reference = random_model(family, head_dim=8 if family == "qwen2" else 16)
    reference.save_pretrained(tmp_path / "in")
    docs = documents(40, 5)
    expected = reference_logits(reference, docs)
    torch.testing.assert_close(logits(ours(tmp_path / "in"), docs), expected, rtol=0, atol=1e-4)
    ok("export --data.tokenizer bytes --model.source", tmp_path / "in", "--to", tmp_path / "out")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(reloaded) is type(reference)
    torch.testing.assert_close(reference_logits(reloaded, docs), expected)


def test_nothing_runs_past_a_sliding_window(tmp_path, chats):
    random_model("mistral", sliding_window=64, intermediate_size=50).save_pretrained(
        tmp_path / "in"
    )
    source = ["--data.tokenizer", "bytes", "--model.source", tmp_path / "in"]
    assert "sliding window" in refused(
        tiny_run(chats, tmp_path / "run", source, "--data.seq_len 65")
    )
    assert "sliding window" in refused("generate --prompt a --max_new_tokens 256", source)
    assert "seq_len 64" in ok(tiny_run(chats, tmp_path / "run", source, "--train.max_steps 1")).err
    assert json.loads((tmp_path / "run/best/config.json").read_text())["sliding_window"] == 64


def test_each_documents_log_probability_and_its_gradient_match_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 258 * 7)
    reference = random_model()
    reference.save_pretrained(tmp_path)
    model, docs, factors = ours(tmp_path), documents(30, 11), torch.tensor([0.3, -2.0])
    found = model(batch_of(docs), "log_probabilities").float()
    rows = [torch.tensor([ids]) for ids in docs]
    expected = torch.stack([-reference(row, labels=row).loss * (row.shape[1] - 1) for row in rows])
    (found @ factors).backward()
    (expected @ factors).backward()
    torch.testing.assert_close(found, expected)
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(
            model.get_parameter(name).grad, parameter.grad, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("old_spelling", [False, True])
def test_rope_settings_survive_loading_and_saving(tmp_path, old_spelling):
    reference = random_model(head_dim=64, rope_parameters=dict(LLAMA3))
    reference.save_pretrained(tmp_path)
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    if old_spelling:
        edit_config(tmp_path, rope_parameters="drop", rope_theta=500000.0, rope_scaling=scaling)
    config, expected = ours(tmp_path).config, reference.model.rotary_emb.inv_freq
    torch.testing.assert_close(frequencies(config), expected, rtol=1e-6, atol=0)

    write_config(tmp_path, config, torch.float32, {})
    raw = json.loads((tmp_path / "config.json").read_text())
    assert (raw["rope_parameters"], raw["rope_scaling"], raw["rope_theta"]) == (
        LLAMA3,
        scaling,
        5e5,
    )
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(reloaded.model.rotary_emb.inv_freq, expected)


def test_rotary_angles_stay_fp32_in_a_bf16_model(tmp_path):
    random_model().save_pretrained(tmp_path)
    cos, _ = ours(tmp_path).to(torch.bfloat16).model.rotary(torch.tensor([256, 257, 4095]))
    expected = [math.cos(p * 10000**-0.25) for p in (256, 257, 4095)]
    assert cos[:, 0, 1].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("lengths", [(12, 20), (12, 12)])
def test_a_document_is_blind_to_the_one_before(tmp_path, lengths):
    random_model().save_pretrained(tmp_path)
    model, (first, second) = ours(tmp_path), documents(*lengths)
    packed = logits(model, [first, second])[len(first) :]
    torch.testing.assert_close(packed, logits(model, [second]), rtol=0, atol=1e-5)
    assert batch_of([first, second]).targets.tolist() == first[1:] + second[1:]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_chunked_loss_and_gradients_match_transformers(tmp_path, monkeypatch, tied, recompute):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 258 * 7)
    reference = random_model(tie_word_embeddings=tied)
    reference.save_pretrained(tmp_path)
    model, docs = ours(tmp_path, recompute=recompute), documents(30, 11)
    loss = model(batch_of(docs, start=5), "loss")
    expected = sum(
        torch.nn.functional.cross_entropy(
            reference(torch.tensor([ids])).logits[0, 4:-1], torch.tensor(ids[5:]), reduction="sum"
        )
        for ids in docs
    )
    (0.3 * loss).backward()
    (0.3 * expected).backward()
    torch.testing.assert_close(loss, expected)
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(
            model.get_parameter(name).grad, parameter.grad, atol=1e-4, rtol=0
        )


def test_a_batch_with_no_target_has_zero_loss_and_zero_gradients(tmp_path):
    random_model().save_pretrained(tmp_path)
    model = ours(tmp_path)
    loss = model(collate([]), "loss")
    loss.backward()
    assert loss == 0
    assert all(not parameter.grad.any() for parameter in model.parameters())


def test_new_weights_have_the_usual_scale():
    config = LlamaConfig.from_arguments(ModelArguments(dim=64), vocab_size=258, context=64)
    model = fill(empty_model(config), random_weights(0), CPU, torch.float32)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            assert (parameter == 1).all()
        else:
            assert parameter.std().item() == pytest.approx(0.02, rel=0.1)
    assert model(batch_of(documents(50)), "loss").item() / 49 == pytest.approx(
        math.log(258), abs=0.1
    )


def test_a_large_model_is_saved_in_shards_that_transformers_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "SHARD_BYTES", 40_000)
    reference = random_model()
    reference.config.save_pretrained(tmp_path)
    shapes = {name: p.shape for name, p in reference.named_parameters()}
    tensors.write_tensors(
        OutputFolder(tmp_path), shapes, reference.named_parameters(), torch.float32
    )
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "changes, named",
    [
        ({"model_type": "mixtral"}, "mixtral"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized with gptq"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "is unexpected"),
        ({"intermediate_size": 50}, "is [48, 32], not [50, 32]"),
        ({"tie_word_embeddings": True}, "lm_head.weight of its own"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_by_name(tmp_path, changes, named):
    random_model().save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    assert named in refused("generate --prompt a --data.tokenizer bytes --model.source", tmp_path)


def test_integer_weights_are_refused(tmp_path):
    random_model().save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    stored["lm_head.weight"] = stored["lm_head.weight"].to(torch.int8)
    save_file(stored, tmp_path / "model.safetensors")
    assert "quantized" in refused(
        "generate --prompt a --data.tokenizer bytes --model.source", tmp_path
    )


def test_a_source_with_no_tokenizer_is_refused(tmp_path):
    random_model().save_pretrained(tmp_path)
    assert "--data.tokenizer" in refused("generate --prompt a --model.source", tmp_path)


def test_a_run_starts_from_a_wrapped_state_dict(tmp_path, chats):
    reference = random_model(intermediate_size=50)
    wrapped = {f"module._orig_mod.{name}": value for name, value in reference.state_dict().items()}
    torch.save(wrapped, tmp_path / "weights.pt")
    source = ["--data.tokenizer", "bytes", "--model.source", tmp_path / "weights.pt"]
    ok(tiny_run(chats, tmp_path / "run", source, "--optim.lr 0 --train.max_steps 1"))
    saved = load_file(tmp_path / "run/latest/model.safetensors")
    torch.testing.assert_close(saved, dict(reference.state_dict()), rtol=0, atol=0)
    assert "--model.n_heads" in refused("generate --prompt a", source)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_that_would_run_code_is_not_opened(tmp_path):
    random_model().config.save_pretrained(tmp_path)
    torch.save({"weight": Trap(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    for source in (tmp_path, tmp_path / "pytorch_model.bin"):
        message = refused("generate --prompt a --data.tokenizer bytes --model.source", source)
        assert "could run code" in message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("output", ["loss", "log_probabilities"])
def test_a_vocabulary_that_is_padded_for_a_gpu_changes_nothing(tmp_path, monkeypatch, output):
    monkeypatch.setitem(head.ALIGNMENT, "cpu", 64)
    reference, (ids,) = random_model(), documents(30)
    reference.save_pretrained(tmp_path)
    assert reference.config.vocab_size % 64
    model, tokens = ours(tmp_path), torch.tensor([ids])
    loss, expected = (
        model(batch_of([ids]), output).abs().sum(),
        29 * reference(tokens, labels=tokens).loss,
    )
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    (loss + expected).backward()
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(
            model.get_parameter(name).grad, parameter.grad, rtol=1e-3, atol=1e-4
        )


@pytest.mark.parametrize("convolves", [True, False])
@pytest.mark.parametrize("rows", [1, 5, 700])
def test_each_form_of_a_linear_layer_is_torchs(monkeypatch, convolves, rows):
    monkeypatch.setattr(products, "CONVOLVES", convolves)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((rows, 130), (150, 130), (150,))]
    ours, theirs = products.linear(*inputs), torch.nn.functional.linear(*inputs)
    gradients = (torch.autograd.grad(out, inputs, theirs.detach() / 10) for out in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)
    with torch.no_grad():
        torch.testing.assert_close(
            [ours, products.linear(*inputs)], [theirs] * 2, rtol=1e-4, atol=1e-4
        )
