"""`aiogpu doctor`. A device that is listed may still be unable to compile, so each one is tried.

No driver is loaded in this process, which must outlive them to say what they did.
"""

import argparse
import os
import platform
import tempfile
import textwrap
from collections.abc import Collection, Sequence
from importlib import metadata

from aiogpu._backends import discovery
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.registry import BACKENDS, USUAL, descriptor_of
from aiogpu._building.cache import cache_directory
from aiogpu._building.languages import TITLES
from aiogpu._building.shaders.locate import COMPILED_LANGUAGES, find_compiler
from aiogpu._cli import isolation, output, probe
from aiogpu._errors import UnsupportedError

SECONDS = 60.0
_SETTINGS = (
    "AIOGPU_",
    "CUDA_VISIBLE_DEVICES",
    *(prefix for each in BACKENDS.values() for prefix in each.checkup.settings),
)
_GOOD, _BAD, _NOTE = ("ok       ", "green"), ("failed   ", "bold red"), ("note     ", "yellow")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The status is 0 if at least one device works."
    parser.add_argument("--backend", choices=list(BACKENDS), help="check this one alone")
    parser.set_defaults(run=run)


def version() -> str:
    try:
        return metadata.version("aiogpu")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def run(options: argparse.Namespace) -> bool:
    output.line(f"aiogpu {version()}, Python {platform.python_version()}, {platform.platform()}")
    for name, value in sorted(os.environ.items()):
        if name.startswith(_SETTINGS):
            output.line(f"{name}={value}")
    backends = (options.backend,) if options.backend else list(BACKENDS)
    found = discovery.Discovery()
    for backend in backends:
        _list(backend, found)
    found.devices.sort(key=discovery.rank)
    working = [info for name, info in discovery.labelled(found.devices) if _check(name, info)]
    for backend, why in found.problems.items():
        output.line(_NOTE, f"{backend}: {why}.")
    _check_compilers({name for info in found.devices for name in BACKENDS[info.backend].languages})
    _check_cache()
    if found.devices and not options.backend:
        _check_together(working)
    output.line(f"Working devices: {len(working)} of {len(found.devices)}")
    return bool(working)


def _ask(
    what: str,
    backends: Sequence[str],
    devices: Sequence[DeviceInfo] = (),
    only: isolation.InstalledDriver | None = None,
) -> isolation.ProbeResult:
    """Lists these backends' devices, and tries those that are given."""
    packed = [probe.pack_info(info) for info in devices]
    request = {"backends": backends, "devices": packed}
    with output.console(stderr=True).status(f"Trying {what}"):
        return isolation.ask(request, SECONDS, only)


def _fail(title: str, *lines: str) -> None:
    output.line(_BAD, title)
    output.line(textwrap.indent("\n".join(filter(None, lines)), " " * len(_BAD[0])))


def _list(backend: str, found: discovery.Discovery) -> None:
    outcome = _ask(backend, [backend])
    if outcome.problem:
        _fail(f"{backend}: its drivers can't be listed", outcome.problem, *_find_culprit(backend))
    else:
        found.devices += map(probe.unpack_info, outcome.reply["devices"])
        found.problems |= outcome.reply["problems"]


def _find_culprit(backend: str) -> list[str]:
    """A loader starts all its drivers, so one that is broken takes the others with it."""
    broken, sound = [], []
    for driver in isolation.drivers(backend):
        alone = _ask(driver.manifest.name, [backend], only=driver)
        if alone.problem:
            broken.append(f"{driver.manifest} fails by itself: update or remove that driver.")
        elif alone.reply["devices"]:
            name = alone.reply["devices"][0]["name"]
            sound.append(f"To list {name} alone, {driver.how_to_choose()}.")
    return broken + sound or [f"Update its drivers, or {descriptor_of(backend).cure()}."]


def _check(selector: str, info: DeviceInfo) -> bool:
    title = f"{selector}  {info.name} ({info.kind}, {info.driver})"
    outcome = _ask(selector, [info.backend], [info])
    if outcome.printed and not outcome.death:
        output.line(outcome.printed, stderr=True)
    if not outcome.problem:
        output.line(_GOOD, title)
    elif outcome.reply.get("has_cure"):
        _fail(title, outcome.problem)
    else:
        _fail(title, outcome.problem, (outcome.death and _try_alone(selector, info)) or _cure(info))
    for is_well, finding in outcome.reply.get("findings", ()):
        output.line(_GOOD if is_well else _NOTE, finding)
    return not outcome.problem


def _try_alone(selector: str, info: DeviceInfo) -> str:
    """The cure, if it is another driver of the same backend that brings this one down."""
    drivers = isolation.drivers(info.backend)
    for driver in drivers if len(drivers) > 1 else ():
        if not _ask(f"{selector} alone", [info.backend], [info], driver).problem:
            return f"It works without the other drivers: {driver.how_to_choose()}."
    return ""


def _cure(info: DeviceInfo) -> str:
    backend = descriptor_of(info.backend)
    if backend.languages[0] in COMPILED_LANGUAGES:
        try:
            find_compiler(backend.languages[0])
        except UnsupportedError:
            return ""  # the error has said what to install
    return backend.checkup.known_cure(info) or f"Update this driver, or {backend.cure()}."


def _check_compilers(languages: Collection[str]) -> None:
    for language in filter(languages.__contains__, COMPILED_LANGUAGES):
        try:
            output.line(_GOOD, f"{TITLES[language]} compiler: {find_compiler(language).path}")
        except UnsupportedError as error:
            output.line(_NOTE, str(error))


def _check_cache() -> None:
    folder = cache_directory()
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cure = "Builds will be repeated; set AIOGPU_CACHE_DIR to another folder."
        output.line(_NOTE, f"The cache {folder} can't be written: {error.strerror}. {cure}")
    else:
        output.line(_GOOD, f"cache: {folder}")


def _check_together(working: list[DeviceInfo]) -> None:
    """Without a backend's name, `open` loads several drivers, which may not bear each other."""
    best = {info.backend: info for info in reversed(working)}
    names = " or ".join(repr(backend) for backend in sorted(best))
    cure = f"Load one backend alone: pass {names} to aiogpu.open(), or set AIOGPU_DEVICE to it."
    title = "the drivers of all backends in one process"
    loaded = [name for name in BACKENDS if name in USUAL or name in best]
    outcome = _ask("all drivers together", loaded, list(best.values()))
    if outcome.problem:
        _fail(title, outcome.problem, cure if best else "")
        return
    if "default" in outcome.reply:
        output.line(f"aiogpu.open() picks {outcome.reply['default']}")
    else:
        output.line(_NOTE, f"aiogpu.open() will fail: {outcome.reply['no_default']}")
    if len(best) > 1:
        # Two drivers with an LLVM each may crash in one order of loading only.
        order = [name for name in BACKENDS if name in best][::-1]
        if problem := _ask("the other order", order, [best[name] for name in order]).problem:
            cure = "Call aiogpu.devices() first, which loads them in an order that works."
            _fail(f"{title}, {order[0]} first", problem, cure)
