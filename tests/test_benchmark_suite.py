"""The benchmarks run and check their results. What they measure is not judged here."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from benchmarks import measure
from benchmarks.measure import Row
from benchmarks.scale_work import KINDS
from tests.conftest import SELECTORS

pytestmark = pytest.mark.long


def run(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.needs("matplotlib", "wgpu")
def test_the_suite_prints_a_table_with_json_beside_it_and_a_chart_is_drawn(selector, tmp_path):
    saved, chart = tmp_path / "suite.json", tmp_path / "chart.svg"
    table = run("benchmarks", "--device", selector, "--only", "launches", "--json", saved)
    rows = json.loads(saved.read_text())["rows"]
    assert rows and all(row["work"] in table and row["ours"] > 0 for row in rows)
    run("benchmarks.chart", saved, chart)
    assert "one launch, awaited" in chart.read_text()


def rows_of(selector, folder, *arguments):
    run("benchmarks", "--device", selector, "--json", folder / "suite.json", *arguments)
    return json.loads((folder / "suite.json").read_text())["rows"]


def test_varied_launches_requests_and_overlap_give_checked_results(selector, tmp_path):
    rows = rows_of(selector, tmp_path, "--only", "varied", "requests", "overlap")
    assert {row["work"] for row in rows} >= {
        "a launch on other buffers and values",
        "a launch into a new buffer",
        "the loop's CPU for a launch on other buffers",
        "a lone request with new buffers",
        "8 kernels of one work-group from 8 streams",
    }


def test_images_views_and_new_values_are_measured_beside_their_peers(selector, tmp_path):
    rows = rows_of(selector, tmp_path, "--only", "images")
    peers = Counter(row["peer"] for row in rows)
    assert peers["a contiguous copy"] == 2 and peers["a plain launch"] and peers["with no change"]
    if not selector.startswith("cuda"):
        assert peers["pyopencl"] + peers["Vulkan's calls, main queue"] == 12
        assert peers["with buffers"]


@pytest.mark.backends("opencl")
def test_a_foreign_call_is_measured_against_the_same_calls_in_a_thread(tmp_path):
    rows = rows_of(SELECTORS["opencl"], tmp_path, "--only", "foreign")
    assert [row["peer"] for row in rows] == ["pyopencl, in a thread"] * 4
    assert [row["at_most"] for row in rows] == [1.2, 1.2, None, None]


def test_a_row_that_fails_is_noted_and_the_next_is_measured(monkeypatch, capfd):
    monkeypatch.setattr(measure, "failures", [])
    with measure.carrying_on("a peer"):
        raise LookupError("gone")
    assert measure.failures == ["a peer: LookupError('gone')"]
    assert "Traceback" in capfd.readouterr().err


def test_every_kind_of_work_is_measured_at_two_sizes(selector, tmp_path):
    rows = rows_of(selector, tmp_path, "--only", "scale", "--size", 5)
    assert len(rows) == len(KINDS)
    assert all(row["at_most"] == 15 and row["theirs"] > 0 for row in rows)


def test_the_benchmarks_leave_the_runtime_alone():
    allowed = r"_testing |_backends\.discovery import select$"
    inside = re.compile(rf"aiogpu\.(?!{allowed})_|\b(gpu|info)\._")
    for path in Path(__file__).parents[1].glob("benchmarks/*.py"):
        assert not list(filter(inside.search, path.read_text().splitlines())), path


def test_the_build_benchmark_has_every_case(selector, tmp_path):
    saved = tmp_path / "builds.json"
    sizes = ("--kernels", 2, "--steps", 2, "--many", 2)
    run("benchmarks.builds", "--device", selector, *sizes, "--json", saved)
    (result,) = json.loads(saved.read_text())
    assert {"cold", "workers_up", "cached"} <= set(result["cases"])


def test_a_target_is_judged_by_the_ratio_to_the_peer():
    assert Row("b", "w", 4, "µs", "peer", 10, at_most=0.45).met is True
    assert Row("b", "w", 5, "µs", "peer", 10, at_most=0.45).met is False
    assert Row("b", "w", 20, "GB/s", "peer", 10, at_least=2.5).met is False
    assert Row("b", "w", 11, "ms", at_most=10).met is False
    assert Row("b", "w", 11, "ms").met is None


@pytest.mark.backends("vulkan")
def test_python_kernels_and_operations_give_checked_results(tmp_path):
    rows = rows_of(SELECTORS["vulkan"], tmp_path, "--only", "python_kernels", "operations")
    assert Counter(row["peer"] for row in rows)["native"] == 4
    assert {row["work"].partition(",")[0] for row in rows} >= {"softmax", "sort", "matmul"}
