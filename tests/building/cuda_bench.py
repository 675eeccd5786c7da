"""Builds for a CUDA device that is only described, so that no card or driver is needed."""

from dataclasses import dataclass

from aiogpu._arguments.sources import make_settings, make_source
from aiogpu._backends.artifacts import Target
from aiogpu._building.builder import Builder
from aiogpu._building.request import Outcome
from tests.building.test_builder import Ear


def target(compute_capability=90):
    limits = {"max_local_size": (1024, 1024, 64), "max_local_items": 1024}
    return Target(
        "cuda", (0,), "a card", "gpu", "none", compute_capability=compute_capability, **limits
    )


@dataclass
class Result:
    outcome: Outcome
    signatures: dict
    binary: bytes

    def __getitem__(self, name):
        return self.signatures[name]


class CudaBench:
    def __init__(self, folder, compute_capability=90):
        self.builder = Builder(target(compute_capability), str(folder), self._load)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.builder.close()

    def _load(self, part):
        return {signature.name: (signature, part.binary) for signature in part.signatures}

    def start(self, source, constants=None, split=None, timeout=120, **arguments):
        settings = make_settings(constants, (), split, timeout)
        self.builder.build(_source(source, **arguments), settings, ear := Ear())
        return ear

    def build(self, source, **arguments):
        return finish(self.start(source, **arguments))

    def compile(self, source, **arguments):
        return self.builder.compile(_source(source, **arguments), 120, Ear())

    def link(self, *units, options=()):
        self.builder.link(units, make_settings(None, options, None, 120), ear := Ear())
        return finish(ear)


def finish(ear):
    outcome = ear.wait()
    if outcome.error is not None:
        raise outcome.error
    signatures = {name: signature for name, (signature, _) in ear.kernels.items()}
    return Result(outcome, signatures, next((each for _, each in ear.kernels.values()), b""))


def _source(
    source, language=None, defines=None, include_dirs=(), headers=None, options=(), instances=()
):
    return make_source("cuda", source, language, defines, include_dirs, headers, options, instances)
