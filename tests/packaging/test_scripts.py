"""What the scripts decide to install. Every program that would change the machine is a stand-in."""

import re
import shutil
import subprocess

import pytest

from tests.docs.pages import ROOT
from tests.packaging.projects import MODULES

# Each notes its call. Installing a driver makes the file `device`, and the doctor looks for that.
# The other way round, a file `no-gcc` or the like says that something is missing until installed.
STAND_IN = """#!/bin/sh
call="${0##*/} $*"
echo "${AIOGPU_TEST_DEVICES:+$AIOGPU_TEST_DEVICES: }$call" >> "$HOME/calls"
case "$call" in
    "id -u") echo "$USER_ID" ;;
    "sudo -n "*) [ -n "$MAY_SUDO" ] && shift && exec "$@" || exit 1 ;;
    "apt-cache policy"*) echo "  Candidate: 1.0" ;;
    "$FAILS") exit 1 ;;
    *"--processes none"*) exit "${FIRST:-0}" ;;
    *"--processes only"*) exit "${SECOND:-0}" ;;
    *"('CC')"*) echo gcc ;;
    *"('INCLUDEPY')"*) [ -e "$HOME/no-headers" ] || echo "$HOME" ;;
    *"('VERSION')"*) echo 3.11 ;;
    *"('SOABI')"*) echo "${ABI:-one}" ;;
    *"('EXT_SUFFIX')"*) echo ".${ABI:-one}.so" ;;
    *"import ziglang"*) [ -e "$HOME/zig" ] && echo "$HOME" ;;
    *"import Cython"*) [ ! -e "$HOME/no-cython" ] ;;
    *build_ext*) mkdir -p build && echo "compiled by ${CC:-gcc}" >> "$HOME/calls" ;;
    "gcc -E"*) [ ! -e "$HOME/no-gcc" ] ;;
    "apt-get install"*libc6-dev* | "apt-get install"*3.11-dev*) rm -f "$HOME"/no-[gh]* ;;
    *"pip install"*ziglang) ln -s "$0" "$HOME/zig" ;;
    *"pip install"*cython*) rm "$HOME/no-cython" ;;
    "apt-get install"*pocl* | *"pip install"*cpu*) : > "$HOME/device" ;;
    "nvidia-smi"*) echo "$DRIVER" ;;
    *"import cuda.bindings") exit 1 ;;
    *"aiogpu doctor"*) [ -e "$HOME/device" ] ;;
esac
"""


@pytest.fixture
def run(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").write_text("one")
    (tmp_path / "aiogpu").mkdir()
    for name in ("setup.py", "Python.h", "aiogpu/core.pyx"):
        (tmp_path / name).touch()
    folder = tmp_path / ".venv" / "bin"
    folder.mkdir(parents=True)
    real = "bash cat cksum date dirname env find grep ln mkdir rm sort true"
    for name in real.split():
        (folder / name).symlink_to(shutil.which(name))
    checks = ("ruff", "cython-lint", "mypy", "stubtest", "lint-imports", "pytest")
    for name in ("python", "id", "sudo", "apt-get", "apt-cache", "gcc", *checks):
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


@pytest.mark.parametrize(("driver", "extra"), [("580.178.04", "cuda"), ("550.54", "cuda12")])
def test_the_demo_adds_the_cuda_that_suits_a_cards_driver(run, tmp_path, driver, extra):
    assert "[cuda" not in run("demo")[1]
    shutil.copy(tmp_path / ".venv/bin/gcc", tmp_path / ".venv/bin/nvidia-smi")
    done, calls = run("demo", DRIVER=driver)
    assert done.returncode == 0 and f"-e .[{extra}]\n" in calls


@pytest.mark.parametrize("command", [["demo"], ["test"], ["test", "--device", "vulkan"]])
def test_the_core_is_compiled_only_when_it_is_stale_for_that_python(run, tmp_path, command):
    def compiles(**settings):
        done, calls = run(*command, **settings)
        assert done.returncode == 0
        return "build_ext --inplace" in calls

    assert compiles() and not compiles()
    for name in ("core.pyx", "a.pxi", "a.pxd", "a.h", "core.one.so", "../setup.py"):
        (tmp_path / "aiogpu" / name).write_text("changed")
        assert compiles() and not compiles()
    for name in ("a.py", "a.pyi", "core.two.so"):
        (tmp_path / "aiogpu" / name).write_text("changed")
    assert compiles(ABI="two") and not compiles()


@pytest.mark.parametrize(
    ("missing", "packages"), [("no-gcc", "gcc libc6-dev"), ("no-headers", "python3.11-dev")]
)
def test_what_compiling_needs_comes_from_apt_before_pip_runs(run, tmp_path, missing, packages):
    (tmp_path / "device").touch()
    (tmp_path / missing).touch()
    done, calls = run("demo")
    assert done.returncode == 0 and "pip install" not in calls.partition("apt-get install")[0]
    assert re.search(f"apt-get install.*=300 {packages}\n", calls) and "compiled by gcc" in calls


def test_without_apt_the_compiler_comes_from_pip_and_the_headers_are_asked_for(run, tmp_path):
    for name in ("device", "no-gcc", "no-cython"):
        (tmp_path / name).touch()
    done, calls = run("demo", USER_ID="1000")
    assert done.returncode == 0 and f'compiled by "{tmp_path}/zig" cc' in calls
    assert not re.search("apt|pip install", run("demo", USER_ID="1000")[1])
    (tmp_path / "no-headers").touch()
    done, calls = run("demo", USER_ID="1000")
    assert done.returncode == 1 and "python3.11-dev" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("missing", "named"), [("no-gcc", "compiler"), ("no-cython", "Cython")])
def test_a_device_run_names_what_it_lacks_to_compile(run, tmp_path, missing, named):
    (tmp_path / missing).touch()
    done, calls = run("test", "--device", "vulkan")
    assert done.returncode == 1 and named in done.stderr
    assert not re.search("apt|pip|-m pytest", calls)


@pytest.mark.parametrize("wrong", [[], ["memory"], ["thread", "--all"]])
def test_a_wrong_choice_of_sanitizer_runs_nothing(run, wrong):
    done, calls = run("test", "--sanitize", *wrong)
    assert (done.returncode, calls) == (1, "") and "--sanitize" in done.stderr


def test_a_broken_package_installs_no_driver(run):
    done, calls = run("demo", FAILS="python -P -m aiogpu --version")
    assert done.returncode == 1
    assert "apt-get" not in calls and "[cpu]" not in calls


def test_the_tests_get_their_tools_and_one_failed_check_fails_the_run(run):
    done, calls = run("test", "-k", "word", FAILS="ruff check .")
    [install] = [line for line in calls.splitlines() if line.startswith("apt-get install")]
    assert {"mesa-vulkan-drivers", "spirv-tools", "glslc", "chromium"} <= set(install.split())
    assert calls.endswith("pytest -n 2 -k word\n") and "cython-lint aiogpu" in calls
    [stubtest] = [line for line in calls.splitlines() if line.startswith("stubtest")]
    assert set(MODULES) <= set(stubtest.split())
    assert done.returncode == 1 and done.stderr.endswith("failed: ruff check .\n")
    assert run("test")[0].returncode == 0


def test_a_device_is_tested_with_no_install(run):
    done, calls = run("test", "--device", "opencl:nvidia", "vulkan", "-x")
    assert done.returncode == 0 and "pip" not in calls and "apt" not in calls
    last = calls.splitlines()[-1]
    assert last.startswith("opencl:nvidia,vulkan: python -m pytest") and last.endswith(" -x")


@pytest.mark.parametrize(
    ("first", "second", "status", "rounds"),
    [(1, 0, 1, 2), (0, 1, 1, 2), (0, 5, 0, 2), (5, 0, 0, 2), (5, 5, 1, 2), (2, 0, 2, 1)],
)
def test_both_rounds_on_a_device_count_and_one_may_be_empty(run, first, second, status, rounds):
    done, calls = run("test", "--device", "vulkan", FIRST=str(first), SECOND=str(second))
    assert (done.returncode, calls.count("-m pytest")) == (status, rounds)


@pytest.mark.parametrize("wrong", [[], ["nvidia"], ["vulkan:0", "vulkan:1"], ["vulkan", "--all"]])
def test_a_wrong_choice_of_devices_runs_nothing(run, wrong):
    done, calls = run("test", "--device", *wrong)
    assert (done.returncode, calls) == (1, "") and "--device" in done.stderr


def test_all_adds_what_it_can_and_names_what_it_leaves_out(run, tmp_path):
    assert "not long" in run("test")[1]
    done, calls = run("test", "--all", SWIFTSHADER_DIR=str(tmp_path))
    assert done.returncode == 0 and "pytest -n 2\n" in calls
    assert re.search("left out: the sanitizers.*SwiftShader.*the newest Python", done.stderr)
    (tmp_path / "vk_swiftshader_icd.json").touch()
    done, calls = run("test", "--all", SWIFTSHADER_DIR=str(tmp_path))
    assert "vulkan:swiftshader: pytest" in calls and "out SwiftShader" not in done.stderr
