"""The usual names of columns, and the turns that a row's columns stand for."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import cycle

from config.arguments import DataArguments
from config.errors import UserError
from data.files.table import SURE, Table
from data.records import messages
from data.records.fields import FORMATTED, Note, Row, as_text, is_blank, plain_name
from data.records.messages import Conversation, Message, build_conversation, read_turns, structured

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "instruction", "query")
RESPONSES = ("completion", "response", "answer", "output")
CONTEXTS = ("input", "context")
SYSTEMS = ("system", "system_prompt", "system_message")
USUAL = {
    *(*MESSAGES, *PROMPTS, *RESPONSES, *CONTEXTS, *SYSTEMS),
    *("text", "reply", "problem", "chosen", "rejected", "input_ids"),
}
GENERATED = {"record", "prompt", "reply", "cut_short"}  # As the generate verb writes them.
ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t"}
SLOT = re.compile("|".join([*map(re.escape, ESCAPES), r"\{([^{}]+)\}"]))
LIKE_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value|tool_calls)["']\s*:""")
NAMES_A_ROLE = re.compile(
    rf"""["'](role|from)["']\s*:\s*["']({"|".join(messages.ROLES)})["']""", re.I
)
# How the common chat templates open a user's turn, and a reply.
OPENS_CHAT = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>|<｜begin▁of▁sentence｜>)?\s*(<\|im_start\|>|\[INST\]|"
    r"<\|start_header_id\|>|<\|(system|user)\|>|<start_of_turn>|<｜User｜>)"
)
OPENS_REPLY = re.compile(
    r"(<\|im_start\|>|<\|start_header_id\|>)assistant|\[/INST\]|<\|assistant\|>|"
    r"<start_of_turn>model|<｜Assistant｜>"
)


@dataclass(frozen=True)
class Columns:
    """The columns to read, by their plain names: those that the user named, or recognised ones.
    With them goes what else the user said of how a row is read."""

    text: str | None = None
    messages: str | None = None
    prompt: str | None = None
    response: str | None = None
    system: str | None = None
    reasoning: str | None = None
    ignored: tuple[str, ...] = ()
    prompt_format: str | None = None  # Then the prompt's column is one that this fills.
    default_system: str | None = None
    sheet: str | None = None

    @classmethod
    def named_in(cls, args: DataArguments) -> "Columns":
        if args.prompt_format and (args.prompt_field or args.text_field or args.messages_field):
            raise UserError("--data.prompt_format makes the prompt; name no other column for it")
        if args.prompt_format and not any(found[1] for found in SLOT.finditer(args.prompt_format)):
            raise UserError("--data.prompt_format names no column; write one as {Message}")
        prompt = FORMATTED if args.prompt_format else args.prompt_field
        names = (args.text_field, args.messages_field, prompt, args.response_field)
        if sum(map(bool, (*names[:2], any(names[2:])))) > 1:
            raise UserError(
                "give only one of --data.text_field, --data.messages_field, "
                "and --data.prompt_field with --data.response_field"
            )
        text, messages, prompt, response, system, reasoning = (
            name and plain_name(name) for name in (*names, args.system_field, args.reasoning_field)
        )
        ignored = tuple(sorted(map(plain_name, args.ignore_fields or [])))
        more = args.prompt_format, args.system, args.sheet
        return cls(text, messages, prompt, response, system, reasoning, ignored, *more)

    @property
    def shape(self) -> dict[str, str]:
        """The columns that decide what a record is."""
        kinds = ("text", "messages", "prompt", "response")
        return {kind: name for kind in kinds if (name := getattr(self, kind))}

    @property
    def table(self) -> Table:
        """A cell may be a usual name by chance, but hardly one that the user gave."""
        slots = (plain_name(slot[1]) for slot in SLOT.finditer(self.prompt_format or "") if slot[1])
        given = {*self.shape.values(), *slots}

        def names_in(cells: list[str]) -> Counter[str]:
            names = set(map(plain_name, cells))
            return Counter(dict.fromkeys(names & USUAL, 1) | dict.fromkeys(names & given, SURE))

        return Table(self.sheet, names_in)


def format_prompt(row: Row, named: Columns) -> Row:
    """In one pass over the format, so a cell's own braces stay as they are."""
    if not named.prompt_format:
        return row
    cells = []

    def filled(slot: re.Match[str]) -> str:
        if not slot[1]:
            return ESCAPES[slot[0]]
        if (name := plain_name(slot[1])) not in row:
            columns = ", ".join(repr(name[:40]) for name in row.header[:30])
            raise UserError(f"--data.prompt_format has {slot[0]}, but the columns are {columns}")
        cells.append(as_text(row.take(name), name))
        return cells[-1]

    row.values[FORMATTED] = SLOT.sub(filled, named.prompt_format)
    row.header = (*row.header, FORMATTED)
    if all(map(is_blank, cells)):
        raise UserError("every column of --data.prompt_format is empty")
    if any(map(is_blank, cells)):
        row.note(Note.BLANK_SLOT)
    return row


def unpack_messages(row: Row, name: str) -> None:
    """Read a prompt or a reply as messages if it is their JSON, or their Python spelling."""
    text = None if name == FORMATTED else row.values.get(name)
    if not (isinstance(text, str) and LIKE_MESSAGES.match(text) and NAMES_A_ROLE.search(text)):
        return
    try:
        value = structured(text, name)
    except UserError:
        if text.lstrip().startswith("[") and "}]" not in text:  # Cut short, as by a spreadsheet.
            raise
        return
    turns = value if isinstance(value, list) else [value]
    if all(isinstance(t, dict) and t.keys() & {"content", "value", "tool_calls"} for t in turns):
        row.values[name] = turns
        row.note(Note.UNPACKED)


def prompt_turns(
    row: Row, column: str, spoken_for: Collection[str | None] = (), alone: bool = False
) -> list[Message]:
    """Earlier turns, then the prompt with Alpaca's input and Dolly's context; or it `alone`."""
    unpack_messages(row, column)
    prompt = row.take(column)
    if not isinstance(prompt, list):
        contexts = () if alone or column == FORMATTED else CONTEXTS
        extras = [name for name in contexts if name not in (column, *spoken_for)]
        parts = [as_text(row.take(name), name) for name in (column, *extras)]
        if all(map(is_blank, parts)):
            raise UserError(f"{column} is empty; fill it in, or remove the record")
        prompt = [{"role": "user", "content": "\n\n".join(p for p in parts if not is_blank(p))}]
    history = [] if alone else _history_turns(row)
    return [*history, *(turn | {"weight": 0} for turn in read_turns(row, prompt, column))]


def reply_turns(row: Row, column: str, named: Columns) -> list[Message]:
    unpack_messages(row, column)
    if is_blank(reply := row.take(column)):
        raise UserError(f"{column} is empty; fill it in, or remove the record")
    if isinstance(reply, dict) and {"role", "from"} & {plain_name(key) for key in reply}:
        reply = [reply]
    if not isinstance(reply, list):
        reply = [{"role": "assistant", "content": as_text(reply, column)}]
    return read_turns(row, reply, column, named.reasoning)


def refuse_formatted(row: Row, prompt: str, reply: str) -> None:
    texts = [text for name in (prompt, reply) if isinstance(text := row.values[name], str)]
    if len(texts) == 2 and OPENS_CHAT.match(texts[0]) and OPENS_REPLY.search("".join(texts)):
        raise UserError(
            f"{prompt} is already formatted by a chat template, and would go through one again. "
            "Give the bare messages; or join the prompt and its reply into one text, and add "
            "--data.special_tokens_in_text"
        )


def with_system(row: Row, turns: list[Message], named: Columns) -> list[Message]:
    for name in [named.system] if named.system else SYSTEMS:
        system = {"role": "system", "content": as_text(row.take(name), name), "weight": 1}
        there = [turn | {"weight": 1} for turn in turns[:1]]
        if not is_blank(system["content"]) and system not in there:
            turns = [system, *turns]
    if named.default_system and turns and turns[0]["role"] != "system":
        turns = [{"role": "system", "content": named.default_system, "weight": 1}, *turns]
    return turns


def conversation_of(row: Row, turns: list[Message], named: Columns) -> Conversation:
    tools = messages.read_tools(row.take("tools", "functions"))
    return build_conversation([dict(turn) for turn in with_system(row, turns, named)], tools)


def _history_turns(row: Row) -> list[Message]:
    pairs = [] if is_blank(value := row.take("history")) else structured(value, "history")
    if isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs):
        roles = cycle(("user", "assistant"))
        pairs = [{"role": next(roles), "content": text} for pair in pairs for text in pair]
    return read_turns(row, pairs, "history")
