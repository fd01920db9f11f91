"""`generate`: print a model's continuation of a text, or its reply to a message."""

from pathlib import Path

from config.arguments import GenerateArguments, ModelArguments, RunArguments
from config.errors import UserError
from config.logs import log
from data.encoding import Encoder
from model.sampling import generate
from trainer.hardware import DTYPES, choose_precision
from trainer.loading import (
    load_model,
    open_source,
    open_tokenizer,
    require_head,
    stop_ids,
    vocabulary_size,
)
from trainer.ranks import alone


def run(args: RunArguments, own: GenerateArguments) -> None:
    print(answer(args, own))


def print_sample(checkpoint: Path, prompt: str, seed: int) -> None:
    log.info("A sample from the best checkpoint, for the prompt %r:", prompt)
    args = RunArguments(seed=seed, model=ModelArguments(source=str(checkpoint)))
    run(args, GenerateArguments(prompt=prompt, temperature=0.6))


def answer(args: RunArguments, own: GenerateArguments) -> str:
    if own.prompt is None:
        raise UserError("--prompt is missing")
    source = open_source(args.model)
    require_head(source, reward=False)
    tokenizer = open_tokenizer(args.data, source, None, chats=False)
    chat = bool(tokenizer.chat_template) and not own.raw
    if own.system and not chat:
        raise UserError("--system needs a model with a chat template, and no --raw")
    encoder = Encoder(tokenizer, args.data.special_tokens_in_text)
    turns = {"system": own.system, "user": own.prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    prompt = encoder.chat_prompt(messages) if chat else encoder.text_prompt(own.prompt)
    source.config.check_length(len(prompt) + own.max_new_tokens, "--max_new_tokens")

    device = alone().device
    model = load_model(
        source, tokenizer, device, DTYPES[choose_precision(args.train.precision, device)]
    )
    tokens = generate(
        model,
        prompt,
        max_new_tokens=own.max_new_tokens,
        temperature=own.temperature,
        stop_ids=stop_ids(tokenizer, source, chat),
        vocab_size=vocabulary_size(tokenizer),
        seed=args.seed,
    )
    # Decoded after the prompt, since SentencePiece drops the space that a text starts with.
    lead = [] if chat else prompt
    decode = tokenizer.backend_tokenizer.decode
    return decode([*lead, *tokens], skip_special_tokens=False)[
        len(decode(lead, skip_special_tokens=False)) :
    ]
