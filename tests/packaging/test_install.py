"""The project as users get it: installed with its declared dependencies and nothing else.

Nothing is downloaded. The dependencies are links to those of the environment that runs the tests.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.docs.pages import ROOT, programs

pytestmark = pytest.mark.needs("git", "hatchling", "pip")


def run(*command, cwd=None, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    [built] = folder.iterdir()
    return built


@pytest.fixture
def git_url(tmp_path):
    """A repository of the tree as it is now, committed or not."""
    repository = tmp_path / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    shutil.copy(ROOT / ".gitignore", repository)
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


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    info = "-".join(wheel.name.split("-")[:2]) + ".dist-info"
    records = ("METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE")
    assert names == {
        *(path.relative_to(ROOT).as_posix() for path in (ROOT / "aiogpu").rglob("*.py")),
        "aiogpu/py.typed",
        *(f"{info}/{name}" for name in records),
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
    run(
        *(sys.executable, "-m", "pip", "--python", python, "install", "--ignore-installed"),
        *("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"),
        request.getfixturevalue(origin),
        cwd=elsewhere,
        PYTHONPATH=sysconfig.get_path("purelib"),  # for hatchling
    )
    [site] = home.glob("lib/*/site-packages")
    [installed] = metadata.distributions(path=[str(site)])
    link_dependencies(installed, site)

    where = run(python, "-c", "import aiogpu; print(aiogpu.__file__)", cwd=elsewhere)
    assert Path(where.strip()).parent.samefile(site / "aiogpu")
    (elsewhere / "example.py").write_text(programs(ROOT / "README.md")[0])
    cache = str(tmp_path / "cache")  # empty, so that a build worker has to start
    printed = run(python, "example.py", cwd=elsewhere, AIOGPU_CACHE_DIR=cache)
    assert printed == "[ 1.  2.  5. 10.]\n"
    report = run(home / "bin" / "aiogpu", "doctor", cwd=elsewhere, NO_COLOR="1")
    assert "ok       opencl:0" in report and "ok       vulkan:0" in report
