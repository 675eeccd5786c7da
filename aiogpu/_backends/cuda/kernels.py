"""Loads cubins and their kernels."""

from functools import partial
from importlib import resources

from aiogpu._backends.artifacts import Part
from aiogpu._backends.cuda import api, player
from aiogpu._backends.cuda.api import checked
from aiogpu._backends.cuda.context import Context
from aiogpu._backends.seam import value_places
from aiogpu._core import Code
from aiogpu._languages.signature import Signature

_DOING = "loading a program"


class Module:
    """Unloaded off the loop when its last kernel is dropped."""

    def __init__(self, context: Context, handle: object) -> None:
        self.handle = handle
        self._context = context
        self._key = object()
        context.modules[self._key] = handle

    def __del__(self) -> None:
        self._context.garbage.add(partial(self._context.unload, self._key))


class Kernel:
    def __init__(
        self, context: Context, module: Module, signature: Signature, most_shared: int
    ) -> None:
        self.signature = signature
        self._module = module
        cu, attributes = context.api, api.bindings().CUfunction_attribute
        function = checked(cu.cuModuleGetFunction(module.handle, signature.symbol.encode()), _DOING)
        self.max_local_items: int = checked(
            cu.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function),
            _DOING,
        )
        self.local_memory: int = checked(
            cu.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), _DOING
        )
        # Unless it is asked for, a kernel gets at most 48 KiB.
        dynamic = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cu.cuFuncSetAttribute(function, dynamic, most_shared - self.local_memory), _DOING)
        self.code: Code | None = None
        if not signature.unsupported:
            places = value_places(signature, tight=True)[0]
            parameters = [
                (places[index][0] if index in places else -1, parameter.sized)
                for index, parameter in enumerate(signature.parameters)
            ]
            self.code = player.CudaCode(int(function), parameters)


def load(context: Context, part: Part, most_shared: int) -> dict[str, Kernel]:
    context.enter(_DOING)
    module = Module(context, checked(context.api.cuModuleLoadData(part.binary), _DOING))
    return {each.name: Kernel(context, module, each, most_shared) for each in part.signatures}


def load_gather(context: Context) -> int:
    """It stays until the context closes."""
    text, cu = resources.files(__package__).joinpath("gather.ptx").read_bytes(), context.api
    module = context.modules[object()] = checked(cu.cuModuleLoadData(text + b"\0"), _DOING)
    return int(checked(cu.cuModuleGetFunction(module, b"gather"), _DOING))
