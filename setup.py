"""Compiles the core and the backends' players. All else about the package is in pyproject.toml."""

import os

from Cython.Build import cythonize
from setuptools import Extension, setup

MODULES = (
    "aiogpu._core.core",
    "aiogpu._core.player",
    "aiogpu._backends.opencl.player",
    "aiogpu._backends.vulkan.player",
)
DIRECTIVES = {
    "language_level": 3,
    "auto_pickle": False,
    "cdivision": True,
}

setup(
    ext_modules=cythonize(
        [
            Extension(name, [name.replace(".", "/") + ".pyx"], include_dirs=["aiogpu/_core"])
            for name in MODULES
            if os.path.exists(name.replace(".", "/") + ".pyx")
        ],
        build_dir="build/cython",
        compiler_directives=DIRECTIVES,
    ),
    packages=["aiogpu"],
    options={"build_ext": {"parallel": os.cpu_count()}},
)
