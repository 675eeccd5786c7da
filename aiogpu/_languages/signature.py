"""What a kernel takes, in the same terms for every language."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class StructMember:
    name: str
    offset: int
    type: "Type"


@dataclass(frozen=True)
class Type:
    """A type with its exact layout on the device.

    - scalar: `dtype` is a NumPy code such as "f4" or "u1". A device address is a "u8".
    - array: `count` of `element`, `stride` bytes apart. Vectors are arrays, matrices are arrays
      of columns (whose own `stride` expresses row-major order), and a `count` of 0 is unsized.
    - struct: `members`.
    - opaque: `void`, or a type whose layout is not known; `size` is 0 if that is unknown too.
      One that holds a complex number has that `dtype`.
    """

    kind: Literal["scalar", "array", "struct", "opaque"]
    name: str  # as the user would write it: "float4", "vec3", "struct Particle"
    size: int  # with trailing padding
    dtype: str = ""
    element: "Type | None" = None
    count: int = 0
    stride: int = 0
    members: tuple[StructMember, ...] = ()
    address: Literal["", "readonly", "writable"] = ""  # of a pointer: what it leads to


@dataclass(frozen=True)
class ImageType:
    """What a kernel declares of an image."""

    shape: Literal["1d", "2d", "3d", "cube", "texels"]  # the last is a texel buffer
    layered: bool = False
    storage: bool = False  # it can be written; else it is sampled, or `read_only` in OpenCL
    combined: bool = False  # with a sampler
    number: Literal["", "f", "i", "u"] = ""  # what a texel is read as, if that is declared
    inferred: bool = False  # `number` is from calls that may never run
    format: str = ""  # by WebGPU's name, if it is declared
    reads: bool = False  # of a storage image: the kernel may read it
    writes: bool = False  # it surely writes it, or is declared to do nothing else
    atomic: bool = False


@dataclass(frozen=True)
class Parameter:
    """One argument of a kernel.

    - buffer: an OpenCL `global` or `constant` pointer, or a Vulkan storage buffer. `type` is the
      element: the pointee, the element of a block that is one array, or else the block itself.
    - uniform: a Vulkan uniform block; `type` is the block.
    - value: an OpenCL argument by value, or a push-constant member at `offset`.
    - local: an OpenCL `local` pointer.
    - image, sampler: `type` is opaque, and only gives the name that the user wrote.
    - unsupported: a pipe and the like; `Signature.unsupported` says which.

    A push-constant member that is a device address is a buffer `by_address`, at `offset`.
    """

    name: str
    kind: Literal["buffer", "uniform", "value", "local", "image", "sampler", "unsupported"]
    type: Type
    readonly: bool = False
    set: int = 0
    binding: int = 0
    offset: int = 0
    aliases: tuple[Type, ...] = ()  # other element types declared at the same binding
    min_size: int = 0  # bytes that a Vulkan block needs ahead of its unsized array
    whole_block: bool = False  # `type` is a Vulkan block, not the element of an array
    constant: bool = False  # in OpenCL's `constant` address space
    unused: bool = False  # the kernel surely never uses it, so a launch may leave it out
    lacks: str = ""  # what an unsupported one is
    sized: bool = False  # in CUDA, the buffer's bytes follow its pointer, as a 64-bit argument
    image: ImageType | None = None
    by_address: bool = False
    count: int = 0  # of an array of descriptors; 0 for a single one
    unsized: bool = False  # the array was declared with no length, and `count` is its room

    def __str__(self) -> str:
        prefix = {"uniform": "uniform ", "local": "local ", "buffer": "const " * self.readonly}
        star = "*" if self.kind in ("buffer", "local") else ""
        length = "[]" if self.unsized else f"[{self.count}]" * (self.count > 0)
        return f"{prefix.get(self.kind, '')}{self.type.name} {star}{self.name}{length}"


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]  # in the order in which a launch takes them
    # Fixed by the shader (after specialisation) or by `reqd_work_group_size`.
    local_size: tuple[int, int, int] | None = None
    push_size: int = 0  # the end of the last push-constant member
    unsupported: str = ""  # why the kernel can't be launched, if so
    uses_globals: bool = False  # its program has writable program-scope variables
    symbol: str = ""  # in a CUDA binary
    needs_local: bool = False  # it surely uses CUDA's dynamic shared memory
    uses_addresses: bool = False  # it follows device addresses, so a 64-bit value may be one

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"
