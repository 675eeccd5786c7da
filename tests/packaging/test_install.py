"""The project as users get it: installed with its declared dependencies and nothing else.

Nothing is downloaded. The dependencies are links to those of the environment that runs the tests.
"""

import fcntl
import os
import shlex
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.docs.pages import ROOT, programs
from tests.packaging.projects import MODULES, copy_project, run

pytestmark = pytest.mark.needs("Cython", "git", "pip", "setuptools")

PIP = (sys.executable, "-m", "pip")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
KERNELS = ("*.spv", "*.ptx", "*.cl")


def in_package(*patterns):
    paths = (path for pattern in patterns for path in (ROOT / "aiogpu").rglob(pattern))
    return {path.relative_to(ROOT).as_posix() for path in paths}


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    project = copy_project(tmp_path_factory.mktemp("sdist") / "project")
    code = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    run(sys.executable, "-c", code, cwd=project)
    [built] = (project / "dist").iterdir()
    return built


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory, worker_id):
    """Made from the sdist, which so proves complete, and only once among parallel runners."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "wheel"
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("*.whl")):
            run(*PIP, "wheel", *OFFLINE, "-w", folder, sdist)
    [built] = folder.iterdir()
    return built


@pytest.fixture
def git_url(tmp_path):
    repository = copy_project(tmp_path / "repository")
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *command, cwd=repository, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{repository.as_uri()}"


def link_dependencies(distribution, site, extras=()):
    for requirement in map(Requirement, distribution.requires or ()):
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            needed = metadata.distribution(requirement.name)
            assert requirement.specifier.contains(needed.version, prereleases=True)
            for name in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(needed.locate_file(name))
            link_dependencies(needed, site, requirement.extras)


def test_the_sdist_holds_the_sources_and_nothing_made_from_them(sdist):
    with tarfile.open(sdist) as archive:
        names = {each.name.partition("/")[2] for each in archive if each.isfile()}
    assert {name for name in names if not name.startswith("aiogpu.egg-info/")} == {
        *in_package("*.py", "*.pyi", "py.typed", "*.pyx", "*.pxi", "*.pxd", "*.h"),
        *in_package("*.comp", *KERNELS),
        *("LICENSE", "MANIFEST.in", "PKG-INFO", "README.md"),
        *("pyproject.toml", "setup.cfg", "setup.py"),
    }


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    assert f"-cp3{sys.version_info.minor}-cp3{sys.version_info.minor}-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    info = "-".join(wheel.name.split("-")[:2]) + ".dist-info"
    records = ("METADATA", "RECORD", "WHEEL", "entry_points.txt", "top_level.txt")
    assert names == {
        *in_package("*.py", "*.pyi", "py.typed", *KERNELS),
        *(name.replace(".", "/") + sysconfig.get_config_var("EXT_SUFFIX") for name in MODULES),
        *(f"{info}/{name}" for name in (*records, "licenses/LICENSE")),
    }


@pytest.mark.parametrize(
    ("system", "machine", "extras"),
    [
        ("linux", "x86_64", {"cpu", "slang"}),
        ("linux", "aarch64", {"slang"}),
        ("win32", "AMD64", {"cpu", "slang"}),
        ("win32", "ARM64", set()),
        ("darwin", "arm64", {"slang"}),
        ("darwin", "x86_64", set()),
    ],
)
def test_an_extra_asks_only_for_wheels_that_exist(system, machine, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    where = {"sys_platform": system, "platform_machine": machine}
    for extra in ("cpu", "slang"):
        for requirement in map(Requirement, project["optional-dependencies"][extra]):
            assert requirement.marker.evaluate(where) == (extra in extras)


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git_url", marks=pytest.mark.long)])
def test_an_install_runs_the_readme_and_the_doctor(origin, request, tmp_path):
    home, elsewhere = tmp_path / "an environment", tmp_path / "elsewhere"
    venv.create(home, symlinks=True)
    elsewhere.mkdir()
    python = home / "bin" / "python"
    tools = str(metadata.distribution("Cython").locate_file(""))
    run(
        *(*PIP, "--python", python, "install", "--ignore-installed", "--no-compile", *OFFLINE),
        request.getfixturevalue(origin),
        cwd=elsewhere,
        # A wheel needs no compiler, no Cython and no setuptools.
        **({"CC": "false"} if origin == "wheel" else {"PYTHONPATH": tools}),
    )
    [site] = home.glob("lib/*/site-packages")
    [installed] = metadata.distributions(path=[str(site)])
    link_dependencies(installed, site)

    where = run(python, "-c", "import aiogpu; print(aiogpu.__file__)", cwd=elsewhere)
    assert Path(where.strip()).parent.samefile(site / "aiogpu")
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    _, *smoke_test = shlex.split(settings["tool"]["cibuildwheel"]["test-command"])
    assert all(name in smoke_test[-1] for name in MODULES)
    run(python, *smoke_test, cwd=elsewhere)
    (elsewhere / "example.py").write_text(programs(ROOT / "README.md")[0])
    cache = str(tmp_path / "cache")  # empty, so that a build worker has to start
    printed = run(python, "example.py", cwd=elsewhere, AIOGPU_CACHE_DIR=cache)
    assert printed == "[ 1.  2.  5. 10.]\n"
    report = run(home / "bin" / "aiogpu", "doctor", cwd=elsewhere, NO_COLOR="1")
    assert "ok       opencl:0" in report and "ok       vulkan:0" in report
