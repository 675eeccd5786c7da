"""Work that is recorded once and replayed as one command."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from contextvars import Token
from types import TracebackType
from typing import Any, Self

import numpy as np

from aiogpu._api.buffer import Buffer
from aiogpu._api.task import Task
from aiogpu._arguments.hosts import as_array
from aiogpu._arguments.slots import snapshot
from aiogpu._arguments.views import live
from aiogpu._core import StreamState, lock
from aiogpu._engine.engine import Engine
from aiogpu._engine.recorder import Recorder
from aiogpu._engine.script import Script, form_of, place_of
from aiogpu._engine.variants import Variant
from aiogpu._errors import ArgumentError, Error, UnsupportedError
from aiogpu._loops.loops import current_task

_VARIANTS_KEPT = 8


class Graph:
    """From `with gpu.record() as graph`. It keeps its buffers alive."""

    def __init__(self, engine: Engine, native: bool | None) -> None:
        if native is not None and not isinstance(native, bool):
            raise ArgumentError(f"`native` is True, False or None, not {native!r}")
        if native and not engine.backend.has_native_graphs:
            raise UnsupportedError(
                f"{engine.info.name} has no command buffers (cl_khr_command_buffer); "
                "leave `native` out"
            )
        self._engine = engine
        self._native = native
        self._recorder: Recorder | None = None
        self._token: Token[StreamState] | None = None
        self._script: Script | None = None  # set once it is recorded
        self._leases: set[object] = set()
        self._variants: dict[object, Variant] = {}  # least recently used first

    @property
    def native(self) -> bool:
        """Whether it is replayed from the driver's own command buffers."""
        return self._engine.backend.prefers_native_graphs if self._native is None else self._native

    def replay(self, /, **slots: Any) -> Task:
        """Queues the recorded work, with the named slots rebound for this replay alone."""
        engine, script = self._engine, self._script
        stream = engine.stream("a replay")
        if script is None:
            raise Error(
                "this graph is not recorded: replay it after its `with` block has succeeded"
            )
        slots = {name: _plain(value) for name, value in slots.items()} if slots else slots
        key = tuple([_key(script, name, slots[name]) for name in sorted(slots)]) if slots else ()
        with lock:
            variant = self._variants.pop(key, None)
            if variant is None or variant.error is not None:
                bindings = {name: snapshot(value) for name, value in slots.items()}
                variant = Variant(engine, script, bindings, self._native)
            if variant.exact:
                self._variants[key] = variant
                if len(self._variants) > _VARIANTS_KEPT:
                    del self._variants[next(iter(self._variants))]
            return Task(engine, variant.queue(stream))

    def __enter__(self) -> Self:
        engine = self._engine
        if self._recorder is not None:
            raise Error("a graph is recorded once; call `gpu.record()` again")
        stream = engine.stream("another recording")
        self._recorder = Recorder(stream, current_task())
        self._token = engine.current.set(self._recorder)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        recorder = self._recorder
        assert recorder is not None and self._token is not None
        script, recorder.script, recorder.task = recorder.script, None, None
        with contextlib.suppress(ValueError):
            self._engine.current.reset(self._token)
        if kind is not None or script is None:
            return
        if recorder.bypassed and not script.calls:
            raise Error(
                "the graph is empty: its work came from other tasks, such as those of `gather`, "
                "`wait_for` or a task group, and ran at once. Only the task that entered "
                "`with gpu.record()` is recorded; call or `await` the work directly"
            )
        self._script = script
        self._leases, script.leases = script.leases, set()
        with lock:
            if all(call.ready() for call in script.samples.values()) and self._engine.usable():
                self._variants[()] = Variant(self._engine, script, {}, self._native)

    def __repr__(self) -> str:
        script = self._script
        if script is None:
            return "<aiogpu.Graph, not recorded>"
        return f"<aiogpu.Graph of {len(script.calls)} commands, slots {list(script.slots)}>"


def _key(script: Script, name: str, value: Any) -> object:
    if name not in script.slots:
        raise ArgumentError(f"the graph has no slot {name!r}; it has {list(script.slots)}")
    for form, recorded in script.slots[name].items():
        if form != form_of(value):
            raise ArgumentError(
                f"slot {name!r} was recorded with {recorded!r:.80} and needs the like, "
                f"of the same shape and dtype; got {value!r:.80}"
            )
    return name, _identity(value)


def _plain(value: Any) -> Any:
    """Another library's tensor as NumPy's: it may change later, and its `repr` may be rounded."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    known = isinstance(value, Buffer | np.ndarray | np.generic)
    return as_array(value) if not known and hasattr(value, "__array__") else value


def _identity(value: Any) -> object:
    """Equal only for values that a kernel can't tell apart."""
    if isinstance(value, Buffer):
        return place_of(live(value))
    if hasattr(value, "__array__"):
        value = _plain(value)
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return tuple([_identity(item) for item in value])
    if isinstance(value, Mapping):
        return frozenset((key, _identity(item)) for key, item in value.items())
    return type(value), repr(value)  # 0.0 and -0.0 are equal, and so are 1 and 1.0
