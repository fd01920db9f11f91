"""Files behind URLs, through fsspec. They are read in ranges, so no connection has to last."""

import io
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import NamedTemporaryFile
from typing import IO, Any, TypeVar
from urllib.parse import unquote

import fsspec

from config.errors import LlamatrainError, RunError, UserError, first_line
from config.logs import log
from config.process import leaving

T = TypeVar("T")
RANGE_BYTES, LEAST_RANGE_BYTES = 2**20, 2**12
# Seconds between tries. A mistyped URL is told soon, and a run under way outwaits an outage.
BRIEF_WAITS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
LONG_WAITS = (3, 6, 12, 24, *[60] * 9)
CHECKSUM_KEYS = ("blob_id", "ETag", "etag", "md5Hash", "Content-MD5", "Digest")


@dataclass(frozen=True)
class RemoteFile:
    """With as much of `Path` as the readers use."""

    url: str
    size: int
    checksum: str  # The server's, if it gives one.
    modified: str

    @classmethod
    def of(cls, url: str, info: dict[str, Any]) -> "RemoteFile":
        if info["size"] is None:
            raise UserError(f"the server does not say how long {url} is; download the file")
        checksum = next(filter(None, map(info.get, CHECKSUM_KEYS)), "")
        modified = info.get("Last-Modified") or info.get("mtime") or ""
        return cls(url, info["size"], str(checksum), str(modified))

    def __str__(self) -> str:
        return self.url.partition("?")[0]

    @property
    def name(self) -> str:
        return PurePosixPath(unquote(str(self))).name

    def is_dir(self) -> bool:
        return False

    def open(self, _mode: str) -> IO[bytes]:
        return io.BufferedReader(_Ranges(self), RANGE_BYTES)


File = Path | RemoteFile


def find_urls(pattern: str) -> list[RemoteFile]:
    """A URL's file, or those that match it if it has a `*`."""
    system, path = file_system(pattern)
    if "*" not in pattern:
        return [look_up(pattern)]

    def matches() -> dict[str, dict[str, Any]]:
        # Left to itself, fsspec takes a folder that it fails to list for an empty one.
        if not (found := system.glob(path, detail=True, on_error="raise")):
            raise FileNotFoundError("no file matches")
        return found

    def file(name: str) -> RemoteFile:
        url = system.unstrip_protocol(name)
        return look_up(url) if found[name]["size"] is None else RemoteFile.of(url, found[name])

    found = retried(pattern, matches)
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(file, sorted(n for n in found if found[n]["type"] == "file")))


def look_up(url: str, patient: bool = False) -> RemoteFile:
    system, path = file_system(url)
    return RemoteFile.of(url, retried(url, lambda: system.info(path), patient))


def file_system(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    options: dict[str, Any] = {}
    if url.startswith(("http://", "https://")):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=20, sock_read=60)
        options["client_kwargs"] = {"timeout": timeout, "trust_env": True}
        options["headers"] = {"Accept-Encoding": "identity"}  # Ranges are of the file's own bytes.
    try:
        return fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:  # It names the package to install.
        raise UserError(f"{url} cannot be opened: {first_line(error)}") from error


def retried(url: str, action: Callable[[], T], patient: bool = False) -> T:
    brief, long = list(BRIEF_WAITS), list(LONG_WAITS) * patient
    while True:
        try:
            return action()
        except LlamatrainError:
            raise
        except Exception as error:  # Each protocol's library has its own.
            cause = error.__cause__ or error
            fault = f"{url} could not be fetched: {type(cause).__name__}: {first_line(cause)}"
            if brief:
                time.sleep(brief.pop(0))
            elif long and not leaving.is_set():
                log.warning("%s. Trying again in %d s", fault, long[0])
                leaving.wait(long.pop(0))
            else:
                raise (RunError if patient else UserError)(fault) from error


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self.file, self.position, self.most = file, 0, RANGE_BYTES
        self.copy: IO[bytes] | None = None  # Where the server sends no ranges.

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self.file.size - self.position)) <= 0:
            return 0
        data = retried(str(self.file), lambda: self._fetch(count), patient=True)
        self.position, self.most = self.position + len(data), min(4 * self.most, RANGE_BYTES)
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if self.copy:
            self.copy.close()
        super().close()

    def _fetch(self, count: int) -> bytes:
        system, path = file_system(self.file.url)
        # A server that cuts long replies short is asked for less at each try.
        count, self.most = min(count, self.most), max(self.most // 2, LEAST_RANGE_BYTES)
        if not self.copy:
            try:
                with system.open(path, cache_type="none", size=self.file.size) as remote:
                    return _exactly(remote, self.position, count)
            except ValueError:
                with NamedTemporaryFile(prefix="llamatrain-") as draft:
                    system.get_file(path, draft.name)
                    self.copy = open(draft.name, "rb")  # noqa: SIM115 (no kill leaves it behind)
        return _exactly(self.copy, self.position, count)


def _exactly(file: IO[bytes], start: int, count: int) -> bytes:
    file.seek(start)
    if len(data := file.read(count)) != count:
        raise ConnectionError(f"{len(data):,} bytes came, not {count:,}")
    return data
