"""The service and pipeline benchmarks check their own answers; here they run briefly."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import SELECTORS

pytestmark = pytest.mark.long


def run(name, selector, folder, length=("--scale", "0.2")):
    path = folder / "report.json"
    options = ["--device", selector, "--json", path, *length]
    command = [sys.executable, "-m", f"benchmarks.{name}", *options]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return json.loads(path.read_text())


@pytest.mark.needs("fastapi", "uvicorn", "uvloop")
def test_service(tmp_path):
    report = run("service", max(SELECTORS.values()), tmp_path)
    assert {"aiogpu", "batcher", "ceiling"} <= set(report["ways"])
    assert set(report["met"]) == {"aiogpu", "streams", "batcher"}
    assert report["health"]["probes"] > 0
    assert report["overload"]["right_per_second"] + report["overload"]["refused_per_second"] > 0


@pytest.mark.needs("fastapi", "uvicorn", "uvloop", "torch", "torchvision")
def test_classify(tmp_path):
    report = run("classify", SELECTORS["cuda"], tmp_path, ("--seconds=0.2", "--model=resnet18"))
    assert {"aiogpu", "unbatched-to_thread", "by-hand-1-at-once"} <= set(report["ways"])
    assert report["errors"] == []


def test_pipeline(tmp_path):
    rows = run("pipeline", min(SELECTORS.values()), tmp_path)["rows"]
    assert {row["memory"] for row in rows} == {"pinned", "ordinary"}
    assert all(row["ratio"] > 0 and row["of_best_overlap"] > 0 for row in rows)
