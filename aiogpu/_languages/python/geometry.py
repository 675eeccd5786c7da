"""Where a work-item is in its launch, and the lines with which a kernel works that out.

Drivers run whole groups, and only so many along each axis. So the surplus work-items leave at once,
and a launch of too many groups is *folded*: its groups are numbered, and dealt over all three axes.
"""

from functools import partial, reduce

from aiogpu._languages.python.definitions import RefusalError, Value
from aiogpu._languages.python.frame import Frame, Unit, constant_integer
from aiogpu._languages.python.request import Machine
from aiogpu._languages.python.tree import (
    Assign,
    Constant,
    Convert,
    Expression,
    If,
    Operation,
    Position,
    Read,
    Return,
    Statement,
    Variable,
    read,
)

QUERIES = ("index", "local_index", "group_index", "size", "local_size", "group_count")
_USUAL_GROUPS = ((256, 1, 1), (256, 1, 1), (32, 8, 1), (32, 4, 2))  # by the dimensions in use
_ON_THE_DEVICE = 0xFFFFFFFF  # the size that an `Indirect` launch is given
_ANY_COUNT = 2**31 - 1
_ZERO = Constant("uint32", 0)
_WITHIN = [Position("uint32", "local_index", axis) for axis in range(3)]


def query(frame: Frame, name: str, dimensions: Value) -> Value:
    count = constant_integer(dimensions, f"the argument of `lang.{name}`")
    if not 1 <= count <= 3:
        raise RefusalError(
            f"`lang.{name}` takes the number of dimensions, from 1 to 3, and not an axis; write "
            f"`x, y = lang.{name}(2)`"
        )
    unit = frame.unit
    unit.dimensions = max(unit.dimensions, count)
    found = tuple(read(_variable(unit, name, axis, "int32")) for axis in range(count))
    return found if count > 1 else found[0]


def usual_group(machine: Machine, dimensions: int) -> list[int]:
    group = list(map(min, _USUAL_GROUPS[dimensions], machine.max_local_size))
    while group[0] * group[1] * group[2] > machine.max_local_items:
        group[group.index(max(group))] //= 2
    return group


def exact_axes(unit: Unit, has_barrier: bool) -> int:
    return 0 if has_barrier else unit.dimensions or 3


def opening(unit: Unit, has_barrier: bool) -> list[Statement]:
    """What it reads as "launch_..." is for the launch to give.

    A short kernel feels each instruction here. "launch_plain" is the size along x, or 0 if the
    launch is folded or has an offset. Kernels with a barrier test that alone. On Vulkan, the others
    find both such launches and the surplus work-items with one test.
    """
    axes, asked = range(unit.dimensions or 3), set(unit.geometry)
    sizes = [read(_variable(unit, "launch_size", axis)) for axis in axes]
    plain = read(_variable(unit, "launch_plain", 0))
    locals_ = [Position("uint32", "local_size", axis) for axis in axes]
    counts = [
        _combined("/", _combined("-", _combined("+", size, local), Constant("uint32", 1)), local)
        for size, local in zip(sizes, locals_, strict=True)
    ]
    groups = [Variable(f"group_{'xyz'[axis]}", "uint32") for axis in axes]
    items = [Variable(f"item_{'xyz'[axis]}", "uint32") for axis in axes]
    placing: list[Statement] = [
        Assign(item, _combined("+", _combined("*", read(group), local), within))
        for item, group, local, within in zip(items, groups, locals_, _WITHIN, strict=False)
    ]

    def is_outside(bounds: list[Read]) -> Expression:
        tests = (_test(">=", read(item), end) for item, end in zip(items, bounds, strict=True))
        return reduce(partial(_test, "||"), tests)

    folded = read(_variable(unit, "launch_folded", 0))
    may_fold = min(unit.machine.max_groups[: len(axes)]) < _ANY_COUNT
    in_full = [_unfolding(folded, groups, counts)] * may_fold + placing
    if not has_barrier:
        in_full.append(If(is_outside(sizes), [Return()]))
    for axis, item in enumerate(items):
        first = read(_variable(unit, "launch_first", axis))
        in_full.append(Assign(item, _combined("+", read(item), first)))
    lines: list[Statement] = [
        Assign(groups[axis], Position("uint32", "group_index", axis)) for axis in axes
    ]
    if has_barrier:
        lines += [*placing, If(_test("==", plain, _ZERO), in_full)]
    elif unit.machine.language == "spirv":  # the others' compilers do better with no shortcut
        surplus = If(_test("!=", plain, _ZERO), [Return()])
        lines += [*placing, If(is_outside([plain, *sizes[1:]]), [surplus, *in_full])]
    else:
        lines += in_full
    for axis in axes:
        is_indirect = _test("==", sizes[axis], Constant("uint32", _ON_THE_DEVICE))
        count = Position("uint32", "group_count", axis)
        answers: dict[str, Expression] = {
            "index": read(items[axis]),
            "local_index": _WITHIN[axis],
            "group_index": read(groups[axis]),
            "size": _combined("?", is_indirect, _combined("*", count, locals_[axis]), sizes[axis]),
            "local_size": locals_[axis],
            "group_count": _combined("?", is_indirect, count, counts[axis]),
        }
        lines += [
            Assign(unit.geometry[name, axis], Convert("int32", answer))
            for name, answer in answers.items()
            if (name, axis) in asked
        ]
    return lines


def _unfolding(total: Read, groups: list[Variable], counts: list[Expression]) -> Statement:
    number = Variable("group_number", "uint32")

    def with_axis(higher: Expression, axis: int) -> Expression:
        scaled = _combined("*", higher, Position("uint32", "group_count", axis))
        return _combined("+", scaled, Position("uint32", "group_index", axis))

    highest: Expression = Position("uint32", "group_index", 2)
    lines: list[Statement] = [
        Assign(number, reduce(with_axis, (1, 0), highest)),
        If(_test(">=", read(number), total), [Return()]),
    ]
    rest: Expression = read(number)
    for group, count in zip(groups, counts, strict=True):
        lines.append(Assign(group, _combined("%", rest, count)))
        rest = _combined("/", rest, count)
    return If(_test("!=", total, _ZERO), lines, is_rare=True)


def _variable(unit: Unit, name: str, axis: int, type_: str = "uint32") -> Variable:
    title = name if name in ("launch_folded", "launch_plain") else f"{name}_{'xyz'[axis]}"
    return unit.geometry.setdefault((name, axis), Variable(title, type_, True))


def _combined(sign: str, *operands: Expression) -> Expression:
    return Operation("uint32", sign, operands)


def _test(sign: str, *operands: Expression) -> Expression:
    return Operation("bool", sign, operands)
