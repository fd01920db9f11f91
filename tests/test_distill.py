"""--task distill, against a loop with whole logits."""

from unittest.mock import patch

import pytest
import torch
from helpers import chat_records, metrics, ok, refused, tiny_run, write_jsonl
from references import labelled, load, random_model, transformers_loss

from data.tokens.chat_template import BUILTIN
from data.tokens.tokenizer import load_tokenizer
from trainer.sft import SFTrainer


def saved(folder, **shape):
    random_model(**shape).save_pretrained(folder)
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = BUILTIN.read_text()
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("heat, spare", [(1, 0), (2.5, 6)])
def test_the_loss_and_the_gradient_are_those_of_whole_logits(tmp_path, heat, spare):
    student = saved(tmp_path / "student", intermediate_size=50)
    teacher = saved(tmp_path / "teacher", hidden_size=48, vocab_size=258 + spare)
    records, found, update = chat_records(6), {}, SFTrainer.update
    data = write_jsonl(tmp_path / "data.jsonl", records)

    def record_gradients(trainer):
        found.update({name: p.grad.clone() for name, p in trainer.model.named_parameters()})
        return update(trainer)

    flags = (
        "--task distill --train.max_steps 1 --train.micro_batch_size 4 --distill.temperature",
        heat,
    )
    with (
        patch.object(SFTrainer, "update", record_gradients),
        patch.dict("model.head.CHUNK_LOGITS", cpu=5000),
    ):
        ok(
            tiny_run(
                data,
                tmp_path / "run",
                *flags,
                "--model.source",
                student,
                "--distill.teacher",
                teacher,
                "--data.eval",
                data,
            )
        )

    (model, tokenizer), (theirs, _), losses = load(student), load(teacher), []
    for record in records:
        ids, labels = labelled(tokenizer, record["messages"])
        logits = (
            m(ids).logits[0, :-1, :258][labels[0, 1:] != -100] / heat for m in (theirs, model)
        )
        distributions = (torch.distributions.Categorical(logits=each) for each in logits)
        losses.append(heat**2 * torch.distributions.kl_divergence(*distributions))
    (loss := torch.cat(losses).mean()).backward()
    start, first = metrics(tmp_path / "run")
    assert first["train_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert start["eval_loss"] == pytest.approx(transformers_loss(student, records)[0], rel=1e-5)
    torch.testing.assert_close(found, {name: p.grad for name, p in model.named_parameters()})


def test_a_new_student_takes_the_teachers_tokenizer_and_no_other(tmp_path, chats):
    ok(tiny_run(chats, tmp_path / "teacher", "--data.tokenizer bpe:280 --train.max_steps 2"))
    command = tiny_run(
        chats, tmp_path / "run", "--task distill --distill.teacher", tmp_path / "teacher"
    )
    assert "another vocabulary" in refused(command, "--data.tokenizer bytes")
    assert "280 tokens" in ok(command, "--train.stop_at_step 1").err
    ok(tiny_run(chats, tmp_path / "teacher", "--data.tokenizer bpe:280 --train.max_steps 9"))
    assert "teacher's weights have changed" in refused(command)
