"""What a worker does for a CUDA device. Each public method answers one kind of request."""

import re
from collections import Counter
from dataclasses import replace
from functools import cached_property

from aiogpu._backends.artifacts import Part, Target
from aiogpu._backends.registry import descriptor_of
from aiogpu._building import shaders
from aiogpu._building.bundle import Bundle, unpack_bundles
from aiogpu._building.failures import merge_logs
from aiogpu._building.languages import check_language
from aiogpu._building.message import Message, decode
from aiogpu._building.nvrtc.compiler import Compiler, RefusedError
from aiogpu._building.nvrtc.linker import Linker
from aiogpu._building.nvrtc.program import compile_program
from aiogpu._building.nvrtc.slang import SPIRV_VERSION, build_slang
from aiogpu._building.records import Built, pack_built, to_bytes, unpack_built
from aiogpu._errors import BuildError
from aiogpu._languages.cuda.log import nvrtc_error
from aiogpu._languages.signature import Signature
from aiogpu._languages.text import CUDA_SIGN, guess_language

_TEMPLATE = re.compile(r"\btemplate\b[^;{}]{0,500}\b__global__\b")


class CudaTasks:
    def __init__(self, target: Target) -> None:
        self._target = target
        # Loads NVRTC now, so that no build's timeout runs meanwhile.
        self._compiler = Compiler(target)

    @cached_property
    def _linker(self) -> Linker:
        return Linker()

    def build(self, request: Message) -> Message:
        bundles, _ = unpack_bundles(request)
        first, compiler = bundles[0], self._compiler
        if first.language == "cuda":
            return self._build(first, relocatable=False)
        units, constants = list(map(shaders.unit_of, bundles)), request.fields["constants"]
        guessed = all(bundle.guessed for bundle in bundles)
        built = build_slang(units, first.language, guessed, constants, compiler, self._target)
        reply = pack_built(built)
        reply.fields["stale"] = any(unit.read_late for unit in units) or not compiler.is_covered
        return reply

    def compile(self, request: Message) -> Message:
        """The unit's binary is a whole reply, as a link needs its signatures too."""
        (bundle,), _ = unpack_bundles(request)
        if bundle.language != "cuda":
            return self._check_slang(bundle)
        unit = self._build(bundle, relocatable=True)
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
            other = signatures.get(each.name)
            # The linker keeps one copy of a template's instance.
            if other and not (other.symbol == each.symbol and each.name.endswith(">")):
                raise BuildError(f"{headline}: more than one module has a kernel {each.name!r}")
            signatures[each.name] = replace(each, uses_globals=shared)
        log = merge_logs([*(unit.log for unit in units), log])
        reply = pack_built(Built(Part(tuple(signatures.values()), cubin), log))
        reply.fields["stale"] = not self._linker.is_covered
        return reply

    def _check_slang(self, bundle: Bundle) -> Message:
        _, options = self._compiler.architecture(bundle.options)
        unit = replace(shaders.unit_of(bundle), options=options)
        log = shaders.check_unit(unit, bundle.language, SPIRV_VERSION, bundle.guessed)
        return Message({"stale": bool(unit.read_late)}, (b"", to_bytes(log)))

    def _build(self, bundle: Bundle, relocatable: bool) -> Message:
        architecture, options = self._compiler.architecture(bundle.options)
        try:
            output, program = compile_program(
                self._compiler, bundle, architecture, options, relocatable
            )
        except RefusedError as refusal:
            raise self._explain(refusal.log, bundle) from None
        warnings: tuple[str, ...] = ()
        if not program.signatures and not relocatable and _TEMPLATE.search(bundle.main.text):
            warnings = (
                f"{bundle.main.name} has no kernel. A template becomes one if it is named, as in "
                'instances=["scale<float>"].',
            )
        reply = pack_built(Built(Part(program.signatures, output.cubin), output.log, warnings))
        reply.fields.update(
            stale=not self._compiler.is_covered,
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
