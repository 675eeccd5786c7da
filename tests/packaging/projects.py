"""Copies of the project to build, and a way to run commands as a user's shell would."""

import os
import shutil
import subprocess

from tests.docs.pages import ROOT

MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts) for path in ROOT.glob("aiogpu/**/*.pyx")
)


def attempt(*command, cwd=None, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
    # Without optimisation the core compiles in a fraction of the time.
    settings = inherited | {"CFLAGS": "-O0"} | settings
    return subprocess.run(command, cwd=cwd, env=settings, capture_output=True, text=True)


def run(*command, **settings):
    done = attempt(*command, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_project(folder):
    """The tree as it is now, committed or not, with whatever was compiled in place."""
    left_out = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info")
    shutil.copytree(ROOT, folder, ignore=left_out)
    shutil.copy(ROOT / ".gitignore", folder)
    return folder


def miniature(folder, core):
    """The project's build and scripts around modules that compile at once."""
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    for name in ("README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    for name in MODULES:
        source = folder.joinpath(*name.split(".")).with_suffix(".pyx")
        source.parent.mkdir(parents=True, exist_ok=True)
        source.touch()
    for package in folder.glob("aiogpu/**/"):
        (package / "__init__.py").touch()
    for name, text in core.items():
        (folder / "aiogpu" / "_core" / name).write_text(text)
    return folder
