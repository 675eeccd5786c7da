"""Bytes to instructions, and back."""

import struct
from collections.abc import Iterable, Iterator
from itertools import chain, cycle, repeat

from aiogpu._errors import BuildError
from aiogpu._languages.limits import check_source_size
from aiogpu._languages.spirv.grammar import MAGIC, SHAPES, Opcode

MAX_INSTRUCTIONS = 2_000_000
MAX_IDS = 4_194_303  # the specification's own limit


def malformed(why: str) -> BuildError:
    return BuildError(f"The SPIR-V module is truncated or malformed: {why}.")


class Instruction:
    """An opcode and its operands. `decode` fills in the rest."""

    __slots__ = ("at", "op", "result", "text", "type", "uses", "words")

    def __init__(self, op: int, words: tuple[int, ...], at: int = 0) -> None:
        self.op = op
        self.words = words
        self.at = at
        self.result = 0
        self.type = 0
        self.text = ""
        self.uses: list[tuple[str, int]] = []  # each id operand, with its letter in the grammar

    def ids(self) -> list[int]:
        return [id for _, id in self.uses]

    def error(self, why: str) -> BuildError:
        known = self.op in frozenset(Opcode)
        name = f"Op{Opcode(self.op).name}" if known else f"the instruction with opcode {self.op}"
        return malformed(f"{name} at word {self.at} {why}")

    def decode(self, case_words: int = 1) -> None:
        """Sort the operands by the grammar, and refuse too few or too many."""
        required, optional, repeats = SHAPES[self.op]
        words = self.words
        if self.op == Opcode.SpecConstantOp and len(words) > 2:
            inner, optional, repeats = SHAPES.get(words[2], ("", "", False))
            if not inner.startswith(("trv", "try")):
                raise self.error("names no operation on constants")
            required = "trn" + inner[2:]
        letters: Iterable[str] = required
        if optional == "ii":
            letters = chain(required, "n", repeat("v"))
        elif optional:
            letters = chain(required, cycle(optional) if repeats else optional)
        at = taken = 0
        end = len(words)
        for letter in letters:
            if at >= end:
                break
            word = words[at]
            at += 1
            taken += 1
            if letter in "vylaf":
                self.uses.append((letter, word))
            elif letter == "t":
                self.type = word
                self.uses.append(("y", word))
            elif letter == "r":
                if not word:
                    raise self.error("defines the id 0")
                self.result = word
            elif letter == "s":
                at = self._string(at - 1)
            elif letter == "c":
                at += case_words - 1
            elif letter == "m":
                at += word >> 1 & 1  # Aligned takes a number
                scopes = (word & 0x18).bit_count()  # MakePointerAvailable and -Visible, a scope
                self.uses += [("v", id) for id in words[at : at + scopes]]
                at += scopes
            elif letter == "x":
                more = "v" * (word & 1) + "f" * (word >> 1 & 1)  # a view, a function that decodes
                self.uses += zip(more, words[at:], strict=False)
                at += len(more)
        extra = taken - len(required)
        if at != end or extra < 0 or (repeats and extra % len(optional)):
            raise self.error("has the wrong number of operands")

    def _string(self, start: int) -> int:
        for end in range(start, len(self.words)):
            if self.words[end] >> 24 == 0:
                raw = struct.pack(f"<{end + 1 - start}I", *self.words[start : end + 1])
                text = raw.rstrip(b"\0")
                if b"\0" in text or len(raw) - len(text) > 4:
                    break
                self.text = text.decode(errors="replace")
                return end + 1
        raise self.error("has a string that is not ended properly")


def unpack(data: bytes) -> tuple[int, ...]:
    """The words of a module in either byte order, with its header checked."""
    check_source_size(len(data), "The SPIR-V module")
    if len(data) < 20 or len(data) % 4:
        raise malformed(f"{len(data)} bytes are not a header and a whole number of words")
    order = {MAGIC.to_bytes(4, "little"): "<", MAGIC.to_bytes(4, "big"): ">"}.get(bytes(data[:4]))
    if order is None:
        raise malformed("it does not start with SPIR-V's magic number")
    words = struct.unpack(f"{order}{len(data) // 4}I", data)
    _, version, _, bound, reserved = words[:5]
    if version & 0xFF0000FF or not version >> 16 or reserved or not 0 < bound <= MAX_IDS:
        raise malformed("its header is not valid")
    return words


def split(words: tuple[int, ...]) -> Iterator[Instruction]:
    at = 5
    for _ in range(MAX_INSTRUCTIONS + 1):
        if at == len(words):
            return
        count = words[at] >> 16
        instruction = Instruction(words[at] & 0xFFFF, words[at + 1 : at + count], at)
        if not count:
            raise instruction.error("has a length of zero")
        if at + count > len(words):
            raise instruction.error("runs past the end")
        yield instruction
        at += count
    raise BuildError(f"The SPIR-V module is over the limit of {MAX_INSTRUCTIONS:,} instructions.")


def string(text: str) -> tuple[int, ...]:
    data = text.encode()
    count = len(data) // 4 + 1
    return struct.unpack(f"<{count}I", data.ljust(4 * count, b"\0"))


def pack(header: Iterable[int], instructions: Iterable[Instruction]) -> bytes:
    words = list(header)
    for instruction in instructions:
        if len(instruction.words) >= 0xFFFF:
            raise instruction.error("would be too long")
        words.append((len(instruction.words) + 1) << 16 | instruction.op)
        words += instruction.words
    return struct.pack(f"<{len(words)}I", *words)
