"""What each backend's descriptor must keep to."""

import subprocess
import sys
from pathlib import Path

import pytest

from aiogpu import _backends
from aiogpu._backends.registry import BACKENDS, LANGUAGES
from aiogpu._building.languages import TITLES

ASK_WITHOUT_A_DRIVER = """
import sys
from aiogpu._backends.registry import BACKENDS
for backend in BACKENDS.values():
    backend.cure(), backend.checkup.manifest_places()
print(*{"pyopencl", "vulkan", "cuda.bindings"} & set(sys.modules))
"""


def test_reading_descriptors_loads_no_driver():
    assert subprocess.check_output([sys.executable, "-c", ASK_WITHOUT_A_DRIVER], text=True) == "\n"


@pytest.mark.parametrize("name", BACKENDS)
def test_the_modules_that_go_into_cache_keys_exist(name):
    folder = Path(_backends.__file__).parent
    assert all((folder / module).is_file() for module in BACKENDS[name].toolchain.modules)


def test_each_language_has_a_title():
    assert set(LANGUAGES) == set(TITLES)
