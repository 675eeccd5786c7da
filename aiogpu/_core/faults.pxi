# Ranges that failed work was to write. They fail whatever reads them, until overwritten.
# Commands pass through here in an order in which they could run.

cdef object fault_met(Op op):
    cdef Access* access
    cdef int index
    for index in range(op.count):
        access = &op.step.accesses[index]
        if access.flags & NEEDS and memory_of(access).faults is not None:
            failure = memory_of(access).faults.first(access.start, access.end)
            if failure is not None:
                return failure
    return None


cdef int mark_faults(Op op, object failure) except -1:
    cdef Access* access
    cdef Memory memory
    cdef int index
    for index in range(op.count):
        access = &op.step.accesses[index]
        if access.flags & (COVERS if failure is None else SPOILS):
            memory = memory_of(access)
            memory.faults = painted(memory.faults, access, failure)
    return 0


cdef int judge(Command command) except -1:
    """Fails the command if its input is bad, then marks what it writes."""
    cdef Op op = command.op.actual()
    if command.failure is None:
        command.failure = fault_met(op)
    return mark_faults(op, command.failure)


cdef int judge_again(Command command, dict so_far) except -1:
    """For each of the commands that were judged last, in order, when some have failed since."""
    # The memory's own faults are those after all of them, so they can't tell what each met.
    cdef Op op = command.op.actual()
    cdef Access* access
    cdef int index
    for index in range(op.count):
        access = &op.step.accesses[index]
        if access.flags & NEEDS and command.failure is None:
            faults = so_far.get(memory_of(access))
            if faults is not None:
                command.failure = (<Ranges>faults).first(access.start, access.end)
    for index in range(op.count):
        access = &op.step.accesses[index]
        if access.flags & (COVERS if command.failure is None else SPOILS):
            memory = memory_of(access)
            so_far[memory] = painted(so_far.get(memory), access, command.failure)
    return mark_faults(op, command.failure)


cdef inline Ranges painted(Ranges faults, Access* access, object failure):
    if faults is None:
        if failure is None:
            return None
        faults = Ranges.__new__(Ranges)
    faults.paint(access.start, access.end, failure)
    return faults if faults.count else None
