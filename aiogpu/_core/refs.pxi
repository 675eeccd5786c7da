# A list of objects that the garbage collector doesn't see. Its owner must `discard` it.

cdef enum:
    AT_ONCE = 2048  # entries of a list that may have a million, and so is worked off in slices

cdef struct Refs:
    PyObject** items
    int count
    int capacity


cdef inline int push(Refs* refs, object item) except -1:
    if refs.count == refs.capacity:
        grow(refs)
    Py_INCREF(item)
    refs.items[refs.count] = <PyObject*>item
    refs.count += 1
    return 0


cdef int grow(Refs* refs) except -1:
    cdef void* grown = NULL
    cdef int capacity = 2
    if refs.capacity < 1 << 29:
        capacity = max(2 * refs.capacity, capacity)
        grown = PyMem_Realloc(refs.items, capacity * sizeof(PyObject*))
    if not grown:
        raise MemoryError
    refs.items, refs.capacity = <PyObject**>grown, capacity
    return 0


cdef inline object pop(Refs* refs):
    cdef object item = <object>refs.items[refs.count - 1]
    truncate(refs, refs.count - 1)
    return item


cdef inline bint has_item(Refs* refs, object item) noexcept:
    cdef int index
    for index in range(refs.count):
        if refs.items[index] == <PyObject*>item:
            return True
    return False


cdef inline void truncate(Refs* refs, int count) noexcept:
    # One at a time, so that it is sound whenever a destructor runs.
    while refs.count > count:
        refs.count -= 1
        Py_XDECREF(refs.items[refs.count])


cdef inline void discard(Refs* refs) noexcept:
    if refs.items:
        truncate(refs, 0)
        PyMem_Free(refs.items)
        refs.items, refs.capacity = NULL, 0


cdef void* zeroed(size_t count, size_t size) except NULL:
    cdef void* memory = PyMem_Calloc(count, size)
    if not memory:
        raise MemoryError
    return memory
