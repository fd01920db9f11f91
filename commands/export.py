"""`export`: a model alone, with any adapter merged in, for other programs."""

import os
from pathlib import Path

import torch

from commands.export_gguf import export_gguf
from commands.model_card import model_card
from config.arguments import ModelArguments, RunArguments
from config.errors import RunError, UserError
from config.files import made, scratch
from config.logs import log
from config.verbs import ExportArguments
from data.tokenizer import is_byte_level
from model.formats.meta_writer import write_meta
from model.formats.source import ModelSource
from model.probing import probe
from model.weights import shapes_of
from trainer.hardware import DTYPES
from trainer.loading import open_source, tokenizer_for_use
from trainer.ranks import alone
from trainer.writers import ModelWriter


def run(args: RunArguments, own: ExportArguments) -> None:
    dtype = own.dtype or ("f16" if own.format == "gguf" else "fp32")
    dtype = "fp16" if dtype == "f16" else dtype
    if dtype == "q8_0" and own.format != "gguf":
        raise UserError("--dtype q8_0 needs --format gguf")
    if own.shards > 1 and own.format != "meta":
        raise UserError("--shards needs --format meta")
    target = _new_target(own)
    source = open_source(args.model)
    tokenizer = tokenizer_for_use(args.data, source)
    writer = ModelWriter.of(source.config, tokenizer, source, chats=bool(tokenizer.chat_template))

    with (
        alone().together(f"writing {target}"),
        made(target.parent),
        scratch(target.with_name(f".{target.name}.partial-{os.getpid()}")) as draft,
    ):
        if own.format == "gguf":
            export_gguf(draft, target, writer, source.tensors(), dtype)
        else:
            _write_folder(draft, source, writer, DTYPES[dtype], own)
            _check_reloaded(draft, source, DTYPES[dtype])
            draft.replace(target)
    print(target)


def _new_target(own: ExportArguments) -> Path:
    kind = "file" if own.format == "gguf" else "folder"
    if not own.to:
        raise UserError(f"--to is missing: name a new {kind} to write")
    target = Path(os.path.realpath(os.path.expanduser(own.to)))  # A link's folder is meant.
    if target.suffix.lower() == ".gguf" and own.format != "gguf":
        raise UserError(f"--to {own.to} looks like a GGUF file; add --format gguf")
    if target.exists() and (kind == "file" or target.is_file() or any(target.iterdir())):
        raise UserError(f"--to {own.to} exists; name a new {kind}")
    if os.path.ismount(target):
        raise UserError(f"--to {own.to} is a mount point; name a new {kind} within it")
    if file := next((parent for parent in target.parents if parent.is_file()), None):
        raise UserError(f"--to {own.to} cannot be made, since {file} is a file")
    return target


def _write_folder(
    folder: Path, source: ModelSource, writer: ModelWriter, dtype: torch.dtype, own: ExportArguments
) -> None:
    stored, config = source.tensors(), source.config
    if own.format == "meta":
        write_meta(folder, config, stored, dtype, own.shards, is_byte_level(writer.tokenizer))
        writer.write_tokenizer(folder)
        return
    writer.write(folder, ((name, stored(name)) for name in shapes_of(config)), dtype)
    (folder / "README.md").write_text(model_card(Path(own.to or "").name, source), encoding="utf-8")


def _check_reloaded(folder: Path, source: ModelSource, dtype: torch.dtype) -> None:
    written, stored = open_source(ModelArguments(source=str(folder))), source.tensors()
    found = probe(written.config, written.tensors())
    if not found.isfinite().all():
        raise UserError("the written model's logits are not finite; in fp16, try --dtype bf16")
    expected = probe(source.config, lambda name: stored(name).to(dtype))
    if not torch.allclose(found, expected, rtol=1e-4, atol=1e-4):
        raise RunError("the written model does not give the source's logits, so it is not kept")
    log.info("Reloaded: its logits are the source's, at this precision.")
