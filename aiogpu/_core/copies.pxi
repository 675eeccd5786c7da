# Fills, and copies within the device or to and from pinned memory.

@cython.final
cdef class Copies:
    """Makes their operations for one device, which has its own costs."""

    cdef dict costs  # by kind and size

    def __cinit__(self):
        self.costs = {}

    def fill(self, View view not None, bytes pattern not None):
        cdef int64_t size = view._end - view._start, length = len(pattern)
        cdef int step = STEP_FILL if size else STEP_NONE
        cdef Op op = new_op(FILL, "fill", step, 1, length, self.cost_of(FILL, size))
        if not length or size % length:
            raise ValueError
        op.use_view(view, OVERWRITE)
        memcpy(op.step.data, <char*>pattern, length)
        op.weight = 1 if 4 % length == 0 else 16
        return op

    def copy(self, View source not None, View target not None):
        """One may be pinned memory, which is kept but not ordered: its contents are the user's."""
        cdef int64_t size = source._end - source._start
        cdef bint up = source._memory.block.host, down = target._memory.block.host
        cdef int sort = UPLOAD if up else DOWNLOAD if down else COPY
        cdef int step = STEP_COPY if size else STEP_NONE
        name = "write" if up else "read" if down else "copy"
        cdef Op op = new_op(sort, name, step, 2, 0, self.cost_of(sort, size))
        if size != target._end - target._start or (up and down):
            raise ValueError
        op.use_view(source, 0 if up else READ)
        op.use_view(target, 0 if down else OVERWRITE)
        if size > CHUNK and sort != COPY:
            op.transfer_queue = UPLOAD_QUEUE if up else DOWNLOAD_QUEUE
        return op

    cdef Cost cost_of(self, int sort, int64_t size):
        cdef int scale = 0
        while size >> scale:
            scale += 1
        key = scale * 8 + sort
        if key not in self.costs:
            self.costs[key] = Cost(2e-6 + size / (20e9 if sort >= UPLOAD else 100e9), True)
        return self.costs[key]
