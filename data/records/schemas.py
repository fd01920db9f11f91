"""What a record is, from its columns: text, a conversation, or a preference pair."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from config.errors import UserError
from data.records import rows
from data.records.fields import FORMATTED, Note, Row, as_text, as_truth, plain_name
from data.records.messages import Conversation, build_conversation, read_turns, take_reasoning
from data.records.pairs import Replies, is_pair, read_pair
from data.records.prompts import Question, read_question
from data.records.rows import MESSAGES, RESPONSES, Columns, conversation_of
from data.records.token_ids import TokenIds, read_token_ids

FIELD_OPTIONS = (
    "--data.text_field, --data.messages_field, or --data.prompt_field with --data.response_field"
)


class RecordKind(NamedTuple):
    """What a task trains on."""

    name: str
    read: Callable[[Row, Columns], str | TokenIds | Conversation | Replies | Question]
    documents: int = 1  # In an example.


def read_chat_or_text(row: Row, named: Columns) -> str | TokenIds | Conversation:
    if not named.shape and is_pair(row):
        raise UserError(
            f"this is a preference pair; add --task dpo or --task reward, or choose {FIELD_OPTIONS}"
        )
    # Beside their text, bare ids may be another tokenizer's. Labels say what the text cannot.
    as_ids = "input_ids" in row and not named.shape
    if as_ids and (row.find("labels") or not row.find("text", *MESSAGES, *RESPONSES)):
        return read_token_ids(row)
    found = recognise(row.header, named)
    if found.text:
        return as_text(row.take(found.text), found.text)
    chat = _read_chat(row, found, named)
    last = next(message for message in reversed(chat.messages) if message["role"] == "assistant")
    # Such a column is no reasoning, whatever it is called.
    shape = {name: row.values.pop(name) for name in found.shape.values()}
    if "reasoning_content" not in last and (thought := take_reasoning(row, named.reasoning)):
        last["reasoning_content"] = thought
    row.values |= shape
    if found.response == "reply" and as_truth(row.take("cut_short")):
        chat.cut_short = True
        row.note(Note.CUT_SHORT)
    if last is not chat.messages[-1]:
        row.note(Note.UNANSWERED)
    if len(chat.trained) < sum(message["role"] == "assistant" for message in chat.messages):
        row.note(Note.UNSCORED)
    return chat


CHATS_OR_TEXT = RecordKind("chats or text", read_chat_or_text)
PAIRS = RecordKind("preference pairs", read_pair, documents=2)
PROMPTS = RecordKind("prompts", read_question)


@lru_cache(maxsize=1024)
def recognise(header: tuple[str, ...], named: Columns) -> Columns:
    names = set(map(plain_name, header)) - set(named.ignored)
    shown = (repr(name[:40]) for name in header[:30] if name != FORMATTED)
    found = f"the columns are {', '.join(shown)}"

    def among(kind: str, usual: tuple[str, ...]) -> list[str]:
        chosen = named.shape.get(kind)
        if chosen and chosen not in names:
            raise UserError(f"--data.{kind}_field is {chosen!r}, but {found}")
        spoken_for = named.system, named.reasoning
        return [chosen] if chosen else [n for n in usual if n in names and n not in spoken_for]

    prompts = among("prompt", rows.PROMPTS) or among("prompt", ("input",))
    usual = ("reply",) if names >= rows.GENERATED else RESPONSES
    responses = among("response", usual) or among("response", ("reply",))
    shapes = [Columns(text=name) for name in among("text", ("text",))]
    shapes += [Columns(messages=name) for name in among("messages", MESSAGES)]
    shapes += [Columns(prompt=p, response=r) for p in prompts for r in responses if p != r]
    shapes = [shape for shape in shapes if named.shape.keys() <= shape.shape.keys()]
    if len(shapes) > 1 and usual == RESPONSES and not named.response:
        shapes = [shape for shape in shapes if shape.response != "reply"]
    if not shapes and named.prompt:
        raise UserError(f"{found}; name the reply's with --data.response_field")
    if not shapes:
        raise UserError(
            f"{found}, which is no known shape. Name the columns with {FIELD_OPTIONS}; "
            "--data.prompt_format joins several into a prompt. "
            "A table needs a header, which is then found below any title"
        )
    if len(shapes) > 1:
        ways = " or as ".join(" + ".join(shape.shape.values()) for shape in shapes)
        raise UserError(f"{found}, which could be read as {ways}. Choose with {FIELD_OPTIONS}")
    return shapes[0]


def _read_chat(row: Row, found: Columns, named: Columns) -> Conversation:
    if found.messages:
        turns = read_turns(row, row.take(found.messages), found.messages, named.reasoning)
        return conversation_of(row, turns, named)
    assert found.prompt and found.response
    rows.refuse_formatted(row, found.prompt, found.response)
    # Two named columns are the whole exchange. Only Alpaca's instruction is incomplete by itself.
    alone = bool(named.prompt and named.response) and found.prompt != "instruction"
    spoken_for = (found.response, named.system, named.reasoning)
    turns = rows.prompt_turns(row, found.prompt, spoken_for, alone)
    turns += rows.reply_turns(row, found.response, named)
    if alone:
        return build_conversation(rows.with_system(row, turns, named), None)
    return conversation_of(row, turns, named)
