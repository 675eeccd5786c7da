"""What a worker does for a Vulkan device. Each public method answers one kind of request."""

from dataclasses import replace

from aiogpu._backends.artifacts import Part, Target
from aiogpu._backends.vulkan import pipelines
from aiogpu._building import shaders
from aiogpu._building.bundle import unpack_bundles
from aiogpu._building.message import Message
from aiogpu._building.records import Built, pack_built, to_bytes, unpack_built
from aiogpu._errors import BuildError, UnsupportedError


class VulkanTasks:
    def __init__(self, target: Target) -> None:
        self._target = target
        # Opens the device now, so that no build's timeout runs meanwhile.
        pipelines.precompile(target, Part((), b""))

    def compile(self, request: Message) -> Message:
        (bundle,), _ = unpack_bundles(request)
        unit = shaders.unit_of(bundle)
        log = shaders.check_unit(unit, bundle.language, self._target.spirv_version)
        return Message({"stale": bool(unit.read_late)}, (b"", to_bytes(log)))

    def translate(self, request: Message) -> Message:
        bundles, _ = unpack_bundles(request)
        language, *others = {bundle.language for bundle in bundles}
        if others:
            raise UnsupportedError("GLSL and Slang modules can't be linked together")
        units = [shaders.unit_of(bundle) for bundle in bundles]
        spirv, log = shaders.compile_shader(units, language, self._target.spirv_version)
        return Message({"stale": any(unit.read_late for unit in units)}, (spirv, to_bytes(log)))

    def reflect(self, request: Message) -> Message:
        fields = request.fields
        try:
            part, warnings = shaders.make_part(request.blobs[0], fields["constants"], self._target)
        except BuildError as error:
            if fields["name"] == "<source>":
                raise
            raise BuildError(f"{fields['name']}: {error}", error.log, error.diagnostics) from error
        return pack_built(Built(part, fields["log"], warnings))

    def precompile(self, request: Message) -> Message:
        built = unpack_built(request)
        data = pipelines.precompile(self._target, built.part)
        return pack_built(replace(built, part=replace(built.part, pipeline_data=data)))
