"""A tokenizer in GGUF's terms. llama.cpp has its own code for each kind, so others are refused."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gguf import GGUFWriter, TokenType
from transformers import PreTrainedTokenizerFast

from config.errors import UserError

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way of splitting text into words before byte-level BPE.
SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (LLAMA3_WORDS, "bytes"): "llama-bpe",
    (LLAMA3_WORDS.replace("{1,3}", ""), "bytes"): "qwen2",
}
SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
# LLaMA 2's first converted tokenizers put a space before every stretch of text.
LEGACY = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES]}


@dataclass(frozen=True)
class GgufVocabulary:
    tokenizer: PreTrainedTokenizerFast
    stop_ids: list[int]
    opening: list[int]  # The ids of a prompt as the model was trained to see it.

    @cached_property
    def spec(self) -> dict[str, Any]:
        return json.loads(self.tokenizer.backend_tokenizer.to_str())

    @property
    def adds_bos(self) -> bool:
        """A chat template that writes no BOS was trained without one."""
        first = self.tokenizer.backend_tokenizer.encode("a").ids[:1]
        return first == self.opening[:1] == [self.tokenizer.bos_token_id]

    @property
    def lead(self) -> str:
        """What to put before the chat template, in place of SentencePiece's leading space."""
        first = self.tokenizer.convert_ids_to_tokens(self.opening[0])
        return " " if first.startswith("▁") and not self._adds_spaces() else ""

    def add_to(self, writer: GGUFWriter, size: int) -> None:
        spec = self.spec
        model, added = spec["model"], {token["id"]: token for token in spec["added_tokens"]}
        if model["type"] != "BPE" or any(t["lstrip"] or t["rstrip"] for t in added.values()):
            raise _refused("it is no BPE, or has tokens that swallow the spaces beside them")
        known = {index: token for token, index in self.tokenizer.get_vocab().items()}
        tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]

        def type_of(index: int) -> TokenType:
            if index in added:
                return TokenType.CONTROL if added[index]["special"] else TokenType.USER_DEFINED
            if model["byte_fallback"] and re.fullmatch(r"<0x[0-9A-F]{2}>", tokens[index]):
                return TokenType.BYTE
            return TokenType.NORMAL if index in known else TokenType.UNUSED

        writer.add_token_list(tokens)
        writer.add_token_types([type_of(index) for index in range(size)])
        if model["byte_fallback"]:
            self._add_sentencepiece(writer, tokens)
        else:
            _add_byte_level(writer, spec)
        self._add_special(writer)
        if templates := self.tokenizer.chat_template:
            lead = "{{ ' ' }}" if self.lead else ""
            named = {"default": templates} if isinstance(templates, str) else templates
            writer.add_chat_template([{"name": n, "template": lead + t} for n, t in named.items()])

    def _add_sentencepiece(self, writer: GGUFWriter, tokens: list[str]) -> None:
        # llama.cpp merges the pair that makes the token of the highest score.
        merges = reversed([*enumerate(self.spec["model"]["merges"])])
        ranks = {"".join(pair): rank for rank, pair in merges}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, 1e9)) for token in tokens])
        writer.add_add_space_prefix(self._adds_spaces())

    def _adds_spaces(self) -> bool:
        """llama.cpp's space also follows each special token, which would not do for most chats."""
        splitter, normalizer = self.spec["pre_tokenizer"] or {}, self.spec["normalizer"]
        if splitter.get("type") == "Metaspace" and not splitter["split"] and not normalizer:
            spaces = splitter["prepend_scheme"]
        elif not splitter and normalizer in (LEGACY, SPACES):
            spaces = "always" if normalizer == LEGACY else "never"
        else:
            raise _refused("it normalises or splits text as LLaMA's SentencePiece does not")
        return spaces == "always" or (spaces == "first" and not self.tokenizer.chat_template)

    def _add_special(self, writer: GGUFWriter) -> None:
        stops = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        if len(self.stop_ids) > len(stops):
            raise _refused(f"the model has {len(self.stop_ids)} stop tokens, and GGUF holds three")
        for add, index in zip(stops, self.stop_ids, strict=False):
            add(index)
        bos = self.tokenizer.bos_token_id
        writer.add_bos_token_id(self.stop_ids[0] if bos is None else bos)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        if self.tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(self.tokenizer.unk_token_id)


def _add_byte_level(writer: GGUFWriter, spec: dict[str, Any]) -> None:
    splitter, merges = spec["pre_tokenizer"] or {}, spec["model"]["merges"]
    steps = tuple(map(_step_name, splitter.get("pretokenizers", [splitter])))
    # With no merges, as in the bytes tokenizer, it does not matter where words end.
    name = "gpt-2" if steps == ("bytes",) and not merges else SPLITTERS.get(steps)
    # llama.cpp leaves out Qwen's NFC, which changes no text as keyboards write it.
    normalises = spec["normalizer"] not in (None, {"type": "NFC"} if name == "qwen2" else None)
    if not name or normalises or spec["model"]["ignore_merges"] != (name == "llama-bpe"):
        raise _refused("it splits text as none of GPT-2's, SmolLM's, LLaMA 3's and Qwen's do")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    # llama.cpp insists on a merge. This one can never apply.
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["no merges"])


def _step_name(step: dict[str, Any]) -> str:
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else "bytes"
    if step.get("type") == "Digits" and step["individual_digits"]:
        return "digits"
    return step["pattern"].get("Regex", "") if step.get("behavior") == "Isolated" else ""


def _refused(why: str) -> UserError:
    return UserError(f"--format gguf cannot hold this tokenizer so that llama.cpp agrees: {why}")
