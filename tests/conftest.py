"""Real drivers, on every backend and loop. A missing driver fails the tests; it never skips them.

AIOGPU_TEST_DEVICES, such as "opencl:intel,vulkan", picks other devices than each backend's best.
The tests of a backend that it leaves out are deselected. CUDA has no driver for the CPU, so unless
that variable names it, its tests are skipped where there is no NVIDIA card.
"""

import contextlib
import gc
import os
import re
import signal
import sys
import tempfile

import pytest
import structlog

import aiogpu
from aiogpu import _testing
from tests import absent


def synchronisation_checks(layer):
    """The setting that turns them on. New layers warn of the only one that old layers know."""
    import vulkan

    for each in vulkan.vkEnumerateInstanceLayerProperties():
        if each.layerName == layer and each.specVersion >= vulkan.VK_MAKE_VERSION(1, 4, 0):
            return {"VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "1"}
    return {"VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"}


# Set before any driver is loaded. The layer prints its messages, and `validation` reads them.
VALIDATING = os.environ.get("AIOGPU_TEST_VALIDATION", "1") != "0"
if VALIDATING:
    os.environ["VK_INSTANCE_LAYERS"] = absent.VALIDATION_LAYER
    with contextlib.suppress(OSError):  # with no loader, only the tests of Vulkan fail
        os.environ |= synchronisation_checks(absent.VALIDATION_LAYER)
os.environ.pop("AIOGPU_DEVICE", None)

_ALL = ("opencl", "vulkan", "cuda")
_named = os.environ.get("AIOGPU_TEST_DEVICES")
_CHOSEN = {each.partition(":")[0]: each for each in (_named.split(",") if _named else _ALL)}
# The devices that can be opened, by backend.
SELECTORS = {
    name: selector
    for name, selector in _CHOSEN.items()
    if name != "cuda" or _named or absent.has_nvidia_card()
}
# For a fixture's `params`. Unlike `SELECTORS`, it keeps the tests that are to be skipped.
BACKENDS = [pytest.param(name, marks=pytest.mark.backends(name)) for name in _CHOSEN]
_LOOPS = {
    "asyncio": ("asyncio", {}),
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "trio": ("trio", {}),
}
LOOPS = [
    pytest.param(_LOOPS[name], id=name, marks=pytest.mark.needs(name))
    for name in os.environ.get("AIOGPU_TEST_LOOPS", ",".join(_LOOPS)).split(",")
]


def pytest_addoption(parser):
    parser.addoption(
        "--skip-absent",
        action="store_true",
        help="skip the tests that need an absent extra or tool, in place of failing them",
    )
    parser.addoption(
        "--keep-contexts",
        action="store_true",
        help="pass the driver's context from one test's device to the next, to save time on a GPU",
    )
    parser.addoption(
        "--processes",
        choices=["only", "none"],
        help="run only the tests that are marked `processes`, or none of them",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*names): the modules, programs or layers it needs")
    config.addinivalue_line("markers", "backends(*names): it opens these, whatever `selector` is")
    config.addinivalue_line("markers", "long: a plain `scripts/test` leaves it to `--all`")
    config.addinivalue_line("markers", "processes: it opens devices in processes of its own")
    # A shell starts background jobs with Ctrl-C ignored, and their children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # One new cache for the whole run, which parallel runners and subprocesses inherit.
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="aiogpu-tests-", ignore_cleanup_errors=True)
        os.environ["AIOGPU_CACHE_DIR"] = cache.name
        config.add_cleanup(cache.cleanup)


def pytest_collection_modifyitems(config, items):
    chosen, others, processes = [], [], config.getoption("--processes")
    for item in items:
        wanted = _backends_of(item)
        its_round = processes in (None, "only" if item.get_closest_marker("processes") else "none")
        (chosen if its_round and wanted <= _CHOSEN.keys() else others).append(item)
        if not wanted <= SELECTORS.keys():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA card"))
    config.hook.pytest_deselected(items=others)
    items[:] = chosen


def _marked(item, mark):
    return [name for each in item.iter_markers(mark) for name in each.args]


def _backends_of(item):
    fixtures = getattr(item, "fixturenames", ())
    wanted = {*_marked(item, "backends"), *(name for name in _ALL if f"{name}_gpu" in fixtures)}
    if absent.CUDA_LIBRARIES.intersection(_marked(item, "needs")):
        wanted.add("cuda")
    return wanted


def pytest_collection_finish():
    gc.freeze()  # many tests collect, and would walk all of pytest's objects each time


def pytest_pycollect_makemodule(module_path, parent):
    return absent.Module.from_parent(parent, path=module_path)


def pytest_runtest_setup(item):
    for name in _marked(item, "needs"):
        if not absent.is_installed(name):
            optional = item.config.getoption("--skip-absent") or name in absent.CUDA_LIBRARIES
            stop = pytest.skip if optional else pytest.fail
            stop(f"needs {name}, which is not installed")


@pytest.fixture(scope="session", autouse=True)
def contexts(pytestconfig):
    keep = pytestconfig.getoption("--keep-contexts")
    with _testing.kept_contexts() if keep else contextlib.nullcontext():
        yield


@pytest.fixture(params=LOOPS)
def anyio_backend(request):
    return request.param


@pytest.fixture(params=BACKENDS)
def selector(request):
    return SELECTORS[request.param]


@pytest.fixture
def overrides():
    """What `_testing.overridden` changes for the devices below. `core.overriding` sets it."""
    return {}


@contextlib.asynccontextmanager
async def _opened(selector, overrides):
    with _testing.overridden(**overrides):
        async with aiogpu.open(selector) as device:
            yield device


@pytest.fixture
async def gpu(selector, anyio_backend, overrides):
    async with _opened(selector, overrides) as device:
        yield device


@pytest.fixture
async def opencl_gpu(anyio_backend, overrides):
    async with _opened(SELECTORS["opencl"], overrides) as device:
        yield device


@pytest.fixture
async def vulkan_gpu(anyio_backend, overrides):
    async with _opened(SELECTORS["vulkan"], overrides) as device:
        yield device


@pytest.fixture
async def cuda_gpu(anyio_backend, overrides):
    async with _opened(SELECTORS["cuda"], overrides) as device:
        yield device


@pytest.fixture
def tap():
    """Open devices after this. Any driver object that the test leaves behind fails it."""
    with _testing.Tap() as tap:
        yield tap
        tap.resume()
        assert not tap.leaked()


@pytest.fixture
def logs():
    """The events logged during the test, with the context that was bound."""
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, capture])
    yield capture.entries
    structlog.reset_defaults()


@pytest.fixture(autouse=True)
def validation(capfd):
    """Any message from Vulkan's validation layer fails the test."""
    yield
    out, err = capfd.readouterr()
    sys.stdout.write(out)
    sys.stderr.write(err)
    assert not re.findall(r"Validation (?:Error|Warning|Performance Warning).*", out + err)
