"""Greedy generation beside transformers': the same tokens, and how fast."""

import argparse
import time
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from benchmarks.works import SMOLLM
from config.arguments import ModelArguments, RunArguments
from config.verbs import GenerateArguments
from data.records.prompts import read_prompts
from data.records.rows import Columns
from model.generation.sampling import Sampling
from trainer.inference import open_generator

TOKENS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="as generate's --prompts")
    generator, load = open_generator(
        RunArguments(model=ModelArguments(SMOLLM)), GenerateArguments()
    )
    prompts = [*map(generator.encode, read_prompts(parser.parse_args().prompts, Columns()))]
    source, reference = load(), AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)

    def ours(ids: list[int]) -> list[int]:
        return [token for _, token in source([ids], [0], Sampling(TOKENS))]

    def theirs(ids: list[int]) -> list[int]:
        output = reference.generate(torch.tensor([ids]), max_new_tokens=TOKENS, do_sample=False)
        return [token for token in output[0, len(ids) :].tolist() if token not in source.stop_ids]

    speeds: dict[str, list[float]] = {"llamatrain": [], "transformers": []}
    same = 0
    for ids in prompts:
        replies = []
        for name, generate in zip(speeds, (ours, theirs), strict=True):
            began = time.perf_counter()
            replies.append(generate(ids))
            speeds[name].append(len(replies[-1]) / (time.perf_counter() - began))
        same += replies[0] == replies[1]
    began = time.perf_counter()
    count = len(list(source(prompts, [0] * len(prompts), Sampling(TOKENS))))
    speeds["llamatrain, all in one batch"] = [count / (time.perf_counter() - began)]
    print(f"{same} of {len(prompts)} replies are the same, token for token.")
    print(*(f"{name}: {median(own):.1f} tokens/s" for name, own in speeds.items()), sep="\n")


if __name__ == "__main__":
    main()
