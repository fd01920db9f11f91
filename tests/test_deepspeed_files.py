"""DeepSpeed files as people bring them."""

import json
from inspect import signature
from unittest.mock import patch

import pytest
import torch
from helpers import assert_same_curves, metrics, ok, on_ranks, refused, tiny_run, words
from references import stepped

from config.deepspeed_file import DeepSpeedFile
from config.defaults import default_rates
from config.errors import UserError
from config.parsing import parse_arguments
from optim.schedules import build_schedule

ALL_AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto"),
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ["total_num_steps", "warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto"
        ),
    },
    "zero_optimization": {
        "stage": 3,
        "_comment": "as transformers users write it",
        **dict.fromkeys(
            [
                "reduce_bucket_size",
                "stage3_prefetch_bucket_size",
                "stage3_param_persistence_threshold",
            ],
            "auto",
        ),
    },
}


def written(folder, config):
    path = folder / "ds.json"
    path.write_text(json.dumps(config), encoding="utf-8-sig")
    return path


def adopted(folder, config, flags="", ranks=2):
    file = DeepSpeedFile(str(written(folder, config)))
    return file.adopt_into(parse_arguments(words(flags), "", "")[0], ranks), file


def test_auto_values_are_filled_from_the_arguments(tmp_path):
    config = adopted(tmp_path, ALL_AUTO)[1].engine_config(("bf16", "fp32"), 2, 2, 0.3, 100, 7)
    assert "auto" not in json.dumps(config)
    assert (config["gradient_clipping"], config["bf16"]["enabled"]) == (0.3, True)
    assert list(config["zero_optimization"].values()) == [3, 10000, 9000, 1000, 7, 0]


def test_values_that_only_the_file_gives_are_adopted(tmp_path):
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 5,
        "gradient_clipping": 0,
        "bf16": {"enabled": True},
        "optimizer": {
            "type": "Adam",
            "params": {"lr": 0.01, "betas": [0.8, 0.9], "weight_decay": 0},
        },
    }
    args, _ = adopted(tmp_path, config, "--train.precision auto --optim.lr 0.01")
    assert (args.train.batch_size, args.train.micro_batch_size, args.train.precision) == (
        30,
        3,
        "bf16",
    )
    assert (args.optim.lr, args.optim.betas) == (0.01, (0.8, 0.9))
    assert (args.optim.weight_decay, args.optim.grad_clip) == (0, 0)


@pytest.mark.parametrize(
    "config, flags, named",
    [
        ({"train_batch_size": 4}, "--train.batch_size 8", "train_batch_size"),
        ({"gradient_accumulation_steps": 3}, "--train.batch_size 8", "gradient_accumulation_steps"),
        ({"gradient_clipping": 0.5}, "--optim.grad_clip 1", "gradient_clipping"),
        ({"gradient_clipping": -1}, "", "gradient_clipping"),
        ({"bf16": {"enabled": True}}, "--train.precision fp32", "bf16.enabled"),
        ({"bf16": {"enabled": False}}, "--train.precision bf16", "bf16.enabled"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "", "both true"),
        ({"scheduler": {"type": "WarmupLR"}}, "--optim.schedule cosine", "scheduler"),
        ({"scheduler": {"type": "OneCycle"}}, "", "scheduler.type"),
        (
            {"scheduler": {"type": "WarmupLR", "params": {"total_num_steps": 5}}},
            "",
            "total_num_steps",
        ),
        ({"optimizer": {"type": "Lamb"}}, "", "optimizer.type"),
        ({"sparse_attention": {"mode": "fixed"}}, "", "sparse_attention is not supported"),
        ({"zero_optimization": {"stage": "auto"}}, "", "zero_optimization.stage"),
        (
            {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}},
            "",
            "offload_param.device",
        ),
        (
            {"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}},
            "",
            "needs stage 3",
        ),
        ([], "", "JSON object"),
    ],
)
def test_a_conflict_or_what_cannot_work_is_refused_by_key(tmp_path, config, flags, named):
    with pytest.raises(UserError, match=named):
        adopted(tmp_path, config, flags)


@pytest.mark.parametrize(
    "kind, params",
    [
        ("WarmupLR", {"warmup_min_lr": 0.1, "warmup_max_lr": 1.0}),
        ("WarmupDecayLR", {"warmup_min_lr": 0, "warmup_max_lr": 1.0, "total_num_steps": 12}),
        ("WarmupCosineLR", {"total_num_steps": 12, "warmup_type": "linear"}),
    ],
)
def test_a_scheduler_block_keeps_deepspeeds_meaning(tmp_path, kind, params):
    from deepspeed.runtime import lr_schedules

    params = params | {"warmup_num_steps": 4}
    args, _ = adopted(tmp_path, {"scheduler": {"type": kind, "params": params}}, "--optim.lr 1")
    schedule = build_schedule(args.optim, default_rates(args, 12, 64))
    expected = stepped(lambda optimizer: getattr(lr_schedules, kind)(optimizer, **params), 12)
    assert [schedule(update) for update in range(1, 13)] == pytest.approx(expected)


def test_a_files_optimizer_and_scheduler_carry_over_to_the_plain_path(tmp_path, chats):
    def run(name, *flags):
        command = tiny_run(
            chats, tmp_path / name, "--deepspeed_config", written(tmp_path, ALL_AUTO), *flags
        )
        return [word for word in command if word not in ("--optim.schedule", "cosine")]

    results = on_ranks(
        2, tmp_path, {"whole": run("whole"), "half": run("half", "--train.stop_at_step 8")}
    )
    assert [rank.code for rank in results["whole"]] == [0, 0], results["whole"][0].err
    rates = [line["lr"] for line in metrics(tmp_path / "whole")[1:]]
    assert (rates[0], max(rates)) == (0, pytest.approx(3e-3))
    assert "--optim.schedule was deepspeed" in refused(tiny_run(chats, tmp_path / "half"))
    ok(
        "train --deepspeed_config null --train.stop_at_step null --config",
        tmp_path / "half/config.yaml",
    )
    assert_same_curves(tmp_path / "half", tmp_path / "whole", 1e-4)


def test_every_spelling_that_deepspeed_reads_is_read_alike(tmp_path):
    from deepspeed.runtime.zero.config import get_zero_config

    zero = {"stage": "3", "max_live_parameters": 1e6, "prefetch_bucket_size": "auto"}
    zero |= {"cpu_offload": True, "offload_param": None, "zero_quantized_weights": False}
    config = {"zero_optimization": zero | {"overlap_comm": "true"}, "bfloat16": {"enabled": True}}
    args, file = adopted(tmp_path, config, "--train.micro_batch_size 1")
    ours, theirs = (
        get_zero_config(file.engine_config(("bf16", "fp32"), 1, 1, 1, 100, 7)),
        get_zero_config(config),
    )
    for key in ("stage", "max_live_parameters", "offload_optimizer", "overlap_comm"):
        assert getattr(ours, key) == getattr(theirs, key)
    assert (args.train.precision, ours.prefetch_bucket_size) == ("bf16", 9000)
    assert adopted(tmp_path, {"zero_optimization": True})[1].stage == 1
    with pytest.raises(UserError, match="zero_quantized_weights is not supported"):
        adopted(tmp_path, {"zero_optimization": {"stage": 3, "zero_quantized_weights": True}})


def test_a_repeated_key_is_refused(tmp_path):
    (tmp_path / "ds.json").write_text('{"bf16": {"enabled": true}, "bf16": {}}')
    with pytest.raises(UserError, match="is there twice"):
        DeepSpeedFile(str(tmp_path / "ds.json"))


def test_what_an_optimizer_block_omits_has_deepspeeds_default(tmp_path):
    from deepspeed.ops.adam import FusedAdam

    theirs = {name: p.default for name, p in signature(FusedAdam).parameters.items()}
    config = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}
    optim = adopted(tmp_path, config)[0].optim
    assert (optim.betas, optim.weight_decay) == (theirs["betas"], theirs["weight_decay"])
    assert adopted(tmp_path, config, "--optim.weight_decay 0.3")[0].optim.weight_decay == 0.3
    assert adopted(tmp_path, ALL_AUTO)[0].optim.betas == (0.9, 0.95)


def test_an_fp16_block_scales_the_loss_as_deepspeed_does(tmp_path, chats):
    from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler
    from deepspeed.runtime.precision_config import get_float16_config

    config, overflows = {"fp16": {"enabled": True, "initial_scale_power": 8}}, [2, 4, 5]
    flags = "--train.precision auto --train.max_steps 7 --deepspeed_config"
    job = tiny_run(chats, tmp_path / "run", flags, written(tmp_path, config))
    on_ranks(1, tmp_path, {"job": (job, ["infinite_gradient", 0, overflows])})
    rules = get_float16_config(config).dynamic_loss_scale_args()
    scaler = CreateLossScaler(torch.half, 0, True, rules)
    for line in metrics(tmp_path / "run")[1:]:
        assert line["loss_scale"] == scaler.cur_scale
        with patch("deepspeed.comm.get_rank"):
            scaler.update_scale(line["step"] in overflows)
    assert scaler.cur_scale == 64


def test_a_stage_that_is_written_with_a_point_is_that_stage(tmp_path):
    (tmp_path / "file.json").write_text('{"zero_optimization": {"stage": 2.0}}')
    assert (
        "ZeRO-2 on" in ok("plan --config quickstart --deepspeed_config", tmp_path / "file.json").out
    )
