"""Compiles the Cython modules. All else about the package is in pyproject.toml."""

import copy
import hashlib
import os
import shlex
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The largest comes first, so that the others compile beside it.
MODULES = (
    "aiogpu._core.core",
    "aiogpu._core.player",
    "aiogpu._backends.opencl.player",
    "aiogpu._backends.vulkan.player",
    "aiogpu._backends.cuda.player",
    "aiogpu._interop.dlpack",
)
# The dictionary of doctests would be one more name in each module than its stub has.
DIRECTIVES = "language_level=3,auto_pickle=False,cdivision=True,autotestdict=False"
HEADERS = Path("aiogpu/_core")
KEPT = Path("build/extensions")


class BuildExtensions(build_ext):
    """Compiles a module only if its sources or flags differ from those of the last build.

    Contents decide, since a copied tree has arbitrary dates. The results are kept in `KEPT`, since
    pip gives each editable install, and so each added extra, an empty folder to build in.
    """

    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()
        self.may_reuse = not self.force
        self.force = True  # turns off the comparing of dates

    def build_extensions(self):
        # Cython is not safe in threads, so this is done before they start.
        self.digests = {each.name: digest(each.sources[0]) for each in self.extensions}
        super().build_extensions()

    def build_extension(self, extension):
        built = Path(self.get_ext_fullpath(extension.name))
        kept = KEPT / self.get_ext_filename(extension.name) / self.digests[extension.name]
        if self.may_reuse and kept.exists():
            built.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(kept, built)
            return
        super().build_extension(self.translated(extension))
        shutil.rmtree(kept.parent, ignore_errors=True)
        kept.parent.mkdir(parents=True, exist_ok=True)
        # In two steps, or an interrupted copy would pass for a whole one.
        os.replace(shutil.copy(built, kept.with_suffix(".part")), kept)

    def translated(self, extension):
        [source] = extension.sources
        generated = Path(self.build_temp, source).with_suffix(".c")
        generated.parent.mkdir(parents=True, exist_ok=True)
        self.spawn([sys.executable, "-m", "cython", "-fX", DIRECTIVES, source, f"-o{generated}"])
        extension = copy.copy(extension)
        extension.sources = [str(generated)]
        if self.compiler.compiler_type != "msvc":  # whose default is just this
            # Python's own -O3 -g is much slower to compile. The user's flags have the last word.
            extension.extra_compile_args = ["-O2", "-g0", *shlex.split(os.getenv("CFLAGS", ""))]
        return extension


def digest(source):
    """Of all that decides what a module compiles to."""
    from Cython.Build.Dependencies import create_dependency_tree

    paths = ["setup.py", *HEADERS.glob("*.h"), *create_dependency_tree().all_dependencies(source)]
    contents = sorted(Path(path).read_bytes() for path in paths)
    names = ("CC", "CFLAGS", "CPPFLAGS", "LDFLAGS", "ARCHFLAGS", "MACOSX_DEPLOYMENT_TARGET")
    settings = [os.getenv(name) for name in names]
    return hashlib.sha256(repr((contents, settings)).encode()).hexdigest()[:16]


setup(
    ext_modules=[
        Extension(name, [name.replace(".", "/") + ".pyx"], include_dirs=[str(HEADERS)])
        for name in MODULES
    ],
    cmdclass={"build_ext": BuildExtensions},
)
