"""From what the user named (files, folders, globs, hub data sets) to a list of files."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import datasets

from config.errors import UserError, first_line
from config.logs import log
from data.readers import FORMATS, format_of, is_arrow_folder, is_running_text

PYTHON_REFERENCE = "python-reference"
TRAIN_SPLITS = ("train", "training")
EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test", "testing")
SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({'|'.join(TRAIN_SPLITS + EVAL_SPLITS)})(?![a-z])")


@dataclass(frozen=True)
class Selection:
    """Which part of a source that has several."""

    role: str  # "train" or "eval"
    split: str | None = None
    config: str | None = None

    def choose(self, source: str, splits: list[str]) -> str:
        usual = TRAIN_SPLITS if self.role == "train" else EVAL_SPLITS
        for name in [self.split] if self.split else usual:
            if name in splits:
                return name
        if len(splits) == 1 and not self.split:
            return splits[0]
        option = "--data.split" if self.role == "train" else "--data.eval_split"
        raise UserError(f"{source} has the splits {', '.join(splits)}; choose one with {option}")


def cache_folder() -> Path:
    folder = Path(datasets.config.HF_DATASETS_CACHE, "llamatrain")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def find_files(sources: list[str], selection: Selection) -> list[Path]:
    """The files, and Arrow folders, in the order in which they are read."""
    return [file for source in sources for file in _expand(os.path.expanduser(source), selection)]


def _expand(source: str, selection: Selection) -> list[Path]:
    path, option = Path(source), f"--data.{selection.role}"
    if path.is_dir():
        return _folder(path, selection)
    if path.is_file():
        if selection.split:
            raise UserError(f"{source} is one file, so it has no split {selection.split}")
        if not format_of(path):
            raise UserError(f"{option} {source} must end in one of {', '.join(FORMATS)}")
        return [path]
    if source == PYTHON_REFERENCE:
        return [_python_reference()]
    if matches := sorted(glob.glob(source, recursive=True)):
        if files := [p for p in map(Path, matches) if is_arrow_folder(p) or _is_data(p)]:
            return files
    elif re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and not format_of(path):
        return _hub_files(source, selection)
    raise UserError(f"{option} {source} names no data file")


def _folder(folder: Path, selection: Selection) -> list[Path]:
    if is_arrow_folder(folder) and not selection.split:
        return [folder]
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(part.name for part in folder.iterdir() if is_arrow_folder(part))
        return [folder / selection.choose(str(folder), splits)]
    card = folder / "README.md"
    if selection.config or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        return _hub_files(str(folder), selection)

    files = sorted(_walk(folder))
    if not all(map(is_running_text, files)):  # Beside records, these describe the data.
        files = [f for f in files if f.stem.lower() not in ("readme", "license", "dataset_info")]
    if not files:
        raise UserError(f"{folder} holds no file that ends in one of {', '.join(FORMATS)}")

    # Reading test.jsonl along with train.jsonl would train on the test set.
    by_split: dict[str, list[Path]] = {}
    for file in files:
        named = SPLIT_IN_NAME.search(str(file.relative_to(folder)).lower())
        by_split.setdefault(named[1] if named else "", []).append(file)
    mixed = len(by_split) > 1 and by_split.keys() & set(EVAL_SPLITS)
    if not selection.split and not mixed:
        return files
    if "" in by_split:
        raise UserError(
            f"{folder} is read by split, but {by_split[''][0].name} is named after none; "
            f"give --data.{selection.role} the files, or a glob such as '{folder}/*train*'"
        )
    return by_split[selection.choose(str(folder), list(by_split))]


def _walk(folder: Path) -> list[Path]:
    if is_arrow_folder(folder):
        return [folder]
    visible = [path for path in folder.iterdir() if not path.name.startswith((".", "__"))]
    nested = [file for path in visible if path.is_dir() for file in _walk(path)]
    if others := sorted(path.name for path in visible if not path.is_dir() and not _is_data(path)):
        log.warning("%d files in %s are not read, such as %s", len(others), folder, others[0])
    return [*filter(_is_data, visible), *nested]


def _is_data(path: Path) -> bool:
    return path.is_file() and bool(format_of(path))


def _hub_files(name: str, selection: Selection) -> list[Path]:
    """`datasets` finds and fetches the files. They are read here, where no type is guessed."""
    try:
        splits = datasets.load_dataset_builder(name, selection.config).config.data_files or {}
        urls = splits[selection.choose(name, [str(split) for split in splits])]
        fetched = [_fetch(str(url)) for url in urls]
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"--data.{selection.role} {name} is no data file, and could not be read as a hub data "
            f"set (--data.config chooses a configuration): {' '.join(str(error).splitlines()[:2])}"
        ) from error
    for file in fetched:
        if not format_of(file):
            raise UserError(f"{name} holds {file.name}, which is not one of {', '.join(FORMATS)}")
    return fetched


def _fetch(url: str) -> Path:
    if os.path.exists(url):
        return Path(url)
    try:
        return Path(datasets.DownloadManager().download(url))
    except OSError as error:
        raise UserError(f"{url} could not be fetched: {first_line(error)}") from error


def _python_reference() -> Path:
    text = "\n".join(dict.fromkeys(topics.values()))
    path = cache_folder() / f"python-reference-{len(text)}.txt"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    return path
