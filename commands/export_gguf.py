"""`export --format gguf`: the file and, for a chat model, a Modelfile for Ollama beside it."""

import shlex
from pathlib import Path

from config.errors import UserError
from config.logs import log
from data.encoding import Encoder
from data.go_template import go_template
from model.formats.gguf_file import write_gguf
from model.formats.gguf_tokenizer import Vocabulary
from model.weights import Stored
from trainer.writers import ModelWriter


def export_gguf(draft: Path, target: Path, model: ModelWriter, stored: Stored, dtype: str) -> None:
    tokenizer, modelfile = model.tokenizer, target.with_name(f"{target.name}.Modelfile")
    if modelfile.exists():
        raise UserError(f"{modelfile} exists; remove it, or name another file with --to")
    encoder = Encoder(tokenizer, special_tokens_in_text=False)
    if tokenizer.chat_template:
        opening = encoder.chat_prompt([{"role": "user", "content": "Hello"}])
    else:
        opening = encoder.text_prompt("Hello")
    vocabulary = Vocabulary(tokenizer, model.stop_ids, opening)
    write_gguf(draft / target.name, target.stem, model.config, stored, vocabulary, dtype)
    (draft / target.name).replace(target)
    log.info("Written in %s. For llama.cpp: llama-cli -m %s", dtype, shlex.quote(str(target)))

    if not tokenizer.chat_template:
        return
    bos = tokenizer.bos_token if vocabulary.adds_bos else ""
    if template := go_template(tokenizer, vocabulary.lead, without=bos):
        modelfile.write_text(
            f'FROM "./{target.name}"\nTEMPLATE """{template}"""\n', encoding="utf-8"
        )
        log.info("For Ollama: ollama create NAME -f %s", shlex.quote(str(modelfile)))
    else:
        log.warning("llama.cpp can run this chat template, but Ollama needs a TEMPLATE from you")
