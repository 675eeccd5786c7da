"""What a worker does for a Vulkan device. Each public method answers one kind of request."""

from dataclasses import replace

from aiogpu._backends.artifacts import Part, Target
from aiogpu._backends.vulkan import pipelines
from aiogpu._building import shaders
from aiogpu._building.bundle import unpack_bundles
from aiogpu._building.message import Message
from aiogpu._building.records import Built, pack_built, to_bytes, unpack_built
from aiogpu._errors import BuildError


class VulkanTasks:
    def __init__(self, target: Target) -> None:
        self._target = target
        # Opens the device now, so that no build's timeout runs meanwhile.
        pipelines.precompile(target, Part((), b""))

    def compile(self, request: Message) -> Message:
        (bundle,), _ = unpack_bundles(request)
        unit = shaders.unit_of(bundle)
        log = shaders.check_unit(unit, bundle.language, self._target.spirv_version, bundle.guessed)
        return Message({"stale": bool(unit.read_late)}, (b"", to_bytes(log)))

    def translate(self, request: Message) -> Message:
        bundles, _ = unpack_bundles(request)
        language, guessed = bundles[0].language, all(bundle.guessed for bundle in bundles)
        units = [shaders.unit_of(bundle) for bundle in bundles]
        made = shaders.translate(units, language, guessed, self._target.spirv_version)
        fields = {"stale": any(unit.read_late for unit in units), "warnings": made.warnings}
        return Message(fields, (made.code, to_bytes(made.log)))

    def reflect(self, request: Message) -> Message:
        fields = request.fields
        try:
            part, warnings = shaders.make_part(request.blobs[0], fields["constants"], self._target)
        except BuildError as error:
            if fields["name"] == "<source>":
                raise
            raise BuildError(f"{fields['name']}: {error}", error.log, error.diagnostics) from error
        return pack_built(Built(part, fields["log"], (*fields["warnings"], *warnings)))

    def precompile(self, request: Message) -> Message:
        built = unpack_built(request)
        data = pipelines.precompile(self._target, built.part)
        return pack_built(replace(built, part=replace(built.part, pipeline_data=data)))
