"""What to ask the workers for, for each kind of program."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from aiogpu._backends.registry import descriptor_of
from aiogpu._building.bundle import Bundle, pack_bundles
from aiogpu._building.failures import merge_logs
from aiogpu._building.grouping import group
from aiogpu._building.keys import digest, surroundings_key
from aiogpu._building.languages import TITLES, shared_language
from aiogpu._building.message import MalformedError, Message
from aiogpu._building.nvrtc.locate import toolkit_identity
from aiogpu._building.pool import shared_pool
from aiogpu._building.records import Built, pack_built, to_text, unpack_built
from aiogpu._building.request import Settings
from aiogpu._building.shaders import compiler_identity
from aiogpu._building.workshop import Workshop
from aiogpu._errors import ArgumentError, UnsupportedError


@dataclass(frozen=True)
class TranslationUnit:
    """One unit of source, and what `compile` made of it."""

    bundle: Bundle
    surroundings: str  # the key of all but the main file's text
    key: str
    binary: bytes = b""  # an OpenCL object, or what `CudaTasks.link` takes
    log: str = ""
    cached: bool = True
    kernels: tuple[str, ...] = ()  # of an OpenCL object, as far as its text tells


@dataclass(frozen=True)
class Piece:
    """A part that is still to be made."""

    key: str
    units: tuple[int, ...]  # which of the pieces of a full split it stands for
    names: tuple[str, ...]  # the kernels that it is expected to hold
    request: Message
    extra: tuple[str, ...] = ()  # kernels that come with it, as from a header or a linked unit


class Recipe(Protocol):
    name: str  # for messages
    key: str  # covers everything but how it is split

    async def pieces(self, shop: Workshop, split: bool | None) -> list[Piece]: ...

    def excerpt(self, shop: Workshop, piece: Piece, names: Sequence[str]) -> Message | None:
        """The request for a part with just these kernels of the piece, if there can be one."""


def identify(bundle: Bundle, backend: str, device: str) -> TranslationUnit:
    compiler = "" if bundle.language in ("opencl", "cuda") else compiler_identity(bundle.language)
    if descriptor_of(backend).toolchain.driver_language == "cuda":
        compiler += toolkit_identity()
    if bundle.language == "hlsl" and bundle.guessed:  # it may be read as Slang
        compiler += " guessed"
    surroundings = surroundings_key(device, compiler, bundle)
    return TranslationUnit(bundle, surroundings, digest(surroundings, bundle.main.data))


async def compile_unit(shop: Workshop, unit: TranslationUnit) -> TranslationUnit:
    if unit.bundle.language == "spirv":
        raise UnsupportedError("SPIR-V modules can't be linked: pass the module to gpu.build")
    key, name = digest("unit", unit.key), unit.bundle.main.name
    found = shop.get(key, _unpack_output)
    shop.log("debug", "build cache hit" if found else "build cache miss", source=name, key=key)
    if found is None:
        reply = await shop.compile(pack_bundles([unit.bundle], do="compile"), name)
        shop.put(key, reply)
        found = _unpack_output(reply)
    binary, log, kernels = found
    return replace(unit, binary=binary, log=log, cached=not shop.compiled, kernels=kernels)


def _unpack_output(message: Message) -> tuple[bytes, str, tuple[str, ...]]:
    try:
        binary, log = message.blobs
        return binary, to_text(log), tuple(message.fields.get("kernels", ()))
    except (TypeError, ValueError) as error:
        raise MalformedError("not a compiler's output") from error


def _unpack_translation(message: Message) -> tuple[bytes, str, list[str]]:
    return *_unpack_output(message)[:2], message.fields.get("warnings", [])


def choose_recipe(
    backend: str, units: list[TranslationUnit], settings: Settings, *, link: bool
) -> Recipe:
    if not units:
        raise ArgumentError("there is nothing to link: pass at least one module")
    language = descriptor_of(backend).toolchain.driver_language
    if language == "spirv":
        return _ShaderRecipe(units, settings)
    if language == "cuda":
        return _CudaRecipe(units, settings, link)
    if settings.constants:
        raise UnsupportedError(
            "OpenCL C has no specialisation constants: pass defines= in place of constants="
        )
    return _OpenCLLinkRecipe(units, settings) if link else _OpenCLSourceRecipe(units[0])


def _names(units: list[TranslationUnit]) -> str:
    return " + ".join(dict.fromkeys(unit.bundle.main.name for unit in units))


def _refuse_link_options(language: str, settings: Settings) -> None:
    if settings.link_options:
        raise UnsupportedError(
            f"{TITLES[language]} has no linker options: pass options= to gpu.compile"
        )


class _OpenCLSourceRecipe:
    def __init__(self, unit: TranslationUnit) -> None:
        self._unit = unit
        self.name = unit.bundle.main.name
        self.key = digest("source", unit.key)

    async def pieces(self, shop: Workshop, split: bool | None) -> list[Piece]:
        unit, pool = self._unit, shared_pool()
        guess = unit.bundle.main.data.count(b"kernel void")
        pool.expect(shop.target, len(group(guess, split, shop.target.kind, pool.size)))
        request = pack_bundles([unit.bundle], do="plan", split=split, workers=pool.size)
        reply = await shop.read(request, self.name)
        (bare, *gaps), shared = reply.blobs, reply.fields["uses_globals"]
        return [
            Piece(
                digest("part", unit.surroundings, fingerprint),
                tuple(units),
                tuple(names),
                pack_bundles([unit.bundle], bare, own, do="build", uses_globals=shared),
                tuple(reply.fields["extra"]) if 0 in units else (),
            )
            for (units, names, fingerprint), own in zip(reply.fields["groups"], gaps, strict=True)
        ]

    def excerpt(self, shop: Workshop, piece: Piece, names: Sequence[str]) -> Message | None:
        hide = shop.target.hides_kernels
        if len(piece.units) == 1 and not hide:
            return None
        return pack_bundles([self._unit.bundle], do="excerpt", only=names, hide=hide)


class _OpenCLLinkRecipe:
    def __init__(self, units: list[TranslationUnit], settings: Settings) -> None:
        self._units, self._options = units, settings.link_options
        self.name = _names(units)
        self.key = digest("link", [unit.key for unit in units], self._options)

    async def pieces(self, shop: Workshop, split: bool | None) -> list[Piece]:
        request = pack_bundles(
            [unit.bundle for unit in self._units],
            *(unit.binary for unit in self._units),
            do="link",
            options=self._options,
            log=merge_logs(unit.log for unit in self._units),
        )
        kernels = tuple(name for unit in self._units for name in unit.kernels)
        return [Piece(digest("part", self.key), (0,), (), request, kernels)]

    def excerpt(self, shop: Workshop, piece: Piece, names: Sequence[str]) -> Message | None:
        if not shop.target.hides_kernels:
            return None
        return Message({**piece.request.fields, "only": names}, piece.request.blobs)


class _CudaRecipe:
    """One part. Each further one would have NVRTC read the headers again, which is most of it."""

    def __init__(self, units: list[TranslationUnit], settings: Settings, link: bool) -> None:
        if (language := shared_language([unit.bundle for unit in units])) != "cuda":
            if language == "slang" and len(units) > 1:
                raise UnsupportedError(
                    "Slang units can't be linked. Pass the others as `headers`, and import them."
                )
            _refuse_link_options(language, settings)
            link = False
        elif settings.constants:
            raise UnsupportedError(
                "CUDA C++ has no specialisation constants: pass defines= in place of constants="
            )
        self._constants = settings.constants
        self._units, self._options, self._link = units, settings.link_options, link
        self.name = _names(units)
        self.key = digest(
            "cuda", link, [unit.key for unit in units], self._options, self._constants
        )

    async def pieces(self, shop: Workshop, split: bool | None) -> list[Piece]:
        if self._link:
            names = [unit.bundle.main.name for unit in self._units]
            fields = {"do": "link", "names": names, "options": self._options}
            request = Message(fields, tuple(unit.binary for unit in self._units))
        else:
            bundles = [unit.bundle for unit in self._units]
            request = pack_bundles(bundles, do="build", constants=self._constants)
        return [Piece(digest("part", self.key), (0,), (), request)]

    def excerpt(self, shop: Workshop, piece: Piece, names: Sequence[str]) -> Message | None:
        return None


class _ShaderRecipe:
    """Source to SPIR-V, SPIR-V to signatures, then pipelines for groups of entry points."""

    def __init__(self, units: list[TranslationUnit], settings: Settings) -> None:
        self._bundles = [unit.bundle for unit in units]
        _refuse_link_options(shared_language(self._bundles), settings)
        self._constants = settings.constants
        self._spirv_key = digest("spirv", [unit.key for unit in units])
        self._module: Built | None = None
        self.name = _names(units)
        self.key = digest(self._spirv_key, self._constants)

    async def pieces(self, shop: Workshop, split: bool | None) -> list[Piece]:
        module = self._module = self._module or await self._read(shop)
        signatures = module.part.signatures
        pieces = []
        for units in group(len(signatures), split, shop.target.kind, shared_pool().size):
            names = tuple(signatures[i].name for i in units)
            request = _pipelines(module, names)
            pieces.append(Piece(digest("part", self.key, names), tuple(units), names, request))
        return pieces

    def excerpt(self, shop: Workshop, piece: Piece, names: Sequence[str]) -> Message | None:
        if self._module is None or set(names).isdisjoint(piece.names):
            return None
        return _pipelines(self._module, names)

    async def _read(self, shop: Workshop) -> Built:
        spirv, log, warnings = self._bundles[0].main.data, "", list[str]()
        if self._bundles[0].language != "spirv":
            found = shop.get(self._spirv_key, _unpack_translation)
            if found is None:
                request = pack_bundles(self._bundles, do="translate")
                reply = await shop.compile(request, self.name)
                shop.put(self._spirv_key, reply)
                found = _unpack_translation(reply)
            spirv, log, warnings = found
        fields = {"do": "reflect", "name": self.name, "constants": self._constants, "log": log}
        fields["warnings"] = warnings
        return unpack_built(await shop.read(Message(fields, (spirv,)), self.name))


def _pipelines(module: Built, names: Sequence[str]) -> Message:
    wanted = set(names)
    signatures = tuple(each for each in module.part.signatures if each.name in wanted)
    request = pack_built(replace(module, part=replace(module.part, signatures=signatures)))
    request.fields["do"] = "precompile"
    return request
