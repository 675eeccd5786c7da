"""Checks and packs a kernel's arguments, by a plan made once.

A launch that was seen before, with the same size and buffers, has passed every check on them
already: it costs one call of a generated function and one dictionary lookup.
"""

from __future__ import annotations

import inspect
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from aiogpu._backends.seam import LoadedKernel, Region
from aiogpu._errors import ArgumentError, ClosedError, UnsupportedError
from aiogpu._languages.signature import Parameter
from aiogpu._runtime import values
from aiogpu._runtime.buffer import Buffer
from aiogpu._runtime.calls import refuse_slots
from aiogpu._runtime.geometry import Local, Shape, grid_of, key_of, shape_of
from aiogpu._runtime.pool import View
from aiogpu._runtime.values import Misfit
from aiogpu._scheduling.ranges import Span
from aiogpu._scheduling.window import UNKNOWN_SECONDS
from aiogpu._scheduling.work import Cost, Op

if TYPE_CHECKING:
    from aiogpu._runtime.engine import Engine

_OPS_KEPT = 16384
_SHAPES_KEPT = 256


class Plan:
    def __init__(self, engine: Engine, kernel: LoadedKernel, shared: Span | None) -> None:
        self._engine = engine
        self._kernel = kernel
        self.signature = kernel.signature
        self.shared = shared if kernel.signature.uses_globals else None  # the program's variables
        self._vulkan = engine.info.backend == "vulkan"
        self._names = [parameter.name for parameter in kernel.signature.parameters]
        self._grids: dict[Shape, Any] = {}
        self._costs: dict[int, Cost] = {}
        self.ops: dict[object, Op] = {}
        # Takes the size, `local` and the arguments; gives the key into `ops` and the data.
        # It raises anything at all for arguments that `prepare` would explain.
        self.pack: Callable[..., tuple[object, bytes]] = _not_made_yet

    def __del__(self) -> None:
        self._engine.leave_note(self._engine.repeats.clear)

    def arrange(self, args: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """All the arguments, in the kernel's order."""
        rest = self._names[len(args) :]
        if len(args) + len(named) == len(self._names):
            try:
                return (*args, *[named[name] for name in rest])
            except KeyError:
                pass
        unknown = [name for name in named if name not in self._names]
        twice = [name for name in named if name not in rest]
        missing = [name for name in rest if name not in named]
        if unknown:
            problem = f"has no argument {unknown[0]!r}"
        elif twice:
            problem = f"got argument {twice[0]!r} twice"
        elif missing:
            problem = f"is missing {', '.join(map(repr, missing))}"
        else:
            problem = f"takes {len(self._names)} arguments after the size, got {len(args)}"
        call = ", ".join(["size", *self._names])
        raise ArgumentError(f"{self.signature.name} {problem}; call it as ({call})")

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
            self.pack = _make_packer(signature.parameters, signature.push_size, self._vulkan)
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
                if kind == "local":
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
        if not values.holds(view.dtype, wanted) and not any(
            values.holds(view.dtype, alias) for alias in parameter.aliases
        ):
            raise Misfit(
                f"expects a buffer of {wanted.name}, got one of {view.dtype}; convert the data to "
                f"{values.dtype_for(wanted)}, or use `buffer.view(dtype)` to pass the same bytes"
            )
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


def _extent(parameter: Parameter) -> int:
    members = parameter.type.members
    return max((member.offset + member.type.size for member in members), default=0)


def _not_made_yet(*args: object) -> tuple[object, bytes]:
    return None, b""


def _discard(ops: dict[object, Op]) -> Any:
    while ops:
        ops.popitem()
        yield


def _make_packer(
    parameters: Sequence[Parameter], push_size: int, vulkan: bool
) -> Callable[..., tuple[object, bytes]]:
    # Only indices go into the code, never a name from the user's source.
    scope: dict[str, Any] = {"key_of": key_of, "Buffer": Buffer, "Local": Local}
    lines = [
        "if type(size) is not int: size = key_of(size)",
        "if local is not None and type(local) is not int: local = key_of(local)",
    ]
    keys, blocks, fields = ["size", "local"], [], []
    for index, parameter in enumerate(parameters):
        arg, convert, kind = f"a{index}", f"c{index}", parameter.type
        if parameter.kind == "buffer":
            keys.append(f"{arg}._span, {arg}._shape" if values.is_padded(kind) else f"{arg}._span")
        elif parameter.kind == "local":
            keys.append(f"({arg}.nbytes if type({arg}) is Local else None)")
        elif parameter.kind == "uniform":
            scope[convert] = partial(values.pack, kind=kind)
            keys.append(f"({arg}._span if isinstance({arg}, Buffer) else 0)")
            blocks.append(f" + (b'' if isinstance({arg}, Buffer) else {convert}({arg}))")
        elif kind.kind == "scalar":
            scope[convert] = partial(values.scalar, kind=kind)
            exact = "float" if kind.dtype[0] == "f" else "int"
            lines.append(f"if type({arg}) is not {exact}: {arg} = {convert}({arg})")
            fields.append((parameter.offset if vulkan else 0, index, values.CODES[kind.dtype]))
        else:
            scope[convert] = partial(values.pack, kind=kind)
            lines.append(f"{arg} = {convert}({arg})")
            fields.append((parameter.offset if vulkan else 0, index, f"{kind.size}s"))
    fields.sort()
    layout = "="
    for position, (offset, _, code) in enumerate(fields):
        # The next member may begin in this one's trailing padding.
        if vulkan and code.endswith("s"):
            end = fields[position + 1][0] if position + 1 < len(fields) else push_size
            code = f"{min(int(code[:-1]), end - offset)}s"
        layout += f"{max(offset - struct.calcsize(layout), 0)}x{code}"
    if vulkan:
        layout += f"{-(-push_size // 4) * 4 - struct.calcsize(layout)}x"
    scope["pack"] = struct.Struct(layout).pack
    packed = ", ".join(f"a{index}" for _, index, _ in fields)
    lines.append(f"return ({', '.join(keys)},), pack({packed}){''.join(blocks)}")
    names = "".join(f"a{index}, " for index in range(len(parameters)))
    head = f"def packer(size, local, args):\n ({names}) = args"
    exec(_compile("\n ".join([head, *lines])), scope)
    packer: Callable[..., tuple[object, bytes]] = scope.pop("packer")
    return packer


@cache
def _compile(source: str) -> Any:
    return compile(source, "<aiogpu argument packer>", "exec")
