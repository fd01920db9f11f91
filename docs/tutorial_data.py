"""Write the tutorial's data into the folder that is named, from Python's own documentation."""

import importlib
import inspect
import json
import random
import sys
from pathlib import Path
from pydoc_data.topics import topics

MODULES = ["builtins", "math", "operator", "os.path", "random", "statistics", "time"]
QUESTIONS = ["What does {} do?", "Explain {}.", "What is {} for?", "Tell me about {}.", "{}?"]


def summaries() -> dict[str, str]:
    """The first line of each function's docstring, where that is a short sentence."""
    found = {}
    for module in MODULES:
        for name, function in inspect.getmembers(
            importlib.import_module(module), inspect.isroutine
        ):
            line = (function.__doc__ or "").strip().partition("\n")[0]
            if not name.startswith("_") and line.endswith(".") and len(line) < 80:
                found[f"{module}.{name}".removeprefix("builtins.")] = line
    return found


def write(path: Path, records: list[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    print(f"{path}: {len(records)} records")


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    answers, rng = summaries(), random.Random(0)
    listing = "".join(f"{name}: {line}\n" for name, line in answers.items())
    (folder / "text.txt").write_text("\n".join([listing, *topics.values()]), encoding="utf-8")
    asked = [(form.format(name), line) for name, line in answers.items() for form in QUESTIONS]
    write(
        folder / "chats.jsonl", [{"prompt": question, "response": line} for question, line in asked]
    )
    # The rejected answer is right for another function.
    lines = sorted(set(answers.values()))
    pairs = [
        {
            "prompt": question,
            "chosen": line,
            "rejected": rng.choice([x for x in lines if x != line]),
        }
        for question, line in asked
    ]
    write(folder / "pairs.jsonl", pairs)


if __name__ == "__main__":
    main()
