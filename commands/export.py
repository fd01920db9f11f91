"""`export`: a model alone, with any adapter merged in."""

import os
import shutil
from pathlib import Path

from config.arguments import ExportArguments, RunArguments
from config.errors import UserError
from model.weights import empty_model
from trainer.hardware import DTYPES
from trainer.loading import check_vocabulary, open_source, open_tokenizer, stop_ids
from trainer.ranks import alone
from trainer.writers import ModelWriter


def run(args: RunArguments, own: ExportArguments) -> None:
    if not own.to:
        raise UserError("--to is missing: name a new folder to write")
    target = Path(os.path.abspath(os.path.expanduser(own.to)))
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"--to {own.to} exists; name a new or an empty folder")
    source = open_source(args.model)
    tokenizer = open_tokenizer(args.data, source, None, chats=False)
    check_vocabulary(source, tokenizer)
    stored = source.tensors()
    weights = ((name, stored(name)) for name, _ in empty_model(source.config).named_parameters())
    stops = stop_ids(tokenizer, source, chats=bool(args.data.chat_template))

    draft = target.with_name(f".partial-{target.name}-{os.getpid()}")
    try:
        with alone().together(f"writing {target}"):
            draft.mkdir(parents=True)
            ModelWriter(source.config, tokenizer, stops).write(draft, weights, DTYPES[own.dtype])
            draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    print(target)
