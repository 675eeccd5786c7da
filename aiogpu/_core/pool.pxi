# Pooled memory. Sizes are rounded up to a few classes, and small blocks are cut from slabs.
# Asking the driver for more, and waiting, are its owner's job.

cdef enum:
    LOOKS = 24  # at most, among what a command waits for, to find a dropped buffer's work
    WORTH_A_WAIT = 256 * 1024  # bytes


@cython.final
@cython.no_gc
cdef class MemoryPool:
    cdef readonly int64_t in_use  # bytes asked for, including those that are `returning`
    cdef readonly int64_t returning  # dropped, but queued work still uses them
    cdef readonly int64_t pooled
    cdef readonly int64_t returns  # how often a block has come back
    cdef public int64_t room  # only an allocation that was granted may bring `in_use` over this
    cdef public int64_t largest
    cdef public bint waited_for  # so a drop must wake the keeper
    cdef readonly int64_t most_pooled
    cdef int64_t least
    cdef bint host
    cdef Player player
    cdef dict classes  # by capacity, or by the form of an image
    cdef dict slabs  # with their blocks
    cdef dict idle  # slabs, longest unused first
    cdef list addresses  # of host slabs, in order, and those by their address:
    cdef dict by_address
    cdef Refs notes  # memories that have been dropped
    cdef int64_t noted

    def __init__(self, Player player not None, bint host, int64_t least, int64_t largest,
                 int64_t most_pooled):
        self.player, self.host, self.room = player, host, INT64_MAX
        self.least, self.largest, self.most_pooled = least, largest, most_pooled
        self.classes, self.slabs, self.idle, self.addresses, self.by_address = {}, {}, {}, [], {}

    def __dealloc__(self):
        discard(&self.notes)

    @property
    def needs_care(self):
        """Whether anybody waits, or it holds more than it should."""
        cdef int64_t keep = min(self.most_pooled, self.room - self.in_use)
        return self.waited_for or (self.pooled > keep and len(self.idle) > 0)

    @property
    def has_idle_slabs(self):
        return bool(self.idle)

    cpdef int64_t capacity_of(self, int64_t size) noexcept:
        """Eight classes to each doubling, so that at most an eighth is wasted."""
        cdef int64_t step = self.least
        while step < size // 16 + (size % 16 > 0):
            step *= 2
        return min(max((size + step - 1) // step, 1) * step, max(size, self.largest))

    def blocks_of(self, int64_t capacity):
        """How many there are of that class, and how many of them are free."""
        cdef SizeClass kind = self.classes.get(capacity)
        if kind is None:
            return 0, 0
        return kind.total, kind.free.count

    def add_slab(self, Allocation allocation not None, int64_t capacity, key):
        cdef Slab slab = Slab.__new__(Slab)
        cdef SizeClass kind = self.classes.setdefault(key, SizeClass.__new__(SizeClass))
        cdef Block block
        slab.allocation = allocation
        self.slabs[slab] = blocks = []
        for offset in range(0, allocation.size - capacity + 1, capacity):
            block = Block.__new__(Block)
            block.slab, block.offset, block.capacity, block.host = slab, offset, capacity, self.host
            block.key = key
            blocks.append(block)
        for block in reversed(blocks):
            self.shelve(block, kind)
        kind.total += len(blocks)
        self.idle[slab] = None
        if self.host:
            insort(self.addresses, allocation.address)
            self.by_address[allocation.address] = slab

    def trim(self, int64_t keep):
        """Returns the allocations of unused slabs, until at most `keep` bytes are pooled."""
        cdef SizeClass kind
        cdef Block block, last
        cdef Slab slab
        given_up = []
        while self.idle and self.pooled > keep:
            slab = next(iter(self.idle))
            del self.idle[slab]
            for block in self.slabs.pop(slab):
                kind = self.classes[block.key]
                last = <Block>kind.free.items[kind.free.count - 1]
                kind.free.items[block.index], last.index = <PyObject*>last, block.index
                kind.free.items[kind.free.count - 1] = <PyObject*>block
                truncate(&kind.free, kind.free.count - 1)
                kind.total -= 1
                if not kind.total:
                    del self.classes[block.key]
                self.pooled -= block.capacity
            if self.host:
                self.addresses.remove(slab.allocation.address)
                del self.by_address[slab.allocation.address]
            given_up.append(slab.allocation)
        return given_up

    def find(self, size_t address, int64_t size):
        """The pinned memory at this address, if it is this pool's and in use."""
        cdef Block block
        cdef View view
        cdef int64_t offset, index = bisect_right(self.addresses, address)
        if not index:
            return None
        blocks = self.slabs[self.by_address[self.addresses[index - 1]]]
        offset, block = address - self.addresses[index - 1], blocks[0]
        index, offset = offset // block.capacity, offset % block.capacity
        if index >= len(blocks):
            return None
        block = blocks[index]
        if not block.latest or not 0 <= size <= block.size - offset:
            return None
        view = View.__new__(View)
        view._memory, view._start, view._end = <Memory>block.latest, offset, offset + size
        return view

    cdef Lease take(self, int64_t size, form):
        cdef SizeClass kind = self.classes.get(self.capacity_of(size) if form is None else form)
        cdef Memory memory
        cdef Block block
        cdef Lease lease
        if kind is None or not kind.free.count:
            return None
        memory, lease, block = Memory.__new__(Memory), Lease.__new__(Lease), pop(&kind.free)
        memory.size, memory.leases = size, 1
        memory.unused = memory.untouched = not self.host
        memory.lie_in(block)
        lease.memory, lease.pool = memory, self
        if not block.slab.used:
            del self.idle[block.slab]
        block.slab.used += 1
        self.in_use += size
        self.pooled -= block.capacity
        return lease

    cdef void note(self, Memory memory) noexcept:
        """For a destructor, which runs on any thread and in the middle of anything."""
        push(&self.notes, memory)
        self.noted += memory.place.capacity
        if self.waited_for or self.pooled + self.noted > self.most_pooled:
            self.player.wake_keeper()

    cdef int read_notes(self) except -1:
        cdef Memory memory
        self.noted = 0
        while self.notes.count:
            memory = pop(&self.notes)
            memory.leases -= 1
            if memory.leases:
                continue
            memory.dropped = memory.block.returning = True
            memory.block.latest = NULL
            self.returning += memory.size
            if not (memory.users or memory.loans):
                self.free(memory)
            elif not (self.host or memory.exposed):
                memory.enlist(self.classes[memory.block.key])
        return 0

    cdef int free(self, Memory memory) except -1:
        memory.faults = memory.abandoned = memory.blank = None
        memory.exposed = False
        return self.leave(memory.block)

    cdef int leave(self, Block block) except -1:
        block.owners -= 1
        if block.owners:
            return 0
        self.returns += 1
        self.in_use -= block.size
        self.returning -= block.size * block.returning
        block.latest = NULL
        self.shelve(block, self.classes[block.key])
        block.slab.used -= 1
        if not block.slab.used:
            self.idle[block.slab] = None
        return 0

    cdef int shelve(self, Block block, SizeClass kind) except -1:
        block.index = kind.free.count
        self.pooled += block.capacity
        return push(&kind.free, block)

    cdef bint reuse(self, Memory memory, Op op, StreamState stream, int64_t before) except -1:
        """Moves a buffer that nothing has used yet onto the block of a dropped one, if one suits.

        It is decided here, at its first use, because only then is it known who would wait.
        Work from number `before` on doesn't qualify.
        """
        cdef SizeClass kind = self.classes[memory.block.key]
        cdef PyObject* candidate = kind.newest
        cdef Memory old = None
        cdef int _
        for _ in range(3):
            if not candidate:
                break
            if is_behind(op, <Memory>candidate, before):
                old = <Memory>candidate  # this waits for all its work anyway
                break
            candidate = (<Memory>candidate).older
        # Else the stream waits for its own earlier work, if that saves enough.
        if old is None and (not kind.free.count or memory.size >= WORTH_A_WAIT):
            candidate = kind.oldest
            for _ in range(3):
                if candidate == kind.newest:  # left alone, so that two can be in use at a time
                    break
                if is_free_to_run(<Memory>candidate, stream, before):
                    old = <Memory>candidate
                    break
                candidate = (<Memory>candidate).newer
            else:  # these may stay for long, as behind a gate, and must not hide the others
                (<Memory>kind.oldest).unlist()
        if old is None:
            return False
        old.unlist()
        self.leave(memory.block)
        self.in_use += memory.size - old.size
        self.returning -= old.size
        memory.predecessor = old
        memory.lie_in(old.block)
        return True


cdef Found last_users(Memory memory, int64_t before):
    """The few commands that end after all its other work. None unless all may be followed."""
    cdef Found parts, users = Found.__new__(Found)
    cdef Command command
    cdef int index
    if memory.readers is not None and not add_readers(memory.readers, &users.ranges):
        return None
    if memory.part_readers is not None:
        if memory.part_readers.count > MOST_DIRECT:
            return None
        parts = memory.part_readers.find(0, INT64_MAX)
        for index in range(parts.ranges.count):
            if not add_readers(parts.at(index).value, &users.ranges):
                return None
    if memory.writers is not None and memory.writers.count > MOST_DIRECT:
        return None
    part_writers(memory, 0, INT64_MAX, &users.ranges)
    if not users.ranges.count and memory.writer is not None:  # any others follow it
        push(&users.ranges, memory.writer)
    for index in range(users.ranges.count):
        command = command_at(&users.ranges, index)
        # Not held work, even for a command that waits for it anyway: that one may be withdrawn,
        # and then whoever uses the new buffer next would wait for a gate that is none of theirs.
        if command.seq >= before or (command.holds and command.marks.gated):
            return None
    return users if users.ranges.count else None


cdef bint add_readers(Readers readers, Refs* users) except -1:
    """Returns False if that makes too many."""
    cdef int index
    if readers.is_stale():
        return True
    if readers.commands.count > LOOKS or users.count + compact(&readers.commands) > MOST_DIRECT:
        return False
    for index in range(readers.commands.count):
        push(users, command_at(&readers.commands, index))
    return True


cdef bint is_free_to_run(Memory memory, StreamState stream, int64_t before) except -1:
    cdef Found users = last_users(memory, before)
    cdef int index
    for index in range(0 if users is None else users.ranges.count):
        if command_at(&users.ranges, index).stream is not stream:
            return False
    return users is not None


cdef bint is_behind(Op op, Memory memory, int64_t before) except -1:
    """Whether the operation is going to depend on all the work that uses this memory."""
    cdef Found users = last_users(memory, before)
    cdef Access* access
    cdef int user, index, looks = LOOKS
    for user in range(0 if users is None else users.ranges.count):
        for index in range(min(op.count, LOOKS)):
            access = &op.step.accesses[index]
            if access.flags & (READS | WRITES):
                if leads_to(memory_of(access).writer, command_at(&users.ranges, user), &looks):
                    break
        else:
            return False
    return users is not None


cdef bint leads_to(Command command, Command goal, int* looks) noexcept:
    cdef int index
    if command is None or command.seq < goal.seq or looks[0] <= 0:
        return False
    looks[0] -= 1
    if command is goal:
        return True
    for index in range(min(command.deps.count, LOOKS)):
        if leads_to(command_at(&command.deps, index), goal, looks):
            return True
    return False


cdef inline bint is_first_contents(Command command, Memory memory, StreamState stream) noexcept:
    """Whether it is the `zeros` or `array` that made this buffer, and has gone nowhere yet."""
    return (
        command is not None
        and command.marks.kept
        and command.line is not None
        and command.stream is stream
        and not command.dependants
        and command.extra is not None
        and command.extra.filled.count > 0
        and memory.predecessor is None
        and memory.block is not None
    )
