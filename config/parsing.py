"""From a command line and a YAML or JSON file to checked argument dataclasses."""

import argparse
import difflib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from config.arguments import RunArguments, options
from config.arguments.hints import HINTS
from config.checks import check_limits, check_training
from config.deepspeed_file import DeepSpeedFile
from config.defaults import AUTO, with_defaults
from config.errors import UserError
from config.files import RUN_FILE, is_run_folder, without_repeats
from config.launchers import rank_count

RECIPES = Path(__file__).parent / "recipes"
LISTS, NUMBERS, SHARES = list[str] | None, list[int] | None, list[float] | None
TEXTS = (str, str | None)
POSITIONAL = "runs"
NULL = "tag:yaml.org,2002:null"


def parse_training(argv: Sequence[str] | None, prog: str, about: str) -> RunArguments:
    flags = without_local_rank(sys.argv[1:] if argv is None else argv)
    args, _ = parse_arguments(flags or ["--config", "quickstart"], prog, about)
    if not args.data.train:
        raise UserError(
            "--data.train is missing: name a file, a folder or a hub data set. "
            "For a first try with no data, use --config quickstart"
        )
    return for_training(args, rank_count())


def for_training(args: RunArguments, ranks: int) -> RunArguments:
    """Checked arguments, with all that is known before any data or model is read."""
    args = with_defaults(args, ranks)
    if args.deepspeed_config and args.deepspeed_config != AUTO:
        args = DeepSpeedFile(args.deepspeed_config).adopt_into(args, ranks)
    check_training(args)
    return args


def parse_arguments(
    argv: Sequence[str], prog: str, about: str, verb: Any = None
) -> tuple[RunArguments, Any]:
    """The run's options, and those of `verb`, the dataclass of a verb's own.

    Every command takes every option, so that a run's config.yaml serves each verb.
    """
    if any(re.search("[\ud800-\udfff]", word) for word in argv):
        raise UserError("the command line is not UTF-8")
    own = {key: (group, spec) for key, group, spec in options(verb)} if verb else {}
    known = own | {key: (group, spec) for key, group, spec in options(RunArguments)}

    flags = _read_flags(argv, prog, about, known, (*own, *verb.also_reads) if verb else ("",))
    file = flags.pop("config", None)
    values = _read_file(file, known) if file else {}
    if file and is_run_folder(folder := Path(file).expanduser().resolve().parent):
        if verb:
            values["model.source"] = str(folder)  # Not what the run started from.
        if values.get("output_dir") in (None, _recorded_place(folder)):  # Unless it was edited.
            values["output_dir"] = str(folder)  # The run may have been moved or copied.
    if "train.epochs" in flags:
        values.pop("train.max_steps", None)  # It would override the flag.
    for key, value in (values | flags).items():
        spec = known[key][1]
        values[key] = _typed(key, spec.type, value, from_flag=key in flags)
        check_limits(key, values[key], spec.metadata["limits"])
    own_values = {key: values.pop(key) for key in own.keys() & values.keys()}
    given = frozenset(key for key, value in values.items() if value is not None)
    return RunArguments(given=given).with_settings(values), verb and verb(**own_values)


def without_local_rank(argv: Sequence[str]) -> list[str]:
    """The deepspeed launcher puts this flag first. The environment says the same."""
    return [word for word in argv if not re.fullmatch(r"--local[_-]rank=\d+", word)]


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def _read_flags(
    argv: Sequence[str], prog: str, about: str, known: dict[str, Any], shown: tuple[str, ...]
) -> dict[str, Any]:
    """The flags as typed. They get their types later, in the same way as a file's values."""
    parser = argparse.ArgumentParser(
        prog=prog,
        usage="%(prog)s [--config FILE] [--OPTION VALUE ...]",
        description=about,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    recipes = f"A YAML or JSON file, or a recipe: {', '.join(recipe_names())}. Flags win over it."
    parser.add_argument("--config", metavar="FILE", help=recipes)
    sections: dict[type, Any] = {}
    for key, (group, spec) in known.items():
        if type(group) not in sections:
            sections[type(group)] = parser.add_argument_group(group.__doc__)
        default = "" if spec.default is None else f" Default: {_as_typed(spec.default)}."
        text = spec.metadata["help"] + default if key.startswith(shown) else argparse.SUPPRESS
        if key == POSITIONAL:
            parser.usage = "%(prog)s RUN... [--to FILE]"
            parser.add_argument(key, nargs="*", metavar="RUN", help=text, default=[])
        else:
            sections[type(group)].add_argument(f"--{key}", help=text, **_flag_shape(spec.type))

    flags, unknown = parser.parse_known_args(argv)
    if unknown and not unknown[0].startswith("-"):
        raise UserError(f"{unknown[0]} is not an option; a model goes after --model.source")
    if unknown:
        raise UserError(_unknown(unknown[0].partition("=")[0], [f"--{key}" for key in known]))
    return vars(flags)


def _flag_shape(hint: Any) -> dict[str, Any]:
    if hint in (bool, bool | None):
        return {"nargs": "?", "const": "true", "metavar": "BOOL"}
    if hint == LISTS:
        return {"nargs": "+", "action": "extend", "metavar": "NAME"}
    if hint in (NUMBERS, SHARES):
        return {"nargs": "+", "action": "extend", "metavar": "NUMBER"}
    return {"metavar": _expected(hint) if get_origin(hint) is Literal else "VALUE"}


def _read_file(name: str, known: dict[str, Any]) -> dict[str, Any]:
    path = Path(name).expanduser()
    if not path.is_file():
        path = RECIPES / f"{name.removeprefix('config/recipes/').removesuffix('.yaml')}.yaml"
    if not path.is_file():
        raise UserError(f"--config {name} is no file, nor a recipe ({', '.join(recipe_names())})")
    try:
        text = path.read_text(encoding="utf-8-sig")
        # JSON is YAML, but for the tabs that it may be indented with.
        loader = yaml.SafeLoader(text.expandtabs() if path.suffix.lower() == ".json" else text)
        if not isinstance(tree := loader.get_single_node(), yaml.MappingNode):
            raise UserError("it must hold options and values, such as 'seed: 1'")
        nodes = without_repeats(_options_in(tree, loader, known))
        # A run's config.yaml lists values that followed from others. Unless edited, they do again.
        for key in [key for key in nodes if key.startswith("computed.")]:
            was, name = nodes.pop(key).value, key.removeprefix("computed.")
            if name in nodes and nodes[name].value == was:
                del nodes[name]
        for key in nodes.keys() - known.keys():
            raise UserError(_unknown(key, known))
        return {key: _value(key, node, loader, known[key][1].type) for key, node in nodes.items()}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"--config {name} cannot be read: {error}") from error
    except UserError as error:
        raise UserError(f"--config {name}: {error}") from error


def _options_in(
    section: yaml.MappingNode, loader: yaml.SafeLoader, known: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, yaml.Node]]:
    without_repeats((f"{prefix}{key.value}", node) for key, node in section.value)
    loader.flatten_mapping(section)  # What `<<` merges in may be overridden.
    for key, node in {f"{prefix}{key.value}": node for key, node in section.value}.items():
        if key in known or prefix or not (isinstance(node, yaml.MappingNode) or node.tag == NULL):
            yield key, node
        elif isinstance(node, yaml.MappingNode):
            yield from _options_in(node, loader, known, f"{key}.")


def _value(key: str, node: yaml.Node, loader: yaml.SafeLoader, hint: Any) -> Any:
    """Text keeps its spelling, where YAML would make 007 a number and no a switch."""
    if hint not in (*TEXTS, LISTS) or node.tag == NULL:
        return loader.construct_object(node, deep=True)
    items = node.value if hint == LISTS and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise UserError(f"{key} must be text; put text with brackets or a colon in quotes")
    # JSON writes a character beyond 16 bits as two escapes.
    texts = [item.value.encode("utf-16", "surrogatepass").decode("utf-16") for item in items]
    return texts if hint == LISTS else texts[0]


def _recorded_place(run: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError):
        return json.loads((run / RUN_FILE).read_bytes())["settings"]["output_dir"]
    return None


def _typed(key: str, hint: Any, value: Any, from_flag: bool) -> Any:
    if hint in TEXTS and value is not None:
        # Text is never parsed: a prompt such as "a: b" or a folder named 007 stays as typed.
        may_be_null = from_flag and hint is not str and key != "prompt"
        return None if may_be_null and value == "null" else value
    if hint == LISTS and value is not None:
        if len(value) == 1 and _is_bracketed_list(key, value[0]):
            value = [name.strip(" \"'") for name in value[0][1:-1].split(",") if name.strip()]
        return None if not value or (from_flag and value == ["null"]) else value
    if value in (None, "null", ["null"]) and type(None) in get_args(hint):
        return None
    try:
        return _converted(get_args(hint)[0] if type(None) in get_args(hint) else hint, value)
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"--{key} is {value!r}, but must be {_expected(hint)}") from error


def _converted(kind: Any, value: Any) -> Any:
    if kind in (int, float):
        return kind(str(value))
    if (container := get_origin(kind)) in (list, tuple):
        listed = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        found = container(map(get_args(kind)[0], re.findall(r"[^\s,\[\]]+", listed)))
        fits = container is list or len(found) == len(get_args(kind))
    elif container is Literal:
        found, fits = str(value).lower(), str(value).lower() in get_args(kind)
    else:
        found = yaml.safe_load(value) if isinstance(value, str) else value
        fits = kind is not str and isinstance(found, container or kind)
    if not fits:
        raise ValueError(value)
    return found


def _is_bracketed_list(key: str, text: str) -> bool:
    """[PAD] is a token, and a prompt or a folder may have brackets too."""
    if key in ("data.train", "data.eval", "lora.targets"):
        return bool(re.fullmatch(r"\[[^][]*\]", text)) and not os.path.exists(text)
    quoted = r"""\[\s*(["'])[^"',]+\1(\s*,\s*\1[^"',]+\1)*\s*\]"""
    return key.startswith("data.") and bool(re.fullmatch(quoted, text))


def _expected(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return "{" + ",".join(get_args(hint)) + "}"
    if get_args(hint) and get_origin(get_args(hint)[0]) is Literal:
        return _expected(get_args(hint)[0])
    if hint == NUMBERS:
        return "a list of whole numbers, such as '[0,1]'"
    if hint == SHARES:
        return "a list of numbers, such as 0.7 0.3"
    if get_origin(hint) is tuple:
        return "two numbers in brackets, such as '[0.9, 0.95]'"
    kinds = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    return kinds.get((get_args(hint) or (hint,))[0], "a mapping")


def _as_typed(value: Any) -> str:
    return str(list(value) if isinstance(value, tuple) else value).lower()


def _unknown(name: str, known: Iterable[str]) -> str:
    if name in ("--num_gpus", "--nproc_per_node"):
        return f"{name} is the launcher's option, so it goes before train.py; plan takes --devices"
    if hint := HINTS.get(name.lstrip("-").rpartition(".")[2].replace("-", "_")):
        return f"{name} is not an option; {hint}"
    keys = list(known)
    same_end = [key for key in keys if key.endswith("." + name.lstrip("-").rpartition(".")[2])]
    close = same_end or difflib.get_close_matches(name, keys, n=1)
    hint = f"did you mean {' or '.join(close)}?" if close else "--help lists them"
    return f"{name} is not an option; {hint}"
