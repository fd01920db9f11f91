import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.long
def test_a_run_that_is_killed_again_and_again_ends_bit_identical(tmp_path):
    command = [sys.executable, "-m", "benchmarks.soak", "--kills", "16", "--folder", tmp_path]
    command += ["--layouts", "plain", "zero2"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("identical") == 8
