# What users hold of a memory.

cdef enum:
    MOST_RUNS = 32  # a view of more separate runs is ordered by the range that spans them
    MOST_RUNS_TO_MEND = 8192  # the same while some of its memory is spoiled


cdef class View:
    """A typed part of a memory, which `Buffer` and `Image` extend."""

    cdef readonly object _engine
    cdef readonly Memory _memory  # None once it is released
    cdef readonly int64_t _start, _end  # of all that it spans
    cdef readonly object _dtype
    cdef readonly tuple _shape
    cdef readonly tuple _strides  # None if it is contiguous
    cdef readonly bint _readonly
    cdef readonly object _kind  # of an image; None for a buffer
    cdef public tuple _reach  # other views, which a launch uses along with it; or None
    cdef public object _lease

    @property
    def _nbytes(self):
        return self.nbytes_of()

    def _part(self, int64_t start, int64_t end, dtype, tuple shape, bint readonly,
              tuple strides=None):
        cdef View part = type(self).__new__(type(self))
        if self._memory is None or not 0 <= start <= end <= self._memory.size:
            raise ValueError
        part._engine, part._memory, part._lease = self._engine, self._memory, self._lease
        part._start, part._end, part._kind, part._reach = start, end, self._kind, self._reach
        part._dtype, part._shape, part._readonly, part._strides = dtype, shape, readonly, strides
        return part

    def _twin(self, bint readonly=False):
        return self._part(self._start, self._end, self._dtype, self._shape,
                          readonly or self._readonly, self._strides)

    cpdef list _uses(self, int flags):
        """Its memory with a start, an end and flags, for each range that stands for it."""
        cdef int64_t run, start, step, most
        cdef int count
        if self._strides is None:
            return [(self._memory, self._start, self._end, flags)]
        run, count = self._dtype.itemsize, len(self._shape)
        while count and (self._strides[count - 1] == run or self._shape[count - 1] == 1):
            count -= 1
            run *= self._shape[count]
        most = MOST_RUNS if self._memory.faults is None else MOST_RUNS_TO_MEND
        if self.nbytes_of() > most * run:  # a write leaves the gaps as they were
            return [(self._memory, self._start, self._end, flags & ~COVERS)]
        starts = [self._start]
        for length, stride in zip(self._shape[:count], self._strides):
            starts = [start + step * stride for start in starts for step in range(length)]
        return [(self._memory, start, start + run, flags) for start in starts]

    def _address(self):
        """Its allocation, its offset in that, and whether it has the allocation to itself.

        That holds only while a host command has it, as until then its memory may move.
        """
        cdef Block block = self._memory.block
        alone = self.nbytes_of() == self._memory.size
        alone &= block.capacity == block.slab.allocation.size
        return block.slab.allocation, block.offset + self._start, alone

    def _device_address(self, bint is_told):
        """0 if the device has none. From now on its memory stays where it is.

        A graph's temporary may still go to another memory, unless the user `is_told`.
        """
        cdef Place* place = &self._memory.place
        guard.acquire()
        self._memory.fixed = True
        self._memory.unused &= not is_told
        guard.release()
        if not place.storage.device_address:
            return 0
        return place.storage.device_address + place.offset + self._start

    def _move_to(self, Memory memory not None):
        """For a graph's own view of a temporary, which is to share that memory."""
        if self._end > memory.size:
            raise ValueError
        self._memory = memory

    def _take_lease(self):
        """Stops keeping the memory, and returns what does."""
        lease, self._lease = self._lease, None
        return lease

    def _release(self):
        self._memory = self._lease = self._reach = None

    cdef int64_t nbytes_of(self) except -1:
        cdef int64_t size
        if self._strides is None:
            return self._end - self._start
        size = self._dtype.itemsize
        for length in self._shape:
            size *= <int64_t>length
        return size
