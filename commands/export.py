"""`export`: a model alone, with any adapter merged in, for other programs."""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

import torch

from config.arguments import ModelArguments, RunArguments
from config.errors import RunError, UserError
from config.files import drafted, made
from config.logs import log
from config.verbs import ExportArguments
from data.checksums import OutputFolder
from data.tokens.encoding import Encoder
from data.tokens.tokenizer import is_byte_level
from model.formats.adapter import Adapted
from model.formats.gguf_file import write_gguf
from model.formats.gguf_tokenizer import GgufVocabulary
from model.formats.go_template import go_template
from model.formats.meta_writer import write_meta
from model.formats.probing import probe
from model.formats.source import ModelSource
from model.vocabulary import trained_vocabulary
from model.weights import DTYPES, Stored, shapes_of
from model.writers import ModelWriter
from parallel.ranks import alone
from runs.report.model_card import model_card
from runs.sources import open_source
from tasks import TASKS


def run(args: RunArguments, own: ExportArguments) -> None:
    dtype = own.dtype or ("f16" if own.format == "gguf" else "fp32")
    dtype = "fp16" if dtype == "f16" else dtype
    if dtype == "q8_0" and own.format != "gguf":
        raise UserError("--dtype q8_0 needs --format gguf")
    if own.shards > 1 and own.format != "meta":
        raise UserError("--shards needs --format meta")
    target = _new_target(own)
    source = open_source(args.model)
    if source.quantized and not source.belongs_in_four_bits:
        raise UserError(
            f"--model.quantize nf4 would make {args.model.source} worse but no smaller, since an "
            "export is never in 4 bits. For a small file, give --format gguf --dtype q8_0"
        )
    writer = ModelWriter(source.config, trained_vocabulary(args.data, source), source)

    with alone().together(f"writing {target}"), made(target.parent):
        if own.format == "gguf":
            _write_gguf(target, writer, source.tensors(), dtype)
        else:
            with drafted(target) as draft:
                draft.mkdir()
                _write_folder(draft, source, writer, DTYPES[dtype], own)
                _check_reloaded(draft, source, DTYPES[dtype])
    name = re.sub(r"[^\w.-]+", "-", target.name.removesuffix(".gguf"), flags=re.ASCII).strip("-.")
    log.info("To upload it: hf upload --private %s %s", name or "model", shlex.quote(str(target)))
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
        byte_level = is_byte_level(writer.vocabulary.tokenizer)
        write_meta(folder, config, stored, dtype, own.shards, byte_level)
        writer.write_tokenizer(folder)
        return
    writer.write(OutputFolder(folder), ((name, stored(name)) for name in shapes_of(config)), dtype)
    card = model_card(Path(own.to or "").name, source, {name: t.about for name, t in TASKS.items()})
    (folder / "README.md").write_text(card, encoding="utf-8")


def _check_reloaded(folder: Path, source: ModelSource, dtype: torch.dtype) -> None:
    written, stored = open_source(ModelArguments(source=str(folder))), source.tensors()
    found = probe(written.config, written.tensors())
    if not found.isfinite().all():
        raise UserError("the written model's logits are not finite; in fp16, try --dtype bf16")
    if isinstance(stored, Adapted) and dtype == torch.float32:  # As it was trained, unmerged.
        expected = probe(source.config, replace(stored, merges=(False, True)), stored.update)
        tolerance = 1e-3 * float(expected.abs().max())
    else:
        expected, tolerance = probe(source.config, lambda name: stored(name).to(dtype)), 1e-4
    if not torch.allclose(found, expected, rtol=1e-4, atol=tolerance):
        raise RunError("the written model does not give the source's logits, so it is not kept")
    log.info("Reloaded: its logits are the source's, at this precision.")


def _write_gguf(target: Path, model: ModelWriter, stored: Stored, dtype: str) -> None:
    tokenizer, modelfile = model.vocabulary.tokenizer, target.with_name(f"{target.name}.Modelfile")
    if modelfile.exists():
        raise UserError(f"{modelfile} exists; remove it, or name another file with --to")
    encoder = Encoder(tokenizer, special_tokens_in_text=False)
    if tokenizer.chat_template:
        opening = encoder.chat_prompt([{"role": "user", "content": "Hello"}])
    else:
        opening = encoder.text_prompt("Hello")
    vocabulary = GgufVocabulary(tokenizer, model.vocabulary.stop_ids, opening)
    with drafted(target) as draft:
        write_gguf(draft, target.stem, model.config, stored, vocabulary, dtype)
    log.info("Written in %s. For llama.cpp: llama-cli -m %s", dtype, shlex.quote(str(target)))

    if not tokenizer.chat_template:
        return
    bos = tokenizer.bos_token if vocabulary.adds_bos else ""
    if template := go_template(tokenizer, vocabulary.lead, without=bos):
        modelfile.write_text(f'FROM "./{target.name}"\nTEMPLATE """{template}"""\n', "utf-8")
        log.info("For Ollama: ollama create NAME -f %s", shlex.quote(str(modelfile)))
    else:
        log.warning("llama.cpp can run this chat template, but Ollama needs a TEMPLATE from you")
