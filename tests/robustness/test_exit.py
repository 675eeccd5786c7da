"""Whatever is going on, the interpreter exits with status 0, promptly, and leaves no process."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.processes

ROOT = Path(__file__).parents[2]
PROMPTLY = 10  # generous, for a busy machine: the alternative is to wait for ever


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    "leaver",
    [
        "pending_work",
        "endless_work",
        "building",
        "opening",
        "daemon_loop",
        "forked",
        "interrupted_on_asyncio",
        "interrupted_on_trio",
    ],
)
def test_exit(leaver, selector):
    result = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-m", "tests.robustness.leavers", leaver, selector],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
    )
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert not any(word in output for word in ("Traceback", "Exception", "Validation")), output
    left_at, workers = json.loads(result.stdout.splitlines()[-1])
    assert workers or leaver != "building"
    while any(map(is_running, workers)) and time.monotonic() < left_at + PROMPTLY:
        time.sleep(0.02)
    assert time.monotonic() < left_at + PROMPTLY
