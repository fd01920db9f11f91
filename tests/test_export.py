"""export. With llama-server on the PATH, llama.cpp itself runs the GGUF files."""

import json
import os
import re
import shutil

import gguf
import pytest
import torch
from helpers import WORDS, call, ok, refused, template, tiny_run
from models import ROPES, documents, reference_logits
from references import load, random_model
from tokenizers import normalizers
from transformers import AutoModelForCausalLM, Qwen2Tokenizer

from benchmarks.llama_cpp import compare, llama_server
from data.records.prompts import Prompt
from data.tokens.tokenizer import load_tokenizer

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server") and not os.environ.get("CI"), reason="no llama.cpp"
)
TEXTS = ["red cat", "It's 12,345 o'clock:\n\tnaïve  café   7", "東京 🦙 over\n\nthe hill"]
PROMPTS = [Prompt.of("a prompt", text) for text in TEXTS]


@pytest.fixture(scope="module", params=["bytes", "bpe:300", "sentencepiece"])
def run(request, tmp_path_factory, chats, sentencepiece_file):
    folder = tmp_path_factory.mktemp("export") / "run"
    tokenizer = sentencepiece_file if request.param == "sentencepiece" else request.param
    flags = "--train.max_steps 60 --train.eval_every 0 --optim.lr 1e-2 --data.add_tokens owl"
    ok(tiny_run(chats, folder, flags, "--data.seq_len 256 --data.tokenizer", tokenizer))
    return folder


@needs_llama_cpp
def test_llama_cpp_reads_and_answers_as_we_do(run, tmp_path):
    ok("export --format gguf --model.source", run, "--to", tmp_path / "model.gguf")
    with llama_server(tmp_path / "model.gguf") as post:
        found = list(compare(post, str(run), PROMPTS, 12))
    assert all(each["same ids"] and each["same reply"] for each in found)


@needs_llama_cpp
@pytest.mark.parametrize(
    "family, rope", [*(("llama", rope) for rope in ROPES), ("qwen2", "plain"), ("qwen3", "linear")]
)
def test_llama_cpp_turns_positions_as_we_do(tmp_path, family, rope):
    shape = {"hidden_size": 64, "head_dim": 16, "vocab_size": 260}
    random_model(family, rope_parameters=ROPES[rope], **shape).save_pretrained(tmp_path / "hf")
    load_tokenizer("bytes").save_pretrained(tmp_path / "hf")
    ok(
        "export --format gguf --dtype fp32 --model.source",
        tmp_path / "hf",
        "--to",
        tmp_path / "m.gguf",
    )
    (ids,), model = documents(300), load(tmp_path / "hf")[0]
    with llama_server(tmp_path / "m.gguf") as post:
        # The server fails on a reply that is no UTF-8. The probabilities are those before the bias.
        reply = post("completion", prompt=ids, n_predict=1, n_probs=5, logit_bias=[[97, 99]])
    found = [top["logprob"] for top in reply["completion_probabilities"][0]["top_logprobs"]]
    expected = reference_logits(model, [ids])[-1].log_softmax(0).topk(5).values
    assert found == pytest.approx(expected.tolist(), abs=0.02)


@needs_llama_cpp
def test_llama_cpp_serves_a_qwen_with_its_tokenizer_and_trained_system_prompt(tmp_path, chats):
    tokenizer = Qwen2Tokenizer().train_new_from_iterator([*TEXTS, *WORDS] * 3, 400)
    model = random_model("qwen2", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "hf")
    system = 'Be "brief" \\ {{ x }}\n\té'
    flags = "--train.max_steps 40 --optim.lr 1e-2 --data.train", chats, "--data.system", [system]
    ok(
        "train --model.source",
        tmp_path / "hf",
        *flags,
        template("qwen2_5"),
        "--output_dir",
        tmp_path / "r",
    )
    said = ok(
        "export --format gguf --model.source", tmp_path / "r", "--to", tmp_path / "m.gguf"
    ).err
    assert f"hf upload --private m {tmp_path}/m.gguf" in said
    with llama_server(tmp_path / "m.gguf") as post:
        assert system in post("apply-template", messages=PROMPTS[0].messages)["prompt"]
        found = list(compare(post, str(tmp_path / "r"), PROMPTS, 12))
    assert all(each["same ids"] and each["same reply"] for each in found)
    pieces = re.findall(r'{{ (".*?") }}', (tmp_path / "m.gguf.Modelfile").read_text())
    assert system in json.loads(pieces[2].replace("\\x22", '\\"'))


def test_a_gguf_file_holds_the_template_the_stop_token_and_the_vocabulary(run, tmp_path):
    ok("export --format gguf --model.source", run, "--to", tmp_path / "model.gguf")
    fields, tokenizer = gguf.GGUFReader(tmp_path / "model.gguf").fields, load(run / "best")[1]
    assert fields["tokenizer.chat_template"].contents() == tokenizer.chat_template
    pieces = re.findall(r'{{ (".*?") }}', (tmp_path / "model.gguf.Modelfile").read_text())
    _, _, opening, ask, between = map(json.loads, pieces)
    turns = [{"role": ("user", "assistant")[n % 2], "content": str(n)} for n in range(3)]
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert f"<s>{opening}0{ask}1{between}2{ask}" == expected
    assert fields["tokenizer.ggml.eos_token_id"].contents() == tokenizer.eos_token_id
    assert fields["tokenizer.ggml.tokens"].contents() == tokenizer.convert_ids_to_tokens(
        range(len(tokenizer))
    )


@pytest.mark.parametrize("dtype, tolerance", [("fp32", 1e-5), ("f16", 2e-2), ("q8_0", 0.5)])
def test_transformers_reads_the_same_model_from_a_gguf_file(tmp_path, dtype, tolerance):
    model, docs = random_model(hidden_size=64, rope_parameters=ROPES["plain"]), documents(40)
    model.save_pretrained(tmp_path / "hf")
    flags = "--format gguf --data.tokenizer bytes --dtype", dtype
    ok("export --model.source", tmp_path / "hf", *flags, "--to", tmp_path / "model.gguf")
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert types["blk.0.attn_q.weight"] == dtype.upper().replace("FP", "F")
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="model.gguf", dtype=torch.float32
    )
    torch.testing.assert_close(
        reference_logits(loaded, docs), reference_logits(model, docs), rtol=0, atol=tolerance
    )


def test_an_hf_export_has_a_card_and_no_path_of_this_machine(run, tmp_path):
    result = ok("export --dtype bf16 --model.source", run, "--to", tmp_path / "out")
    assert "Reloaded" in result.err
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    assert "60 steps of 6 examples" in (tmp_path / "out/README.md").read_text()
    for file in (tmp_path / "out").iterdir():
        assert file.name not in ("checkpoint.pt", "state.json")
        assert str(tmp_path.parent).encode() not in file.read_bytes()


def test_an_export_that_reloads_as_another_model_is_not_kept(tmp_path, monkeypatch):
    from model.formats import config_json

    random_model().save_pretrained(tmp_path / "hf")
    original = config_json.config_as_json
    wrong = {"rope_parameters": ROPES["plain"]}
    monkeypatch.setattr(config_json, "config_as_json", lambda *given: original(*given) | wrong)
    result = call(
        "export --data.tokenizer bytes --model.source", tmp_path / "hf", "--to", tmp_path / "out"
    )
    assert (result.code, result.out) == (1, "")
    assert [path.name for path in tmp_path.iterdir()] == ["hf"]


@pytest.mark.parametrize("form", ["hf", "gguf"])
def test_weights_beyond_fp16_are_refused(tmp_path, form):
    model = random_model()
    model.lm_head.weight.data[0, 0] = 1e5
    model.save_pretrained(tmp_path / "hf")
    flags = "--data.tokenizer bytes --dtype fp16 --format", form, "--to", tmp_path / "out"
    assert "--dtype bf16" in refused("export --model.source", tmp_path / "hf", *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["hf"]


def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path):
    command = "export --format gguf --model.source", tmp_path / "hf", "--to", tmp_path / "m.gguf"
    random_model("qwen3", attention_bias=True).save_pretrained(tmp_path / "hf")
    assert "biases" in refused(*command, "--data.tokenizer bytes")
    random_model().save_pretrained(tmp_path / "hf")
    tokenizer = load_tokenizer("bytes")
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(tmp_path / "hf")
    assert "cannot hold this tokenizer" in refused(*command)
