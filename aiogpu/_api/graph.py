"""Work that is recorded once and replayed as one command."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from contextvars import Token
from types import TracebackType
from typing import Any, Self

import numpy as np

from aiogpu._api.task import CheckedTask, Task
from aiogpu._arguments.hosts import as_array
from aiogpu._arguments.slots import identity, snapshot, views_in
from aiogpu._core import StreamState, View, lock
from aiogpu._engine.engine import Engine
from aiogpu._engine.index_checks import index_checks_of
from aiogpu._engine.recorder import Recorder
from aiogpu._engine.script import Script, form_of
from aiogpu._engine.temporaries import Temporaries
from aiogpu._engine.variants import Replayable, Variant, keep
from aiogpu._errors import ArgumentError, Error, UnsupportedError
from aiogpu._loops.loops import current_task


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
        placed, values = dict[str, Any](), dict[str, Any]()
        for name, value in slots.items():
            slots[name] = value = _plain(value)
            _check(script, name, value)
            (placed if views_in([value]) else values)[name] = value
        with lock:
            revision = self._revision(script, placed, values) if values and script.ready() else None
            command = (revision or self._variant(script, slots)).queue(stream)
            if not script.watches:
                return Task(engine, command)
            check = index_checks_of(engine).follow(command, script.watches)
            return CheckedTask(engine, command, check)

    def _variant(self, script: Script, slots: Mapping[str, Any]) -> Variant:
        variant = self._variants.pop(key := _key(slots), None)
        if variant is None or variant.error is not None:
            variant = Variant(self._engine, script, snapshot(slots), self._native)
        if variant.exact:
            keep(self._variants, key, variant)
        return variant

    def _revision(
        self, script: Script, placed: Mapping[str, Any], values: Mapping[str, Any]
    ) -> Replayable | None:
        """Values and sizes rarely change the order, so only the calls that take them are redone."""
        try:
            variant = self._variant(script, placed)
        except ArgumentError:  # perhaps of a recorded value, which this replay replaces
            return None
        revision = variant.revisions.pop(key := _key(values), None)
        if revision is None or revision.error is not None:
            revision = variant.revised(snapshot(values))
        if revision is not None:
            keep(variant.revisions, key, revision)
        return revision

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
        if script is None:
            return
        self._zero_survivors(recorder, script.temporaries)
        if kind is not None:
            return
        if recorder.bypassed and not script.calls:
            raise Error(
                "the graph is empty: its work came from other tasks, such as those of `gather`, "
                "`wait_for` or a task group, and ran at once. Only the task that entered "
                "`with gpu.record()` is recorded; call or `await` the work directly"
            )
        engine = self._engine
        self._script, self._leases = script, script.finish()
        with lock:
            if script.ready() and engine.usable():
                self._variants[()] = Variant(engine, script, {}, self._native)

    def _zero_survivors(self, recorder: Recorder, temporaries: Temporaries) -> None:
        """What outlives the recording may be read before any replay, or with none."""
        engine = self._engine
        with lock:
            temporaries.settle()
            waiting = [(memory, memory.zeroing) for memory in recorder.zeroed]
            while recorder.zeroed:
                recorder.zeroed.pop().zeroing = None
            for memory, op in waiting if engine.usable() else ():
                if op is not None and temporaries.is_held(memory):
                    engine.core.queue(op, recorder.nearest_open(), False, True, True)

    def __repr__(self) -> str:
        script = self._script
        if script is None:
            return "<aiogpu.Graph, not recorded>"
        return f"<aiogpu.Graph of {len(script.calls)} commands, slots {list(script.slots)}>"


def _check(script: Script, name: str, value: Any) -> None:
    if name not in script.slots:
        raise ArgumentError(f"the graph has no slot {name!r}; it has {list(script.slots)}")
    for form, recorded in script.slots[name].forms.items():
        if form != form_of(value):
            raise ArgumentError(
                f"slot {name!r} was recorded with {recorded!r:.80} and needs the like, "
                f"of the same shape and dtype or format; got {value!r:.80}"
            )


def _plain(value: Any) -> Any:
    """Another library's tensor as NumPy's: it may change later, and its `repr` may be rounded."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    known = isinstance(value, View | np.ndarray | np.generic)
    return as_array(value) if not known and hasattr(value, "__array__") else value


def _key(slots: Mapping[str, Any]) -> object:
    return tuple([(name, identity(slots[name])) for name in sorted(slots)]) if slots else ()
