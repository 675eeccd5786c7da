"""What a worker does for a CUDA device. Each public method answers one kind of request."""

from collections import Counter
from dataclasses import replace
from functools import cached_property

from aiogpu._backends.artifacts import Part, Target
from aiogpu._backends.registry import descriptor_of
from aiogpu._building.bundle import Bundle, unpack_bundles
from aiogpu._building.failures import merge_logs
from aiogpu._building.languages import check_language
from aiogpu._building.message import Message, decode
from aiogpu._building.nvrtc.compiler import Compiler, RefusedError
from aiogpu._building.nvrtc.linker import Linker
from aiogpu._building.records import Built, pack_built, to_bytes, unpack_built
from aiogpu._building.staging import staged
from aiogpu._errors import BuildError
from aiogpu._languages.cuda.log import nvrtc_error
from aiogpu._languages.cuda.signatures import read_program
from aiogpu._languages.signature import Signature
from aiogpu._languages.text import CUDA_SIGN, guess_language

_DEBUG = ("-G", "--device-debug")
_NOT_WITH_DEBUG = (
    *_DEBUG,
    "-lineinfo",
    "--generate-line-info",
    "-dopt",
    "--dopt",
    "-Ofc",
    "--Ofast",
)


class CudaTasks:
    def __init__(self, target: Target) -> None:
        self._target = target
        # Loads NVRTC now, so that no build's timeout runs meanwhile.
        self._compiler = Compiler(target)

    @cached_property
    def _linker(self) -> Linker:
        return Linker()

    def build(self, request: Message) -> Message:
        (bundle,), _ = unpack_bundles(request)
        return self._build(bundle, ())

    def compile(self, request: Message) -> Message:
        """The unit's binary is a whole reply, as a link needs its signatures too."""
        (bundle,), _ = unpack_bundles(request)
        unit = self._build(bundle, ("--relocatable-device-code=true",))
        log = to_bytes(unpack_built(unit).log)
        return Message({"stale": unit.fields["stale"]}, (unit.encode(), log))

    def link(self, request: Message) -> Message:
        names, replies = request.fields["names"], [decode(blob) for blob in request.blobs]
        units = [unpack_built(reply) for reply in replies]
        headline = f"{', '.join(dict.fromkeys(names))} did not link"
        # nvJitLink would take one of the two, and report no error.
        counts = Counter(symbol for reply in replies for symbol in reply.fields["exports"])
        if twice := [symbol for symbol, count in counts.items() if count > 1]:
            log = "".join(f"error: '{each}' is defined in more than one module\n" for each in twice)
            raise nvrtc_error(log, {}, names[0], headline)
        # "90a" sorts after "90", and the linker has to be told of it.
        architecture = max(reply.fields["architecture"] for reply in replies)
        architecture, options = self._compiler.architecture(
            [f"-arch=sm_{architecture}", *request.fields["options"]]
        )
        cubins = [(name, unit.part.binary) for name, unit in zip(names, units, strict=True)]
        try:
            cubin, log = self._linker.link(cubins, [f"-arch=sm_{architecture}", *options])
        except RefusedError as refusal:
            raise nvrtc_error(refusal.log, {}, names[0], headline) from None
        shared = any(reply.fields["uses_globals"] for reply in replies)
        signatures: dict[str, Signature] = {}
        for each in (each for unit in units for each in unit.part.signatures):
            if each.name in signatures:
                raise BuildError(f"{headline}: more than one module has a kernel {each.name!r}")
            signatures[each.name] = replace(each, uses_globals=shared)
        log = merge_logs([*(unit.log for unit in units), log])
        reply = pack_built(Built(Part(tuple(signatures.values()), cubin), log))
        reply.fields["stale"] = not self._linker.is_covered
        return reply

    def _build(self, bundle: Bundle, extra: tuple[str, ...]) -> Message:
        compiler = self._compiler
        architecture, options = compiler.architecture(bundle.options)
        own = [name for file in bundle.files for name, _ in file.includes]
        with staged(bundle) as stage:
            source = stage.source(bundle.main.text)
            options += [*extra, *stage.search_options]
            debug = [option for option in options if not option.startswith(_NOT_WITH_DEBUG)]
            if set(options).isdisjoint(_DEBUG):
                debug.append("-U__CUDACC_DEBUG__")
            try:
                real = compiler.compile(
                    source, [f"-arch=sm_{architecture}", *options], bundle.instances, own
                )
                # Only for its description of the kernels, so it stops at PTX.
                described = compiler.compile(
                    source, [f"-arch=compute_{architecture}", "-G", *debug], bundle.instances, own
                )
            except RefusedError as refusal:
                raise self._explain(refusal.log, bundle) from None
        texts = list(bundle.texts().values())
        program = read_program(real.ptx, described.ptx, real.symbols, compiler.folders, texts)
        reply = pack_built(Built(Part(program.signatures, real.cubin), real.log))
        reply.fields.update(
            stale=not compiler.is_covered,
            architecture=architecture,
            uses_globals=program.uses_globals,
            exports=program.exports,
        )
        return reply

    def _explain(self, log: str, bundle: Bundle) -> BuildError:
        text = bundle.main.text
        if bundle.guessed and not CUDA_SIGN.search(text) and (language := guess_language(text)):
            check_language(language, descriptor_of(self._target.backend))
        return nvrtc_error(log, bundle.texts(), bundle.main.name)
