# Operations: what a command does, in the form that the player takes.

cdef enum:
    LAUNCH, GRAPH, FILL, COPY, UPLOAD, DOWNLOAD, FOREIGN, BUFFER_FENCE

cdef tuple KINDS = ("launch", "graph", "fill", "copy", "upload", "download", "foreign", "fence")
cdef tuple NAMES = ("launch", "graph", "fill", "copy", "write", "read")

cdef enum:  # the usual ways to use a buffer
    READ = READS | NEEDS
    UPDATE = WRITES | NEEDS | SPOILS
    OVERWRITE = WRITES | COVERS | SPOILS

# Python's names for them, which can't be assigned as C has them too.
globals().update(READS=READS, WRITES=WRITES, NEEDS=NEEDS, COVERS=COVERS, SPOILS=SPOILS)
globals().update(READ=READ, UPDATE=UPDATE, OVERWRITE=OVERWRITE)


@cython.final
@cython.no_gc
cdef class Cost:
    """How long some kind of operation keeps the device busy, as last measured."""

    cdef readonly double seconds
    cdef readonly bint known
    cdef int64_t corrected  # by which batch

    def __init__(self, double seconds, bint known=False):
        self.seconds, self.known = seconds, known


cdef Cost FREE = Cost(0, True)


@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Op:
    """Nothing that the player reads of it changes once it is queued."""

    cdef Step step
    cdef int count  # of accesses, which begin with the step's
    cdef int weight  # its share of the driver's queue
    cdef readonly int launches
    cdef unsigned char sort
    cdef unsigned char transfer_queue  # for a large transfer; else 0
    cdef signed char chunk  # of the staging memory, which it holds; else -1
    cdef object keeps  # whatever the step points into, or else its name
    cdef Cost cost
    cdef list parts  # for one that was queued before its steps were known: those, in turn

    def __dealloc__(self):
        cdef int index
        if self.chunk >= 0 and self.keeps is not None:
            (<Staging>self.keeps).users[self.chunk] -= 1
        for index in range(self.count):
            if self.step.accesses[index].place:
                Py_XDECREF(<PyObject*>self.step.accesses[index].place.owner)
        PyMem_Free(self.step.accesses)

    @property
    def name(self):
        if type(self.keeps) is str:
            return self.keeps
        return self.keeps.signature.name if self.sort == LAUNCH else NAMES[self.sort]

    @property
    def kind(self):
        return KINDS[self.sort]

    @property
    def is_guess(self):
        """Whether it stands for a launch of a kernel that is still building."""
        return self.sort == LAUNCH and self.count > 0 and not self.step.kind and self.parts is None

    @property
    def kernel(self):
        return self.keeps if is_launch(&self.step) else None

    def sizes(self):
        """The bytes of each access."""
        cdef int index
        return [size_of(&self.step.accesses[index]) for index in range(self.count)]

    def uses(self):
        """Its memories, each with a start, an end and flags. Those of a guess are put right."""
        cdef Op op = self.actual()
        cdef Access* access
        cdef int index
        found = []
        for index in range(op.count):
            access = &op.step.accesses[index]
            if is_buffer(access):
                found.append((memory_of(access), access.start, access.end, access.flags % ENTIRE))
        return found

    cdef inline Op actual(self):
        """The one that says what it needs and spoils."""
        return <Op>self.parts[0] if self.sort == LAUNCH and self.parts else self

    cdef int64_t moved(self) noexcept:
        """The bytes of a transfer, a fill or a copy."""
        cdef Layout* layout = <Layout*>self.step.data
        cdef int64_t size
        cdef int index
        if self.sort <= GRAPH or not self.count:
            return 0
        if self.step.kind != STEP_STRIDED_COPY and self.step.kind != STEP_STRIDED_FILL:
            return size_of(self.step.accesses)
        size = layout.run
        for index in range(layout.count):
            size *= axes_of(layout)[index].length
        return size

    cdef int make_room(self, int64_t more) except -1:
        """For that many accesses beyond those that it has."""
        cdef Access* grown
        if self.count + more > 1 << 24:
            raise MemoryError
        grown = <Access*>zeroed(1, data_at(self.count + more) + self.step.data_size)
        memcpy(grown, self.step.accesses, self.count * sizeof(Access))
        memcpy(<char*>grown + data_at(self.count + more), self.step.data, self.step.data_size)
        PyMem_Free(self.step.accesses)
        self.step.accesses, self.step.data = grown, <char*>grown + data_at(self.count + more)
        return 0

    cdef int use_all(self, list uses) except -1:
        self.make_room(len(uses))
        for memory, start, end, flags in uses:
            if not 0 <= start <= end or memory is None:
                raise ValueError
            self.use(memory, start, end, flags)
        return 0

    cdef inline Access* use(self, Memory memory, int64_t start, int64_t end, int flags) noexcept:
        """Fills the next access, for which there must be room."""
        cdef Access* access = &self.step.accesses[self.count]
        Py_INCREF(memory)
        self.count += 1
        if start == end:
            access[0] = Access(&memory.place, 0, 1, EMPTY)
        else:
            access[0] = Access(&memory.place, start, end, flags)
        if start == 0 and end >= memory.size and end:
            access.flags |= ENTIRE
        return access

    cdef inline void use_other(self, Place* place, int64_t start, int64_t end, int flags) noexcept:
        self.step.accesses[self.count] = Access(place, start, end, flags)
        self.count += 1

    cdef int use_view(self, View view, int flags) except -1:
        if view._memory is None:
            raise ValueError
        self.use(view._memory, view._start, view._end, flags)
        return 0


cdef Op new_op(int sort, str name, int step, int accesses, int64_t data_size, Cost cost):
    cdef Op op = Op.__new__(Op)
    op.sort, op.keeps, op.cost, op.weight, op.chunk = sort, name, cost, 1, -1
    op.step.kind, op.step.data_size = step, data_size
    op.step.accesses = <Access*>zeroed(1, data_at(accesses) + data_size)
    op.step.data = <char*>op.step.accesses + data_at(accesses)
    return op


cdef inline size_t data_at(int64_t accesses) noexcept:
    return (accesses * sizeof(Access) + 7) // 8 * 8


cdef inline bint is_buffer(Access* access) noexcept:
    return access.place != NULL and access.place.owner != NULL


cdef inline Memory memory_of(Access* access):
    return <Memory>access.place.owner


cdef inline void take_memory(Op op) noexcept:
    cdef Memory memory
    cdef int index
    for index in range(op.count):
        if is_buffer(&op.step.accesses[index]):
            memory = memory_of(&op.step.accesses[index])
            memory.users += 1
            memory.unused = False


cdef inline int leave_memory(Op op, bint has_run, Refs* freed, Refs* litter) except -1:
    cdef Access* access
    cdef Memory memory
    cdef int index
    for index in range(op.count):
        access = &op.step.accesses[index]
        if is_buffer(access):
            memory = memory_of(access)
            memory.users -= 1
            if has_run and access.flags & (READS | WRITES):
                memory.predecessor = None  # or a busy block would keep all that it has ever served
            if memory.users:
                prune(memory.writers, access)
                prune(memory.part_readers, access)
            else:
                if memory.readers is not None and memory.readers.commands.count > AT_ONCE:
                    push(litter, memory.readers)
                    memory.readers = None
                memory.forget()
                if memory.dropped and not memory.loans:
                    memory.unlist()
                    push(freed, memory)
    return 0


def outline(str name, str kind, list uses not None):
    """An operation that only takes a place in the order, until it is given steps."""
    cdef Op op = new_op(KINDS.index(kind), name, STEP_NONE, 0, 0, FREE)
    op.use_all(uses)
    return op


def stand_in(list uses not None, Cost cost not None, int weight=1):
    """A launch for a scheduler that has no player."""
    cdef Op op = outline("launch", "launch", uses)
    op.step.kind, op.cost, op.weight, op.launches = STEP_LAUNCH, cost, max(weight, 1), 1
    return op
