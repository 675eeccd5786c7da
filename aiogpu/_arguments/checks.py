"""Makes the table by which the core packs a kernel's arguments. The core takes plain buffers and
numbers by itself, and asks here to have anything else converted, or refused in words."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn, Protocol, cast

import numpy as np

from aiogpu._arguments import geometry, hosts, image_checks, layouts, parameters, values
from aiogpu._arguments.images import LINEAR, SAMPLER_CODES, Sampler
from aiogpu._arguments.slots import refuse_slots
from aiogpu._arguments.values import Misfit
from aiogpu._arguments.views import contiguous, live_on, noun
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.registry import descriptor_of
from aiogpu._backends.seam import Backend, LoadedKernel, value_places
from aiogpu._core import Memory, Packer, View
from aiogpu._errors import ArgumentError, ClosedError, UnsupportedError
from aiogpu._languages.signature import Parameter, Type
from aiogpu._log import logger

# NumPy's names for these numbers are OpenCL's for vectors.
_OPENCL_NAMES = {
    "float16": "half", "int8": "char", "uint8": "uchar", "int16": "short", "uint16": "ushort",
}  # fmt: skip


class Owner(Protocol):
    info: DeviceInfo
    backend: Backend


class Rule(NamedTuple):
    """One row of the core's table. `arguments.pxi` says what each field is for."""

    kind: str
    readonly: bool
    writes: bool
    nullable: bool
    padded: bool
    number: np.dtype[Any] | None
    room: int
    offset: int
    size: int
    least: int
    most: int


class Checks:
    def __init__(self, engine: Owner, kernel: LoadedKernel) -> None:
        self.signature = kernel.signature
        self.arrange = parameters.Arranger(kernel.signature).arrange
        self._engine = engine
        self._kernel = kernel
        self._limits = engine.info.limits
        self._backend = descriptor_of(engine.info.backend)
        self._trailing = geometry.Local if self._backend.has_trailing_local else None
        self._fitting: set[tuple[int, np.dtype[Any]]] = set()  # dtypes that have been compared

    @cached_property
    def parameters(self) -> Mapping[str, parameters.ParameterInfo]:
        return parameters.describe(self.signature.parameters)

    @cached_property
    def images(self) -> image_checks.ImageChecks:
        support, anywhere = self._engine.backend.images, not self._backend.binds_by_descriptor
        return image_checks.ImageChecks(self.signature, support, anywhere, self._blaming)

    def make_packer(self, variables: Memory) -> Packer:
        """`variables` stands for the program's own."""
        signature, backend = self.signature, self._backend
        declared = () if signature.unsupported else signature.parameters
        places, size = value_places(signature, tight=not backend.has_push_constants)
        rules = [self._rule(each, places.get(index)) for index, each in enumerate(declared)]
        shared = variables if signature.uses_globals else None
        return Packer(
            self, self._engine, self._kernel, shared, rules, size, backend, self._trailing, Sampler
        )

    def _rule(self, parameter: Parameter, place: tuple[int, int] | None) -> Rule:
        kind: str = parameter.kind
        image, declared = parameter.image, parameter.type
        is_pointer = parameter.by_address or not self._backend.binds_by_descriptor
        if image is not None:
            kind = "texels" if image.shape == "texels" else "combined" if image.combined else kind
        return Rule(
            kind,
            parameter.readonly or kind == "uniform",
            image is not None and image.writes,
            parameter.unused or (kind == "buffer" and is_pointer),
            values.is_padded(declared),
            np.dtype(declared.dtype) if kind == "value" and declared.kind == "scalar" else None,
            parameter.count,
            *(place or (0, declared.size)),
            *self._bounds(parameter)[:2],
        )

    def plain_shape(self, size: Any, local: Any) -> tuple[Any, object, bool, object]:
        """Both as tuples of ints; whether the size counts groups; and its offset or its buffer."""
        refuse_slots([size])
        size, local = geometry.shape_of(size, local)
        if isinstance(size, geometry.Groups):
            return (size.x, size.y, size.z), local, True, None
        if isinstance(size, geometry.Indirect):
            return 1, local, True, live_on(self._engine, size.buffer)
        if isinstance(size, geometry.Range):
            if not self._backend.has_offsets:
                raise UnsupportedError(
                    f"{self._backend.title} has no offsets for a launch; pass the offset as a "
                    "value, and add it in the kernel"
                )
            return size.size, local, False, (*cast(tuple[int], size.offset), 0, 0)[:3]
        return size, local, False, None

    def items(self, index: int, arg: Any) -> tuple[Any, ...]:
        """Of an array of descriptors."""
        parameter = self.signature.parameters[index]
        most, is_list = parameter.count, isinstance(arg, list | tuple)
        if is_list and (len(arg) == most or (parameter.unsized and 0 < len(arg) < most)):
            return tuple(arg)
        with self._blaming(index, arg):
            got = f"{len(arg):,}" if is_list else values.describe(arg)
            raise Misfit(
                f"is an array of descriptors, and expects a list of {'1 to ' * parameter.unsized}"
                f"{most:,}; got {got}"
            )

    def local(self, index: int, arg: Any) -> int:
        with self._blaming(index, arg):
            if type(arg) is not geometry.Local:
                raise Misfit(f"expects aiogpu.Local(nbytes), got {values.describe(arg)}")
        return min(arg.nbytes, 1 << 40)

    def value(self, index: int, arg: Any, reached: list[View] | None) -> bytes:
        """Adds the buffers whose addresses it holds to `reached`, if the kernel follows any."""
        addresses = None if reached is None else partial(self._address, reached)
        try:
            return values.pack(arg, self.signature.parameters[index].type, addresses)
        except (Misfit, ArgumentError, ClosedError):
            with self._blaming(index, arg):
                raise

    def elements(self, index: int, view: View) -> None:
        """Raises unless the buffer's dtype and shape suit the parameter."""
        parameter, dtype, shape = self.signature.parameters[index], view._dtype, view._shape
        wanted = parameter.type
        if (index, dtype) in self._fitting and not values.is_padded(wanted):
            return
        with self._blaming(index, view):
            if (index, dtype) not in self._fitting:
                kind = _check_dtype(parameter, dtype)
                if dtype.kind in "Vc" or wanted.kind == "struct":
                    self._warn_of_casts(parameter, dtype, kind)
                self._fitting.add((index, dtype))
            row = math.prod(shape[1:]) * dtype.itemsize
            unit = row if len(shape) > 1 or wanted.dtype else view._end - view._start
            if values.is_padded(wanted) and unit % wanted.size:
                raise Misfit(
                    f"expects {wanted.name} padded to {wanted.size} bytes each, got {dtype} of "
                    f"shape {shape}; pad the last axis"
                )

    def refuse_launch(self) -> NoReturn:
        why, cure = self.signature.unsupported, "Pass the data in plain buffers or images"
        if "_without_format" in why:
            cure = "Declare each storage image's format, or open another device"
        elif "compute_derivative" in why:
            cure = "Name the level of detail, as with `SampleLevel` or `textureLod`"
        elif "device does not offer" in why:
            cure = "Open a device whose `info.features` has them"
        raise UnsupportedError(f"{self.signature.name} can't be launched: {why}. {cure}")

    def refuse_size(self, problem: str, size: Any, local: Any, groups: object) -> NoReturn:
        why = geometry.explain(problem, size, local, groups, self._kernel, self._limits)
        raise ArgumentError(f"{self.signature.name}: {why}")

    def refuse(self, problem: str, index: int, arg: Any) -> NoReturn:
        if problem == "no_local_memory":
            raise ArgumentError(
                f"{self.signature.name} uses dynamic shared memory; pass its size as the last "
                "positional argument, as aiogpu.Local(nbytes)"
            )
        if problem == "local_memory":
            raise ArgumentError(
                f"{self.signature.name} would use {arg + self._kernel.local_memory:,} bytes of "
                "local memory, over this device's max_local_memory of "
                f"{self._limits.max_local_memory:,}"
            )
        if problem == "reached":
            live_on(self._engine, arg)
        if index < 0:
            raise ArgumentError(f"{self.signature.name}: {self._explain(problem, arg)}")
        with self._blaming(index, arg):
            raise Misfit(self._misfit(problem, self.signature.parameters[index], arg))

    def _explain(self, problem: str, arg: Any) -> str:
        if problem == "sampling":
            is_linear = any(arg >> code & 1 and code & LINEAR for code in range(SAMPLER_CODES))
            why = image_checks.sampler_problem(is_linear)
            return f"one of its samplers can read none of its images: {why}"
        if problem == "offset":
            return (
                f"the offset {hosts.shown(arg)} is no multiple of the local size "
                f"{self.signature.local_size}; Vulkan starts only at whole groups"
            )
        return (
            f"from the offset {hosts.shown(arg)} it would end beyond this device's max_groups of "
            f"{self._limits.max_groups}; pass the offset as a value"
        )

    def _misfit(self, problem: str, parameter: Parameter, arg: Any) -> str:
        wanted, got = parameter.type, values.describe(arg)
        if problem == "opaque":
            cure = "; make one with `gpu.image`, and `write` to it" * isinstance(arg, np.ndarray)
            return f"expects {image_checks.expected(parameter)}, got {got}{cure}"
        if problem == "sampler":
            why = image_checks.sampler_problem(arg[1].filter == "linear")
            return f"has {values.describe(arg[0])}, which its sampler can't read: {why}"
        if problem == "access":
            what = noun(live_on(self._engine, arg))
            return f"is written by the kernel, got a readonly() view; pass the {what} itself"
        if not isinstance(arg, View) or arg._kind is not None:
            cure = "; a descriptor can't be null" if arg is None else hosts.cure_for(arg)
            return f"expects a buffer of {wanted.name}, got {got}{cure}"
        contiguous(live_on(self._engine, arg), "a kernel")
        if problem == "alignment":
            return (
                f"starts at byte {arg._start} of its buffer, off this device's alignment of "
                f"{self._limits.alignment}; slice at a multiple of it, or pass an offset as a value"
            )
        size, (least, most, limit) = arg._end - arg._start, self._bounds(parameter)
        if size > most:
            return (
                f"has {size:,} bytes, over this device's {limit} of {most:,}; "
                "pass a slice at a time"
            )
        return f"has {size} bytes, but {wanted.name} needs {least}"

    def _bounds(self, parameter: Parameter) -> tuple[int, int, str]:
        """The least and the most bytes of a buffer, and the name of that limit."""
        if parameter.kind == "uniform":
            return _extent(parameter), self._limits.max_uniform_size, "max_uniform_size"
        most = (
            self._limits.max_buffer_size if parameter.by_address else self._limits.max_binding_size
        )
        return min(parameter.min_size, 1 << 62), most, "max_binding_size"

    def _address(self, reached: list[View], view: View, kind: Type) -> int:
        contiguous(live_on(self._engine, view), "a device address")
        if view._start % self._limits.alignment:
            raise Misfit(self._misfit("alignment", Parameter("", "buffer", kind), view))
        reached += (view._twin(kind.address == "readonly"), *(view._reach or ()))
        return view._device_address(False)

    @contextlib.contextmanager
    def _blaming(self, index: int, arg: Any) -> Iterator[None]:
        where = f"{self.signature.name}: argument {self.signature.parameters[index].name!r}"
        refuse_slots([arg])
        try:
            yield
        except Misfit as misfit:
            raise ArgumentError(f"{where} {misfit}") from None
        except (ArgumentError, ClosedError) as error:
            raise type(error)(f"{where}: {error}") from None

    def _warn_of_casts(self, parameter: Parameter, dtype: np.dtype[Any], kind: Type) -> None:
        # Not refused, as kernels do keep floats in integers, for the sake of atomics.
        if member := layouts.reinterpreted(dtype, kind):
            logger().warning(
                "a record's member is read as another kind of number",
                kernel=self.signature.name,
                argument=parameter.name,
                member=member,
                cure=f"make the array with kernel.parameters[{parameter.name!r}].dtype, or pass "
                "`buffer.view('u1')` if the same bits are meant",
            )


def _check_dtype(parameter: Parameter, dtype: np.dtype[Any]) -> Type:
    """The first of its declared types that a buffer of this dtype can stand for."""
    wanted = parameter.type
    for kind in (wanted, *parameter.aliases):
        whole_block = parameter.whole_block and kind is wanted
        if values.holds(dtype, kind) and not layouts.mismatch(dtype, kind, whole_block):
            return kind
    if values.holds(dtype, wanted):
        why = layouts.mismatch(dtype, wanted, parameter.whole_block)
        raise Misfit(
            f"expects a buffer of {wanted.name}, but {why}. Make the array with "
            f"kernel.parameters[{parameter.name!r}].dtype, which is "
            f"np.{layouts.dtype_of(parameter)!r}"
        )
    expected, got = wanted.name, str(dtype)
    if wanted.element is not None and expected in _OPENCL_NAMES:
        expected += f" (a vector of {wanted.count} {wanted.element.name}s)"
        if got in _OPENCL_NAMES:
            got += f" (NumPy's name for {_OPENCL_NAMES[got]})"
    raise Misfit(
        f"expects a buffer of {expected}, got one of {got}; convert the data to "
        f"{values.dtype_for(wanted)}, or use `buffer.view(dtype)` to pass the same bytes"
    )


def _extent(parameter: Parameter) -> int:
    members = parameter.type.members
    return max((member.offset + member.type.size for member in members), default=0)
