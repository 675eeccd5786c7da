"""The Ray examples, each on a local cluster of its own, whose sockets are watched."""

import ipaddress
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.conftest import SELECTORS


def watch(process):
    """The addresses and the command lines that the process and its descendants are seen with."""
    addresses, commands, root = set(), set(), psutil.Process(process.pid)
    while process.poll() is None:
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                commands.add(" ".join(member.cmdline()))
                for one in member.net_connections():
                    addresses |= {end.ip for end in (one.laddr, one.raddr) if end}
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
    return addresses, commands


@pytest.mark.long
@pytest.mark.needs("ray")
@pytest.mark.parametrize(
    ("example", "selector"),
    [("replicas", min(SELECTORS.values())), ("batches", max(SELECTORS.values()))],
)
def test_each_worker_has_its_own_gpu_and_nothing_leaves_loopback(example, selector, tmp_path):
    log = tmp_path / "log"
    # Ray takes our word for the two GPUs, and gives them out as it would real ones.
    command = [sys.executable, "-m", f"examples.on_ray.{example}", "--gpus=2", "--device", selector]
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=file, stderr=file)
    try:
        addresses, commands = watch(process)
    finally:
        process.kill()
        process.wait()
    output = log.read_text()
    assert process.returncode == 0, output
    assert "all 64 match NumPy" in output
    workers = re.findall(r"images by process \d+, GPUs \[(.*?)\], .*\((\w+)\)>", output)
    assert {backend for _, backend in workers} == {selector.partition(":")[0]}
    assert sorted(gpu for gpu, _ in workers) in (["0", "1"], ["0"], ["1"])
    assert addresses
    assert [ip for ip in addresses if not is_loopback(ip)] == []
    assert not [line for line in commands if "dashboard/dashboard.py" in line.partition("--")[0]]


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
