"""The soak runs, and fails when it should. The long runs are made by hand."""

import json
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

import aiogpu
from benchmarks import soak, soak_work
from tests.conftest import SELECTORS


def run_soak(tmp_path, *arguments):
    command = [sys.executable, "-m", "benchmarks.soak", "--json", tmp_path / "soak.json"]
    status = subprocess.run([*command, *arguments], cwd=Path(__file__).parents[2]).returncode
    return status, json.loads((tmp_path / "soak.json").read_text())


def test_a_short_soak(tmp_path):
    devices = ["--device", *SELECTORS.values()]
    status, result = run_soak(tmp_path, *devices, "--operations=8000", "--tasks=32")
    assert [device["backend"] for device in result["devices"]] == list(SELECTORS)
    for device in result["devices"]:
        assert device["operations"] >= 8000
        assert all(device[kind] for kind in ("checks", "fills", "replays", "withdrawals"))
    # This short, it is all warm-up, and says nothing of growth.
    assert all("too few" in problem or "rose" in problem for problem in result["problems"])
    assert status == bool(result["problems"])


def test_processes_share_the_operations(tmp_path):
    device = next(iter(SELECTORS.values()))
    options = ["--operations=4000", "--tasks=4", "--processes=2"]
    status, result = run_soak(tmp_path, "--device", device, *options)
    assert result["devices"][0]["operations"] >= 4000
    assert len(result["samples"]) == 2
    assert all("too few" in problem or "rose" in problem for problem in result["problems"])
    assert status == bool(result["problems"])


def test_the_watchdog_ends_a_run_that_stands_still(tmp_path):
    device = next(iter(SELECTORS.values()))
    status, result = run_soak(tmp_path, "--device", device, "--tasks=1", "--hang-seconds=0")
    assert status == soak.HANG_STATUS
    assert result["problems"][0].startswith("hang")


def test_every_kind_of_round_checks_its_result(selector):
    async def main():
        async with aiogpu.open(selector) as gpu:
            await (worker := soak_work.Worker(soak_work.Shared(gpu), 0)).start()
            for name in soak_work.ROUNDS:
                await getattr(worker, name)()
                await worker.check(worker.y, worker.host_y)
            worker.y[:1].fill(0)
            with pytest.raises(soak_work.WrongValueError, match="values are wrong"):
                await worker.round()

    anyio.run(main)


@pytest.mark.parametrize(
    "library",
    [
        pytest.param(name, marks=[pytest.mark.needs(name), pytest.mark.backends(backend)])
        for name, backend in soak_work.LIBRARIES.items()
    ],
)
def test_each_library_mixes_as_the_kernel_does(library):
    async def main():
        async with aiogpu.open(SELECTORS[soak_work.LIBRARIES[library]]) as gpu:
            shared = soak_work.Shared(gpu, [library])
            del shared.foreign["numpy"]
            await (worker := soak_work.Worker(shared, 0)).start()
            await worker.foreign()
            assert (await worker.y.read()).tolist() == worker.host_y.tolist()

    anyio.run(main)


@pytest.mark.parametrize("name", soak.SLACK)
def test_growth_counts_only_after_the_warm_up(name):
    def samples(value):
        return [dict.fromkeys(soak.SLACK, 5) | {name: value(n)} for n in range(40)]

    slack = soak.SLACK[name]
    assert soak.verdict(samples(lambda n: min(n, 10) * slack)) == []
    assert soak.verdict(samples(lambda n: 9 * slack * (n == 38))) == []
    (problem,) = soak.verdict(samples(lambda n: n * slack / 10))
    assert problem.startswith(name)
