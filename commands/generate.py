"""`generate`: stream a model's answer to one prompt, or answer a file of them in batches."""

import json
import os

from commands.talking import Talker
from config.arguments import RunArguments
from config.errors import UserError
from config.logs import log
from config.verbs import GenerateArguments
from data.prompts import Prompt, read_prompts
from data.rows import Columns


def run(args: RunArguments, own: GenerateArguments) -> None:
    if (own.prompt is None) == (own.prompts is None):
        raise UserError("give either --prompt TEXT or --prompts FILE")
    prompts = (
        read_prompts(own.prompts, Columns.named_in(args.data)) if own.prompts is not None else []
    )
    talker = Talker(args, own, own.raw)
    if own.prompt is None:
        _answer_all(talker, prompts, args.seed, own.batch_size)
        return
    if os.path.isfile(own.prompt):
        log.warning("%s is taken as the prompt itself; --prompts would read the file", own.prompt)
    ids = talker.encode(Prompt.of("--prompt", own.prompt))
    talker.check_room(ids, "--prompt")
    for text in talker.stream(talker.source, ids, args.seed, talker.sampling):
        print(text, end="", flush=True)
    print()


def _answer_all(talker: Talker, prompts: list[Prompt], seed: int, size: int) -> None:
    """Each prompt has its own seed, so the batch size changes no reply."""
    ids = [talker.encode(prompt) for prompt in prompts]
    for own, prompt in zip(ids, prompts, strict=True):
        talker.check_room(own, prompt.where)
    for start in range(0, len(ids), size):
        batch = range(start, min(start + size, len(ids)))
        seeds = [seed + index for index in batch]
        replies = talker.answer(talker.source, ids[start : start + size], seeds, talker.sampling)
        for index, reply in zip(batch, replies, strict=True):
            where, messages = prompts[index]
            line = {"record": where, "prompt": messages[-1]["content"], "reply": reply}
            print(json.dumps(line, ensure_ascii=False), flush=True)
