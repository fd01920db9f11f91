"""Hub data sets. `datasets` finds their files, which are read here, where no type is guessed."""

import json
import os
import re
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import xxhash
from huggingface_hub import snapshot_download, try_to_load_from_cache

from config.errors import UserError, first_line
from config.files import replace_file
from config.logs import log
from data.files.cache_entries import cache_folder
from data.files.remote import File, file_system, look_up, retried

URL = re.compile(r"hf://datasets/(?P<repo_id>[^@]+)@(?P<revision>\w+)/(?P<filename>.+)")


def files_by_split(name: str, config: str | None) -> dict[str, list[str]]:
    """The list is kept, since an earlier download can be found without the hub only by it."""
    if os.path.isdir(name):
        return _listed(name, config)
    kept = cache_folder() / f"hub-{xxhash.xxh3_128_hexdigest(f'{name} {config}'.encode())}.json"
    try:
        if not (splits := _listed(name, config)):
            raise ConnectionError(f"the hub did not list the files of {name}")
    except OSError as error:
        splits = {}
        with suppress(OSError, ValueError):
            splits = json.loads(kept.read_bytes()) if kept.exists() else _downloaded(name, config)
        if not splits:
            raise
        log.warning("%s is read as it was downloaded earlier: %s", name, first_line(error))
        return splits
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        replace_file(kept, json.dumps(splits).encode())
    return splits


def downloaded(url: str) -> Path | None:
    found = URL.fullmatch(url)
    local = try_to_load_from_cache(repo_type="dataset", **found.groupdict()) if found else url
    return Path(local) if isinstance(local, str) and os.path.exists(local) else None


def fetch(url: str) -> Path:
    try:
        return downloaded(url) or Path(import_module("datasets").DownloadManager().download(url))
    except OSError as error:
        raise UserError(f"{url} could not be fetched: {first_line(error)}") from error


def remote_files(urls: list[str]) -> list[File]:
    """Nothing is downloaded, and the hub is asked once for each folder."""
    for folder in dict.fromkeys(url.rpartition("/")[0] for url in urls if URL.fullmatch(url)):
        system, path = file_system(folder)
        retried(folder, partial(system.ls, path))
    return [Path(url) if os.path.exists(url) else look_up(url) for url in urls]


def _listed(name: str, config: str | None) -> dict[str, list[str]]:
    datasets = import_module("datasets")  # It takes half a second.
    splits = datasets.load_dataset_builder(name, config).config.data_files or {}
    return {str(split): list(map(str, urls)) for split, urls in splits.items()}


def _downloaded(name: str, config: str | None) -> dict[str, list[str]]:
    """What another program has downloaded."""
    return _listed(snapshot_download(name, repo_type="dataset", local_files_only=True), config)
