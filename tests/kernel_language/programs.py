"""Random programs in the language, each with what it must give.

An expression's model is NumPy under the manual's rules. A statement's is Python itself.
"""

import importlib.util
import operator
import random
from typing import NamedTuple

import numpy as np

COUNT = 96  # elements
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = [np.dtype(bool), *INTEGERS, *map(np.dtype, ("f2", "f4", "f8"))]
_ARITHMETIC = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.true_divide,
    "//": np.floor_divide, "%": np.remainder,
    "&": np.bitwise_and, "|": np.bitwise_or, "^": np.bitwise_xor,
}  # fmt: skip
_COMPARISONS = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "==": operator.eq, "!=": operator.ne,
}  # fmt: skip


def load(folder, name, text):
    path = folder / f"{name}.py"
    path.write_text("import math\nimport numpy as np\nfrom aiogpu import lang\n" + text, "utf-8")
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def inputs(dtype, seed):
    """Two rows, in which the values at the edges meet one another."""
    generator = np.random.default_rng([seed, dtype.num])
    if dtype.kind == "b":
        return generator.random((2, COUNT)) < 0.5
    if dtype.kind == "f":
        edges = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -2.5, 3, -7, 255.9, 65000]
        others = generator.normal(0, 40, 12)
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        small = [-33, -7, -2, -1, -1, 0, 1, 2, 3, 7, 31, 32, 63, 64]
        edges = [least, least, most, most - 1, *(each for each in small if each >= least)]
        others = generator.integers(least, most, 6, dtype)
    return generator.choice(
        np.concatenate([np.array(edges, dtype), others.astype(dtype)]), (2, COUNT)
    )


def widened(dtype):
    return dtype if dtype.kind == "f" or dtype.itemsize >= 4 else np.dtype("i4")


def common(a, b):
    """None where a cast is needed."""
    if (a.kind == "f") != (b.kind == "f"):
        return a if a.kind == "f" else b
    found = np.promote_types(a, b)
    return found if (found.kind == "f") == (a.kind == "f") else None


def cast(values, dtype):
    if values.dtype.kind != "f" or dtype.kind not in "iu":
        return values.astype(dtype)
    wide = widened(dtype)
    least, most = -(2 ** (8 * wide.itemsize - 1)), np.iinfo(wide).max
    whole = [0 if v != v else int(min(max(v, least), most)) for v in values.tolist()]
    return np.array([each % 2**64 for each in whole], "u8").astype(dtype)


class Term(NamedTuple):
    text: str
    values: np.ndarray


class Expressions:
    def __init__(self, seed, dtypes):
        self._random, self._dtypes = random.Random(seed), dtypes
        self.inputs = {f"{dtype.name}s": inputs(dtype, seed) for dtype in dtypes}

    def term(self, depth):
        kinds = [self._binary] * 5 + [self._shift, self._unary, self._compare, self._cast] * 2
        kinds += [self._extreme, self._choice, self._logic]
        with np.errstate(all="ignore"):
            while depth:
                if (term := self._random.choice(kinds)(depth - 1)) is not None:
                    return Term(f"({term.text})", term.values)
        name, row = self._random.choice(list(self.inputs)), self._random.randrange(2)
        return Term(f"{name}[{row}, i]", self.inputs[name][row])

    def _pair(self, depth):
        """One may be a literal, which takes the other's type."""
        a, b = self.term(depth), self.term(self._random.randint(0, depth))
        if self._random.random() < 0.3:
            dtype = widened(a.values.dtype)
            number = self._random.choice([0, 1, 2, 3, 8, 100, *[-1, -4, -5] * (dtype.kind != "u")])
            if self._random.random() < 0.3:
                number, dtype = number + 0.1, dtype if dtype.kind == "f" else np.dtype("f4")
            b = Term(f"({number})", np.full(COUNT, number, dtype))
        a, b = (a, b) if self._random.random() < 0.7 else (b, a)
        dtype = common(a.values.dtype, b.values.dtype)
        return a, b, dtype

    def _binary(self, depth):
        (a, b, dtype), sign = self._pair(depth), self._random.choice(list(_ARITHMETIC))
        if dtype is None or (sign in "&|^" and dtype.kind == "f"):
            return None
        if sign in "*//" and any("[" in t.text and not t.values.any() for t in (a, b)):
            return None  # if lavapipe can prove an operand 0, it takes a product for 0 too
        if sign == "/" and dtype.kind != "f":
            dtype = np.dtype("f4")
        elif not (sign in "&|^" and dtype.kind == "b"):
            dtype = widened(dtype)
        values = _ARITHMETIC[sign](a.values.astype(dtype), b.values.astype(dtype))
        return Term(f"{a.text} {sign} {b.text}", values)

    def _shift(self, depth):
        a, b, sign = self.term(depth), self.term(0), self._random.choice(["<<", ">>"])
        if self._random.random() < 0.4:
            count = self._random.choice([0, 1, 5, 31, 32, 63, 64, 70])
            b = Term(str(count), np.full(COUNT, count))
        if "f" in (a.values.dtype.kind, b.values.dtype.kind):
            return None
        values = a.values.astype(widened(a.values.dtype))
        counts = np.array([n if 0 <= n < 99 else 99 for n in b.values.tolist()], values.dtype)
        return Term(
            f"{a.text} {sign} {b.text}", values << counts if sign == "<<" else values >> counts
        )

    def _unary(self, depth):
        a, form = self.term(depth), self._random.choice(["-{}", "~{}", "abs({})", "not {}"])
        values = a.values.astype(widened(a.values.dtype))
        if form[0] == "~" and a.values.dtype.kind in "bf":
            return None
        apply = {"-": np.negative, "~": np.invert, "a": np.abs, "n": np.logical_not}[form[0]]
        return Term(form.format(a.text), apply(values))

    def _compare(self, depth):
        (a, b, dtype), sign = self._pair(depth), self._random.choice(list(_COMPARISONS))
        left, right = (each.values.astype(dtype or object) for each in (a, b))
        return Term(f"{a.text} {sign} {b.text}", _COMPARISONS[sign](left, right).astype(bool))

    def _cast(self, depth):
        a, dtype = self.term(depth), self._random.choice(self._dtypes)
        name = "bool" if dtype.kind == "b" else f"np.{dtype.name}"
        return Term(f"{name}({a.text})", cast(a.values, dtype))

    def _extreme(self, depth):
        (a, b, dtype), name = self._pair(depth), self._random.choice(["min", "max"])
        if dtype is None:
            return None
        left, right = (each.values.astype(widened(dtype)) for each in (a, b))
        wins = (left < right if name == "min" else left > right) | (left != left)
        return Term(f"{name}({a.text}, {b.text})", np.where(wins, left, right))

    def _choice(self, depth):
        test, a, b = self.term(0), self.term(depth), self.term(depth)
        if (dtype := common(a.values.dtype, b.values.dtype)) is None:
            return None
        values = np.where(test.values != 0, a.values.astype(dtype), b.values.astype(dtype))
        return Term(f"{a.text} if {test.text} else {b.text}", values)

    def _logic(self, depth):
        a, b, word = self.term(depth), self.term(depth), self._random.choice(["and", "or"])
        if (dtype := common(a.values.dtype, b.values.dtype)) is None:
            return None
        goes_on = (a.values != 0) == (word == "and")
        values = np.where(goes_on, b.values.astype(dtype), a.values.astype(dtype))
        return Term(f"{a.text} {word} {b.text}", values)


_NOTE = """
def note(log, i, value):
    log[i] = (log[i] * 31 + value) % 10007
    return value
"""


class Statements:
    """Their numbers stay small, so Python's integers are the model. `note` has an effect."""

    def __init__(self, seed):
        self._random = random.Random(seed)

    def program(self, count):
        functions, calls = [_NOTE], []
        for n in range(count):
            body = "\n".join(self._block(3, "    ", False))
            functions.append(f"def part{n}(log, i, a, b, c):\n{body}\n    return a, b + c\n")
            calls.append(f"    out[{n}, i, 0], out[{n}, i, 1] = part{n}(log, i, *ARGUMENTS)")
        one = "def one(given, log, out, i):\n" + "\n".join(calls)
        one = one.replace("*ARGUMENTS", "given[0, i], given[1, i], given[2, i]")
        entry = "def entry(given, log, out):\n    one(given, log, out, lang.index())\n"
        return "\n".join([*functions, one, entry])

    def _name(self):
        return self._random.choice("abc")

    def _number(self, depth=2):
        if not depth:
            return self._random.choice(
                [self._name(), self._name(), str(self._random.randint(-4, 5))]
            )
        a, b = self._number(depth - 1), self._number(self._random.randrange(depth))
        forms = [
            "({} + {})",
            "({} - {})",
            "({} * {} % 23 - 9)",
            "({} // ({} or 2))",
            "({} % ({} or -3))",
        ]
        forms += ["note(log, i, {})", "({} + log[i] % 5)", "({} and {})", "max({}, {})"]
        form = self._random.choice([*forms, f"({{}} if {self._test(depth - 1)} else {{}})"])
        return form.format(a, b)

    def _test(self, depth=1):
        a, b, c = (self._number(depth) for _ in range(3))
        forms = [
            f"{a} < {b}",
            f"{a} <= {b} < {c}",
            f"{a} > 0 and {b}",
            f"not ({a} == {b} or {c} > 1)",
        ]
        return self._random.choice(forms)

    def _block(self, depth, indent, in_loop):
        return [line for _ in range(2) for line in self._statement(depth, indent, in_loop)]

    def _statement(self, depth, indent, in_loop):
        def inner(loops=in_loop):
            return self._block(depth - 1, indent + "    ", loops)

        kind = self._random.choice(["set", "swap", "add", "leave", *["if", "for", "while"] * depth])
        if kind == "set":
            return [f"{indent}{self._name()} = {self._number()} % 41 - 20"]
        if kind == "swap":
            return [f"{indent}a, b, c = c, {self._number(1)} % 13, a"]
        if kind == "add":
            return [f"{indent}log[i] += {self._number(1)} % 7"]
        if kind == "leave":
            word = self._random.choice(["break", "continue"]) if in_loop else "return b, 7"
            return [f"{indent}if {self._test()}:", f"{indent}    {word}"]
        if kind == "if":
            return [f"{indent}if {self._test()}:", *inner(), f"{indent}else:", *inner()]
        if kind == "while":
            head = f"{indent}while turns{depth} < 3 and ({self._test()}):"
            return [
                f"{indent}turns{depth} = 0",
                head,
                f"{indent}    turns{depth} += 1",
                *inner(True),
            ]
        start, stop = (f"{self._number(1)} % 7 - 3" for _ in range(2))
        step = self._random.choice(["1", "-1", "2", "-3", f"{self._name()} % 5 - 2 or 1"])
        return [f"{indent}for {self._name()} in range({start}, {stop}, {step}):", *inner(True)]
