"""Export a model as GGUF, and compare llama.cpp's token ids and greedy replies with ours."""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.measure import measure
from config.arguments import ModelArguments, RunArguments
from config.verbs import GenerateArguments
from data.records.prompts import Prompt, read_prompts
from data.records.rows import Columns
from model.generation.sampling import Sampling
from trainer.inference import open_generator

Post = Callable[..., Any]


@contextmanager
def llama_server(file: Path) -> Iterator[Post]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def post(path: str, **body: Any) -> Any:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode()) as reply:
            return json.load(reply)

    command = f"llama-server --host 127.0.0.1 --port {port} --threads 1 --jinja --model".split()
    with (
        file.with_suffix(".log").open("w") as log,
        subprocess.Popen([*command, file], stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post("tokenize", content="a")
                    break
                time.sleep(0.1)
            yield post
        finally:
            server.terminate()


def compare(
    post: Post, source: str, prompts: list[Prompt], tokens: int
) -> Iterator[dict[str, bool]]:
    """For each prompt, what agrees; and whether our reply ended by itself."""
    generator, load = open_generator(
        RunArguments(model=ModelArguments(source)), GenerateArguments()
    )
    generate = load()
    for prompt in prompts:
        ids, text = generator.encode(prompt), prompt.messages[-1]["content"]
        if generator.vocabulary.chats:
            text = post("apply-template", messages=prompt.messages)["prompt"]
        most = min(tokens, generator.room(ids, prompt.where))
        ours = [token for _, token in generate([ids], [0], Sampling(most))]
        theirs = post("completion", prompt=text, temperature=0, n_predict=most, return_tokens=True)
        stopped = theirs["stop_type"] == "eos"
        yield {
            "same ids": post("tokenize", content=text, add_special=True)["tokens"] == ids,
            "same reply": theirs["tokens"][: -1 if stopped else None] == ours,
            "ended by a stop token": stopped,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="as --model.source")
    parser.add_argument("prompts", help="as generate's --prompts")
    parser.add_argument("--dtype", default="f16")
    parser.add_argument("--tokens", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file, flags = Path(folder, "model.gguf"), ["--format", "gguf", "--dtype", args.dtype]
        measure(
            [
                sys.executable,
                "cli.py",
                "export",
                "--model.source",
                args.source,
                *flags,
                "--to",
                str(file),
            ]
        )
        with llama_server(file) as post:
            found = list(
                compare(post, args.source, read_prompts(args.prompts, Columns()), args.tokens)
            )
    print(
        *(f"{key}: {sum(each[key] for each in found)} of {len(found)}" for key in found[0]),
        sep="\n",
    )


if __name__ == "__main__":
    main()
