"""The command line, under a fault of `faults.py` that the first argument names in JSON."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import faults

import cli
from config.parsing import without_local_rank
from config.process import exit_without_teardown

fault, *command = without_local_rank(sys.argv[1:])
name, *arguments = json.loads(fault)
with getattr(faults, name)(*arguments):
    try:
        cli.main(command)
    except SystemExit as end:
        exit_without_teardown(end.code)
exit_without_teardown(0)
