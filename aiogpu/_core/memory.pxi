# A buffer's memory: where it lies, what has happened to it, and who keeps it.

@cython.final
@cython.internal
@cython.no_gc
cdef class Slab:
    cdef Allocation allocation
    cdef int used  # blocks


@cython.final
@cython.internal
@cython.no_gc
cdef class Block:
    """A piece of a slab, which serves one buffer after another."""

    cdef Slab slab
    cdef object key  # of its class: its capacity, or an image's form
    cdef int64_t offset, capacity
    cdef int64_t size  # of its latest buffer
    cdef bint host
    cdef bint borrowed  # from another library, and so in no pool
    cdef int owners  # memories, of which all but the latest only wait for their work to end
    cdef bint returning  # the latest has been dropped too
    cdef int index  # among the free ones
    cdef PyObject* latest  # its Memory, until that is dropped


@cython.final
@cython.internal
@cython.no_gc
cdef class SizeClass:
    cdef Refs free
    cdef int64_t total
    # Memories that were dropped while work still used them, which a new buffer may follow.
    cdef PyObject* oldest
    cdef PyObject* newest

    def __dealloc__(self):
        discard(&self.free)


@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Memory:
    """The bytes of one buffer and its views. One that is made by hand only orders work."""

    cdef Place place
    cdef readonly int64_t size
    cdef readonly Block block
    cdef readonly int users  # accesses of unfinished commands
    cdef int leases
    cdef int loans  # to other libraries, whose work we can't see
    cdef bint dropped
    cdef readonly bint exposed  # another library has been told where it lies
    cdef readonly bint unused  # no driver may have been told where it lies, so it can still move
    cdef bint fixed  # a graph's command buffer may have its address
    cdef Memory predecessor  # the last to have its block, whose work may be unfinished
    cdef SizeClass listed  # among the dropped ones of that class
    cdef PyObject* older
    cdef PyObject* newer
    # Its history, for hazards.pxi:
    cdef Command writer  # the last of all of it
    cdef Ranges writers  # the last of each part since then
    cdef Readers readers  # of all of it
    cdef Ranges part_readers
    cdef Readers fenced  # the last fence on all of it, and the readers since then
    cdef int64_t read_start, read_end  # of the last read while parts had writers
    cdef int64_t epoch  # rises with each withdrawal, which voids what `Readers` have worked out
    cdef Ranges undone  # the writes of the command being withdrawn, and whether each is entire
    # Its contents:
    cdef public Op zeroing  # of `zeros` in a recording, for whoever uses it outside that first
    cdef bint untouched  # all of it is blank
    cdef Ranges blank  # nothing has written these, or is queued to
    cdef Ranges abandoned  # only withdrawn work was to
    cdef Ranges faults  # failed work was to, each with its failure
    cdef object __weakref__

    def __cinit__(self):
        self.place.owner = <PyObject*>self

    def __init__(self, int64_t size, bint blank=False):
        self.size, self.untouched = size, blank

    def expect_fault(self):
        """So that a write which is queued before the failure is known can mend it."""
        if self.faults is None:
            self.faults = Ranges.__new__(Ranges)

    def __dealloc__(self):
        cdef Memory earlier
        self.unlist()
        while self.predecessor is not None:  # in turn, as a long line of them would recurse
            earlier = self.predecessor
            self.predecessor = None
            if (<PyObject*>earlier).ob_refcnt == 1:
                self.predecessor, earlier.predecessor = earlier.predecessor, None

    cdef void lie_in(self, Block block) noexcept:
        self.block, block.latest, block.size = block, <PyObject*>self, self.size
        self.place.storage = &block.slab.allocation.storage
        self.place.offset, self.place.capacity = block.offset, block.capacity
        block.owners += 1
        block.returning = False

    cdef void enlist(self, SizeClass kind) noexcept:
        self.listed, self.older, self.newer = kind, kind.newest, NULL
        if kind.newest:
            (<Memory>kind.newest).newer = <PyObject*>self
        else:
            kind.oldest = <PyObject*>self
        kind.newest = <PyObject*>self

    cdef void unlist(self) noexcept:
        if self.listed is None:
            return
        if self.older:
            (<Memory>self.older).newer = self.newer
        else:
            self.listed.oldest = self.newer
        if self.newer:
            (<Memory>self.newer).older = self.older
        else:
            self.listed.newest = self.older
        self.listed = None

    cdef void forget(self) noexcept:
        """Drops the history, once no command uses it."""
        self.writer = self.writers = self.part_readers = None
        if self.readers is not None:
            self.readers.clear()


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(256)
cdef class Lease:
    """Held by a buffer and its views. When the last is gone, the block starts on its way back."""

    cdef Memory memory
    cdef MemoryPool pool

    def __dealloc__(self):
        if self.pool is not None:
            self.pool.note(self.memory)
