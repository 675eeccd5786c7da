# Page-locked room for small transfers.

cdef enum:
    CHUNK = 256 * 1024  # larger transfers are copied by threads
    CHUNKS = 64

SMALL_TRANSFER, STAGING_BYTES = CHUNK, CHUNK * CHUNKS + 256  # and the player's mailbox


@cython.final
@cython.internal
@cython.no_gc
cdef class Staging:
    """Chunks are filled from front to back, and reused once all their operations are gone."""

    cdef Allocation allocation
    cdef Place place
    cdef int users[CHUNKS]
    cdef int chunk
    cdef int64_t used
    cdef dict saved  # the bytes of chunks

    def __init__(self, Allocation allocation not None):
        if allocation.size < STAGING_BYTES or not allocation.address:
            raise ValueError
        self.allocation, self.saved = allocation, {}
        self.place = Place(&allocation.storage, 0, allocation.storage.size, NULL)

    cdef int save(self) except -1:
        """Lets reads that have ended take their data after the memory is gone."""
        cdef int chunk
        for chunk in range(CHUNKS):
            if self.users[chunk]:
                self.saved[chunk] = (self.place.storage.address + chunk * CHUNK)[:CHUNK]
        return 0

    cdef Op transfer(self, View view, bint down, Cost cost):
        """A copy between the view and room here, if there is any."""
        # The room lies within a word as the view does, or a driver may copy byte by byte.
        cdef bint strided = view._strides is not None
        cdef int64_t size = view.nbytes_of(), skew = 0 if strided else view._start & 3, start
        cdef int sort = DOWNLOAD if down else UPLOAD, flags = READ if down else OVERWRITE
        cdef Op op
        cdef int chunk
        if not self.users[self.chunk]:
            self.used = 0
        if self.used + skew + size > CHUNK:
            for chunk in range(CHUNKS):
                if not self.users[chunk] and skew + size <= CHUNK:
                    self.chunk, self.used = chunk, 0
                    break
            else:
                return None
        start = self.chunk * CHUNK + self.used + skew
        self.used += (skew + size + 255) // 256 * 256
        name = "read" if down else "write"
        if strided:
            op = new_strided(sort, name, view, view._strides if down else None,
                             None if down else view._strides, 0, cost)
        else:
            op = new_op(sort, name, STEP_COPY, 2, 0, cost)
        if down:
            op.use_view(view, 0 if strided else flags)
        op.use_other(&self.place, start, start + size, 0)
        if not down:
            op.use_view(view, 0 if strided else flags)
        if strided:
            op.use_all(view._uses(flags))
        op.keeps, op.chunk = self, self.chunk
        self.users[self.chunk] += 1
        return op


cdef int copy_host(object array, char* room, int64_t size, bint into_array) except -1:
    cdef Py_buffer host
    PyObject_GetBuffer(array, &host, PyBUF_WRITABLE if into_array else PyBUF_SIMPLE)
    if host.len == size:
        memcpy(host.buf if into_array else room, room if into_array else host.buf, size)
    PyBuffer_Release(&host)
    if host.len != size:
        raise ValueError
    return 0


cdef inline char* room_of(Op op) noexcept:
    cdef Access* staged = &op.step.accesses[op.sort == DOWNLOAD]
    return staged.place.storage.address + staged.start
