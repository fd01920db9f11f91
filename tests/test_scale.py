"""What matters on many devices, shown on CPU ranks: bytes, memory, waits and rounding."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import (
    ROOT,
    assert_same_curves,
    chat_records,
    data_for,
    ok,
    on_ranks,
    saved_steps,
    state,
    tiny_run,
    weights,
    write_jsonl,
    zero_file,
)
from references import load

from parallel.splitting import Slice
from runs.checkpoint import Checkpoint, DamagedError
from runs.optimizer_state import read_moments

pytestmark = pytest.mark.long
# Large enough that a page of memory and a tokenizer's file hardly count.
WIDE = "--model.dim 256 --model.n_layers 10 --model.ffn_dim 1024 --train.batch_size 8"
BRIEF = "--train.max_steps 3 --train.eval_every 0 --data.eval_fraction 0 --data.seq_len 16"
ZERO3 = "--deepspeed_config zero3"
STAGES = ("auto", "zero2", "zero3")


def seen(root, name, ranks=2):
    return [json.loads((root / f"{name}.{rank}").read_text()) for rank in range(ranks)]


def size_of(folder):
    return sum(file.stat().st_size for file in folder.resolve().rglob("*"))


def wide_jobs(root):
    (root / "text.txt").write_text("red cat over the hill. " * 30)
    ok(tiny_run(root / "text.txt", root / "source", WIDE, BRIEF, "--train.save model"))

    def job(name, folder, *flags):
        source = "--model.source", root / "source"
        command = tiny_run(root / "text.txt", root / folder, WIDE, BRIEF, *source, *flags)
        return {name: (command, ["watched", str(root / name)])}

    return job, (
        job("start", "zero3", ZERO3, "--train.stop_at_step 2") | job("resume", "zero3", ZERO3)
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("scale")


@pytest.fixture(scope="module")
def results(root, chats):
    job, jobs = wide_jobs(root)
    for size in (4, 1):
        jobs |= job(f"micro{size}", f"micro{size}", "--train.micro_batch_size", size)
    jobs |= job("zero2", "zero2", "--deepspeed_config zero2 --train.stop_at_step 1")
    jobs |= job("zero2-resume", "zero2", "--deepspeed_config zero2")
    jobs["threads"] = tiny_run(chats, root / "t"), ["eight_cores", "watched", str(root / "threads")]
    jobs["little-memory"] = (
        tiny_run(chats, root / "little", BRIEF, "--data.seq_len 99"),
        ["memory_of", 10**6],
    )
    jobs["slow-disk"] = tiny_run(chats, root / "slow", "--train.stop_at_step 1"), ["slow_disk", 1]
    jobs["no-nvcc"] = tiny_run(chats, root / "split", "--parallel.tensor 2"), ["no_nvcc"]

    many = write_jsonl(root / "many.jsonl", chat_records(256))
    one_step = "--train.max_steps 1 --train.batch_size 256 --data.eval_fraction 0"
    ok(tiny_run(many, root / "fp32", one_step))
    config = json.loads((ROOT / "ds_configs/zero1.json").read_text())
    half = root / "half.json"
    half.write_text(json.dumps(config | {"data_types": {"grad_accum_dtype": "bf16"}}))
    for name, file in {**{name: name for name in STAGES}, "half": half}.items():
        for count in (1, 128):
            flags = f"--train.precision bf16 --train.micro_batch_size {128 // count}"
            command = tiny_run(many, root / f"{name}-{count}", one_step, flags)
            jobs[f"{name}-{count}"] = [*command, "--deepspeed_config", str(file)]
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS")  # So torchrun sets it to 1.
        found = on_ranks(2, root, jobs)
    for name, ranks in found.items():
        assert [rank.code for rank in ranks] == [0, 0], f"{name}: {ranks[0].err}"
    return {name: ranks[0] for name, ranks in found.items()}


def test_by_default_the_bytes_sent_do_not_grow_with_accumulation(root, results):
    assert "ZeRO-1" in results["micro4"].err
    for once, often in zip(seen(root, "micro4"), seen(root, "micro1"), strict=True):
        assert often["step"]["sent"] == pytest.approx(once["step"]["sent"], rel=0.01)
        assert once["step"]["sent"] > size_of(root / "source/latest")


def test_with_too_little_memory_the_default_is_zero3(results):
    assert "ZeRO-3" in results["little-memory"].err


@pytest.mark.parametrize(
    "recipe, devices, stage", [("7b", 64, "ZeRO-1"), ("13b", 512, "ZeRO-2"), ("70b", 64, "ZeRO-3")]
)
def test_the_default_is_the_stage_that_plan_calls_the_fastest_fit(recipe, devices, stage):
    flags = f"--config llama2-{recipe} --devices {devices}"
    found = json.loads(ok("plan --json --memory_gb 80", flags).out)
    assert stage in found["layout"] and found["fits"]
    assert f"zero{stage[-1]} " in found["cheapest"]["flags"]


def gradient_error(root, name):
    def first_moments(run):
        checkpoint = Checkpoint.open(root / run / "latest")
        shapes = {key: value.shape for key, value in weights(checkpoint.path).items()}
        found = dict(read_moments(checkpoint, shapes, Slice()))
        return torch.cat([found[key]["exp_avg"].flatten() for key in shapes])

    exact = first_moments("fp32")
    return (first_moments(name) - exact).norm() / exact.norm()


@pytest.mark.parametrize("stage", STAGES)
def test_bf16_gradients_lose_nothing_by_accumulation(root, results, stage):
    once, often = (gradient_error(root, f"{stage}-{count}") for count in (1, 128))
    assert often <= 1.5 * once < 0.01


def test_a_file_may_ask_for_sums_in_bf16_which_do_lose(root, results):
    assert gradient_error(root, "half-128") > 2 * gradient_error(root, "half-1")


def assert_shared_out(root, ranks, most):
    source, checkpoint = size_of(root / "source/latest"), size_of(root / "zero3/latest")
    for start, resume in zip(seen(root, "start", ranks), seen(root, "resume", ranks), strict=True):
        assert max(start["loaded"], resume["loaded"]) < most * source
        assert start["start"]["sent"] < start["step"]["sent"] / 2
        assert start["save"]["written"] < most * checkpoint
        assert start["save"]["read"] < 0.02 * checkpoint
        assert resume["start"]["distinct"] < most * checkpoint


def test_under_zero3_each_rank_reads_and_writes_its_share(root, results):
    assert_shared_out(root, 2, 0.62)


def test_on_four_ranks_none_reads_or_writes_over_35_percent(tmp_path):
    on_ranks(4, tmp_path, wide_jobs(tmp_path)[1])
    assert_shared_out(tmp_path, 4, 0.35)


def test_under_zero2_no_rank_writes_or_loads_the_model_twice(root, results):
    model = size_of(root / "source/latest")
    assert size_of(root / "zero2/latest") < 4.05 * model
    for first, resume in zip(seen(root, "zero2"), seen(root, "zero2-resume"), strict=True):
        assert first["save"]["written"] < 2.2 * model
        assert resume["start"]["distinct"] < 2.9 * model  # The weights, and half of the engine's.


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_transformers_and_deepspeed_read_the_same_model_from_a_checkpoint(root, results, name):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    folder = root / name / "latest"
    assert len([*folder.glob("model-*.safetensors")]) == 2
    theirs = get_fp32_state_dict_from_zero_checkpoint(str(folder), "engine")
    torch.testing.assert_close(load(folder)[0].state_dict(), dict(theirs), rtol=0, atol=0)
    assert_same_curves(root / name, root / "micro4", 1e-4)


def test_damage_in_any_block_of_any_ranks_file_is_found(root, results, tmp_path):
    files = [
        name for name in state(root / "zero3/latest")["files"] if "optim" in name or "-of-" in name
    ]
    assert len(files) == 4
    for number, name in enumerate(files):
        copy = shutil.copytree(root / "zero3/latest", tmp_path / str(number))
        content = bytearray((copy / name).read_bytes())
        content[len(content) * number // 4 + 500] ^= 1
        (copy / name).write_bytes(content)
        with pytest.raises(DamagedError, match=f"{name} fails its checksum"):
            (checkpoint := Checkpoint.open(copy)).verify(list(checkpoint.files))


def test_zero3_holds_a_few_blocks_whole(root, results):
    parameters = size_of(root / "source/latest") / 4
    assert all(0 < rank["gathered"] < 0.4 * parameters for rank in seen(root, "start"))


def test_no_forward_pass_waits_for_the_device(root, results):
    assert [seen(root, name)[0]["waits"] for name in ("micro4", "zero2")] == [0, 0]


def test_ranks_divide_the_cores_though_torchrun_asks_for_one_thread(root, results):
    assert [rank["threads"] for rank in seen(root, "threads")] == [4, 4]


def test_plan_counts_the_rounding_of_pinned_buffers(tmp_path):
    def on_the_host(pinned):
        file = zero_file(tmp_path, "zero3", offload_param={"device": "cpu", "pin_memory": pinned})
        found = json.loads(
            ok("plan --json --config llama2-70b --devices 8 --memory_gb 80", file).out
        )
        assert found["host_bytes"] > found["offloaded_bytes"] + 4 * 32000 * 8192
        return found["offloaded_bytes"]

    assert (on_the_host(False), on_the_host(True)) == (pytest.approx(17.24e9, rel=0.01), 2**35)


def test_the_pointwise_work_is_compiled_under_zero3_and_tensor_parallelism(tmp_path, chats):
    flags = "--train.compile --train.max_steps 2 --task reward"
    pairs = data_for("--task reward", tmp_path, chats)  # A reward model has no softmax to compile.
    jobs = {
        name: (tiny_run(pairs, tmp_path / name, layout, flags), ["watched", str(tmp_path / name)])
        for name, layout in {"zero3": ZERO3, "tensor": "--parallel.tensor 2"}.items()
    }
    for name, (first, _) in on_ranks(2, tmp_path, jobs).items():
        assert first.code == 0 and "compiling failed" not in first.err
        assert seen(tmp_path, name)[0]["graphs"] >= 2


def test_every_line_of_the_gpu_verdict_runs_on_a_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearsal", "--minutes", "60"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " skipped" not in done.stdout and "aten::mm" in done.stdout
    assert done.stdout.count("plan gives") == 3 and done.stdout.count(", best") == 3


@pytest.mark.parametrize("memory, half", [(40, True), (80, False)])
def test_sums_are_in_fp32_unless_only_they_would_not_fit(memory, half):
    result = ok(
        "plan --json --config llama2-7b --deepspeed_config zero2_offload --memory_gb", memory
    )
    found = json.loads(result.out)
    assert found["fits"] and ("summed in bf16" in result.err) == half
    assert (found["bytes"]["gradients"] > 4 * found["parameters"]) != half


def test_ranks_that_share_a_save_fail_find_damage_and_branch_as_one(root, results, tmp_path):
    def command(folder, *flags):
        source = "--model.source", root / "source"
        return tiny_run(root / "text.txt", tmp_path / folder, WIDE, BRIEF, ZERO3, *source, *flags)

    shutil.copytree(root / "zero3", tmp_path / "damaged", symlinks=True)
    shard = max((tmp_path / "damaged/latest").glob("model-*"))  # The second rank checks this one.
    shard.write_bytes(shard.read_bytes()[:-4] + b"\0\0\0\1")
    jobs = {
        "full": (command("full", "--train.save_every 1"), ["as_if_large", "no_room", 1, 2, 10**7]),
        "damaged": (command("damaged"), ["as_if_large"]),
        "branch": (command("branch", "--resume_from", root / "zero3/step-000002"), ["as_if_large"]),
    }
    found = on_ranks(2, tmp_path, jobs)
    assert [rank.code for rank in found["full"]] == [1, 1] and "too large" in found["full"][0].err
    assert saved_steps(tmp_path / "full") == [1]
    assert f"{shard.name} fails its checksum" in found["damaged"][0].err
    for name in ("damaged", "branch"):
        ours, theirs = weights(tmp_path / name / "latest"), weights(root / "zero3/latest")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
