"""Generation's speed beside llama.cpp's, and its greedy replies beside transformers'.

python -m benchmarks.generation PROMPTS
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.measure import measure
from benchmarks.works import SMOLLM
from config.arguments import ModelArguments, RunArguments
from config.verbs import GenerateArguments
from data.records.prompts import read_prompts
from data.records.rows import Columns
from model.generation.decoding import TokenSource
from model.generation.sampling import Sampling
from trainer.inference import open_generator

GREEDY_TOKENS, PROMPT_TOKENS, NEW_TOKENS, SEQUENCES = 100, 32, 64, (1, 8, 32)


def our_speed(source: TokenSource, sequences: int) -> float:
    """Tokens a second at temperature 1, once the prompts are read."""
    prompts = torch.randint(100, 10_000, (sequences, PROMPT_TOKENS)).tolist()
    tokens = replace(source, stop_ids=[])(prompts, range(sequences), Sampling(NEW_TOKENS + 1, 1))
    times = [time.perf_counter() for _ in tokens]
    return sequences * NEW_TOKENS / (times[-1] - times[sequences - 1])


def their_speeds() -> list[float]:
    """llama.cpp's on an fp32 file. Its benchmark samples nothing."""
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "model.gguf"))
        export = f"cli.py export --model.source {SMOLLM} --format gguf --dtype fp32 --to"
        measure([sys.executable, *export.split(), file])
        flags = f"-c 4096 -t {torch.get_num_threads()} -npp {PROMPT_TOKENS} -ntg {NEW_TOKENS}"
        flags += f" -npl {','.join(map(str, SEQUENCES))} --output-format jsonl"
        command = ["llama-batched-bench", "-m", file, *flags.split()]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [json.loads(line)["speed_tg"] for line in lines.splitlines() if line.startswith("{")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="?", help="as generate's --prompts, to compare replies")
    path, args = parser.parse_args().prompts, RunArguments(model=ModelArguments(SMOLLM))
    generator, load = open_generator(args, GenerateArguments())
    source = load()
    our_speed(source, 1)
    speeds = {"llamatrain": [our_speed(source, count) for count in SEQUENCES]}
    if shutil.which("llama-batched-bench"):
        speeds["llama.cpp"] = their_speeds()
    for name, own in {"Sequences": SEQUENCES, **speeds}.items():
        print(f"| {name} |", *(f"{value:.0f} |" for value in own))
    if not path:
        return

    prompts, same = [*map(generator.encode, read_prompts(path, Columns()))], 0
    reference = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    replies = source.replies(prompts, [0] * len(prompts), Sampling(GREEDY_TOKENS))
    for ids, reply in zip(prompts, replies, strict=True):
        output = reference.generate(
            torch.tensor([ids]), max_new_tokens=GREEDY_TOKENS, do_sample=False
        )
        same += reply.ids == output[0, len(ids) :].tolist()
    print(f"{same} of {len(prompts)} greedy replies equal transformers', token for token.")


if __name__ == "__main__":
    main()
