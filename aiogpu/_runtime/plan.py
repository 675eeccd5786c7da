"""Checks and packs a kernel's arguments, by a plan made once.

A launch that was seen before, with the same size and buffers, has passed every check on them
already: it costs one call of a generated function and one dictionary lookup.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from aiogpu._backends.seam import LoadedKernel, Region
from aiogpu._errors import ArgumentError, ClosedError, UnsupportedError
from aiogpu._languages.signature import Parameter, Type
from aiogpu._log import logger
from aiogpu._runtime import layouts, parameters, values
from aiogpu._runtime.buffer import Buffer
from aiogpu._runtime.calls import refuse_slots
from aiogpu._runtime.geometry import Local, Shape, grid_of, shape_of
from aiogpu._runtime.packer import make_packer
from aiogpu._runtime.pool import View
from aiogpu._runtime.values import Misfit
from aiogpu._scheduling.ranges import Span
from aiogpu._scheduling.window import UNKNOWN_SECONDS
from aiogpu._scheduling.work import Cost, Op

if TYPE_CHECKING:
    from aiogpu._runtime.engine import Engine

_OPS_KEPT = 16384
_SHAPES_KEPT = 256
# NumPy's names for these numbers are OpenCL's for vectors.
_OPENCL_NAMES = {
    "float16": "half", "int8": "char", "uint8": "uchar", "int16": "short", "uint16": "ushort",
}  # fmt: skip


class Plan:
    def __init__(self, engine: Engine, kernel: LoadedKernel, shared: Span | None) -> None:
        self._engine = engine
        self._kernel = kernel
        self.signature = kernel.signature
        self.shared = shared if kernel.signature.uses_globals else None  # the program's variables
        self._vulkan = engine.info.backend == "vulkan"
        self.count = len(kernel.signature.parameters)
        self.arrange = parameters.Order(kernel.signature).arrange
        self._fitting: set[tuple[str, np.dtype[Any]]] = set()  # records that have been compared
        self._grids: dict[Shape, Any] = {}
        self._costs: dict[int, Cost] = {}
        self.ops: dict[object, Op] = {}
        # Takes the size, `local` and the arguments; gives the key into `ops` and the data.
        # It raises anything at all for arguments that `prepare` would explain.
        self.pack: Callable[..., tuple[object, bytes]] = _not_made_yet

    def __del__(self) -> None:
        self._engine.leave_note(self._engine.repeats.clear)

    @cached_property
    def parameters(self) -> Mapping[str, parameters.Parameter]:
        return parameters.describe(self.signature.parameters)

    def prepare(
        self, size: Any, local: Any, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Op, bytes]:
        signature = self.signature
        if signature.unsupported:
            raise UnsupportedError(
                f"{signature.name} can't be launched: {signature.unsupported}. "
                "Pass the data in plain buffers"
            )
        shape = shape_of(size, local)
        args = self.arrange(args, named)
        if self.pack is _not_made_yet:
            self.pack = make_packer(signature.parameters, signature.push_size, self._vulkan)
        try:
            key, data = self.pack(size, local, args)
        except Exception:
            refuse_slots(args)
            self._make_op(shape, args, check_values=True)
            raise
        op = self.ops.get(key)
        if op is None:
            if len(self.ops) >= _OPS_KEPT:
                # Freeing them all at once would take milliseconds.
                self._engine.start(_discard(self.ops))
                self.ops = {}
            op = self.ops[key] = self._make_op(shape, args, check_values=False)
        return op, data

    def _make_op(self, shape: Shape, args: Sequence[Any], check_values: bool) -> Op:
        name, engine = self.signature.name, self._engine
        reads: list[Span] = []
        writes: list[Span] = [self.shared] if self.shared else []
        bound: list[Region | int | None] = []
        local_memory = 0
        for parameter, arg in zip(self.signature.parameters, args, strict=True):
            kind = parameter.kind
            try:
                if arg is parameters.LEFT_OUT:
                    if kind != "value":
                        bound.append(4 if kind == "local" else None)  # OpenCL refuses 0 bytes
                elif kind == "local":
                    if type(arg) is not Local:
                        raise Misfit(f"expects aiogpu.Local(nbytes), got {values.describe(arg)}")
                    local_memory += arg.nbytes
                    bound.append(arg.nbytes)
                elif kind == "buffer" or (kind == "uniform" and isinstance(arg, Buffer)):
                    view = self._check_buffer(parameter, arg)
                    only_read = parameter.readonly or view.readonly or kind == "uniform"
                    (reads if only_read else writes).append(view)
                    bound.append(view.region)
                else:
                    if check_values:
                        values.pack(arg, parameter.type)
                    if kind == "uniform":
                        bound.append(None)
            except Misfit as misfit:
                raise ArgumentError(f"{name}: argument {parameter.name!r} {misfit}") from None
            except (ArgumentError, ClosedError) as error:
                raise type(error)(f"{name}: argument {parameter.name!r}: {error}") from None
        limits = engine.info.limits
        # A GPU's compiler checks a kernel's own arrays, and may count a few bytes more than they
        # take. A CPU driver aborts the process instead.
        checked = local_memory or engine.info.kind == "cpu"
        if checked and local_memory + self._kernel.local_memory > limits.max_local_memory:
            raise ArgumentError(
                f"{name} would use {local_memory + self._kernel.local_memory:,} bytes of local "
                f"memory, over this device's max_local_memory of {limits.max_local_memory:,}"
            )
        if shape not in self._grids:
            if len(self._grids) >= _SHAPES_KEPT:
                self._grids.clear()
            self._grids[shape] = grid_of(shape, self._kernel, limits, self._vulkan)
        grid = self._grids[shape]
        if grid is None:
            return Op(name, None, (), (), Cost(0))
        # Launches of about the same size take about the same time.
        scale = (grid.items[0] * grid.items[1] * grid.items[2]).bit_length()
        if scale not in self._costs:
            self._costs[scale] = Cost(UNKNOWN_SECONDS)
        step = engine.backend.launch(self._kernel, grid, bound)
        op = Op(name, step, reads, writes, self._costs[scale], launches=1)
        if self._vulkan and (empty := [s.memory for s in reads + writes if s.start == s.end]):
            # Vulkan binds an empty view as one byte, which must be ordered like any other.
            op.writes = op.writes + [Span(m, 0, 1) if m.size else engine.nowhere for m in empty]
        return op

    def _check_buffer(self, parameter: Parameter, arg: Any) -> View:
        wanted = parameter.type
        if not isinstance(arg, Buffer):
            cure = "; upload it with `await gpu.array(...)`" if isinstance(arg, np.ndarray) else ""
            if inspect.iscoroutine(arg):
                cure = "; `await` it first"
            raise Misfit(f"expects a buffer of {wanted.name}, got {values.describe(arg)}{cure}")
        view, limits = arg._view_on(self._engine), self._engine.info.limits
        if view.dtype.kind not in "Vc" and wanted.kind != "struct":
            _check_dtype(parameter, view.dtype)
        elif (parameter.name, view.dtype) not in self._fitting:
            self._warn_of_casts(parameter, view.dtype, _check_dtype(parameter, view.dtype))
            self._fitting.add((parameter.name, view.dtype))
        size = view.region.size
        row = math.prod(arg.shape[1:]) * view.dtype.itemsize
        if (
            values.is_padded(wanted)
            and (row if len(arg.shape) > 1 or wanted.dtype else size) % wanted.size
        ):
            raise Misfit(
                f"expects {wanted.name} padded to {wanted.size} bytes each, got {view.dtype} of "
                f"shape {arg.shape}; pad the last axis"
            )
        if view.start % limits.alignment and size:
            raise Misfit(
                f"starts at byte {view.start} of its buffer, off this device's alignment of "
                f"{limits.alignment}; slice at a multiple of it, or pass an offset as a value"
            )
        uniform = parameter.kind == "uniform"
        limit = "max_uniform_size" if uniform else "max_binding_size"
        if size > getattr(limits, limit):
            raise Misfit(
                f"has {size:,} bytes, over this device's {limit} of {getattr(limits, limit):,}; "
                "pass a slice at a time"
            )
        least = _extent(parameter) if uniform else parameter.min_size
        if size < least:
            raise Misfit(f"has {size} bytes, but {wanted.name} needs {least}")
        return view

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


def _not_made_yet(*args: object) -> tuple[object, bytes]:
    return None, b""


def _discard(ops: dict[object, Op]) -> Any:
    while ops:
        ops.popitem()
        yield
