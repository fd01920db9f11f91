"""`generate`: stream a model's answer to one prompt, or answer a file of them in batches."""

import json
from itertools import groupby

from commands.talking import Talker
from config.arguments import RunArguments
from config.errors import UserError
from config.verbs import GenerateArguments
from data.prompts import Prompt, read_prompts


def run(args: RunArguments, own: GenerateArguments) -> None:
    if (own.prompt is None) == (own.prompts is None):
        raise UserError("give either --prompt TEXT or --prompts FILE")
    column = args.data.prompt_field or args.data.messages_field or args.data.text_field
    prompts = read_prompts(own.prompts, column) if own.prompts else []
    talker = Talker(args, own, own.raw)
    if own.prompt is None:
        _answer_all(talker, prompts, args.seed, own.batch_size)
        return
    ids = talker.encode(Prompt.of("--prompt", own.prompt))
    sampling = talker.sampling(ids, "--prompt")
    for text in talker.stream(talker.source, ids, args.seed, sampling):
        print(text, end="", flush=True)
    print()


def _answer_all(talker: Talker, prompts: list[Prompt], seed: int, size: int) -> None:
    """Each prompt has its own seed and its own limit, so the batch size changes no reply."""
    ids = [talker.encode(prompt) for prompt in prompts]
    samplings = [talker.sampling(own, p.where) for own, p in zip(ids, prompts, strict=True)]
    for (_, sampling), group in groupby(range(len(ids)), lambda i: (i // size, samplings[i])):
        batch = list(group)
        seeds = [seed + index for index in batch]
        replies = talker.answer(talker.source, [ids[index] for index in batch], seeds, sampling)
        for index, reply in zip(batch, replies, strict=True):
            where, messages = prompts[index]
            line = {"record": where, "prompt": messages[-1]["content"], "reply": reply}
            print(json.dumps(line, ensure_ascii=False), flush=True)
