"""What the scripts decide to install. Every program that would change the machine is a stand-in."""

import re
import shutil
import subprocess

import pytest

from tests.docs.pages import ROOT

# Each notes its call. Installing a driver makes the file `device`, and the doctor looks for that.
STAND_IN = """#!/bin/sh
call="${0##*/} $*"
echo "${AIOGPU_TEST_DEVICES:+$AIOGPU_TEST_DEVICES: }$call" >> "$HOME/calls"
case "$call" in
    "id -u") echo "$USER_ID" ;;
    "sudo -n "*) [ -n "$MAY_SUDO" ] && shift && exec "$@" || exit 1 ;;
    "apt-cache policy"*) echo "  Candidate: 1.0" ;;
    "apt-get install"*pocl* | *"pip install"*cpu*) : > "$HOME/device" ;;
    *"aiogpu doctor"*) [ -e "$HOME/device" ] ;;
    "$FAILS") exit 1 ;;
esac
"""


@pytest.fixture
def run(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").write_text("one")
    folder = tmp_path / ".venv" / "bin"
    folder.mkdir(parents=True)
    for name in ("bash", "cat", "cksum", "date", "dirname", "env", "grep", "true"):
        (folder / name).symlink_to(shutil.which(name))
    checks = ("ruff", "mypy", "lint-imports", "pytest")
    for name in ("python", "id", "sudo", "apt-get", "apt-cache", *checks):
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)

    def run(script, *arguments, **settings):
        (tmp_path / "calls").write_text("")
        done = subprocess.run(
            [tmp_path / "scripts" / script, *arguments],
            env={"PATH": str(folder), "HOME": str(tmp_path), "USER_ID": "0", **settings},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        return done, (tmp_path / "calls").read_text()

    return run


def test_the_project_is_installed_again_only_when_its_description_changes(run, tmp_path):
    (tmp_path / "device").touch()
    done, calls = run("demo", "a.png")
    assert done.returncode == 0 and "-e .[demo]" in calls and "apt-get" not in calls
    assert calls.endswith("-m examples.edges a.png\n")
    assert "pip install" not in run("demo")[1]
    (tmp_path / "pyproject.toml").write_text("two")
    assert "-e .[demo]" in run("demo")[1]


@pytest.mark.parametrize(
    ("user", "by_apt"),
    [({}, True), ({"USER_ID": "1000", "MAY_SUDO": "yes"}, True), ({"USER_ID": "1000"}, False)],
)
def test_a_missing_device_comes_from_apt_if_possible_and_else_from_pip(run, user, by_apt):
    done, calls = run("demo", **user)
    assert done.returncode == 0
    assert ("apt-get install" in calls, "-e .[cpu]" in calls) == (by_apt, not by_apt)
    assert ("pocl-opencl-icd" if by_apt else "Intel's own licence") in done.stderr


def test_a_broken_package_installs_no_driver(run):
    done, calls = run("demo", FAILS="python -P -m aiogpu --version")
    assert done.returncode == 1
    assert "apt-get" not in calls and "[cpu]" not in calls


def test_the_tests_get_their_tools_and_one_failed_check_fails_the_run(run):
    done, calls = run("test", "-k", "word", FAILS="ruff check .")
    [install] = [line for line in calls.splitlines() if line.startswith("apt-get install")]
    assert {"mesa-vulkan-drivers", "spirv-tools", "glslc", "chromium"} <= set(install.split())
    assert calls.endswith("pytest -n 2 -k word\n")
    assert done.returncode == 1 and done.stderr.endswith("failed: ruff check .\n")
    assert run("test")[0].returncode == 0


def test_a_device_is_tested_with_no_install(run):
    done, calls = run("test", "--device", "opencl:nvidia", "vulkan", "-x")
    assert done.returncode == 0 and "pip" not in calls and "apt" not in calls
    last = calls.splitlines()[-1]
    assert last.startswith("opencl:nvidia,vulkan: python -m pytest") and last.endswith(" -x")


@pytest.mark.parametrize("wrong", [[], ["nvidia"], ["vulkan:0", "vulkan:1"], ["vulkan", "--all"]])
def test_a_wrong_choice_of_devices_runs_nothing(run, wrong):
    done, calls = run("test", "--device", *wrong)
    assert (done.returncode, calls) == (1, "") and "--device" in done.stderr


def test_all_adds_what_it_can_and_names_what_it_leaves_out(run, tmp_path):
    assert "not long" in run("test")[1]
    done, calls = run("test", "--all", SWIFTSHADER_DIR=str(tmp_path))
    assert done.returncode == 0 and calls.endswith("pytest -n 2\n")
    assert re.search("left out: SwiftShader.*the newest Python", done.stderr)
    (tmp_path / "vk_swiftshader_icd.json").touch()
    done, calls = run("test", "--all", SWIFTSHADER_DIR=str(tmp_path))
    assert "vulkan:swiftshader: pytest" in calls and "left out: the newest Python" in done.stderr
