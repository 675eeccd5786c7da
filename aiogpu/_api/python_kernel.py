"""A kernel in Python, which is built for each device and each set of arguments' types."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn, overload

from aiogpu._api.kernel import Kernel
from aiogpu._api.program import Program
from aiogpu._api.task import CheckedTask, Task
from aiogpu._arguments.array_checks import FAULTS, ArrayChecks, Specialisation, Translated, form_of
from aiogpu._arguments.geometry import Size, shape_of
from aiogpu._arguments.slots import Slot, bound, views_in
from aiogpu._arguments.views import live_on
from aiogpu._backends.registry import BACKENDS, descriptor_of
from aiogpu._building.python_kernels import machine_of, usual_machine
from aiogpu._building.request import Settings
from aiogpu._core import Dispatcher, View, lock
from aiogpu._engine.builds import Build
from aiogpu._engine.engine import Engine, all_engines
from aiogpu._engine.index_checks import Watch, index_checks_of
from aiogpu._errors import ArgumentError, UnsupportedError
from aiogpu._languages.python.capture import Capture, annotated_types
from aiogpu._languages.python.request import Form, Request

Local = int | tuple[int, ...] | None


class PythonKernel(Dispatcher):
    """From `@aiogpu.kernel`. Calling it queues a launch on the device that holds its buffers."""

    _fills = False  # whether each launch writes all of the arrays that it only writes
    _bad_index: str | None = None  # an operation's message, whose caller has not seen its source

    def __init__(self, function: Callable[..., Any], debug: bool) -> None:
        if not isinstance(function, FunctionType):
            raise ArgumentError(
                f"`kernel` takes a plain Python function, not this {type(function).__name__}; put "
                "it nearest to the `def`, and write options by name, as in `kernel(debug=True)`"
            )
        functools.update_wrapper(self, function)
        self._function, self._name, self._debug = function, function.__name__, debug
        self._capture = Capture(function)
        self._capture.find_sources()
        code = function.__code__
        self._parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self._signature = inspect.signature(function, follow_wrapped=False)
        found = self._signature.parameters.values()
        self._defaults = {p.name: p.default for p in found if p.default is not p.empty}
        if "local" in (*self._defaults, *self._parameters[code.co_argcount :]):
            raise ArgumentError(
                f"{self._name}: a launch takes `local=` for the size of a group; rename that "
                "parameter"
            )
        self._annotations = annotated_types(function)
        self._inputs = self._capture.inputs()
        self._is_complete = self._capture.is_whole
        super().__init__(Task, len(self._parameters))
        # Devices keep its builds, so that it keeps no device.
        weakref.finalize(self, _forget, self._key).atexit = False

    @property
    def name(self) -> str:
        return self._name

    if TYPE_CHECKING:

        def __call__(
            self,
            size: Size | Slot | tuple[int | Slot, ...],
            /,
            *args: Any,
            local: Local = None,
            **named: Any,
        ) -> Task:
            """Queues exactly `size` work-items, x first, behind the build if there is one."""

    def build(self, /, *args: Any, local: Local = None, **named: Any) -> Program:
        """Starts building for such arguments, unless that has begun, and returns the program."""
        return self._program(self._arranged(args, named, False), local)

    def source(self, backend: str, /, *args: Any, **named: Any) -> str:
        """The text that is built on that backend for such arguments. It is made in this call.

        NumPy arrays may stand for buffers.
        """
        from aiogpu._languages.python.translation import translate

        if backend not in BACKENDS:
            raise ArgumentError(f"`backend` is one of {list(BACKENDS)}, not {backend!r}")
        args = self._arranged(args, named, False)
        infos = [view._engine.info for view in views_in(args)]
        is_open = infos and infos[0].backend == backend
        machine = machine_of(infos[0]) if is_open else usual_machine(backend)
        functions, forms = self._completed().describe(), self._forms(args, on_host=True)
        return translate(Request(functions, forms, machine, self._debug)).text

    def __getitem__(self, sizes: object) -> NoReturn:
        raise ArgumentError(
            f"launch it as `{self._name}(size, ..., local=threads)`, where `size` counts all the "
            "work-items, and not their groups"
        )

    def __reduce__(self) -> Any:
        """By name, where another process can import it. Else cloudpickle can take the function."""
        function = self._function
        if function.__module__ == "__main__" or "<" in function.__qualname__:
            return PythonKernel, (function, self._debug)
        return function.__qualname__

    def __repr__(self) -> str:
        return f"<aiogpu.kernel {self._name}({', '.join(self._parameters)})>"

    def _launch(self, size: Any, local: Local, args: tuple[Any, ...]) -> Task:
        if type(size) is not int:
            shape_of(bound(size, {}), local)  # first: a forgotten size puts all else out of place
        program = self._program(args, local)
        build = program._build
        if (packer := build.packers.get(self._name)) is not None and not self._debug:
            with lock:
                if packer not in (known := build.engine.array_packers.setdefault(self._key, [])):
                    known.append(packer)
        if packer is None:
            pairs = zip(self._parameters, args, strict=False)
            args = tuple([_as_input(arg) if name in self._inputs else arg for name, arg in pairs])
        return program[self._name](size, *args, local=local)

    def _arranged(
        self, args: tuple[Any, ...], named: Mapping[str, Any], has_size: bool = True
    ) -> tuple[Any, ...]:
        rest = self._parameters[len(args) :]
        if len(args) <= len(self._parameters) and all(name in rest for name in named):
            given = {**self._defaults, **named}
            if all(name in given for name in rest):
                return (*args, *[given[name] for name in rest])
        try:
            self._signature.bind(*args, **named)
        except TypeError as error:
            usage = ", ".join([*["size"] * has_size, *self._parameters])
            raise ArgumentError(f"{self._name}: {error}; it takes ({usage})") from None
        return args[: len(self._parameters)]  # it has `*` or `**`, which its build refuses

    def _forms(self, args: tuple[Any, ...], on_host: bool = False) -> tuple[Form, ...]:
        pairs = zip(self._parameters, args, strict=False)
        return tuple(
            [form_of(self._name, n, a, self._annotations.get(n), on_host) for n, a in pairs]
        )

    def _completed(self) -> Capture:
        if not self._is_complete:
            self._capture.look()  # for the functions that are defined below it
            self._capture.find_sources()
            self._is_complete = True
        return self._capture

    def _program(self, args: tuple[Any, ...], local: Local) -> Program:
        forms, views = self._forms(args), views_in(args)
        if not views:
            self._refuse_without_buffers()
        engine: Engine = views[0]._engine
        engine.check()
        for view in views:
            live_on(engine, view)
        sizes = shape_of(1, local)[1]
        if not descriptor_of(engine.info.backend).builds_in_local:
            local = sizes = None
        key = forms, sizes and (*sizes, 1, 1)[:3]
        programs: dict[object, Program] = engine.python_programs.setdefault(self._key, {})
        if (program := programs.get(key)) is None or _is_worth_another_try(program._build):
            of = Specialisation(
                self._name,
                self._parameters,
                forms,
                frozenset(self._annotations),
                self._defaults,
                self._debug,
                self._fills,
                local,
            )
            program = programs[key] = self._start(engine, of, key[1])
        return program

    def _refuse_without_buffers(self) -> None:
        if self._signature.parameters.keys() != set(self._parameters):
            self.source("opencl", *[0] * len(self._parameters))  # raises for `*` and `**`
        raise ArgumentError(f"{self._name} needs a buffer among its arguments, to know its device")

    def _start(self, engine: Engine, of: Specialisation, local: tuple[int, ...] | None) -> Program:
        machine, limits = machine_of(engine.info), engine.info.limits
        names = (f"{of.name}: argument {name!r}" for name in of.parameters)
        check_features(engine, zip(names, of.forms, strict=False))
        if local is not None and not (
            0 < local[0] * local[1] * local[2] <= limits.max_local_items
            and all(map(int.__le__, local, limits.max_local_size))
        ):
            raise ArgumentError(
                f"{of.name}: a local size of {local} must not be 0, nor over this device's "
                f"max_local_size of {limits.max_local_size} or max_local_items of "
                f"{limits.max_local_items}"
            )
        describe = self._completed().describe
        start = functools.partial(
            engine.driver.builder.build_python,
            lambda: Request(describe(), of.forms, machine, of.debug),
            Settings(constants=tuple(enumerate(local or ()))),
            lambda native, translation: {of.name: Translated(native, translation, of)},
            index_checks_of(engine).prepare if self._debug else None,
        )
        program = Program(build := Build(engine, of.name, start, ArrayChecks))
        if self._debug:
            program._kernels[of.name] = _CheckedKernel(build, of.name, self._bad_index)
        return program


class _CheckedKernel(Kernel):
    __slots__ = ("_bad_index",)

    def __init__(self, build: Build, name: str, bad_index: str | None) -> None:
        super().__init__(build, name)
        self._bad_index = bad_index

    def __call__(self, size: Any, /, *args: Any, local: Local = None, **named: Any) -> Task:
        engine = self._build.engine
        checks = index_checks_of(engine)
        watch = Watch(checks.next_slot(), self._describe)
        with lock:
            task = super().__call__(size, *args, local=local, **named, **{FAULTS: watch.slot})
            if (recorder := engine.recorder()) is None:
                return CheckedTask(engine, task._command, checks.follow(task._command, [watch]))
        assert recorder.script is not None
        recorder.script.watches.append(watch)
        return task

    def _describe(self, site: int, index: int, length: int) -> str | None:
        checks = self._build.loaded[self._name][0]
        assert isinstance(checks, ArrayChecks)
        for number, place, array, axis in checks.sites:
            if number == site and self._bad_index is not None:
                return self._bad_index.format(index=index, length=length)
            if number == site:
                return (
                    f"{self._name}: index {index} is out of range for axis {axis} of {array!r}, "
                    f"whose length is {length}, at {place}"
                )
        return None


@overload
def kernel(function: Callable[..., Any], /) -> PythonKernel: ...
@overload
def kernel(*, debug: bool = False) -> Callable[[Callable[..., Any]], PythonKernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, debug: bool = False) -> Any:
    """Makes a kernel of a function, for every backend. With `debug`, its indices are checked."""
    make = functools.partial(PythonKernel, debug=bool(debug))
    return make if function is None else make(function)


def check_features(engine: Engine, forms: Iterable[tuple[str, Form]]) -> None:
    """Each comes with the words that name it."""
    machine = machine_of(engine.info)
    for name, form in forms:
        if feature := machine.feature_for(form):
            what = f"{'misaligned ' * form.is_bytewise}{form.type}"
            raise UnsupportedError(f"{name}: {machine.lacks(feature, what)}")


def _as_input(arg: Any) -> Any:
    return arg._twin(True) if isinstance(arg, View) else arg


def _is_worth_another_try(build: Build) -> bool:
    """It was withdrawn, or failed for a reason that lies outside its source."""
    error = build.error_of(None)
    is_final = isinstance(error, UnsupportedError) or bool(getattr(error, "diagnostics", None))
    return error is not None and not is_final


def _forget(key: object) -> None:
    for engine in all_engines():
        engine.python_programs.pop(key, None)
        engine.array_packers.pop(key, None)
