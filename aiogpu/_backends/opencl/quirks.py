"""What to do differently on each driver. The first row whose name is in the platform's applies."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quirks:
    # Once a poll has seen work end, every queue sees its writes. OpenCL promises it only of a wait.
    polls_synchronise: bool = False
    # Two queues may use parts of one memory object at a time. OpenCL leaves that undefined.
    queues_share_objects: bool = False
    # Asked for argument names, its assembler fails on a program with a kernel that has none.
    needs_an_argument: bool = False
    # It crashes unless sub-buffers that overlap are released newest first. So they are kept, in
    # a few sizes for each offset, until their parent goes.
    keeps_sub_buffers: bool = False
    # It can crash if a sub-buffer is first used while another thread makes one of that parent.
    # Later uses are safe. So each one that is kept is used once as it is made, under a lock.
    first_use_races: bool = False
    # It makes no image of a sub-buffer. So a texel buffer that needs one is copied, and back.
    copies_texels: bool = False
    # Between a buffer and a 1-D image, it refuses to copy any layer but the first.
    copies_first_layer: bool = False
    # Its rectangular copy is a hundred times as slow as a kernel at rows of a few bytes.
    slow_at_narrow_rows: bool = False
    # Each flush is a costly submit, which a command buffer saves. Elsewhere enqueueing is quicker.
    prefers_command_buffers: bool = False
    # Its fill may do nothing and report success, so a pattern is written and then copied.
    fills_fail: bool = False
    # Its CPU device does not load the binaries that it gave, so programs are kept as source.
    cpu_refuses_binaries: bool = False
    # Code for each kernel costs far more than reading the source, and its clang can be made to
    # skip kernels. So one that is waited for is built early even where the source can't be split.
    hides_kernels: bool = False
    # Processes that build one source at once rewrite each other's files in its cache. One may then
    # give a damaged binary, which aborts whoever loads it. So no two workers' builds are alike.
    cache_races: bool = False


_TABLE = {
    "NVIDIA": Quirks(
        polls_synchronise=True,
        queues_share_objects=True,
        needs_an_argument=True,
        keeps_sub_buffers=True,
        first_use_races=True,
        copies_first_layer=True,
        slow_at_narrow_rows=True,
    ),
    "Apple": Quirks(fills_fail=True, cpu_refuses_binaries=True),
    "Portable Computing Language": Quirks(
        queues_share_objects=True, copies_texels=True, hides_kernels=True, cache_races=True
    ),
    "clvk": Quirks(prefers_command_buffers=True),
}


def quirks_of(platform_name: str) -> Quirks:
    return next((row for name, row in _TABLE.items() if name in platform_name), Quirks())
