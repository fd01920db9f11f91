"""From what the user named (files, folders, globs, hub data sets) to a list of files."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal, TypeVar

import xxhash

from config.errors import UserError
from config.files import is_run_folder
from config.logs import log
from data.files.cache_entries import cache_folder, cached
from data.files.hub import downloaded, fetch, files_by_split, remote_files
from data.files.remote import File, find_urls
from data.files.stamps import size_of
from data.model_hub import HUB_NAME
from data.records.readers import FORMATS, WORKBOOK, format_of, is_arrow_folder, is_running_text

F = TypeVar("F", bound=File)
SPARE_WORKBOOK = "a workbook beside other data"
ABOUT = ("readme", "license", "dataset_info")
PYTHON_REFERENCE = "python-reference"
TRAIN_SPLITS = ("train", "training")
EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test", "testing")
SPLITS = {name: name for name in (*TRAIN_SPLITS, *EVAL_SPLITS)} | {
    **{"training": "train", "testing": "test", "valid": "validation", "val": "validation"},
    **{"holdout": "test", "heldout": "test", "devtest": "test"},
}
ONLY_AS_WHOLE_NAME = {"tests": "test", "evals": "eval", "evaluation": "eval"}
LARGE_BYTES, MANY_FILES = 5 * 10**8, 32
HINT = "With --data.stream, training starts at once."
FILLER_WORD = re.compile(r"(data|sets?|split|of|v)+$")


@dataclass(frozen=True)
class Source:
    name: str
    files: Sequence[File]  # And Arrow folders, in the order in which they are read.
    left_out: Mapping[Any, str] = field(default_factory=dict)  # Files, each with the reason.


@dataclass(frozen=True)
class Selection:
    """Which part of a source that has several."""

    role: str  # "train" or "eval"
    split: str | None = None
    config: str | None = None
    reading: Literal["whole", "start", "stream"] = "whole"  # Only a whole one is downloaded.

    @property
    def wanted(self) -> tuple[str, ...]:
        usual = TRAIN_SPLITS if self.role == "train" else EVAL_SPLITS
        return (self.split,) if self.split else usual

    def choose(self, source: str, splits: list[str]) -> str:
        for name in self.wanted:
            if name in splits:
                return name
        if len(splits) == 1 and not self.split:
            return splits[0]
        option = "--data.split" if self.role == "train" else "--data.eval_split"
        raise UserError(f"{source} has the splits {', '.join(splits)}; choose one with {option}")


def find_source(name: str, selection: Selection) -> Source:
    path, option = Path(name).expanduser(), f"--data.{selection.role}"
    if "://" in name:
        return _urls(name, selection)
    if path.is_dir():
        return _folder(path, selection)
    if path.is_file():
        if selection.split:
            raise UserError(f"{name} is one file, so it has no split {selection.split}")
        if not format_of(path):
            raise UserError(f"{option} {name} must end in one of {', '.join(FORMATS)}")
        return Source(name, [path])
    if name == PYTHON_REFERENCE:
        return Source(name, [_python_reference()])
    if matches := sorted(map(Path, glob.glob(str(path), recursive=True)), key=str):
        return _matches(name, matches, selection)
    if HUB_NAME.fullmatch(name) and not format_of(path):
        return _hub_data(name, selection)
    raise UserError(f"{option} {name} names no data file")


def short_names(sources: Sequence[Source]) -> list[str]:
    """Each one's file or folder name without extensions, with as many folders as set it apart."""
    paths = []
    for source in sources:
        *folders, last = source.name.partition("?")[0].rstrip("/").split("/")
        stem = last.partition(".")[0].replace("*", "").strip("-_")
        paths.append([part for part in (*folders, stem) if part and "*" not in part] or [last])
    names = []
    for number, parts in enumerate(paths):
        others = [other for other in paths if other != parts]
        depth = next(n for n in count(1) if all(other[-n:] != parts[-n:] for other in others))
        repeats = paths[:number].count(parts)
        names.append("/".join(parts[-depth:]) + f"-{repeats + 1}" * bool(repeats))
    return names


def hint_at_streaming(files: Sequence[File]) -> None:
    if (size := sum(map(size_of, files))) >= LARGE_BYTES:
        log.warning(
            "the data has %.1f GB, which is all read before the first step. %s", size / 1e9, HINT
        )


def split_of(path: Path) -> str:
    """The split that a folder on the path is named after, or else the last such word in it."""
    found = ""
    for part in path.parts:
        stem = part.partition(".")[0] or part
        if whole := (SPLITS | ONLY_AS_WHOLE_NAME).get(stem.lower()):
            return whole
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\d[kmb])(?=test|train)", " ", stem).lower()
        spaced = re.sub(r"(?<=held|hold)[\W_](?=out)", "", spaced)
        words = [w for word in re.findall("[a-z]+", spaced) if (w := FILLER_WORD.sub("", word))]
        words += re.findall("[a-z]+", part.lower().partition(".")[2])[:-1]  # As in wiki.test.txt.
        for index, word in enumerate(words):
            if word in SPLITS and (word != "dev" or index in (0, len(words) - 1)):  # Not web-dev-x.
                found = SPLITS[word]
    return found


def _folder(folder: Path, selection: Selection) -> Source:
    if is_arrow_folder(folder) and not selection.split:
        return Source(str(folder), [folder])
    if (folder / "dataset_dict.json").is_file():
        parts = {part.name: [part] for part in sorted(folder.iterdir()) if is_arrow_folder(part)}
        return _one_split(str(folder), parts, selection.choose(str(folder), list(parts)), {})
    card = folder / "README.md"
    if selection.config or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        return _hub_data(str(folder), selection)
    if reason := _no_data(folder):
        raise UserError(f"--data.{selection.role} {folder} is {reason}, not data")

    found = _without_spare_workbooks(dict(sorted(_walk(folder))))
    if not all(is_running_text(file) for file, reason in found.items() if not reason):
        about = (f for f in found if f.stem.lower() in ABOUT)
        found |= dict.fromkeys(about, "describes the data")
    return _by_split(str(folder), folder, found, selection)


def _matches(pattern: str, paths: list[Path], selection: Selection) -> Source:
    found = {}
    for path in (path for path in paths if path.is_file() or is_arrow_folder(path)):
        unnamed = (folder for folder in path.parents if not pattern.startswith(f"{folder}/"))
        found[path] = "in a run folder" if any(map(is_run_folder, unnamed)) else _no_data(path)
    if all((found := _without_spare_workbooks(found)).values()):
        raise UserError(f"--data.{selection.role} {pattern} names no data file")
    root = Path(os.path.commonpath([path.parent for path in found]))
    tests = [path for path in found if split_of(path.relative_to(root)) in EVAL_SPLITS]
    usable = [path for path, reason in found.items() if not reason]
    # A pattern that matches only such files is meant to.
    if selection.role == "train" and not selection.split and set(usable) - set(tests):
        found |= {path: found[path] or "named as eval data" for path in tests}
    elif selection.split:
        return _by_split(pattern, root, found, selection)
    files = [path for path, reason in found.items() if not reason]
    return Source(pattern, files, {path: reason for path, reason in found.items() if reason})


def _without_spare_workbooks(found: dict[F, str]) -> dict[F, str]:
    """Beside other data of its split, a workbook is more likely its origin, or notes on it."""
    usable = [file for file, reason in found.items() if not reason]
    books = [file for file in usable if format_of(file) == WORKBOOK]
    others = (Path(f.name) for f in usable if f not in books)
    taken = {split_of(name) for name in others if name.stem.lower() not in ABOUT} if books else ()
    return found | {f: SPARE_WORKBOOK for f in books if split_of(Path(f.name)) in taken}


def _by_split(name: str, root: Path, found: dict[Path, str], selection: Selection) -> Source:
    """Reading test.jsonl along with train.jsonl would train on the test set."""
    left_out = {path: reason for path, reason in found.items() if reason}
    if not (files := [path for path in found if path not in left_out]):
        raise UserError(f"{name} holds no file that ends in one of {', '.join(FORMATS)}")
    parts: dict[str, list[Path]] = {}
    for file in files:
        parts.setdefault(split_of(file.relative_to(root)), []).append(file)
    if not selection.split and (len(parts) == 1 or parts.keys().isdisjoint(EVAL_SPLITS)):
        return Source(name, files, left_out)
    if "" in parts:
        raise UserError(
            f"{name} is read by split, but {parts[''][0].name} is named after none; "
            f"give --data.{selection.role} the files, or a glob such as '{root}/*train*'"
        )
    usual = Selection(selection.role, SPLITS.get(selection.split or "", selection.split))
    if not usual.split and usual.role == "train" and "train" not in parts:
        usual = Selection("train", "train")
    return _one_split(name, parts, usual.choose(name, list(parts)), left_out)


def _one_split(
    name: str, parts: Mapping[str, Sequence[File]], chosen: str, left_out: dict[Path, str]
) -> Source:
    others = {f: f"the {split} split" for split in parts if split != chosen for f in parts[split]}
    return Source(name, parts[chosen], left_out | others)


def _walk(folder: Path) -> Iterator[tuple[Path, str]]:
    """Each file, with the reason why it is no data, if there is one."""
    for path in folder.iterdir():
        if path.name.startswith((".", "__")):
            continue
        if (reason := _no_data(path)) or not path.is_dir() or is_arrow_folder(path):
            yield path, reason
        else:
            yield from _walk(path)


def _no_data(path: Path) -> str:
    if not path.is_dir():
        is_lock = path.name.startswith("~$")  # Excel's, beside an open workbook.
        return "" if path.is_file() and format_of(path) and not is_lock else "no data format"
    if is_run_folder(path):
        return "a run folder"
    if any(path.glob("*.safetensors")) or any(path.glob("consolidated.*.pth")):
        return "a model"
    return "the cache" if path.resolve() == cache_folder().resolve() else ""


def _urls(name: str, selection: Selection) -> Source:
    if selection.split:
        raise UserError(f"{name} is a URL, so it has no split {selection.split}")
    found = {file: "" if format_of(file) else "no data format" for file in find_urls(name)}
    if all((found := _without_spare_workbooks(found)).values()):
        raise UserError(
            f"--data.{selection.role} {name} names no file that ends in one of "
            f"{', '.join(FORMATS)}; for a folder's files, end it in /*"
        )
    root = name.partition("*")[0].rpartition("/")[0]
    below = {file: Path(str(file).removeprefix(root)) for file in found if not found[file]}
    tests = [file for file, path in below.items() if split_of(path) in EVAL_SPLITS]
    if selection.role == "train" and len(tests) < len(below):
        found |= dict.fromkeys(tests, "named as eval data")
    files = [file for file, reason in found.items() if not reason]
    return Source(name, files, {file: reason for file, reason in found.items() if reason})


def _hub_data(name: str, selection: Selection) -> Source:
    try:
        urls = files_by_split(name, selection.config)
        chosen = selection.choose(name, list(urls))
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"--data.{selection.role} {name} is no data file, and could not be read as a hub data "
            f"set (--data.config chooses a configuration): {' '.join(str(error).splitlines()[:2])}"
        ) from error
    parts: dict[str, Sequence[File]] = {split: [*map(Path, urls[split])] for split in urls}
    at_hand = all(map(downloaded, urls[chosen]))
    if selection.reading == "stream" or (selection.reading == "start" and not at_hand):
        parts[chosen] = remote_files(urls[chosen])
    else:
        if selection.role == "train" and len(urls[chosen]) >= MANY_FILES and not at_hand:
            log.warning(
                "%s has %d files, which are downloaded first. %s", name, len(urls[chosen]), HINT
            )
        parts[chosen] = [*map(fetch, urls[chosen])]
    for file in parts[chosen]:
        if not format_of(file):
            raise UserError(f"{name} holds {file.name}, which is not one of {', '.join(FORMATS)}")
    return _one_split(name, parts, chosen, {})


def _python_reference() -> Path:
    text, name = "\n".join(dict.fromkeys(topics.values())).encode(), f"{PYTHON_REFERENCE}.txt"
    key = f"text-{xxhash.xxh3_128_hexdigest(text)}"
    return cached(key, lambda folder: (folder / name).write_bytes(text)) / name
