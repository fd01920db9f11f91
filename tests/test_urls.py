"""Data behind URLs, from a server on the loopback address that drops connections."""

import itertools
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import faults
import pyarrow.parquet
import pytest
from helpers import (
    assert_same_weights,
    call,
    documents,
    inspect,
    metrics,
    ok,
    refused,
    saved_steps,
    tiny_run,
    write_shards,
)

from data.files import remote


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        turn = next(server.turns) % 5 if server.flaky else None
        if server.down or turn == 1:
            return None  # The connection closes with no reply.
        if turn == 2:
            return self.send_error(503)
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (asked and server.has_ranges):
            return super().do_GET()
        body = path.read_bytes()[int(asked[1]) : int(asked[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return self.wfile.write(body[: len(body) // 2] if turn == 3 else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    write_shards(tmp_path / "site/web", 120, 3)
    table = pyarrow.table({"text": documents("table", 50)})
    pyarrow.parquet.write_table(table, tmp_path / "site/web/more.parquet", row_group_size=9)
    waits = {"BRIEF_WAITS": (0.001,) * 20, "LONG_WAITS": (0.001,)}
    handler = partial(Handler, directory=tmp_path / "site")
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        patch.multiple(remote, RANGE_BYTES=300, LEAST_RANGE_BYTES=100, **waits),
        faults.small_windows(),
    ):
        server.turns, server.flaky, server.down, server.has_ranges = (
            itertools.count(),
            False,
            False,
            True,
        )
        server.url = f"http://127.0.0.1:{server.server_port}/web"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_dropped_connections_change_nothing(tmp_path, server, has_ranges):
    data = f"{server.url}/*"
    ok(tiny_run(data, tmp_path / "calm", "--data.stream"))
    server.flaky, server.has_ranges = True, has_ranges
    for leg in ("--train.stop_at_step 9", ""):
        ok(tiny_run(data, tmp_path / "rough", "--data.stream", leg))
    assert_same_weights(tmp_path / "rough", tmp_path / "calm")
    assert inspect(data) == inspect(tmp_path / "site/web")


def test_an_outage_ends_the_run_with_a_save(tmp_path, server):
    command = tiny_run(f"{server.url}/*", tmp_path / "run", "--data.stream --train.eval_every 0")
    original = faults.SFTrainer.train_step

    def train_step(trainer, step):
        server.down = trainer.state.step > 2
        return original(trainer, step)

    with patch.object(faults.SFTrainer, "train_step", train_step):
        result = call(command)
    assert result.code == 1 and f"{server.url}/" in result.err
    assert saved_steps(tmp_path / "run") == [metrics(tmp_path / "run")[-1]["step"]]
    server.down = False
    ok(command)
    ok(command, "--output_dir", tmp_path / "unbroken")
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_a_file_that_changes_on_the_server_is_noticed(tmp_path, server):
    command = tiny_run(f"{server.url}/*.zst", tmp_path / "run", "--data.stream")
    ok(command, "--train.stop_at_step 2")
    before = inspect(f"{server.url}/00.jsonl.zst")
    write_shards(tmp_path / "site/web", 150, 3)
    assert "00.jsonl.zst is new, or has changed" in refused(command)
    assert len(inspect(f"{server.url}/00.jsonl.zst")) > len(before)


@pytest.mark.parametrize("name, cause", [("no.jsonl", "404"), ("*.csv", "no file"), ("", "/*")])
def test_a_wrong_url_is_named(server, name, cause):
    message = refused("inspect --data.train", f"{server.url}/{name}")
    assert f"{server.url}/{name}" in message and cause in message
