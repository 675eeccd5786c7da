# Fills, and copies within the device or to and from pinned memory.

@cython.final
cdef class Copies:
    """Makes their operations for one device, which has its own costs."""

    cdef dict costs  # by kind and size

    def __cinit__(self):
        self.costs = {}

    def fill(self, View view not None, bytes pattern not None):
        """An image's pattern is its colour, as four numbers of 32 bits."""
        cdef int64_t size = view.nbytes_of(), length = len(pattern)
        cdef Cost cost = self.cost_of(FILL, size)
        cdef Op op
        if view._strides is None:
            op = new_op(FILL, "fill", STEP_FILL if size else STEP_NONE, 1, length, cost)
            op.use_view(view, OVERWRITE)
            op.weight = 1 if view._kind is not None or length and 4 % length == 0 else 16
        else:
            op = new_strided(FILL, "fill", view, view._strides, view._strides, length, cost)
            op.use_view(view, 0)
            op.use_all(view._uses(OVERWRITE))
            op.step.kind, op.weight = STEP_STRIDED_FILL, 32
        if not length or (size % length if view._kind is None else length != 16):
            raise ValueError
        memcpy(op.step.data + op.step.data_size - length, <char*>pattern, length)
        return op

    def copy(self, View source not None, View target not None):
        """One may be pinned memory, which is kept but not ordered: its contents are the user's."""
        cdef int64_t size = source.nbytes_of()
        cdef bint up = source._memory.block.host, down = target._memory.block.host
        cdef int sort = UPLOAD if up else DOWNLOAD if down else COPY
        cdef int reads = 0 if up else READ, writes = 0 if down else OVERWRITE
        cdef Cost cost = self.cost_of(sort, size)
        cdef Op op
        name = "write" if up else "read" if down else "copy"
        if size != target.nbytes_of() or (up and down):
            raise ValueError
        if is_plain(source, target) and is_plain(target, source):
            op = new_op(sort, name, STEP_COPY if size else STEP_NONE, 2, 0, cost)
            op.use_view(source, reads)
            op.use_view(target, writes)
            if size > CHUNK and sort != COPY:
                if suits_any_queue(op.step.accesses[up].place.storage):
                    op.transfer_queue = UPLOAD_QUEUE if up else DOWNLOAD_QUEUE
            return op
        op = new_strided(sort, name, target if up else source, source._strides, target._strides, 0,
                         cost)
        op.use_view(source, 0)
        op.use_view(target, 0)
        op.use_all(source._uses(reads) + target._uses(writes))
        return op

    cdef Cost cost_of(self, int sort, int64_t size):
        cdef int scale = 0
        while size >> scale:
            scale += 1
        key = scale * 8 + sort
        if key not in self.costs:
            self.costs[key] = Cost(2e-6 + size / (20e9 if sort >= UPLOAD else 100e9), True)
        return self.costs[key]


cdef inline bint is_plain(View view, View other) except -1:
    """Whether a driver can copy it in one piece. With an image, that takes whole texels."""
    if other._kind is not None and view._start % max(other._kind.format.size, 4):
        return False
    return view._strides is None


cdef Op new_strided(int sort, str name, View view, tuple source, tuple target, int64_t more,
                    Cost cost):
    """A copy of the view's shape, with `more` data. Its first two accesses are to say where the
    sides start, and further ones what is ordered."""
    cdef int64_t size = sizeof(Layout) + len(view._shape) * sizeof(Axis)
    cdef Op op = new_op(sort, name, STEP_STRIDED_COPY, 2, size + more, cost)
    lay_out(<Layout*>op.step.data, view._shape, view._dtype.itemsize, source, target)
    op.weight = 4
    return op
