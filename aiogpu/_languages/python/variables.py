"""A function's own names. Each variable gets the widest type that is assigned to it anywhere.

So a function is translated again until no type changes. One that has been given only integer
literals waits with the type "int", in case something else is assigned to it.
"""

from collections.abc import Callable
from dataclasses import replace

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.casts import adopt, common_type, own_type, with_room_for
from aiogpu._languages.python.definitions import Definition, RefusalError, Value, title
from aiogpu._languages.python.expressions import Expressions
from aiogpu._languages.python.followers import followers
from aiogpu._languages.python.frame import Unit
from aiogpu._languages.python.tree import Array, Assign, Constant, Expression, Read, Variable, read

Place = Variable | tuple["Place", ...]


class Variables(Expressions):
    def __init__(self, unit: Unit, definition: Definition) -> None:
        super().__init__(unit, definition)
        self.is_first_pass = True
        self.has_changed = False  # a type has, in this pass
        self.loops = 0  # around the present statement
        self.fixed: dict[str, Value] = {}  # names that need no variable, in this pass
        self.assigned: set[str] = set()  # so far in this pass
        self._places: dict[str, Place] = {}
        self._waiting: dict[Variable, str] = {}  # and the type that its literals would give it
        self._read_as: dict[str, list[str]] = {}  # at first, in this pass

    def own(self, name: str) -> Value:
        if name in self.fixed:
            return self.fixed[name]
        if name in self.assigned or (self.loops and name in self._places):
            self._read_as.setdefault(name, _types_in(self._places[name]))
            return _read(self._places[name])
        if name not in self.stores:
            raise KeyError(name)
        if self.loops and self.is_first_pass:  # a later statement of the loop may assign it
            self.has_changed, self._read_as[name] = True, []
            self.stores[name] += 1  # so that it is a variable, even if that is a constant
            return read(Variable(name, "int"))
        raise RefusalError(f"{name!r} is read before anything is assigned to it")

    def bind(self, name: str, value: Value, is_parameter: bool = False) -> None:
        if name in self.fixed and self.stores[name] > 1:
            raise RefusalError(
                f"{name!r} is {title(self.fixed[name])}, and only numbers can be assigned more "
                "than once; use another name, or assign to an element"
            )
        is_thing = not _is_numbers(value) and name not in self.assigned
        is_only = self.stores[name] == 1
        if (is_thing or is_only) and (is_parameter or _is_known(value)):
            if isinstance(value, Array) and value.name == value.space:
                value.name = name
            self.fixed[name] = value if is_parameter else _map(value, _named)
        elif not _is_numbers(value):
            raise RefusalError(f"{name!r} is a variable for numbers, and this is {title(value)}")
        else:
            self.assign(self.place_for(name, value), value)

    def place_for(self, name: str, value: Value) -> Place:
        self.assigned.add(name)
        if name not in self._places:
            self._places[name] = _new_place(name, value)
        return self._places[name]

    def assign(self, place: Place, value: Value) -> None:
        if isinstance(place, Variable) and isinstance(value, Expression):
            self.block.append(Assign(place, self.fitted(place, value)))
        elif isinstance(place, tuple) and isinstance(value, tuple) and len(place) == len(value):
            for each, item in zip(place, list(map(self.copied, value)), strict=True):
                self.assign(each, item)
        else:
            raise RefusalError(f"this is {title(value)}, and elsewhere {title(_read(place))}")

    def copied(self, value: Value) -> Value:
        """Safe from the assignments that are about to be made."""
        changing = set(_variables_in(tuple(self._places.values())))

        def keep(item: Expression) -> Expression:
            is_safe = isinstance(item, Read) and item.variable not in changing
            return item if is_safe else self.copy(item)

        return self.kept(value, keep)

    def fitted(self, variable: Variable, value: Expression) -> Expression:
        """Widens the variable to hold the value."""
        type_ = common_type(variable.type, "float32" if value.type == "float" else value.type)
        if variable.type == "int" and value.type == "bool" and variable not in self._waiting:
            type_ = "bool"  # nothing has been assigned yet
        if type_ == "int":
            so_far = self._waiting.get(variable, "int32")
            self._waiting[variable] = dtypes.common(so_far, own_type(value)) or "uint64"
        type_ = with_room_for(type_, value)
        if type_ != variable.type:
            variable.type, self.has_changed = type_, True
        return adopt(self, value, type_)

    def forget_what_is_stale(self, results: list[Variable]) -> None:
        """What was made of a variable that has widened since may not have the type that it had."""
        stale = {
            name
            for name, types in self._read_as.items()
            if name in self._places and types != _types_in(self._places[name])
        }
        self._read_as = {}
        if stale:
            names = followers(self.definition.syntax, stale) & self._places.keys()
            for variable in _variables_in((*results, *map(self._places.__getitem__, names))):
                variable.type = "int"
                self._waiting.pop(variable, None)

    def settle(self) -> None:
        """Ends the waiting, once nothing else changes."""
        for variable, type_ in self._waiting.items():
            if variable.type == "int":
                variable.type, self.has_changed = type_, True


def _new_place(name: str, value: Value) -> Place:
    if isinstance(value, tuple):
        return tuple(_new_place(f"{name}{at}", each) for at, each in enumerate(value))
    return Variable(name, "int")


def _variables_in(place: Place) -> list[Variable]:
    return [place] if isinstance(place, Variable) else [v for p in place for v in _variables_in(p)]


def _types_in(place: Place) -> list[str]:
    return [each.type for each in _variables_in(place)]


def _read(place: Place) -> Value:
    return read(place) if isinstance(place, Variable) else tuple(map(_read, place))


def _map(value: Value, change: Callable[[Value], Value]) -> Value:
    return tuple(_map(each, change) for each in value) if type(value) is tuple else change(value)


def _named(value: Value) -> Value:
    return replace(value, is_named=True) if isinstance(value, Constant) else value


def _is_known(value: Value) -> bool:
    """Whether it is, when the kernel is built."""
    if isinstance(value, tuple):
        return all(map(_is_known, value))
    return isinstance(value, Constant) or not isinstance(value, Expression)


def _is_numbers(value: Value) -> bool:
    return all(map(_is_numbers, value)) if type(value) is tuple else isinstance(value, Expression)
