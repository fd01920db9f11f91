"""Each method against an independent reference, on the plain path."""

import json
import shutil
import signal

import pytest
import torch
from datasets import Dataset
from helpers import (
    A,
    Q,
    assert_same_curves,
    assert_same_weights,
    call,
    chat_records,
    evaluate,
    inspect,
    metrics,
    ok,
    pair_records,
    refused,
    tiny_run,
    turn,
    weights,
    write_jsonl,
    write_table,
)
from peft import LoraConfig, PeftModel, get_peft_model
from references import labelled, load, summed_loss
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

from trainer.sft import SFTrainer

LORA = "--lora.rank 4 --lora.alpha 8"


@pytest.fixture(scope="module")
def base(tmp_path_factory, chats):
    folder = tmp_path_factory.mktemp("base")
    ok(tiny_run(chats, folder, "--model.tie_embeddings --optim.lr 1e-2"))
    return folder


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", pair_records(120))


def test_muon_matches_torchs_muon_beside_adamw(tmp_path, base, monkeypatch):
    records = chat_records(6, seed=2)
    flags = "--train.max_steps 5 --data.eval_fraction 0 --optim.grad_clip 0.5 --optim.name muon"
    muon = "--optim.muon_lr 5e-3 --optim.muon_momentum 0.8 --optim.muon_weight_decay 0.4"
    rest = "--optim.muon_steps 4 --optim.schedule constant --optim.warmup_steps 0 --model.source"
    ok(
        tiny_run(
            write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "run", flags, muon, rest, base
        )
    )

    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # torch iterates in bf16.
    model, tokenizer = load(base / "best")
    named = dict(model.named_parameters())
    matrices, others = (
        [p for n, p in named.items() if ("proj" in n) == want] for want in (True, False)
    )
    optimizers = [
        torch.optim.Muon(matrices, 5e-3, 0.4, 0.8, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 3e-3, (0.9, 0.95), weight_decay=0),
    ]
    for line in metrics(tmp_path / "run")[1:]:
        total, count = summed_loss(model, tokenizer, records)
        (total / count).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        expected = total.item() / count, norm.item()
        assert (line["train_loss"], line["grad_norm"]) == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(weights(tmp_path / "run/latest"), named, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "flags, is_trained",
    [
        ("--freeze.layers [0]", lambda name: ".layers.0." not in name),
        (
            "--freeze.all_but_last 1",
            lambda name: ".layers.1." in name or name == "model.norm.weight",
        ),
        ("--freeze.head --freeze.norms", lambda name: "proj" in name),
        ("--freeze.layers 0 1 --freeze.embeddings", lambda name: name == "model.norm.weight"),
    ],
)
def test_frozen_weights_stay_identical_and_have_no_state(tmp_path, chats, base, flags, is_trained):
    command = tiny_run(chats, tmp_path / "run", flags, "--train.max_steps 4 --model.source", base)
    ok(command, "--train.stop_at_step 2")
    ok(command)
    ok("export --model.source", tmp_path / "run", "--to", tmp_path / "out")
    before, after = weights(base / "best"), weights(tmp_path / "out")
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == set(filter(is_trained, before))
    saved = torch.load(tmp_path / "run/latest/checkpoint.pt", weights_only=True)
    assert saved["model_state_dict"].keys() == moved
    assert len(saved["optimizer_state_dict"]["state"]) == len(moved)


def test_no_backward_pass_runs_below_the_lowest_trained_layer(tmp_path, chats, monkeypatch):
    original, tracked = SFTrainer.set_up, set()

    def set_up(trainer, weights):
        for index, block in enumerate(trainer.model.model.layers):
            block.register_forward_hook(
                lambda m, i, out, n=index: tracked.update([n] * out.requires_grad)
            )
        return original(trainer, weights)

    monkeypatch.setattr(SFTrainer, "set_up", set_up)
    ok(tiny_run(chats, tmp_path, "--freeze.all_but_last 1 --train.max_steps 1"))
    assert tracked == {1}


def test_released_weights_train_from_their_step_on(tmp_path, chats):
    flags = "--freeze.layers [0] --freeze.until_step 7 --train.keep_last 9"
    assert "are released" in ok(tiny_run(chats, tmp_path / "a", flags)).err
    name = "model.layers.0.mlp.up_proj.weight"
    early, at_release, late = (
        weights(path)[name] for path in sorted((tmp_path / "a").glob("step-*"))[:3]
    )
    assert torch.equal(early, at_release) and not torch.equal(at_release, late)
    saved = torch.load(tmp_path / "a/latest/checkpoint.pt", weights_only=True)
    assert {int(s["step"]) for s in saved["optimizer_state_dict"]["state"].values()} == {13, 20}

    for stop in (7, 9, 20):
        ok(tiny_run(chats, tmp_path / "b", flags, "--train.stop_at_step", stop))
    assert_same_curves(tmp_path / "b", tmp_path / "a")
    assert_same_weights(tmp_path / "b", tmp_path / "a")


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--freeze.layers [2]", "has 2, but the model has layers 0 to 1"),
        ("--freeze.layers [1,1]", "has 1 twice"),
        ("--freeze.layers [a]", "whole numbers"),
        ("--freeze.all_but_last 3", "has 2 layers"),
        ("--freeze.all_but_last 0 --freeze.norms", "nothing to train"),
        ("--freeze.until_step 3", "freezes anything"),
        ("--freeze.norms --freeze.until_step 20", "ends at step 20"),
        ("--freeze.embeddings --data.add_tokens <X>", "tokens are added"),
        ("--lora.alpha 8", "without --lora.rank"),
        ("--lora.rank 2 --lora.targets lm_head", "--lora.train_embeddings"),
        ("--optim.muon_lr 1", "without --optim.name muon"),
        ("--task dpo", "needs chosen and rejected"),
    ],
)
def test_a_method_that_cannot_work_is_refused(tmp_path, chats, base, flags, named):
    assert named in refused(tiny_run(chats, tmp_path, flags, "--model.source", base))


@pytest.mark.parametrize("flags", ["", "--lora.targets q_proj v_proj --data.add_tokens cat"])
def test_adapter_merged_export_and_live_model_agree(tmp_path, chats, base, flags):
    records = chat_records(5, seed=4)
    held_out = write_jsonl(tmp_path / "eval.jsonl", records)
    source = shutil.copytree(base, tmp_path / "source", symlinks=True)
    command = tiny_run(
        chats, tmp_path / "run", LORA, flags, "--data.eval", held_out, "--model.source", source
    )
    ok(command, "--train.stop_at_step 3")
    shutil.rmtree(source)
    ok(command)
    run = (tmp_path / "run").rename(tmp_path / "moved")
    live = metrics(run)[-1]["eval_loss"]
    assert flags or metrics(run)[0]["eval_loss"] == pytest.approx(
        evaluate(base, "--data.eval", held_out)["loss"]
    )

    saved = load_file(run / "latest/adapter_model.safetensors")
    assert len(saved) == (2 * 2 * 2 + 1 if flags else 2 * 7 * 2)
    assert not (run / "latest/model.safetensors").exists()
    ok("export --format hf --model.source", run / "latest", "--to", tmp_path / "merged")
    merged, tokenizer = load(tmp_path / "merged")
    plain, _ = load(base / "best")
    plain.resize_token_embeddings(len(tokenizer))
    adapted = PeftModel.from_pretrained(plain, run / "latest")
    with torch.no_grad():
        ids, _ = labelled(tokenizer, records[0]["messages"])
        torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, rtol=0, atol=1e-4)
        with adapted.disable_adapter():
            assert (adapted(ids).logits - merged(ids).logits).abs().max() > 0.05
        total, count = summed_loss(adapted, tokenizer, records)
    assert total.item() / count == pytest.approx(live, abs=1e-4)
    assert evaluate(run / "latest", "--data.eval", held_out)["loss"] == pytest.approx(
        live, abs=1e-4
    )


def test_an_adapter_is_a_source_on_its_own_base_only(tmp_path, chats, base):
    ok(tiny_run(chats, tmp_path / "a", LORA, "--model.source", base))
    reached = metrics(tmp_path / "a")[-1]["eval_loss"]
    source = ["--model.source", tmp_path / "a/latest"]
    for name, flags in {"further": LORA, "whole": ""}.items():
        ok(tiny_run(chats, tmp_path / name, flags, source, "--train.max_steps 1"))
        assert metrics(tmp_path / name)[0]["eval_loss"] == pytest.approx(reached, abs=1e-5)
    assert "--lora.rank 4" in refused(tiny_run(chats, tmp_path / "b", "--lora.rank 2", source))
    assert "another base" in refused(
        "generate --prompt a", source, "--model.base", tmp_path / "whole"
    )
    assert "exists" in refused("export", source, "--to", tmp_path)


def test_an_adapter_that_peft_trained_is_read(tmp_path, base):
    model, tokenizer = load(base / "best")
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "adapter")
    ok("export --model.source", tmp_path / "adapter", "--to", tmp_path / "merged")
    expected = dict(adapted.merge_and_unload().named_parameters())
    torch.testing.assert_close(weights(tmp_path / "merged"), expected)


def trl_loss(trainer_class, config_class, folder, records, **models):
    config = config_class(
        folder / "trl",
        use_cpu=True,
        bf16=False,
        report_to="none",
        per_device_eval_batch_size=len(records),
    )
    data = Dataset.from_list(records)
    trainer = trainer_class(args=config, train_dataset=data, eval_dataset=data, **models)
    return trainer.evaluate()


@pytest.mark.parametrize("flags", ["", LORA])
def test_a_reward_model_learns_and_matches_trl(tmp_path, base, pairs, flags):
    records = pair_records(30, seed=1)
    held_out = write_jsonl(tmp_path / "eval.jsonl", records)
    flags = ["--task reward --train.max_steps 80 --train.eval_every 0 --optim.lr 5e-3", flags]
    ok(tiny_run(pairs, tmp_path / "run", *flags, "--model.source", base, "--data.eval", held_out))
    first, *_, last = metrics(tmp_path / "run")
    assert (first["eval_loss"], first["eval_margin"]) == (pytest.approx(0.693147), 0)
    assert last["eval_accuracy"] >= 0.9 and {"accuracy", "margin"} <= last.keys()

    ok("export --model.source", tmp_path / "run", "--to", tmp_path / "out")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    theirs = trl_loss(
        RewardTrainer, RewardConfig, tmp_path, records, model=model, processing_class=tokenizer
    )
    for key in ("eval_loss", "eval_accuracy", "eval_margin"):
        assert last[key] == pytest.approx(theirs[key], abs=1e-4)
    assert evaluate(tmp_path / "run", "--data.eval", held_out)["loss"] == pytest.approx(
        last["eval_loss"], abs=1e-4
    )

    chat = records[0]["prompt"] + records[0]["chosen"]
    expected = model(labelled(tokenizer, chat)[0]).logits.item()
    for data, key in (
        (held_out, "chosen"),
        (write_jsonl(tmp_path / "one.jsonl", [{"messages": chat}]), "reward"),
    ):
        lines = ok("score --model.source", tmp_path / "run", "--data.eval", data).out.splitlines()
        assert json.loads(lines[0])[key] == pytest.approx(expected, abs=1e-4)

    ok(
        tiny_run(
            pairs,
            tmp_path / "more",
            "--task reward --train.max_steps 1 --data.eval",
            held_out,
            "--model.source",
            tmp_path / "run",
        )
    )
    assert metrics(tmp_path / "more")[0]["eval_loss"] == pytest.approx(last["eval_loss"], abs=1e-4)
    assert "is a reward model" in refused("generate --prompt a --model.source", tmp_path / "run")


def test_dpo_learns_and_matches_trl_across_a_resume(tmp_path, base, pairs):
    records = pair_records(30, seed=1)
    held_out = write_jsonl(tmp_path / "eval.jsonl", records)
    flags = "--task dpo --train.max_steps 30 --train.eval_every 0 --model.source"
    command = tiny_run(pairs, tmp_path / "run", flags, base, "--data.eval", held_out)
    assert "Measuring" in ok(command, "--train.stop_at_step 9").err
    assert "Measuring" not in ok(command).err
    first, *_, last = metrics(tmp_path / "run")
    assert first["eval_loss"] == pytest.approx(0.693147, abs=1e-5)
    assert last["eval_accuracy"] >= 0.9

    (model, tokenizer), (reference, _) = load(tmp_path / "run/latest"), load(base / "best")
    theirs = trl_loss(
        DPOTrainer,
        DPOConfig,
        tmp_path,
        records,
        model=model,
        ref_model=reference,
        processing_class=tokenizer,
    )
    expected = [
        theirs[key] for key in ("eval_loss", "eval_rewards/accuracies", "eval_rewards/margins")
    ]
    assert [last["eval_loss"], last["eval_accuracy"], last["eval_margin"]] == pytest.approx(
        expected, abs=1e-4
    )


B = turn("assistant", "B.")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q?", "chosen": "A.", "rejected": "B."},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": "Q?", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {
            "conversations": [{"from": "human", "value": "Q?"}],
            "chosen": {"from": "gpt", "value": "A."},
            "rejected": {"from": "gpt", "value": "B."},
        },
        {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
    ],
)
def test_every_form_of_a_pair_gives_the_same_example(tmp_path, record):
    data = write_jsonl(tmp_path / "a.jsonl", [record])
    (row,) = inspect(data)
    for side, reply in (("chosen", "A."), ("rejected", "B.")):
        assert row[side]["text"] == f"<s><|user|>\nQ?\n<|assistant|>\n{reply}</s>\n"
        assert row[side]["targets"] == [f"{reply}</s>\n"]
    assert "rejected:" in ok("inspect --data.train", data).out
    assert "--task dpo" in refused(tiny_run(data, tmp_path / "run"))


def test_an_implied_prompt_is_what_both_sides_share(tmp_path):
    records = [
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        {"chosen": [Q, B, Q, A], "rejected": [Q, B, Q, B]},
        {"prompt": "Q?", "chosen": "A.", "rejected": "long " * 30},
    ]
    rows = inspect(write_jsonl(tmp_path / "a.jsonl", records), "--data.seq_len 80")
    assert [row["chosen"]["targets"] for row in rows] == [[" blue.</s>"], ["A.</s>\n"]]
    assert rows[0]["rejected"]["text"] == "<s>The sky is black.</s>"


@pytest.mark.parametrize("lora", ["", LORA])
@pytest.mark.parametrize(
    "flags, rope, context",
    [
        ("--model.rope_factor 2", {"rope_type": "linear", "factor": 2, "rope_theta": 1e4}, 16384),
        (
            "--model.rope_theta 5e5 --data.seq_len 9000",
            {"rope_type": "default", "rope_theta": 5e5},
            9000,
        ),
    ],
)
def test_a_longer_context_is_saved_in_the_config(tmp_path, chats, base, flags, rope, context, lora):
    records = chat_records(5, seed=4)
    held_out = write_jsonl(tmp_path / "eval.jsonl", records)
    command = tiny_run(
        chats,
        tmp_path / "run",
        flags,
        lora,
        "--train.max_steps 2 --data.eval",
        held_out,
        "--model.source",
        base,
    )
    ok(command, "--train.stop_at_step 1")
    ok(command)
    model, tokenizer = load(tmp_path / "run/latest")
    assert (model.config.rope_parameters, model.config.max_position_embeddings) == (rope, context)
    total, count = summed_loss(model, tokenizer, records)
    assert total.item() / count == pytest.approx(
        metrics(tmp_path / "run")[-1]["eval_loss"], abs=1e-5
    )


@pytest.mark.parametrize(
    "record, named",
    [
        ({"ask": "2+2?", "chosen": "4", "rejected": "5"}, "--data.prompt_field"),
        (
            {"prompt": [turn("system", "S"), Q], "chosen": [Q, A], "rejected": [Q, B]},
            "prompt of its own",
        ),
        ({"system": "S", "chosen": [Q, A], "rejected": [turn("user", "R?"), A]}, "share no prompt"),
    ],
)
def test_a_pair_never_loses_its_prompt(tmp_path, record, named):
    assert named in refused("inspect --data.train", write_jsonl(tmp_path / "a.jsonl", [record]))


def test_message_lists_in_a_tables_cells_are_read_as_messages(tmp_path):
    records = [{"prompt": [Q], "chosen": [A], "rejected": [B]}]
    expected = inspect(write_jsonl(tmp_path / "a.jsonl", records))
    assert inspect(write_table(tmp_path / "a.csv", records)) == expected


def test_a_start_that_saved_nothing_leaves_no_stale_base(tmp_path, chats, base):
    command = tiny_run(chats, tmp_path / "run", LORA, "--train.max_steps 1 --model.source")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SFTrainer, "train_step", lambda *args: signal.default_int_handler(2, None))
        assert call(command, min(base.glob("step-*"))).code == 130
    ok(command, base / "latest")
    torch.testing.assert_close(weights(tmp_path / "run/base"), weights(base / "latest"))
    ok("export --config", tmp_path / "run/config.yaml", "--to", tmp_path / "out")
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(weights(tmp_path / "out")[name], weights(base / "latest")[name])


def test_a_reward_model_is_neither_frozen_at_zero_nor_asked_about_half_a_text(tmp_path, pairs):
    command = tiny_run(pairs, tmp_path / "run", "--task reward --train.max_steps 1")
    assert "at zero" in refused(command, "--freeze.head")
    ok(command)
    data = write_jsonl(tmp_path / "long.jsonl", [{"prompt": "Q?", "response": "long " * 30}])
    assert "would mislead" in refused(
        "score --data.seq_len 60 --data.eval", data, "--model.source", tmp_path / "run"
    )


@pytest.mark.parametrize(
    "settings, named",
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 3}, "does not fit"),
    ],
)
def test_an_adapter_that_would_merge_wrongly_is_refused(tmp_path, base, settings, named):
    get_peft_model(load(base / "best")[0], LoraConfig()).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    assert named in refused("generate --prompt a --model.source", tmp_path)
