"""llamatrain from Python or a notebook.

    run = train(data={"train": frame}, model={"source": "..."}, output_dir="out", ranks=2)

Keywords are the command line's options, and a group of them is a dict. Data may be a DataFrame, a
`datasets.Dataset` or a list of records, and a reward or a metric may be a function.

The work runs in child processes. This module imports no other of ours, since their names, such as
`config` and `data`, may be the caller's own.
"""

import datetime
import hashlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from decimal import Decimal
from io import StringIO
from pathlib import Path
from types import CodeType, FunctionType
from typing import IO, Any
from uuid import UUID

import numpy as np
import pandas as pd

HERE = Path(__file__).resolve().parent
DATA = ("data.train", "data.eval", "prompts")
FUNCTIONS = ("grpo.reward", "train.eval_metric")
WORDED = (datetime.date, datetime.time, datetime.timedelta, Decimal, UUID, pd.Period, pd.Interval)
LAST_SECONDS = 15  # For the other ranks to end, once one has failed.
STUB = """\
import pickle, sys
sys.path += {paths!r}
with open({pickled!r}, "rb") as file:
    {name} = pickle.load(file)
"""


class LlamatrainError(Exception):
    """Its message is the command line's."""


class UserError(LlamatrainError, ValueError):
    """A mistake in the call or its data."""


class RunError(LlamatrainError, RuntimeError):
    """A run that cannot go on."""


@dataclass(frozen=True)
class Run:
    """A run folder. It may be given as a model's source."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def best(self) -> Path | None:
        return link.resolve() if (link := self.path / "best").exists() else None

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each logged step."""
        return _frame((self.path / "metrics.jsonl").read_text())


def train(*, ranks: int = 1, **options: Any) -> Run:
    """An interrupt saves, and is raised again. Repeat the call to go on."""
    return Run(Path(_call("train", options, ranks)[1]["output_dir"]))


def evaluate(**options: Any) -> dict[str, float]:
    return json.loads(_call("evaluate", options | {"json": True})[0].splitlines()[-1])


def generate(**options: Any) -> str | pd.DataFrame:
    """The reply to a `prompt`, or a row for each of the `prompts`, under the index of those."""
    if isinstance(prompts := options.get("prompts"), list | tuple | pd.Series):
        options["prompts"] = [p if isinstance(p, Mapping) else {"prompt": p} for p in prompts]
    output = _call("generate", options)[0]
    if prompts is None:
        return output.removesuffix("\n")
    replies = _frame(output)
    if isinstance(prompts, str | os.PathLike):
        return replies
    rows = [int(record.rpartition(" ")[2]) - 1 for record in replies["record"]]
    replies = replies.set_axis(rows).reindex(range(len(prompts)))  # A blank prompt has no reply.
    is_pandas = isinstance(prompts, pd.DataFrame | pd.Series)
    return replies.set_axis(prompts.index) if is_pandas else replies


def export(**options: Any) -> Path:
    return Path(_call("export", options)[0].removesuffix("\n"))


def _frame(lines: str) -> pd.DataFrame:
    return pd.DataFrame([json.loads(line) for line in StringIO(lines) if line.endswith("\n")])


# From keywords to a command line


def _flags(options: Mapping[str, Any], owner: str, prefix: str = "") -> Iterator[str]:
    """`owner` is the same whenever a call is repeated."""
    for name, value in options.items():
        key = prefix + name
        if isinstance(value, Mapping) and not prefix:
            yield from _flags(value, owner, f"{name}.")
            continue
        is_records = key in DATA and isinstance(value, list | tuple) and _are_records(value)
        is_list = isinstance(value, list | tuple | set) and not is_records and key != "optim.betas"
        for number, item in enumerate(value if is_list else [value]):
            if key in DATA and not isinstance(item, str | os.PathLike | None):
                item = _data_file(item, key)
            elif key in FUNCTIONS and callable(item):
                item = _function_file(item, f"{owner} {key} {number}")
            elif isinstance(item, Mapping | list | tuple):
                item = json.dumps(item)
            text = os.fspath(item) if isinstance(item, os.PathLike) else item
            if item is not None:
                yield f"--{key}={text}"


def _are_records(items: Any) -> bool:
    return all(isinstance(item, Mapping) for item in items)


def _place(identity: bytes) -> Path:
    """Beside the cache of tokenized data, so that a run's config.yaml can name it."""
    from huggingface_hub.constants import HF_HOME

    cache = Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets"))
    place = cache / "llamatrain/from-python" / hashlib.sha256(identity).hexdigest()[:16]
    place.mkdir(parents=True, exist_ok=True)
    return place


def _data_file(data: Any, key: str) -> Path:
    """A line for each row, so a message's line 1 is the first row."""
    is_dataset = hasattr(data, "with_format")
    if isinstance(data, pd.DataFrame):
        data = _records(data, key)
    elif not (is_dataset or (isinstance(data, list | tuple) and _are_records(data))):
        raise UserError(
            f"{key} is a {type(data).__name__}, but must be a path, a DataFrame, a Dataset or a "
            "list of dicts"
        )
    digest = hashlib.sha256()
    with tempfile.NamedTemporaryFile(dir=_place(b"").parent) as file:
        for number, row in enumerate(data, 1):
            try:
                line = json.dumps({str(k): _as_json(v, is_dataset) for k, v in row.items()}) + "\n"
            except (TypeError, AttributeError) as error:
                raise UserError(f"{key}, row {number}: {error}; drop that column") from error
            digest.update(line.encode())
            file.write(line.encode())
        file.flush()
        path = _place(digest.digest()) / f"{key.rpartition('.')[2]}.jsonl"
        if not (path.exists() and path.stat().st_size == file.tell()):
            shutil.copyfile(file.name, path)
    return path


def _records(frame: pd.DataFrame, key: str) -> Iterator[dict[Any, Any]]:
    """An index that has a name is a column too."""
    if not frame.columns.is_unique:
        raise UserError(f"{key} has two columns of one name; rename one")
    frame = frame.reset_index([name for name in frame.index.names if name and name not in frame])
    # pandas makes floats of whole numbers that have a blank among them.
    gappy = {name: c.dropna() for name, c in frame.select_dtypes("float").items() if c.hasnans}
    whole = [name for name, c in gappy.items() if ((c % 1 == 0) & (c.abs() < 2**53)).all()]
    # `to_dict` would widen a float32's 0.1 to 0.10000000149.
    columns = (column.array for _, column in frame.astype(dict.fromkeys(whole, "Int64")).items())
    return (dict(zip(frame, row, strict=True)) for row in zip(*columns, strict=True))


def _as_json(value: Any, from_arrow: bool) -> Any:
    """Arrow gives every nested object the keys of all the others, as None, and its lists come out
    of pandas as arrays."""
    if isinstance(value, np.floating):
        value = float(str(value))
    if hasattr(value, "tolist"):
        return _as_json(value.tolist(), from_arrow=True)
    if isinstance(value, Mapping):
        kept = (key for key in value if not (from_arrow and value[key] is None))
        return {key: _as_json(value[key], from_arrow) for key in kept}
    if isinstance(value, list | tuple):
        return [_as_json(inner, from_arrow) for inner in value]
    if pd.isna(value) is True:
        return None
    return str(value).removesuffix(" 00:00:00") if isinstance(value, WORDED) else value


def _function_file(function: Callable[..., Any], owner: str) -> str:
    import cloudpickle

    # The child has our modules under names such as `config`. So the caller's own modules go along
    # whole, with what they have imported.
    ours, here = {path.stem for path in HERE.iterdir()}, Path.cwd()
    files = ((name, getattr(m, "__file__", None)) for name, m in list(sys.modules.items()))
    hidden = [
        sys.modules[name]
        for name, file in files
        if isinstance(file, str) and not Path(file).is_relative_to(HERE)
        if (top := name.partition(".")[0]) in ours
        or file.startswith((f"{here / top}.", f"{here / top}/"))
    ]
    name = re.sub(r"\W", "_", getattr(function, "__name__", "function"))
    stub = _place(owner.encode()) / "function.py"
    with ExitStack() as stack:
        for module in hidden:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            (pickled := stub.with_suffix(".pickle")).write_bytes(cloudpickle.dumps(function))
        except Exception as error:
            raise UserError(f"{name} cannot be sent to the run's process: {error}") from error
    body, noted = _behaviour(function), stub.with_suffix(".txt")
    if owner.startswith("train") and noted.exists() and noted.read_text() != body:
        warnings.warn(
            f"{name} has changed since the last call with this output_dir. A run that goes on "
            "compares its new scores with the old ones; for a fresh start, name another",
            stacklevel=2,
        )
    noted.write_text(body)
    paths = [os.path.abspath(path) for path in sys.path]
    stub.write_text(STUB.format(paths=paths, pickled=str(pickled), name=name), encoding="utf-8")
    return f"{stub}:{name}"


def _behaviour(function: Callable[..., Any]) -> str:
    """A hash of its code, and of the numbers and texts that it uses. Its pickle would change with
    the cell that it stands in."""
    if not isinstance(function, FunctionType):
        return ""
    codes, used = [function.__code__], [*(function.__defaults__ or ())]
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    for code in codes:  # A comprehension has code of its own.
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        used += [code.co_code, *code.co_names, *code.co_consts]
        used += map(function.__globals__.get, code.co_names)
    plain = [value for value in used if isinstance(value, int | float | str | bytes)]
    return hashlib.sha256(ascii(plain).encode()).hexdigest()


# Running it


def _call(verb: str, options: dict[str, Any], ranks: int = 1) -> tuple[str, dict[str, str]]:
    """The command's standard output, and what it told its caller."""
    if not isinstance(ranks, int) or ranks < 1:
        raise UserError(f"ranks is {ranks!r}, but must be a whole number, at least 1")
    owner = f"{verb} {os.path.abspath(options.get('output_dir') or '.')}"
    program = ["-m", f"{__package__}.cli"] if __package__ else [str(HERE / "cli.py")]
    command = [sys.executable, "-P", *program, verb, *_flags(options, owner)]
    with tempfile.TemporaryDirectory() as scratch:
        output, log, told = (Path(scratch, name) for name in ("output", "log", "told"))
        told.touch()
        with log.open("ab") as err, output.open("ab") as out, log.open(errors="replace") as tail:
            jobs = [
                # In a session of its own, it gets only the interrupts that are passed on.
                subprocess.Popen(
                    command,
                    env=os.environ | {"LLAMATRAIN_CALLER": str(told)} | more,
                    stdin=subprocess.DEVNULL,
                    stdout=err if verb == "train" else out,
                    stderr=err,
                    start_new_session=True,
                )
                for more in _launch_settings(ranks)
            ]
            code = _wait(jobs, tail)
        lines = map(json.loads, reversed(told.read_text().splitlines()))
        facts = {key: value for line in lines for key, value in line.items()}
        if code in (0, 124):  # That is the time limit's.
            return output.read_text(encoding="utf-8"), facts
        last = "\n".join(log.read_text(errors="replace").splitlines()[-10:])
    message = facts.get("error", f"{verb} ended with code {code}:\n{last}")
    raise (UserError if code == 2 else RunError)(message)


def _launch_settings(ranks: int) -> list[dict[str, str]]:
    if ranks == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address, port = probe.getsockname()
    job = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": address, "MASTER_PORT": str(port)}
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _wait(jobs: list[subprocess.Popen[bytes]], log: IO[str]) -> int:
    """Show the log as it grows. Returns the first exit code that is not 0."""
    code, deadline, interrupts = 0, float("inf"), 0
    try:
        while time.monotonic() < deadline and None in [job.poll() for job in jobs]:
            try:
                sys.stderr.write(log.read())
                time.sleep(0.05)
                if not code and (code := next(filter(None, (j.poll() for j in jobs)), 0)):
                    deadline = time.monotonic() + LAST_SECONDS
            except KeyboardInterrupt:
                if (interrupts := interrupts + 1) > 1:
                    raise
                for job in jobs:
                    job.send_signal(signal.SIGINT)
    finally:
        for job in jobs:
            job.kill()
            job.wait()
        sys.stderr.write(log.read())
    if interrupts:
        raise KeyboardInterrupt
    return code or next(filter(None, (job.returncode for job in jobs)), 0)
