"""The arguments of a kernel in Python: which build they need, and how to pack them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aiogpu._arguments import hosts, values
from aiogpu._arguments.checks import Checks, Owner, Rule
from aiogpu._arguments.images import Sampler
from aiogpu._arguments.slots import Slot
from aiogpu._arguments.values import Misfit
from aiogpu._arguments.views import live, live_on
from aiogpu._backends.seam import LoadedKernel, value_places
from aiogpu._core import OVERWRITE, READ, UPDATE, ArrayPacker, Code, Memory, Packer, View
from aiogpu._errors import ArgumentError, ClosedError, UnsupportedError
from aiogpu._languages.python import dtypes
from aiogpu._languages.python.request import Form, Translation
from aiogpu._languages.signature import Parameter, Signature, Type
from aiogpu._log import logger

FAULTS = "<faults>"  # the keyword by which a debug kernel is given its place to note them
MOST_ELEMENTS = 2**31 - 1
_NAMES = {np.dtype(name): name for name in dtypes.ALL}
_IN_PYTHON: dict[str, type] = {"bool": bool, "int32": int, "float32": float}


def form_of(
    kernel: str, name: str, arg: Any, annotation: str | None, on_host: bool = False
) -> Form:
    arg = arg.value if type(arg) is Slot else arg
    if on_host and isinstance(arg, np.ndarray) and arg.ndim:
        return Form(type_name(arg.dtype, "a kernel in Python"), arg.ndim)
    try:
        if isinstance(arg, View):
            return _form_of_buffer(arg, annotation)
        form = Form(annotation or _type_of(arg))
        _converted(arg, form.type)
    except (Misfit, ClosedError) as error:
        kind = ClosedError if isinstance(error, ClosedError) else ArgumentError
        raise kind(f"{kernel}: argument {name!r}{':' * (kind is ClosedError)} {error}") from None
    return form


def type_name(dtype: np.dtype[Any], what: str) -> str:
    if dtype not in _NAMES:
        raise UnsupportedError(
            f"{what} takes bool, integers and floats in the machine's byte order, not {dtype}; "
            "`view` the buffer as one of those"
        )
    return _NAMES[dtype]


def _form_of_buffer(view: View, annotation: str | None) -> Form:
    if live(view)._kind is not None:
        raise Misfit("is an image, which only a native kernel takes; `copy_from` it into a buffer")
    if annotation is not None:
        raise Misfit(f"is annotated as a number of type {annotation}, and is given a buffer")
    size = view._dtype.itemsize
    is_bytewise = any(each % size for each in (view._start, *(view._strides or ())))
    return Form(type_name(view._dtype, "a kernel in Python"), len(view._shape), is_bytewise)


def _type_of(value: Any) -> str:
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.shape):
        if value.dtype in _NAMES:
            return _NAMES[value.dtype]
    elif isinstance(value, int | float):
        return next(name for name, kind in _IN_PYTHON.items() if isinstance(value, kind))
    cure = "; pass its items one by one" * isinstance(value, tuple) or hosts.cure_for(value)
    raise Misfit(f"must be a buffer or a real number, and is {values.describe(value)}{cure}")


def _converted(value: Any, type_: str) -> bytes:
    """It must fit its own type, and is passed as one of at least 32 bits."""
    if isinstance(value, bool | np.bool_) or (
        type_ == "bool" and isinstance(value, np.integer | int)
    ):
        value = int(bool(value))
    own = "uint8" if type_ == "bool" else type_
    try:
        packed = values.pack(value, _scalar(own))
    except Misfit as misfit:
        cure = (
            ". For another type, annotate it, or record or launch it with one such as np.int64(1)"
        )
        raise Misfit(f"{misfit}{cure}") from None
    return np.frombuffer(packed, own).astype(dtypes.passed_as(type_)).tobytes()


def _scalar(type_: str) -> Type:
    dtype = np.dtype(type_)
    return Type("scalar", type_, dtype.itemsize, dtype.str[1:])


@dataclass(frozen=True)
class Specialisation:
    """What a build is for."""

    name: str
    parameters: tuple[str, ...]
    forms: tuple[Form, ...]
    annotated: frozenset[str]
    defaults: Mapping[str, Any]
    debug: bool
    fills: bool  # what it only writes is then good again, if it was spoiled
    local: Any  # as the caller wrote it, where it is built in


class Translated:
    """A loaded kernel, with the parameters of the function that it was made from."""

    def __init__(self, native: LoadedKernel, translation: Translation, of: Specialisation) -> None:
        self.native, self.translation, self.of = native, translation, of
        self.max_local_items, self.local_memory = native.max_local_items, native.local_memory
        self.code: Code | None = native.code
        parameters = tuple(
            Parameter(
                name,
                "value" if form.ndim is None else "buffer",
                _scalar(form.type),
                index not in translation.written,
            )
            for index, (name, form) in enumerate(zip(of.parameters, of.forms, strict=True))
        )
        self.signature = Signature(of.name, parameters, native.signature.local_size)


class ArrayChecks(Checks):
    def __init__(self, engine: Owner, kernel: Translated) -> None:
        super().__init__(engine, kernel)
        self._translated, self.sites = kernel, kernel.translation.sites
        self._backend = replace(self._backend, has_offsets=True)  # the kernel adds them itself
        self._by_name, self.arrange = self.arrange, self._arrange

    def make_packer(self, variables: Memory) -> Packer:
        kernel, most = self._translated, self._limits.max_binding_size
        translation, of = kernel.translation, kernel.of
        offsets, size, has_block = self._offsets(kernel.native.signature)
        rules, forms = [], list[tuple[object, int | None, bool]]()
        for index, form in enumerate([*of.forms, *[Form("int32", 1)] * of.debug]):
            dtype, writes = np.dtype(form.type), index in translation.written
            if form.ndim is None:
                width = dtypes.bits(dtypes.passed_as(form.type)) // 8
                number = dtype if dtype.itemsize == width else None
                rules.append(Rule("value", True, False, False, False, number, 0, 0, width, 0, 0))
                types = (_IN_PYTHON.get(form.type), dtype.type)
                is_annotated = of.parameters[index] in of.annotated
                forms.append((None if is_annotated else types, None, form.type == "bool"))
            else:
                rules.append(
                    Rule("buffer", not writes, writes, False, False, None, 0, 0, 0, 0, most)
                )
                forms.append((dtype, form.ndim, form.is_bytewise))
        size = max(size, 8)  # room for any value, whether or not it is used
        packer = ArrayPacker(
            self, self._engine, kernel, None, rules, size, self._backend, self._trailing, Sampler
        )
        fields = [(*field[1:], offsets[field.name]) for field in translation.fields]
        uses = dict.fromkeys(translation.written, UPDATE) | {-1: READ}
        if of.fills:
            uses |= dict.fromkeys(uses.keys() - {-1, *translation.read}, OVERWRITE)
        bound = [(index % len(forms), uses.get(index, READ)) for index in translation.bound]
        packer.lay_out(forms, fields, bound, translation, of.local, has_block)
        return packer

    def value(self, index: int, arg: Any, reached: list[View] | None) -> bytes:
        with self._blaming(index, arg):
            return _converted(arg, self._translated.of.forms[index].type)

    def warn_of_size(self, size: Any) -> None:
        logger().warning(
            "a launch's size has other dimensions than its kernel's index",
            kernel=self.signature.name,
            size=hosts.shown(size),
            dimensions=self._translated.translation.dimensions,
            cure="a size counts work-items along each axis, x first; a group's goes in `local=`",
        )

    def _offsets(self, native: Signature) -> tuple[dict[str, int], int, bool]:
        """Of the values, which Vulkan takes in a uniform block if there are many."""
        for block in (each.type for each in native.parameters if each.kind == "uniform"):
            return {member.name: member.offset for member in block.members}, block.size, True
        places, size = value_places(native, tight=not self._backend.has_push_constants)
        return {native.parameters[at].name: place[0] for at, place in places.items()}, size, False

    def _arrange(self, args: Sequence[Any], named: Mapping[str, Any] | None) -> tuple[Any, ...]:
        of, rest = self._translated.of, dict(named or {})
        faults = [rest.pop(FAULTS)] if FAULTS in rest else []
        defaults = {n: of.defaults[n] for n in of.parameters[len(args) :] if n in of.defaults}
        return (*self._by_name(args, defaults | rest), *faults)

    def _explain(self, problem: str, arg: Any) -> str:
        has_barrier = self._translated.translation.has_barrier
        if problem == "no_local":
            why = "has a barrier" if has_barrier else f"is launched by {type(arg).__name__}"
            return f"it {why}, and so needs the size of a group; pass `local=`"
        if problem == "too_many":
            return (
                f"the size {hosts.shown(arg)} is over {MOST_ELEMENTS:,} along an axis, as indices "
                "are int32; use more dimensions or several launches"
            )
        cure = (
            "a kernel with a barrier runs whole groups, so round the size up and check bounds in it"
            if has_barrier
            else "use a local size of 1 along the axes that it doesn't ask `lang` about"
        )
        size, local = map(hosts.shown, arg)
        return f"the local size {local} doesn't divide the size {size}; {cure}"

    def _misfit(self, problem: str, parameter: Parameter, arg: Any) -> str:
        if isinstance(arg, View):
            live_on(self._engine, arg)
        if problem == "access":
            return super()._misfit(problem, parameter, arg)
        if problem == "form":
            of = self._translated.of
            form = of.forms[of.parameters.index(parameter.name)]
            got = values.describe(arg) + (
                f" and shape {arg._shape}" if isinstance(arg, View) else ""
            )
            return (
                f"was built for an aligned buffer of {form.type} with {form.ndim} dimensions, and "
                f"got {got}; launch the function itself, which builds for what it is given"
            )
        limit = f"this device's max_binding_size of {self._limits.max_binding_size:,} bytes"
        if problem == "elements":
            limit = f"{MOST_ELEMENTS:,} elements, as indices are int32"
        return f"spans more than {limit}; pass a slice at a time"
