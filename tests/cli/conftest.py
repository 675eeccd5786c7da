from dataclasses import replace

import pytest

from aiogpu._backends.registry import BACKENDS
from aiogpu._cli import isolation, main

HIDE = """
from dataclasses import replace
from aiogpu._backends.registry import BACKENDS
BACKENDS[{0!r}] = replace(BACKENDS[{0!r}], list_devices=list)
"""


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """Runs the command in an empty folder, with an empty cache. Gives status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIOGPU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "AIOGPU_CACHE_SIZE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as exit:
            status = exit.code
        out, err = capfd.readouterr()
        assert "Validation" not in out + err  # reading it here hides it from the usual check
        return status, out, err

    return run


@pytest.fixture
def in_probes(monkeypatch):
    """Has each of the doctor's processes run this code first."""

    def add(code):
        start = f"import sys; sys.path[:] = sys.argv[2:]\n{code}\n{isolation._START}"
        monkeypatch.setattr(isolation, "_START", start)

    return add


@pytest.fixture
def without(monkeypatch, in_probes):
    """Makes these backends list no device."""

    def hide(*backends):
        for name in backends:
            monkeypatch.setitem(BACKENDS, name, replace(BACKENDS[name], list_devices=list))
            in_probes(HIDE.format(name))

    return hide
