"""Models and data sets from a hub, which here is a small server on the loopback address."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
from helpers import ROOT, chat_records, ok, words, write_jsonl
from peft import LoraConfig, get_peft_model
from references import random_model

from data.tokens.tokenizer import load_tokenizer

pytestmark = (
    pytest.mark.long
)  # Each command is a process, since the hub's address is read at import.
COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlparse(self.path).path).strip("/").split("/")
        is_api, parts = (
            parts[0] == "api",
            [p for p in parts if p not in ("api", "models", "datasets")],
        )
        repo, path = self.server.root / parts[1], "/".join(parts[4:])
        self.server.revisions += parts[3:4]
        if self.server.broken(path):
            self.answer(503)
        elif not is_api and (repo / path).is_file():
            body = (repo / path).read_bytes()
            self.answer(200, body, ETag=hashlib.sha1(body).hexdigest())
        elif is_api and (repo / path).is_dir():
            files = [
                {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": f.name}
                for f in repo.iterdir()
            ]
            about = {"id": "/".join(parts[:2]), "sha": COMMIT, "tags": []}
            listing = parts[2:3] in (["tree"], ["paths-info"])
            self.answer(200, json.dumps(files if listing else about).encode())
        else:
            self.answer(404, **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (
            headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.broken = tmp_path / "hub", lambda path: False
        server.revisions = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        model, tokenizer = random_model(), load_tokenizer("bytes")
        tokenizer.chat_template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
        for part in (model, tokenizer):
            part.save_pretrained(server.root / "base")
        adapter = get_peft_model(model, LoraConfig(init_lora_weights=False))
        adapter.peft_config["default"].base_model_name_or_path = "org/base"
        adapter.save_pretrained(server.root / "adapter", save_embedding_layers=False)
        yield server
        server.shutdown()


def run(hub, *parts, **more):
    home = hub.root.parent / "home"
    places = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home)}
    places["HF_DATASETS_CACHE"] = str(home / "datasets")
    # datasets would ask its viewer's own host about the files.
    start = "import datasets, cli; datasets.config.USE_PARQUET_EXPORT = False; cli.main()"
    command = words([sys.executable, "-c", start], *parts)
    return subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | places | more,
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja"])
def test_an_outage_is_not_taken_for_a_missing_file(hub, tmp_path, name):
    hub.broken = lambda path: path == name
    result = run(hub, "export --model.source org/base --to", tmp_path / "out")
    assert result.returncode == 2 and name in result.stderr and "503" in result.stderr


def test_an_adapter_on_the_hub_loads_and_again_with_no_network(hub):
    command = "generate --prompt a --temperature 0 --max_new_tokens 9 --model.source"
    local = run(hub, command, hub.root / "adapter")
    for more in ({}, {"HF_HUB_OFFLINE": "1"}):
        result = run(hub, command, "org/adapter", **more)
        assert (result.returncode, result.stdout) == (0, local.stdout), result.stderr


def test_a_data_set_that_was_downloaded_loads_with_no_network(hub):
    (hub.root / "chats").mkdir()
    for split, count in (("train", 5), ("test", 2)):
        write_jsonl(hub.root / f"chats/{split}.jsonl", chat_records(count))
    online = run(hub, "inspect --json --data.train org/chats")
    assert online.stdout.count("\n") == 5, online.stderr
    offline = run(hub, "inspect --json --data.train org/chats", HF_HUB_OFFLINE="1")
    assert offline.stdout == online.stdout, offline.stderr
    other = run(hub, "inspect --data.train org/chats --data.split test", HF_HUB_OFFLINE="1")
    assert other.returncode == 2 and "test.jsonl" in other.stderr


@pytest.mark.parametrize("flag", ["--data.stream", "--data.max_examples 5"])
def test_a_data_set_is_read_in_part_with_no_download(hub, flag):
    (hub.root / "chats").mkdir()
    local = write_jsonl(hub.root / "chats/train.jsonl", chat_records(5))
    result = run(hub, "inspect --json --data.train org/chats", flag)
    assert result.stdout == ok("inspect --json --data.train", local).out, result.stderr
    assert not list((hub.root.parent / "home").rglob("train.jsonl"))


def test_a_revision_is_asked_for_and_its_commit_recorded(hub, tmp_path, chats):
    flags = "train --train.max_steps 1 --lora.rank 2 --model.source org/base --data.train", chats
    result = run(hub, *flags, "--model.revision v1 --output_dir", tmp_path / "run")
    assert f"at commit {COMMIT}" in result.stderr
    assert hub.revisions[0] == "v1" and set(hub.revisions) == {"v1", COMMIT}
    assert json.loads((tmp_path / "run/run.json").read_text())["commit"] == COMMIT
    assert json.loads((tmp_path / "run/best/adapter_config.json").read_text())["revision"] == COMMIT
