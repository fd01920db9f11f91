"""W&B and MLflow. Each client runs in a process of its own, so it cannot hold up the loop.

Neither service can take a point back. So a line is sent only once no rollback can change it, and a
step that is run again is not sent again.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from config.arguments import RunArguments
from config.logs import log
from runs.sinks.base import Sink

PROGRAM = Path(__file__).parents[2]
START = "import sys; sys.path.insert(0, sys.argv.pop(1)); import runs.sinks.clients as c; c.main()"
LAST_SECONDS = 20  # For a client to send what is left.


class Trackers(Sink):
    """They last for the whole command, through its rollbacks and until its ending is recorded."""

    def __init__(self, args: RunArguments) -> None:
        self.folder, self.names = str(args.output_dir), args.train.report_to or []
        self.clients: dict[str, subprocess.Popen[bytes]] = {}

    def rewind(self, step: int) -> None:
        for name in set(self.names) - self.clients.keys():
            # In a session of its own, it outlasts a Ctrl-C. It ends with its input.
            self.clients[name] = client = subprocess.Popen(
                [sys.executable, "-P", "-c", START, str(PROGRAM), name, self.folder],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert client.stdin
            os.set_blocking(client.stdin.fileno(), False)

    def settle(self, step: int) -> None:
        for pipe in filter(None, (client.stdin for client in self.clients.values())):
            with suppress(OSError):
                pipe.write(b"%d\n" % step)

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + LAST_SECONDS
        for pipe in filter(None, (client.stdin for client in self.clients.values())):
            pipe.close()
        for name, client in self.clients.items():
            with suppress(subprocess.TimeoutExpired):
                client.wait(max(deadline - time.monotonic(), 0))
            client.kill()
            if client.wait():
                log.warning("%s may lack some of the run's metrics, as it did not answer", name)
