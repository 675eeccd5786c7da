# cython: nonecheck=True
"""Arguments, ordering, memory and batches. `core.pyi` is all that the rest may use of it.

It knows no driver and no event loop, and words no message: when a check fails, it asks its owner
to raise. What stands for queued work is hidden from the garbage collector, which so has nothing
to walk; the cycles among those objects are broken when the work ends.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.contextvars cimport get_value
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from cpython.pythread cimport (
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_get_thread_ident,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.math cimport isinf
from libc.stdint cimport (
    INT32_MAX,
    INT64_MAX,
    INT64_MIN,
    UINT16_MAX,
    UINT32_MAX,
    int64_t,
    intptr_t,
    uint16_t,
    uint32_t,
)
from libc.stdlib cimport calloc
from libc.string cimport memcpy

from aiogpu._core.player cimport (
    COVERS,
    DETAIL_SHIFT,
    DOWNLOAD_QUEUE,
    EMPTY,
    ENTIRE,
    INLINE,
    LIST,
    LOCAL,
    NEEDS,
    READS,
    SAMPLER,
    SPOILS,
    STEP_COPY,
    STEP_FILL,
    STEP_LAUNCH,
    STEP_LAUNCH_AT,
    STEP_LAUNCH_INDIRECT,
    STEP_NONE,
    STEP_REPLAY,
    STEP_STRIDED_COPY,
    STEP_STRIDED_FILL,
    STEP_WRITE,
    TEXELS,
    UPLOAD_QUEUE,
    WORK_QUEUES,
    WRITES,
    Access,
    Allocation,
    Axis,
    Code,
    Entry,
    Layout,
    Place,
    Player,
    PyThread_acquire_lock_timed,
    Series,
    Step,
    Submission,
    axes_of,
    clock_seconds,
    fills_allocation,
    global_offset,
    is_launch,
    lay_out,
    shared_get,
    shared_swap,
    size_of,
    spin_once,
    suits_any_queue,
)

from bisect import bisect_right, insort
from collections import deque
from contextvars import copy_context
from heapq import heappop, heappush

include "refs.pxi"
include "lock.pxi"
include "ranges.pxi"
include "memory.pxi"
include "views.pxi"
include "ops.pxi"
include "commands.pxi"
include "hazards.pxi"
include "faults.pxi"
include "order.pxi"
include "withdrawal.pxi"
include "window.pxi"
include "scheduler.pxi"
include "pool.pxi"
include "loans.pxi"
include "staging.pxi"
include "copies.pxi"
include "geometry.pxi"
include "arguments.pxi"
include "graphs.pxi"
include "device.pxi"
include "arrays.pxi"
