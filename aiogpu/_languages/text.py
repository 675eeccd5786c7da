"""Source files as people save them: their encoding, their language and what they include."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from charset_normalizer import from_bytes

from aiogpu._errors import BuildError
from aiogpu._languages.limits import check_source_size

Language = Literal["opencl", "glsl", "hlsl", "slang", "cuda", "wgsl"]
SPIRV_MAGIC = (b"\x03\x02\x23\x07", b"\x07\x23\x02\x03")  # in either byte order

# The repeats are possessive and the closing marks optional, so that no match is ever retried.
COMMENT = r"//(?:[^\\\n]++|\\[ \t]*+\n|\\)*+|/\*(?:[^*]++|\*(?!/))*+(?:\*/)?"
LITERAL = r""""(?:[^"\\\n]++|\\[\s\S])*+"?|'(?:[^'\\\n]++|\\[\s\S])*+'?"""
SPLICE = re.compile(r"\\[ \t]*+\n")

_COMMENT_OR_LITERAL = re.compile(f"{COMMENT}|{LITERAL}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "latin_1"]
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]


def decode(data: bytes) -> str:
    """The normalised text of a file in UTF-8, UTF-16, UTF-32 or Latin-1."""
    check_source_size(len(data))
    readings = from_bytes(
        data,
        # Any two letters pass for a Chinese one, but code in UTF-16 always has zeros.
        cp_isolation=_ENCODINGS + _UNMARKED if b"\0" in data else _ENCODINGS,
        # Code is noise to a judge of prose, and is in no language.
        threshold=math.inf,
        language_threshold=math.inf,
        preemptive_behaviour=False,  # a comment that mentions an encoding is no declaration
    )
    reading = min(readings, key=lambda each: each.encoding == "latin_1")  # it takes any bytes
    if reading.encoding == "latin_1" and _CONTROL.search(str(reading)):
        raise BuildError("the source is not text: it holds binary data")
    return normalise(str(reading))


def normalise(text: str) -> str:
    """Text with no byte order mark and plain line feeds, which can be encoded as UTF-8."""
    check_source_size(len(text))
    # Marks also turn up in the middle, where files were joined, and spelt out in Latin-1.
    text = text.replace("\ufeff", "").replace("\xef\xbb\xbf", "")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise BuildError(f"the source is not text: line {line} holds a NUL character")
    text = text.removesuffix("\x1a")  # the end-of-file mark of DOS editors
    try:
        text.encode()  # far quicker than a search
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def strip_comments(text: str) -> str:
    """The text as directives see it: continued lines joined, and a space for each comment."""
    return _COMMENT_OR_LITERAL.sub(
        lambda match: " " if match[0][0] == "/" else match[0], SPLICE.sub("", text)
    )


def blank_comments(text: str) -> str:
    """The text with spaces over its comments and literals, and all else in its place."""
    return _COMMENT_OR_LITERAL.sub(lambda match: " " * len(match[0]), text)


_SUFFIXES: dict[str, Language] = {
    "cl": "opencl",
    "clh": "opencl",
    "ocl": "opencl",
    "opencl": "opencl",
    "comp": "glsl",
    "glsl": "glsl",
    "slang": "slang",
    "hlsl": "hlsl",
    "hlsli": "hlsl",
    "fx": "hlsl",
    "fxh": "hlsl",
    "wgsl": "wgsl",
    "cu": "cuda",
    "cuh": "cuda",
}
CUDA_SIGN = re.compile(r"\b__(?:global|device)__\b")  # on a CUDA device, this outweighs the others
_HLSL_SIGN = re.compile(r":\s*+(?:register|packoffset)\s*+\(|\bcbuffer\s++\w")
_SLANG_SIGN = re.compile(r"^(?:__exported\s++)?(?:import|module|implementing)\s", re.M)
_STAGE = re.compile(r"\[\s*+shader\s*+\(")
_SIGNS: tuple[tuple[Language, re.Pattern[str]], ...] = (  # the surest first
    ("slang", re.compile(r"\[\s*+(?:numthreads|shader)\s*+\(")),
    ("glsl", re.compile(r"^[ \t]*+#[ \t]*+version[ \t]++\d", re.M)),
    ("opencl", re.compile(r"\b(?:__kernel|kernel\s++(?:void|__attribute__)|void\s++kernel\s+\w)")),
    ("cuda", re.compile(r"\b__global__\b")),
    ("wgsl", re.compile(r"@(?:compute\b|(?:workgroup_size|group|binding)\s*+\()")),
    ("glsl", re.compile(r"\blayout\s*+\(\s*+(?:local_size_|std\d|binding|set\b|push_constant)")),
    ("slang", re.compile(r"StructuredBuffer\s*+<|ByteAddressBuffer\b|\bSV_\w|^import\s", re.M)),
    ("opencl", re.compile(r"\b(?:__global|__constant|get_global_id|global\s++\w|OPENCL)")),
    ("glsl", re.compile(r"\bgl_[A-Z]|\b[iu]?vec[234]\b")),
    ("hlsl", re.compile(rf"\[\s*+NumThreads\s*+\(|{_HLSL_SIGN.pattern}")),
)


def guess_language(text: str, filename: str | None = None) -> Language | None:
    """The language, by the file's suffix or else by the code. None if nothing tells."""
    if filename and "." in filename and (found := _SUFFIXES.get(filename.split(".")[-1].lower())):
        return found
    code = strip_comments(text)
    found = next((language for language, sign in _SIGNS if sign.search(code)), None)
    # Most Slang is HLSL too. A build sees to it that this guess changes nothing for such a text.
    if found == "slang" and not _SLANG_SIGN.search(code):
        return "hlsl" if _HLSL_SIGN.search(code) or not _STAGE.search(code) else found
    return found


def is_surely_hlsl(text: str, filename: str) -> bool:
    """Whether it was written for Direct3D, by its suffix or by what no other language needs."""
    return guess_language("", filename) == "hlsl" or bool(_HLSL_SIGN.search(strip_comments(text)))


@dataclass(frozen=True)
class Includes:
    """The files that a text may read, including those under a false `#if`."""

    names: tuple[str, ...]
    certain: bool  # False if there may be others, as when a macro supplies some name
    computed: tuple[str, ...] = ()  # the text that stands in place of each such name
    modules: tuple[str, ...] = ()  # Slang's imports, as written: these may be macros too


_WORDS = ("include", "import", "implementing", "embed")
_INCLUDE = re.compile(
    r"(?:^[ \t\f\v]*+(?:#|%:|\?\?=)[ \t]*+(include_next|include|import|embed)\b"
    r"|__has_include(_next)?[ \t]*+\()"
    r"""[ \t]*+(?:"([^"\n]*+)"|<([^<>\n]*+)>|(?=(.{0,200})))""",
    re.M,
)
_IMPORT = re.compile(
    r"""\b(?:import|__import|__include|implementing)\b\s*+("[^"\n]*+"|[\w.]++)\s*+;"""
)


def scan_includes(text: str, language: str | None = None) -> Includes:
    """The names in `#include` and `__has_include`, and for Slang the files of imported modules."""
    if language in ("opencl", "glsl", "cuda") and not _may_have_directives(text):
        return Includes((), True)
    joined = SPLICE.sub("", text) if "\\" in text else text
    if not any(word in joined for word in _WORDS):
        return Includes((), True)
    code = strip_comments(text)
    found = _INCLUDE.findall(code)
    names = [quoted or bracketed for _, _, quoted, bracketed, _ in found]
    # What comes next on the search path is known only to the compiler, which also embeds by itself.
    certain = all(names) and not any(row[1] or row[0] in ("include_next", "embed") for row in found)
    modules = tuple(_IMPORT.findall(code)) if language in (None, "hlsl", "slang") else ()
    names += [name for module in modules for name in module_files(module)]
    computed = tuple(dict.fromkeys(row[4] for row in found if row[4]))
    return Includes(tuple(dict.fromkeys(filter(None, names))), certain, computed, modules)


def _may_have_directives(text: str) -> bool:
    # A search for one character is many times quicker than one for several.
    return "#" in text or ("%" in text and "%:" in text) or ("?" in text and "??=" in text)


def module_files(module: str) -> tuple[str, str]:
    """Where Slang looks for `import a.b_c` or `import "a/b_c"`."""
    quoted = module.startswith('"')
    stem = module[1:-1].removesuffix(".slang") if quoted else module.replace(".", "/")
    return f"{stem}.slang", f"{stem.replace('_', '-')}.slang"
