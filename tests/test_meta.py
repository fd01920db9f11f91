"""Meta's format, against a forward pass written here from its conventions alone."""

import json
import math
import shutil

import pytest
import torch
from helpers import ok, refused
from models import LLAMA3, documents, reference_logits
from peft import PeftModel
from references import load, random_model
from torch.nn.functional import rms_norm, silu

PARAMS = {
    "dim": 64,
    "n_layers": 2,
    "n_heads": 8,
    "n_kv_heads": 2,
    "norm_eps": 1e-5,
    "vocab_size": -1,
}
SHAPES = {
    "attention.wq": (64, 64),
    "attention.wk": (16, 64),
    "attention.wv": (16, 64),
    "attention.wo": (64, 64),
    "feed_forward.w1": (96, 64),
    "feed_forward.w2": (64, 96),
    "feed_forward.w3": (96, 64),
    "attention_norm": (64,),
    "ffn_norm": (64,),
}
(IDS,) = documents(70)


def axis_of(name, embedding_axis):
    axes = {"wo": 1, "w2": 1, "tok_embeddings": embedding_axis}
    return None if "norm" in name else axes.get(name.split(".")[-2], 0)


def meta_logits(params, weights):
    """Rotary pairs are neighbours, turned as complex numbers."""
    width, heads = params["dim"] // params["n_heads"], params["n_heads"]
    rates = params.get("rope_theta", 10000.0) ** -(torch.arange(0, width, 2) / width)
    if params.get("use_scaled_rope"):
        smooth = ((8192 * rates / (2 * math.pi) - 1) / 3).clamp(0, 1)
        rates = rates * (smooth + (1 - smooth) / 8)
    turns = torch.exp(1j * torch.outer(torch.arange(len(IDS)), rates))[:, None]

    def normed(x, name):
        return rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], params["norm_eps"])

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def turned(x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(2, (-1, 2))) * turns).flatten(2)

    x = weights["tok_embeddings.weight"][IDS]
    for layer in (f"layers.{index}" for index in range(params["n_layers"])):
        h = normed(x, f"{layer}.attention_norm")
        q, k, v = (linear(h, f"{layer}.attention.w{n}").view(len(x), -1, width) for n in "qkv")
        k, v = (y.repeat_interleave(heads // y.shape[1], 1) for y in (turned(k), v))
        scores = torch.einsum("ihd,jhd->hij", turned(q), k) / width**0.5
        scores += torch.full_like(scores, -torch.inf).triu(1)
        x = x + linear(
            torch.einsum("hij,jhd->ihd", scores.softmax(2), v).flatten(1), f"{layer}.attention.wo"
        )
        h, mlp = normed(x, f"{layer}.ffn_norm"), f"{layer}.feed_forward"
        x = x + linear(silu(linear(h, f"{mlp}.w1")) * linear(h, f"{mlp}.w3"), f"{mlp}.w2")
    return linear(normed(x, "norm"), "output")


def write_shards(folder, params, shards=2, embedding_axis=1, tokens=258):
    torch.manual_seed(0)
    shapes = {"tok_embeddings": (tokens, 64), "output": (tokens, 64), "norm": (64,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(2) for name, shape in SHAPES.items()}
    weights = {f"{n}.weight": 0.15 * torch.randn(s) + (len(s) == 1) for n, s in shapes.items()}
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(params))
    for index in range(shards):
        state = {"rope.freqs": torch.ones(4)}
        for name, whole in weights.items():
            axis = axis_of(name, embedding_axis)
            state[name] = whole if axis is None else whole.chunk(shards, axis)[index].clone()
        torch.save(state, folder / f"consolidated.{index:02d}.pth")
    return weights


@pytest.mark.parametrize(
    "shards, axis, more",
    [(1, 1, {}), (2, 1, {}), (2, 0, {"rope_theta": 500000.0, "use_scaled_rope": True})],
)
def test_shards_are_read_as_meta_computes_them(tmp_path, shards, axis, more):
    weights = write_shards(tmp_path / "meta", PARAMS | more, shards, axis)
    ok("export --data.tokenizer bytes --model.source", tmp_path / "meta", "--to", tmp_path / "hf")
    found = reference_logits(load(tmp_path / "hf")[0], [IDS])
    torch.testing.assert_close(found, meta_logits(PARAMS | more, weights), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "shards, changes",
    [
        (1, {"tie_word_embeddings": True, "intermediate_size": 200}),
        (2, {}),
        (
            2,
            {"rope_parameters": LLAMA3 | {"factor": 8.0, "original_max_position_embeddings": 8192}},
        ),
    ],
)
def test_written_shards_compute_as_the_model_does(tmp_path, shards, changes):
    model = random_model(
        hidden_size=64, num_attention_heads=8, max_position_embeddings=9000, **changes
    )
    model.save_pretrained(tmp_path / "hf")
    flags = "--format meta --data.tokenizer bytes --shards", shards
    ok("export --model.source", tmp_path / "hf", *flags, "--to", tmp_path / "meta")
    params = json.loads((tmp_path / "meta/params.json").read_text())
    states = [torch.load(tmp_path / f"meta/consolidated.{i:02d}.pth") for i in range(shards)]
    weights = {
        name: first
        if axis_of(name, 0) is None
        else torch.cat([s[name] for s in states], axis_of(name, 0))
        for name, first in states[0].items()
    }
    torch.testing.assert_close(
        meta_logits(params, weights), reference_logits(model, [IDS]), rtol=0, atol=1e-4
    )
    hidden = int((params["ffn_dim_multiplier"] or 1) * int(2 * 4 * params["dim"] / 3))
    assert (
        math.ceil(hidden / params["multiple_of"]) * params["multiple_of"]
        == model.config.intermediate_size
    )


def test_lora_over_shards_finds_the_tokenizer_above_them_and_loads_in_peft(
    tmp_path, chats, sentencepiece_file
):
    write_shards(tmp_path / "meta", PARAMS, tokens=800)
    shutil.copy(sentencepiece_file, tmp_path)
    flags = (
        "--data.train",
        chats,
        "--lora.rank 2 --train.max_steps 2 --output_dir",
        tmp_path / "run",
    )
    ok("train --model.source", tmp_path / "meta", *flags)
    ok("export --model.source", tmp_path / "run", "--to", tmp_path / "merged")
    shutil.copytree(
        tmp_path / "run/best",
        tmp_path / "run/base",
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("adapter*"),
    )
    adapted = PeftModel.from_pretrained(load(tmp_path / "run/base")[0], tmp_path / "run/best")
    expected = reference_logits(load(tmp_path / "merged")[0], [IDS])
    torch.testing.assert_close(reference_logits(adapted, [IDS]), expected, rtol=0, atol=1e-4)


def test_what_cannot_be_read_for_sure_is_refused(tmp_path):
    folder = tmp_path / "meta"
    write_shards(folder, PARAMS)
    command = "generate --prompt a --data.tokenizer bytes --model.source", folder

    (folder / "params.json").write_text(json.dumps({"dim": 64, "n_layers": 2}))
    assert "no n_heads" in refused(*command)
    (folder / "params.json").write_text(json.dumps(PARAMS | {"n_kv_heads": 4}))
    assert "k_proj.weight is [16, 64], not [32, 64]" in refused(*command)
    (folder / "params.json").write_text(json.dumps(PARAMS))
    (folder / "consolidated.01.pth").unlink()
    assert "is a shard missing?" in refused(*command)
    state = torch.load(folder / "consolidated.00.pth")
    torch.save(state | {"layers.0.gate.weight": torch.ones(2, 2)}, folder / "consolidated.00.pth")
    assert "layers.0.gate.weight, for which no split axis is known" in refused(*command)
    (folder / "consolidated.00.pth").rename(folder / "consolidated.01.pth")
    assert "lacks consolidated.00.pth" in refused(*command)


@pytest.mark.parametrize(
    "kind, changes, flags, message",
    [
        ("llama", {}, "--shards 4", "Numbers that do: 1, 2"),
        ("qwen2", {}, "", "biases"),
        ("llama", {"rope_parameters": LLAMA3}, "", "rope scaling"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, kind, changes, flags, message):
    random_model(kind, **changes).save_pretrained(tmp_path / "hf")
    command = "export --format meta --data.tokenizer bytes --model.source", tmp_path / "hf"
    assert message in refused(*command, flags, "--to", tmp_path / "meta")
    assert [path.name for path in tmp_path.iterdir()] == ["hf"]
