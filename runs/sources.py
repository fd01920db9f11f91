"""From --model.source to a model's files. A run folder stands for its best checkpoint."""

from contextlib import suppress
from pathlib import Path

from config.arguments import ModelArguments
from config.errors import UserError
from config.files import STATE_FILE
from config.logs import log
from model.formats.adapter import ADAPTER_CONFIG, AdapterSource
from model.formats.meta import PARAMS, MetaSource
from model.formats.source import ModelFiles, ModelSource
from runs.checkpoint import Checkpoint, best_of
from runs.store import find_checkpoints


def find_checkpoint(name: str) -> Checkpoint | None:
    """The checkpoint that a name stands for: itself, or a run folder's best."""
    path = Path(name).expanduser()
    if (path / "config.json").is_file() or (path / ADAPTER_CONFIG).is_file():
        return Checkpoint.open(path) if (path / STATE_FILE).is_file() else None
    if not path.is_dir():
        return None
    found = find_checkpoints(path)
    for fault in found.damaged.values():
        log.warning("%s", fault)
    return best_of(found.own)


def open_source(args: ModelArguments) -> ModelSource:
    if not args.source:
        raise UserError("--model.source is missing: name a run, a model folder or a hub model")
    if checkpoint := find_checkpoint(args.source):
        checkpoint.verify_weights()
        log.info("Checkpoint: %s, of step %d", checkpoint.path.resolve(), checkpoint.state.step)
    return open_folder(str(checkpoint.path) if checkpoint else args.source, args)


def open_folder(name: str, args: ModelArguments) -> ModelSource:
    files = ModelFiles(name, args.revision)
    # A model on the hub is not asked for more files than it takes to tell what it is.
    if (files.is_local or not files.find("config.json")) and files.find(ADAPTER_CONFIG):
        return AdapterSource(files, args, open_source)
    is_meta = files.is_local and files.find(PARAMS) and not files.find("config.json")
    return (MetaSource if is_meta else ModelSource)(files, args)


def is_adapter(name: str | None) -> bool:
    """A source that is gone is taken to be none."""
    with suppress(UserError):
        return isinstance(open_source(ModelArguments(source=name)), AdapterSource)
    return False
