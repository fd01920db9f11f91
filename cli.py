"""The `llamatrain VERB` command. A verb's code is imported only once it is chosen."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module


def main(argv: Sequence[str] | None = None) -> None:
    # As Python does for a script: installed, the modules lie below llamatrain/, under no own name.
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    from config.errors import UserError, reported
    from config.logs import start_logging
    from config.parsing import parse_arguments, without_local_rank
    from config.process import run_program
    from config.verbs import VERBS

    if argv is None:
        trains = without_local_rank(sys.argv[1:])[:1] == ["train"]
        return run_program(lambda: main(sys.argv[1:]), trains)
    prog = "llamatrain" if __package__ else "python cli.py"
    verb, *flags = without_local_rank(argv) or ["--help"]
    if verb in ("-h", "--help"):
        print(f"usage: {prog} VERB [--OPTION VALUE ...]\n")
        print(*(f"  {name:10}{about}" for name, (about, _) in VERBS.items()), sep="\n")
        print(f"\n{prog} VERB --help explains a verb's options.")
        return
    if verb == "train":
        import_module("train").main(flags, f"{prog} train", prog)
        return

    start_logging()
    with reported():
        if verb not in VERBS:
            raise UserError(f"{verb} is not a verb; the verbs are {', '.join(VERBS)}")
        args, own = parse_arguments(flags, f"{prog} {verb}", *VERBS[verb])
        import_module(f"commands.{verb}").run(args, own)


if __name__ == "__main__":
    main()
