"""`generate`: stream a model's answer to one prompt, or answer a file of them in batches."""

import json
import os

from config.arguments import RunArguments
from config.errors import UserError
from config.logs import log
from config.verbs import GenerateArguments
from data.records.prompts import Prompt, read_prompts
from data.records.rows import Columns
from trainer.inference import open_generator


def run(args: RunArguments, own: GenerateArguments) -> None:
    if (own.prompt is None) == (own.prompts is None):
        raise UserError("give either --prompt TEXT or --prompts FILE")
    named, skips = Columns.named_in(args.data), args.data.skip_invalid
    prompts = [] if own.prompts is None else read_prompts(own.prompts, named, skips)
    generator, load = open_generator(args, own, own.raw)
    if own.prompt is not None:
        if os.path.isfile(own.prompt):
            log.warning("%s is taken as the prompt itself; --prompts reads a file", own.prompt)
        prompts = [Prompt.of("--prompt", own.prompt)]
    ids = [generator.encode(prompt) for prompt in prompts]
    for each, prompt in zip(ids, prompts, strict=True):
        generator.check_room(each, prompt.where)
    source = load(own.batch_size)

    if own.prompt is not None:
        for text in generator.stream(source, ids[0], args.seed):
            print(text, end="", flush=True)
        print()
        return
    seeds = [(args.seed + number) % 2**32 for number in range(len(ids))]
    replies = source.replies(ids, seeds, generator.sampling)
    for prompt, own_ids, reply in zip(prompts, ids, replies, strict=True):
        (*earlier, last), answer = generator.messages_of(prompt), prompt.answer
        line: dict[str, object] = {"record": prompt.where, "prompt": last["content"]}
        line |= {"history": earlier} if earlier else {}
        line |= {"reply": generator.text_of(own_ids, reply), "cut_short": reply.cut_short}
        print(
            json.dumps(line | ({} if answer is None else {"answer": answer}), ensure_ascii=False),
            flush=True,
        )
