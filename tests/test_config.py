import json
import subprocess
import sys

import pytest
from helpers import ROOT, call, refused

from config.arguments import RunArguments, options
from config.checks import check_training
from config.parsing import parse_arguments, parse_training, recipe_names
from config.verbs import GenerateArguments
from model.config import LlamaConfig
from model.weights import empty_model


def parse(*argv):
    return parse_arguments([str(word) for word in argv], "train", "")[0]


def test_flags_win_over_the_file_in_any_order(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text("seed: 3\noptim:\n  lr: 1e-3\n  weight_decay: 0\n")
    for argv in (["--optim.lr", "5e-5", "--config", file], ["--config", file, "--optim.lr=5e-5"]):
        args = parse(*argv)
        assert (args.optim.lr, args.seed, args.optim.weight_decay) == (5e-5, 3, 0)
    assert parse("--config", file).optim.lr == 1e-3


def test_an_epochs_flag_wins_over_the_files_max_steps():
    args = parse("--config", "quickstart", "--train.epochs", 2)
    assert (args.train.max_steps, args.train.epochs) == (None, 2)


@pytest.mark.parametrize("name", ["run.json", "RUN.JSON", "run.yaml"])
def test_a_config_file_may_have_a_byte_order_mark_and_windows_line_ends(tmp_path, name):
    indent = 2 if name.endswith("yaml") else "\t"
    text = json.dumps(
        {"optim": {"lr": 1e-5, "betas": [0.8, 0.9]}, "data.train": "a.txt"}, indent=indent
    )
    (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    args = parse("--config", tmp_path / name)
    assert (args.optim.lr, args.optim.betas, args.data.train) == (1e-5, (0.8, 0.9), ["a.txt"])


@pytest.mark.parametrize(
    "argv",
    [
        ["a.txt", "b c.txt"],
        ["[a.txt, b c.txt]"],
        ['["a.txt","b c.txt"]'],
        ["a.txt", "--data.train", "b c.txt"],
    ],
)
def test_several_sources_can_be_typed_in_any_usual_way(argv):
    assert parse("--data.train", *argv).data.train == ["a.txt", "b c.txt"]


def test_a_switch_needs_no_value():
    args = parse(
        "--deepspeed", "--model.tie_embeddings", "false", "--model.activation_checkpointing"
    )
    assert (args.deepspeed, args.model.tie_embeddings) == (True, False)
    assert args.model.activation_checkpointing is True


@pytest.mark.parametrize("text", ["a: b", "007", "null", "[1, 2]", "{x}", "", "- item", "true"])
def test_a_prompt_stays_as_typed(text):
    _, own = parse_arguments([f"--prompt={text}"], "generate", "", GenerateArguments)
    assert own.prompt == text


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--optim.lrr 1", "did you mean --optim.lr?"),
        ("--lr 1", "did you mean --optim.lr?"),
        ("--train.batch 4", "--train.batch is not an option"),
        ("--num_gpus 2", "plan takes --devices"),
        ("--train.batch_size 0", "--train.batch_size is 0, but must be at least 1"),
        ("--train.batch_size 2.5", "must be a whole number"),
        ("--train.batch_size null", "must be a whole number"),
        ("--optim.lr fast", "must be a number"),
        ("--optim.lr .nan", "--optim.lr"),
        ("--optim.schedule step", "noam,cosine"),
        ("--optim.betas [0.9,1.0]", "below 1"),
        ("--data.eval_fraction 1", "below 1"),
        ("--model.dim 30", "multiple of 8"),
        ("--model.n_kv_heads 3", "must divide --model.n_heads"),
        ("--optim.warmup_steps 0", "noam schedule needs 1 or more"),
        ("--train.save_dtype bf16", "--train.save model"),
        ("--config nothing", "quickstart"),
        ("--deepspeed_config zero9", "zero3_offload"),
    ],
)
def test_a_mistake_exits_2_and_names_the_option(flags, named):
    assert named in refused("train --data.train a.txt", flags)


@pytest.mark.parametrize(
    "text, named",
    [
        ("train:\n  steps: 3\n", "train.steps is not an option"),
        ("a: [", "cannot be read"),
        ("- 1", "must hold options"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, text, named):
    (tmp_path / "run.yaml").write_text(text)
    assert named in refused("train --config", tmp_path / "run.yaml")


def test_only_the_quick_start_may_leave_out_its_data():
    assert "--data.train is missing" in refused("train --train.max_steps 1")
    assert parse_training(["--local_rank=0"], "", "").data.train == ["python-reference"]


def test_help_explains_every_option_without_importing_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch" not in result.stderr
    for key, _, spec in options(RunArguments()):
        assert f"--{key}" in result.stdout
        assert "".join(spec.metadata["help"].split()) in "".join(result.stdout.split())


def test_a_verbs_help_lists_only_what_it_reads():
    text = call("generate --help").out
    assert "--temperature" in text and "--optim.lr" not in text
    assert "not a verb" in refused("fly")


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_parses(name):
    args = parse("--config", name)
    check_training(args)
    assert args.given


@pytest.mark.parametrize(
    "size, parameters", [("7b", 6_738_415_616), ("13b", 13_015_864_320), ("70b", 68_976_648_192)]
)
def test_llama2_recipes_have_the_published_parameter_counts(size, parameters):
    args = parse("--config", f"llama2-{size}")
    model = empty_model(LlamaConfig.from_arguments(args.model, 32000, 4096))
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.yaml", "optim:\n  lr: 1\nseed: 1\noptim:\n  eps: 1\n"),
        ("a.yaml", "optim:\n  lr: 1\n  lr: 2\n"),
        ("a.yaml", "optim.lr: 1\noptim:\n  lr: 2\n"),
        ("a.json", '{"seed": 1, "seed": 2}'),
    ],
)
def test_a_repeated_key_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert "is there twice" in refused("train --config", tmp_path / name)


def test_text_keeps_its_spelling_in_flags_and_files(tmp_path):
    assert parse("--data.add_tokens", "[PAD]").data.add_tokens == ["[PAD]"]
    assert parse("--data.add_tokens", '["<a>", "<b>"]').data.add_tokens == ["<a>", "<b>"]
    (tmp_path / "a.yaml").write_text(
        "output_dir: 007\ndata:\n  text_field: no\n  split: 1.50\n  add_tokens: '[PAD]'\n"
        '  ignore_fields: [on, 1e3]\ntrain:\n  sample_prompt: ["\\ud83e\\udd99"]\n'
    )
    args = parse("--config", tmp_path / "a.yaml")
    assert (args.output_dir, args.data.text_field, args.data.split) == ("007", "no", "1.50")
    assert (args.data.add_tokens, args.data.ignore_fields) == (["[PAD]"], ["on", "1e3"])
    assert args.train.sample_prompt == ["🦙"]
    (tmp_path / "a.yaml").write_text("data:\n  add_tokens: [[PAD]]\n")
    assert "in quotes" in refused("train --config", tmp_path / "a.yaml")


def test_a_choice_may_be_typed_in_capitals():
    args, _ = parse_arguments(["--optim.schedule", "WSD", "--task", "DPO"], "", "")
    assert (args.optim.schedule, args.task) == ("wsd", "dpo")
