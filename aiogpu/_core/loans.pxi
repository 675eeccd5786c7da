# Memory that other libraries know of: ours that they have arrays on, and theirs that we use.

@cython.final
cdef class Lender:
    cdef MemoryPool pool

    def __init__(self, MemoryPool pool not None):
        self.pool = pool

    def expose(self, Memory memory not None):
        memory.exposed = memory.fixed = True
        memory.unused = False
        memory.unlist()

    def borrow(self, Allocation allocation not None, Memory memory=None):
        cdef Block block = Block.__new__(Block)
        memory = memory or Memory(allocation.size)
        if memory.block is not None or memory.size > allocation.size:
            raise ValueError
        block.slab, block.capacity, block.borrowed = Slab.__new__(Slab), allocation.size, True
        block.slab.allocation = allocation
        memory.lie_in(block)
        memory.exposed = memory.fixed = True
        return memory

    def lend(self, Memory memory not None):
        lease = self.lease(memory)
        memory.loans += 1
        memory.untouched, memory.blank, memory.abandoned = False, None, None  # they may fill it
        return lease

    def take_back(self, Memory memory not None):
        self.pool.read_notes()
        memory.loans -= 1
        if memory.dropped and not (memory.users or memory.loans):
            self.pool.free(memory)

    def view(self, type buffer, engine, Memory memory not None):
        cdef View view = buffer.__new__(buffer)
        view._engine, view._memory, view._lease = engine, memory, self.lease(memory)
        view._end, view._shape = memory.size, (memory.size,)
        return view

    def stand_in(self, engine, Memory memory not None):
        cdef View view = View.__new__(View)
        view._engine, view._memory, view._end = engine, memory, memory.size
        return view

    def is_busy(self, View view not None):
        cdef Command probe = Command.__new__(Command)
        cdef Memory memory = view._memory
        if view._start < view._end:
            follow_predecessor(probe, memory)
            follow(probe, memory.writer)
            part_writers(memory, view._start, view._end, &probe.deps)
            follow_readers(probe, memory, view._start, view._end)
        return probe.deps.count > 0

    def fault_in(self, View view not None):
        cdef Ranges faults = view._memory.faults
        if faults is None or view._start == view._end:
            return None
        return faults.first(view._start, view._end)

    cdef Lease lease(self, Memory memory):
        cdef Lease lease
        if not memory.exposed or (memory.dropped and not (memory.users or memory.loans)):
            raise ValueError
        if memory.block.borrowed:
            return None
        if memory.dropped:  # no other has its block, as it was exposed before its work could end
            memory.dropped = memory.block.returning = False
            memory.block.latest = <PyObject*>memory
            self.pool.returning -= memory.size
        lease = Lease.__new__(Lease)
        lease.memory, lease.pool = memory, self.pool
        memory.leases += 1
        return lease
