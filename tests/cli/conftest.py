import pytest

from aiogpu._backends import discovery
from aiogpu._cli import main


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
def without(monkeypatch):
    """Makes these backends list no device."""
    lister = discovery._lister

    def hide(*backends):
        monkeypatch.setattr(
            discovery, "_lister", lambda name: list if name in backends else lister(name)
        )

    return hide
