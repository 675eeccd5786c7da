"""Describes the public interface, a line for each name. Run it to print `public_names.txt`."""

import dataclasses
import inspect

import aiogpu

# The classes whose constructors users call.
CONSTRUCTED = {"Batcher", "BuildError", "Diagnostic", "Gate", "Groups", "Local", "Slot"}
CONSTRUCTED |= {"Indirect", "Range", "Sampler"}
PROTOCOLS = {
    f"__{name}__"
    for name in ("aenter", "aexit", "await", "call", "contains", "enter", "exit", "getattr")
} | {"__getitem__", "__len__"}


def public_members(thing):
    """What a class of ours offers, with what it inherits from our other classes."""
    members = {}
    for base in reversed(getattr(thing, "__mro__", ())):
        if base.__module__.startswith("aiogpu"):
            members.update(vars(base))
    if dataclasses.is_dataclass(thing):
        members.update({field.name: field for field in dataclasses.fields(thing)})
    if isinstance(thing, type) and issubclass(thing, aiogpu.Error):
        members.update(vars(thing("message")))
    return {name: members[name] for name in sorted(members) if name[0] != "_" or name in PROTOCOLS}


def describe():
    for name in sorted(name for name in vars(aiogpu) if name[0] != "_"):
        thing = getattr(aiogpu, name)
        if inspect.ismodule(thing):
            yield from (_function(f"{name}.{each}", getattr(thing, each)) for each in thing.__all__)
            continue
        if not isinstance(thing, type):
            yield _function(name, thing)
            continue
        yield _function(name, thing) if name in CONSTRUCTED else name
        if issubclass(thing, Exception):
            yield f"{name} is a {', '.join(base.__name__ for base in thing.__bases__)}"
        for member, value in public_members(thing).items():
            plain = not inspect.isfunction(value) or member in ("__exit__", "__aexit__")
            yield f"{name}.{member}" if plain else _function(f"{name}.{member}", value)


def _function(name, function):
    # Annotations print differently from one Python or NumPy to the next.
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{'async ' * inspect.iscoroutinefunction(function)}{name}{inspect.Signature(bare)}"


if __name__ == "__main__":
    print(*describe(), sep="\n")
