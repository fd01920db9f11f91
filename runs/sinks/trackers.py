"""W&B and MLflow. Each client runs in a process of its own, so it cannot hold up the loop.

Neither service can take a point back. So a line is sent only once no rollback can change it, and a
step that is run again is not sent again.
"""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from config.logs import log
from runs.sinks.base import Sink

PROGRAM = Path(__file__).parents[2]
LAST_SECONDS = 30  # For a client to send what is left.


class Tracker(Sink):
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.client: subprocess.Popen[bytes] | None = None

    def rewind(self, step: int) -> None:
        code = f"import sys; sys.path.insert(0, {str(PROGRAM)!r}); import runs.sinks.clients as c"
        command = [sys.executable, "-P", "-c", f"{code}; c.main()", self.name, str(self.folder)]
        # In a session of its own, it outlasts a Ctrl-C. It ends with its input.
        self.client = subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        )
        assert self.client.stdin
        os.set_blocking(self.client.stdin.fileno(), False)

    def settle(self, step: int) -> None:
        with suppress(OSError):
            if self.client and self.client.stdin:
                self.client.stdin.write(b"%d\n" % step)

    def close(self) -> None:
        if not (client := self.client):
            return
        with suppress(subprocess.TimeoutExpired):
            client.communicate(timeout=LAST_SECONDS)
        client.kill()
        if client.wait():
            log.warning("%s may lack some of the run's metrics, as it did not answer", self.name)
