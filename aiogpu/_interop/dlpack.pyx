"""DLPack's capsules, in both of its versions, for memory on a CUDA device."""

cimport cython
from cpython.pycapsule cimport (
    PyCapsule_GetPointer,
    PyCapsule_IsValid,
    PyCapsule_New,
    PyCapsule_SetName,
)
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free


cdef extern from "Python.h":
    bint Py_IsInitialized() nogil
    # For a capsule that is being destroyed, and so may not be counted as an object.
    bint is_named "PyCapsule_IsValid"(PyObject*, const char*)
    void* pointer_in "PyCapsule_GetPointer"(PyObject*, const char*)

ctypedef void (*Deleter)(void*) noexcept nogil
ctypedef void (*Destructor)(object) noexcept

cdef enum:
    CUDA = 2
    READ_ONLY = 1

cdef struct Layout:
    char* data
    int32_t device_type
    int32_t device
    int32_t dimensions
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t offset

cdef struct Unversioned:
    Layout layout
    void* owner
    Deleter deleter

cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void* owner
    Deleter deleter
    uint64_t flags
    Layout layout


@cython.final
cdef class Tensor:
    """Consumes a capsule, and keeps its memory until this is dropped."""

    cdef void* managed
    cdef Deleter deleter
    cdef readonly size_t address
    cdef readonly tuple device, kind, shape, strides
    cdef readonly bint readonly

    def __cinit__(self, capsule):
        cdef Versioned* new
        cdef Unversioned* old
        cdef Layout* layout
        if PyCapsule_IsValid(capsule, "dltensor_versioned"):
            new = <Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
            if new.major != 1:
                raise BufferError(f"it has DLPack {new.major}, not 1")
            PyCapsule_SetName(capsule, "used_dltensor_versioned")
            self.managed, self.deleter, layout = new, new.deleter, &new.layout
            self.readonly = new.flags & READ_ONLY
        elif PyCapsule_IsValid(capsule, "dltensor"):
            old = <Unversioned*>PyCapsule_GetPointer(capsule, "dltensor")
            PyCapsule_SetName(capsule, "used_dltensor")
            self.managed, self.deleter, layout = old, old.deleter, &old.layout
        else:
            raise BufferError("it gave no unused DLPack capsule")
        self.address = <size_t>layout.data + layout.offset
        self.device = layout.device_type, layout.device
        self.kind = layout.code, layout.bits, layout.lanes
        self.shape = tuple([layout.shape[axis] for axis in range(layout.dimensions)])
        if layout.strides:
            self.strides = tuple([layout.strides[axis] for axis in range(layout.dimensions)])

    def __dealloc__(self):
        if self.deleter:
            self.deleter(self.managed)


def export(owner, size_t address, int device, tuple kind, tuple shape, bint versioned,
           bint readonly):
    """A capsule for an array in C order, which keeps `owner` until its consumer is done."""
    cdef Layout layout = Layout(<char*>address, CUDA, device, len(shape), 0, 0, 0, NULL, NULL, 0)
    cdef int64_t stride = 1
    cdef int axis
    layout.code, layout.bits, layout.lanes = kind
    cdef Versioned* managed = <Versioned*>calloc(1, sizeof(Versioned) + 16 * len(shape))
    if not managed:
        raise MemoryError
    layout.shape = <int64_t*>(managed + 1)
    layout.strides = layout.shape + layout.dimensions
    for axis in reversed(range(layout.dimensions)):
        layout.shape[axis], layout.strides[axis] = shape[axis], stride
        stride *= max(layout.shape[axis], 1)
    Py_INCREF(owner)
    if versioned:
        managed[0] = Versioned(1, 0, <void*>owner, delete_versioned, READ_ONLY * readonly, layout)
        return PyCapsule_New(managed, "dltensor_versioned", <Destructor>delete_if_unused)
    (<Unversioned*>managed)[0] = Unversioned(layout, <void*>owner, delete_unversioned)
    return PyCapsule_New(managed, "dltensor", <Destructor>delete_if_unused)


cdef void delete_if_unused(PyObject* capsule) noexcept:
    if is_named(capsule, "dltensor_versioned"):
        delete_versioned(pointer_in(capsule, "dltensor_versioned"))
    elif is_named(capsule, "dltensor"):
        delete_unversioned(pointer_in(capsule, "dltensor"))


cdef void delete_versioned(void* managed) noexcept nogil:
    delete(managed, (<Versioned*>managed).owner)


cdef void delete_unversioned(void* managed) noexcept nogil:
    delete(managed, (<Unversioned*>managed).owner)


cdef void delete(void* managed, void* owner) noexcept nogil:
    """A consumer calls this on any thread, and perhaps after the interpreter has gone."""
    free(managed)
    if Py_IsInitialized():
        with gil:
            Py_XDECREF(<PyObject*>owner)
