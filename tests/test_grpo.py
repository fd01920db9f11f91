"""--task grpo, against TRL and across layouts."""

from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from helpers import (
    CASES,
    REWARDS,
    WEATHER,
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
    on_ranks,
    pair_records,
    plan,
    refused,
    saved_steps,
    state,
    tiny_run,
    turn,
    write_jsonl,
    zero_file,
)
from references import load
from rewards import some_groups
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from parallel.runner import ModelRunner
from trainer.sft import SFTrainer

PROMPTS = [{"prompt": record["messages"][:1]} for record in chat_records(20)]
KEYS = "reward", "reply_length", "no_signal", "train_loss", "grad_norm", "kl", "eval_score"


@pytest.fixture(scope="module")
def base(tmp_path_factory, chats):
    folder = tmp_path_factory.mktemp("base")
    ok(tiny_run(chats, folder, "--optim.lr 1e-2 --train.max_steps 40"))
    return folder


def grpo_run(folder, base, reward, *flags, records=PROMPTS):
    data = write_jsonl(folder.parent / "prompts.jsonl", records)
    usual = "--task grpo --train.batch_size 3 --grpo.group_size 4 --grpo.max_new_tokens 12"
    return tiny_run(
        data, folder, usual, "--model.source", base, "--grpo.reward", f"{REWARDS}:{reward}", *flags
    )


@pytest.mark.parametrize("beta", [0, 0.5])
def test_the_gradients_of_two_updates_are_those_of_trl(tmp_path, base, beta):
    rollouts, ours, theirs = {}, [], []
    generate, update = ModelRunner.generate, SFTrainer.update

    def record_rollouts(runner, config, vocabulary, prompts, *rest):
        replies = generate(runner, config, vocabulary, prompts, *rest)
        for prompt, reply in zip(prompts, replies, strict=True):
            rollouts.setdefault(tuple(prompt), []).append(reply.ids)
        return replies

    def record_gradients(trainer):
        ours.append({name: p.grad.clone() for name, p in trainer.model.named_parameters()})
        return update(trainer)

    flags = (
        "--train.max_steps 2 --grpo.updates 2 --grpo.temperature 0.7 --data.eval_fraction 0",
        "--optim.schedule constant --optim.warmup_steps 0 --optim.weight_decay 0 --optim.lr 0.03",
        f"--optim.eps 1e-3 --optim.grad_clip 0 --train.micro_batch_size 5 --grpo.beta {beta}",
        "--train.batch_size 6 --grpo.max_new_tokens 30",
    )
    with (
        patch.object(ModelRunner, "generate", record_rollouts),
        patch.object(SFTrainer, "update", record_gradients),
    ):
        ok(grpo_run(tmp_path / "run", base, "some_groups", *flags, records=PROMPTS[:6]))
    line = metrics(tmp_path / "run")[1]
    assert 0 < line["no_signal"] < 1 and 0 < line["cut_short"] < 1

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            theirs.append({name: p.grad.clone() for name, p in model.named_parameters()})

    config = GRPOConfig(
        tmp_path / "trl",
        **{"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"},
        **{"max_steps": 2, "num_iterations": 2, "num_generations": 4, "logging_steps": 1},
        **{"per_device_train_batch_size": 24, "temperature": 0.7, "beta": beta, "max_grad_norm": 0},
        **{"learning_rate": 0.03, "lr_scheduler_type": "constant", "adam_epsilon": 1e-3},
    )
    model, tokenizer = load(base / "best")
    model.model.embed_tokens.padding_idx = None  # It is the end of turn, whose row we train.
    trainer = GRPOTrainer(
        model,
        some_groups,
        config,
        Dataset.from_list(PROMPTS[:6]),
        processing_class=tokenizer,
        callbacks=[Record],
    )
    trainer._generate_single_turn = lambda ids, *_: (
        [rollouts[tuple(p)].pop() for p in ids],
        None,
        None,
    )
    trainer.train()
    assert trainer.state.log_history[1]["clip_ratio/region_mean"] > 0.01
    for own, other in zip(ours, theirs, strict=True):
        assert max(float(torch.dist(own[name], g) / g.norm()) for name, g in other.items()) < 1e-4


def test_a_reward_is_learnt_and_best_follows_the_score(tmp_path, base):
    run = tmp_path / "run"
    said = ok(grpo_run(run, base, "spaces", "--optim.lr 1e-2")).err
    first, *lines = metrics(run)
    scores = {line["step"]: line["eval_score"] for line in lines if "eval_score" in line}
    best = state(run / "best")
    assert best["eval_score"] == max(scores.values()) > first["eval_score"] + 1
    assert (run / "best").resolve().name == f"step-{best['step']:06}_score-{best['eval_score']:.4f}"
    assert "of groups with no signal" in said and "eval_loss" not in first
    assert evaluate(run, "--config", run / "config.yaml") == {
        "score": best["eval_score"],
        "cut_short": 1,
    }
    assert "The highest and the lowest scores" in (run / "report.html").read_text()


def test_equal_rewards_cost_no_backward_pass_and_are_told_early(tmp_path, base):
    said = ok(grpo_run(tmp_path / "run", base, "constant", "--train.max_steps 4")).err
    assert said.index("no signal so far") < said.index("step 4/4")
    assert [(m["tokens"], m["grad_norm"]) for m in metrics(tmp_path / "run")[1:]] == [(0, 0)] * 4


@pytest.mark.parametrize("flags", ["", "--lora.rank 2", "--data.stream"])
def test_a_resume_within_a_buffer_is_bit_identical(tmp_path, base, flags):
    flags += " --grpo.updates 3 --grpo.beta 0.1 --train.max_steps 7"
    ok(grpo_run(tmp_path / "whole", base, "spaces", flags))
    for leg in ("--train.stop_at_step 2", "--train.stop_at_step 3", ""):
        ok(grpo_run(tmp_path / "parts", base, "spaces", flags, leg))
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")
    assert_same_curves(tmp_path / "parts", tmp_path / "whole", keys=KEYS)
    kl = [line["kl"] for line in metrics(tmp_path / "whole")[1:]]
    assert abs(kl[0]) < 1e-9 < kl[3]


def test_under_lora_the_kl_term_needs_no_second_model(tmp_path, base):
    def weights_planned(*flags):
        return plan(grpo_run(tmp_path / "run", base, "spaces", *flags)[1:])["bytes"]["weights"]

    assert weights_planned("--grpo.beta 1") == 2 * weights_planned()
    assert weights_planned("--grpo.beta 1 --lora.rank 2") == weights_planned("--lora.rank 2")


@pytest.mark.long
def test_a_run_moves_between_layouts_within_a_buffer(tmp_path, base):
    methods = {"full": "", "kl": "--grpo.beta 0.1", "lora": "--lora.rank 2 --grpo.beta 0.1"}

    def command(name, folder, *flags):
        usual = "--grpo.updates 2 --train.max_steps 14 --train.micro_batch_size 3 --optim.lr 1e-3"
        return grpo_run(tmp_path / folder, base, "some_groups", usual, methods[name], *flags)

    jobs = {}
    for name in methods:
        ok(command(name, f"{name}-plain"))
        ok(command(name, name, "--train.stop_at_step 1"))
        for stage, stop in (("zero2", 3), ("zero3", 7), ("zero1", 9), ("zero0", 11)):
            jobs[name + stage] = command(
                name, name, zero_file(tmp_path, stage), "--train.stop_at_step", stop
            )
    broken = write_jsonl(tmp_path / "broken.jsonl", [p | {"fault": "raise"} for p in PROMPTS])
    jobs["fault"] = command(
        "full", "fault", "--data.eval", broken, "--train.eval_metric", f"{REWARDS}:faulty"
    )
    for name, ranks in on_ranks(2, tmp_path, jobs).items():
        assert [rank.code for rank in ranks] == [int(name == "fault")] * 2, (
            f"{name}: {ranks[0].err}"
        )
    for name in methods:
        ok(command(name, name))
        assert_same_curves(tmp_path / name, tmp_path / f"{name}-plain", 1e-4, KEYS)


@pytest.mark.parametrize(
    "fault, said",
    [
        ("raise", "KeyError: 'oops'"),
        ("exit", "SystemExit"),
        ("nan", "gave nan"),
        ("text", "gave '1'"),
        ("none", "only None"),
    ],
)
def test_a_faulty_function_is_named_with_its_record_and_loses_no_step(tmp_path, base, fault, said):
    records = [p | {"fault": fault if number == 12 else "no"} for number, p in enumerate(PROMPTS)]
    result = call(
        grpo_run(tmp_path / "run", base, "faulty", "--data.eval_fraction 0", records=records)
    )
    assert result.code == 1
    assert all(part in result.err for part in (f"{REWARDS}:faulty", "prompts.jsonl, line 13", said))
    assert saved_steps(tmp_path / "run") == [metrics(tmp_path / "run")[-1]["step"]]


def test_a_reward_model_scores_as_the_score_verb_does(tmp_path, base):
    pairs = write_jsonl(tmp_path / "pairs.jsonl", pair_records(30))
    ok(tiny_run(pairs, tmp_path / "judge", "--task reward --model.source", base))
    command = grpo_run(tmp_path / "run", base, "constant", "--train.max_steps 1")
    ok(command, "--grpo.reward", tmp_path / "judge")
    shown = metrics(tmp_path / "run")[0]["eval_replies"]
    chats = write_jsonl(
        tmp_path / "c.jsonl", [{"prompt": s["prompt"], "response": s["reply"]} for s in shown]
    )
    out = ok("score --model.source", tmp_path / "judge", "--data.eval", chats).out
    expected = [1 + float(line.rpartition(": ")[2][:-1]) for line in out.splitlines()]
    assert [one["score"] for one in shown] == pytest.approx(expected, abs=1e-4)


def test_prompts_may_be_lines_of_text(tmp_path, base):
    flags = "--task grpo --grpo.max_new_tokens 3 --train.max_steps 1 --model.source", base
    command = tiny_run(CASES / "sums_prompts.txt", tmp_path, *flags, "--grpo.reward")
    assert "sums_prompts.txt, line 1 has no answer" in refused(command, "number")
    assert "18 examples" in ok(command, f"{REWARDS}:spaces").err


@pytest.mark.parametrize(
    "flag", ["--parallel.tensor 2", "--parallel.sequence 2", "--train.best_by loss"]
)
def test_what_grpo_cannot_take_is_refused_by_name(tmp_path, base, flag):
    assert flag.split()[0] in refused(grpo_run(tmp_path / "run", base, "spaces", flag))


def test_a_branch_to_another_reward_empties_the_buffer_and_forgets_the_best(tmp_path, base):
    ok(
        grpo_run(
            tmp_path / "a",
            base,
            "spaces",
            "--grpo.updates 3 --train.eval_every 1 --train.stop_at_step 1",
        )
    )
    flags = "--grpo.updates 3 --train.max_steps 2 --resume_from", tmp_path / "a/latest"
    ok(grpo_run(tmp_path / "b", base, "constant", *flags))
    assert metrics(tmp_path / "b")[-1]["grad_norm"] == 0 and state(tmp_path / "b/best")["step"] == 2


def test_a_prompt_is_that_of_training_in_any_shape(tmp_path):
    chat = {"tools": [{"type": "function", "function": WEATHER}], "messages": [Q, A]}
    shapes = [
        chat,
        {"chosen": [Q, A], "rejected": [Q, turn("assistant", "B.")]},
        {"problem": "Q?", "ground_truth": [{"in": 1, "out": 2}]},
    ]
    tooled, pair, problem = inspect(write_jsonl(tmp_path / "a.jsonl", shapes), "--task grpo")
    (trained,) = inspect(write_jsonl(tmp_path / "b.jsonl", [chat]))
    assert tooled["text"] + trained["targets"][0] in trained["text"] and "weather" in tooled["text"]
    assert pair == problem and pair["targets"] == []
