# Finds what a command must follow: the last writers of what it touches, and the readers of what
# it writes. It never adds an order that the bytes don't call for.

cdef enum:
    MOST_DIRECT = 8  # a longer list of commands that others will follow too is made a join
    LEAST_SWEEP = 64

cdef enum:  # what last met a range
    NEITHER, A_READ, A_WRITE


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(256)
cdef class Readers:
    """The commands that have read one range since all of it was written.

    Where parts of it are written meanwhile, each read would have to follow every write, and each
    write every read. But a write that follows a read follows all that the read does, and the other
    way round. So only the latest run of each kind has to be followed.
    """

    cdef Refs commands
    cdef Refs writes  # of the latest run, if `epoch` is the memory's
    cdef Refs reads
    cdef int64_t epoch
    cdef int last

    def __cinit__(self):
        self.epoch = -1

    def __dealloc__(self):
        discard(&self.commands)
        discard(&self.writes)
        discard(&self.reads)

    cdef inline void clear(self) noexcept:
        truncate(&self.commands, 0)
        if self.epoch >= 0:
            discard(&self.writes)
            discard(&self.reads)
            self.epoch = -1

    cdef int catch_up(self, Memory memory, int64_t start, int64_t end) except -1:
        cdef int index
        if self.epoch != memory.epoch:
            truncate(&self.writes, 0)
            truncate(&self.reads, 0)
            self.find_writes(memory, start, end)
            for index in range(compact(&self.commands)):
                push(&self.reads, command_at(&self.commands, index))
            self.epoch, self.last = memory.epoch, NEITHER
        return 0

    cdef int find_writes(self, Memory memory, int64_t start, int64_t end) except -1:
        """A view that grows by a row at each step takes over the run of the step before."""
        cdef Readers inner = None
        cdef int64_t low = memory.read_start, high = memory.read_end
        cdef int index
        if memory.part_readers is not None and start <= low and high <= end:
            inner = memory.part_readers.get(low, high)
        if inner is None or inner.epoch != memory.epoch or not compact(&inner.writes):
            return part_writers(memory, start, end, &self.writes)
        if not command_at(&inner.writes, 0).seq:  # two joins with one number would have no order
            return part_writers(memory, start, end, &self.writes)
        for index in range(inner.writes.count):
            push(&self.writes, command_at(&inner.writes, index))
        part_writers(memory, start, low, &self.writes)
        return part_writers(memory, high, end, &self.writes)

    cdef int read(self, Command command, Memory memory, int64_t start, int64_t end) except -1:
        if memory.writers is None:
            self.epoch = -1 if self.epoch < 0 else INT64_MAX  # void, but still to be cleared
        else:
            self.catch_up(memory, start, end)
            follow_run(command, &self.writes)
            if self.last == A_WRITE:
                truncate(&self.reads, 0)
            push_compacting(&self.reads, command)
            self.last, memory.read_start, memory.read_end = A_READ, start, end
        return push_compacting(&self.commands, command)

    cdef int write_part(self, Command command, Memory memory, int64_t start,
                        int64_t end) except -1:
        """Takes its own range, of which the command writes some."""
        self.catch_up(memory, start, end)
        follow_run(command, &self.reads)
        if self.last == A_READ:
            truncate(&self.writes, 0)
        self.last = A_WRITE
        return push_compacting(&self.writes, command)

    cdef bint is_stale(self) noexcept:
        while self.commands.count and not is_unfinished(
            self.commands.items[self.commands.count - 1]
        ):
            truncate(&self.commands, self.commands.count - 1)
        return not self.commands.count


cdef inline int follow(Command command, Command other) except -1:
    cdef Refs* deps = &command.deps
    if other is not None and other.state < DONE and other is not command:
        if not deps.count or deps.items[deps.count - 1] != <PyObject*>other:
            push(deps, other)
    return 0


cdef inline int follow_each(Command command, Refs* others) except -1:
    cdef int index
    for index in range(others.count):
        follow(command, command_at(others, index))
    return 0


cdef int follow_run(Command command, Refs* run) except -1:
    cdef Command join
    # A command that reads what it also writes is in the run, and can't follow a join of itself.
    if compact(run) > MOST_DIRECT and not has_item(run, command):
        join = Command.__new__(Command)  # which gets its place along with the command
        join.role, join.deps = JOIN, run[0]
        run[0] = Refs(NULL, 0, 0)
        push(run, join)
    return follow_each(command, run)


cdef int part_writers(Memory memory, int64_t start, int64_t end, Refs* writers) except -1:
    cdef Found found
    cdef int index
    if memory.writers is not None and start < end:
        found = memory.writers.find(start, end)
        for index in range(found.ranges.count):
            if is_unfinished(<PyObject*>found.at(index).value):
                push(writers, found.at(index).value)
            else:
                memory.writers.remove(found.at(index))
    return 0


cdef int track(Command command) except -1:
    """Enters its accesses, and adds to its `deps`. Returns whether it reads abandoned bytes."""
    cdef Op op = command.op
    cdef Access* access
    cdef Memory memory
    cdef bint abandoned = False
    cdef int index
    for index in range(op.count):
        if op.step.accesses[index].flags & WRITES:
            track_write(command, &op.step.accesses[index])
    for index in range(op.count):
        access = &op.step.accesses[index]
        if access.flags & (READS | WRITES) == READS:
            memory = memory_of(access)
            if memory.predecessor is not None:
                follow_predecessor(command, memory)
            if op.sort == BUFFER_FENCE or memory.fenced is not None:
                track_for_fences(command, memory, access)
            if memory.writer is not command:
                follow(command, memory.writer)
                readers_of(memory, access).read(command, memory, access.start, access.end)
            if memory.abandoned is not None:
                abandoned |= memory.abandoned.first(access.start, access.end) is not None
    return abandoned


cdef int track_write(Command command, Access* access) except -1:
    cdef Memory memory = memory_of(access)
    cdef Found found
    cdef Range other
    cdef Readers readers = memory.readers
    cdef int index
    if memory.predecessor is not None:
        follow_predecessor(command, memory)
    if memory.untouched or memory.blank is not None or memory.abandoned is not None:
        note_filled(command, memory, access)
    if access.flags & ENTIRE:
        follow_all(command, memory)
        memory.forget()
        memory.writer = command
        return 0
    follow(command, memory.writer)
    if readers is not None and not readers.is_stale():
        readers.write_part(command, memory, 0, memory.size)
    elif readers is not None:
        readers.clear()
    if memory.part_readers is not None:
        found = memory.part_readers.find(access.start, access.end)
        for index in range(found.ranges.count):
            other = found.at(index)
            readers = other.value
            if readers.is_stale() or access.start <= other.start and other.end <= access.end:
                follow_each(command, &readers.commands)
                memory.part_readers.remove(other)
            else:
                readers.write_part(command, memory, other.start, other.end)
    if memory.writers is None:
        memory.writers = Ranges.__new__(Ranges)
    elif memory.writers.count > memory.writers.sweep_at:
        sweep(memory.writers)
    found = memory.writers.paint(access.start, access.end, command)
    for index in range(found.ranges.count):
        follow(command, found.at(index).value)
    return 0


cdef int follow_all(Command command, Memory memory) except -1:
    cdef Found found
    cdef int index
    follow(command, memory.writer)
    if memory.readers is not None:
        follow_each(command, &memory.readers.commands)
    if memory.writers is not None:
        found = memory.writers.find(0, INT64_MAX)
        for index in range(found.ranges.count):
            follow(command, found.at(index).value)
    if memory.part_readers is not None:
        found = memory.part_readers.find(0, INT64_MAX)
        for index in range(found.ranges.count):
            follow_each(command, &(<Readers>found.at(index).value).commands)
    return 0


cdef int track_for_fences(Command command, Memory memory, Access* access) except -1:
    """A fence on all of it stands for the readers before it, so the next needn't find those."""
    cdef bint is_fence = command.op.sort == BUFFER_FENCE
    if memory.fenced is not None and not is_unfinished(memory.fenced.commands.items[0]):
        memory.fenced = None
    if is_fence and access.flags & ENTIRE and memory.fenced is not None:
        follow_each(command, &memory.fenced.commands)
    elif is_fence:
        follow_readers(command, memory, access.start, access.end)
    if is_fence and access.flags & ENTIRE:
        memory.fenced = Readers.__new__(Readers)
    return 0 if memory.fenced is None else push(&memory.fenced.commands, command)


cdef int follow_readers(Command fence, Memory memory, int64_t start, int64_t end) except -1:
    """Unlike a write, a fence doesn't make later readers wait for these."""
    cdef Found found
    cdef Range part
    cdef int index
    if memory.readers is not None:
        follow_latest(fence, memory.readers, start == 0 and end >= memory.size)
    if memory.part_readers is not None:
        found = memory.part_readers.find(start, end)
        for index in range(found.ranges.count):
            part = found.at(index)
            follow_latest(fence, part.value, start <= part.start and part.end <= end)
    return 0


cdef int follow_latest(Command fence, Readers readers, bint covered) except -1:
    """An earlier fence among them stands for the rest, unless it waits for other bytes too."""
    cdef Command reader
    cdef int index
    for index in reversed(range(readers.commands.count)):
        reader = command_at(&readers.commands, index)
        if reader.op is None or reader.op.sort != BUFFER_FENCE:
            follow(fence, reader)
        elif covered:
            return follow(fence, reader)
    return 0


cdef int follow_predecessor(Command command, Memory memory) except -1:
    cdef Memory earlier = memory.predecessor
    while earlier is not None:
        if earlier.users:
            follow_all(command, earlier)
            if earlier.writer is not None:  # which follows the ones before
                break
            memory = earlier
        else:  # its work may have been withdrawn, and that of the one before it not
            memory.predecessor, earlier.predecessor = earlier.predecessor, None
        earlier = memory.predecessor
    return 0


cdef inline Readers readers_of(Memory memory, Access* access):
    cdef Readers readers
    if access.flags & ENTIRE:
        if memory.readers is None:
            memory.readers = Readers.__new__(Readers)
        return memory.readers
    if memory.part_readers is None:
        memory.part_readers = Ranges.__new__(Ranges)
    readers = memory.part_readers.get(access.start, access.end)
    if readers is None:
        if memory.part_readers.count > memory.part_readers.sweep_at:
            sweep(memory.part_readers)
        readers = Readers.__new__(Readers)
        memory.part_readers.add(access.start, access.end, readers)
    return readers


cdef int sweep(Ranges ranges) except -1:
    """Clears out ended work, for a memory that is never left alone."""
    cdef Found found = ranges.find(0, INT64_MAX)
    cdef int index
    for index in range(found.ranges.count):
        if is_over(found.at(index).value):
            ranges.remove(found.at(index))
    ranges.sweep_at = max(2 * ranges.count, LEAST_SWEEP)
    return 0


cdef inline int prune(Ranges ranges, Access* ended) except -1:
    """Takes a long history apart as its work ends, or the last command would stall to free it."""
    cdef Range own
    if ranges is not None and ranges.count > LEAST_SWEEP:
        own = ranges.exactly(ended.start, ended.end)
        if own is not None and is_over(own.value):
            ranges.remove(own)
    return 0


cdef inline bint is_over(object value) noexcept:
    return (<Readers>value).is_stale() if type(value) is Readers else (<Command>value).state >= DONE


cdef int note_filled(Command command, Memory memory, Access* access) except -1:
    if memory.untouched:
        memory.untouched = False
        if access.flags & ENTIRE:
            return push(&extra_of(command).filled, new_range(0, memory.size, memory))
        memory.blank = Ranges.__new__(Ranges)
        memory.blank.add(0, memory.size, True)
    memory.blank = erased(memory.blank, command, memory, access)
    memory.abandoned = erased(memory.abandoned, command, memory, access)
    return 0


cdef Ranges erased(Ranges ranges, Command command, Memory memory, Access* access):
    cdef Found found
    cdef Range old
    cdef int index
    if ranges is None:
        return None
    found = ranges.paint(access.start, access.end, None)
    for index in range(found.ranges.count):
        old = found.at(index)
        push(
            &extra_of(command).filled,
            new_range(max(old.start, access.start), min(old.end, access.end), memory),
        )
    return ranges if ranges.count else None


cdef int untrack(Command command) except -1:
    """Takes back the accesses of a command that nothing depends on."""
    cdef Op op = command.op
    cdef Access* access
    cdef Memory memory
    cdef Range filled
    cdef int index
    for index in range(op.count):
        access = &op.step.accesses[index]
        if not access.flags & (READS | WRITES):
            continue
        memory = memory_of(access)
        memory.epoch += 1
        if access.flags & WRITES:
            if memory.undone is None:
                memory.undone = Ranges.__new__(Ranges)
            if memory.undone.get(access.start, access.end) is None:
                memory.undone.add(access.start, access.end, access.flags & ENTIRE)
            if memory.writer is command:
                memory.writer = None
            if memory.writers is not None:
                memory.writers.paint(access.start, access.end, None)
    # Whatever it displaced is among its dependencies.
    sort_by_seq(&command.deps)
    for index in range(command.deps.count):
        if index and command.deps.items[index] == command.deps.items[index - 1]:
            continue
        if is_unfinished(command.deps.items[index]):
            restore(command_at(&command.deps, index))
    for index in range(op.count):
        if op.step.accesses[index].flags & WRITES:
            memory_of(&op.step.accesses[index]).undone = None
    while command.extra is not None and command.extra.filled.count:
        filled = pop(&command.extra.filled)
        memory = filled.value
        if memory.abandoned is None:
            memory.abandoned = Ranges.__new__(Ranges)
        memory.abandoned.paint(filled.start, filled.end, True)
    return 0


cdef int restore(Command earlier) except -1:
    """Enters again those accesses of a command that the undone writes may have displaced."""
    cdef Access* own
    cdef Memory memory
    cdef Found writes
    cdef Range write
    cdef int index, other
    for index in range(0 if earlier.op is None else earlier.op.count):
        own = &earlier.op.step.accesses[index]
        if not own.flags & (READS | WRITES) or memory_of(own).undone is None:
            continue
        memory = memory_of(own)
        writes = memory.undone.find(own.start, own.end)
        for other in range(writes.ranges.count):
            write = writes.at(other)
            if not own.flags & WRITES:
                if write.start <= own.start and own.end <= write.end:
                    push(&readers_of(memory, own).commands, earlier)
                    break
            elif not own.flags & ENTIRE:
                if memory.writers is None:
                    memory.writers = Ranges.__new__(Ranges)
                memory.writers.paint(max(own.start, write.start), min(own.end, write.end), earlier)
            elif write.value:
                memory.writer = earlier
    return 0
