# Graphs: their operations are ordered once, by the same rules as queued work.

cdef enum:
    PART_WEIGHT = 128  # a long graph goes in parts, so that urgent work can come between
    WORTH_KEEPING = 64  # steps in a row that no slot changes, which then have a part to themselves


@cython.final
@cython.internal
@cython.no_gc
cdef class Recording:
    """Owns a `Series`, and the operations whose steps are in it."""

    cdef Series* series
    cdef Entry* entries
    cdef Refs ops
    cdef dict places  # of the entries of each operation that may be replaced
    cdef Recording base  # if it is another with some replaced: that one, which has the rest
    cdef int barriers
    cdef Player player

    def __dealloc__(self):
        if self.series:
            self.player.drop(self.series)
        PyMem_Free(self.entries)
        discard(&self.ops)


@cython.final
cdef class Planner:
    cdef Order order
    cdef StreamState stream
    cdef dict doubles  # stand-ins, which keep this apart from the history of the real memory
    cdef list levels
    cdef set replaceable

    def __cinit__(self):
        self.order, self.stream, self.doubles, self.levels = Order(), StreamState(), {}, []
        self.replaceable = set()

    def add(self, Op op not None, bint replaceable=False):
        """Returns its level: a barrier stands before each new one."""
        cdef Op double = new_op(op.sort, None, STEP_NONE, op.count, 0, FREE)
        cdef Access* access
        cdef Command command
        cdef int index
        if not op.step.kind:
            return 0
        for index in range(op.count):
            access = &op.step.accesses[index]
            if is_buffer(access):
                memory = memory_of(access)
                if memory not in self.doubles:
                    self.doubles[memory] = Memory(memory.size)
                double.use(self.doubles[memory], access.start, access.end, access.flags)
        command = self.order.add(double, self.stream, None, False, False)
        if level_of(command) == len(self.levels):
            self.levels.append([])
        self.levels[command.level].append(op)
        if replaceable:
            self.replaceable.add(op)
        return command.level

    def finish(self, Op whole not None, Player player not None, bint native, bint insists,
               bint in_one):
        """Gives `whole` the steps, in parts unless `in_one`."""
        cdef Op op, part = None
        cdef int level, left = sum([len(ops) for ops in self.levels])
        parts = []
        for level in range(len(self.levels)):
            for op in self.levels[level]:
                if part is None or (part.weight >= PART_WEIGHT and not in_one):
                    part = new_part(player, left if in_one else min(left, PART_WEIGHT), native,
                                    insists)
                    parts.append(part)
                append(part, op, level, op in self.replaceable, in_one)
                left -= 1
        whole.parts = parts


def twin_of(Op whole not None):
    """A graph's operation once more, with no steps yet."""
    cdef Op twin = new_op(GRAPH, "graph", STEP_NONE, whole.count, 0, FREE)
    cdef Access* access
    cdef int index
    for index in range(whole.count):
        access = &whole.step.accesses[index]
        twin.use(memory_of(access), access.start, access.end, access.flags)
    return twin


def replace_steps(Op twin not None, Op whole not None, dict changes not None, dict cuts not None):
    """Gives the twin the steps of `whole`, with each key's replaced by its value's.

    Those must touch the same memory or none, so that the order still holds. `cuts` keeps the
    pieces of each part, for a later call that replaces the same steps.
    """
    cdef Op part
    parts = []
    for part in whole.parts:
        if part not in cuts:
            changed = [op for op in (<Recording>part.keeps).places if op in changes]
            cuts[part] = cut_around(part, changed)
        for piece in cuts[part]:
            parts.append(replaced(piece, changes))
    twin.parts = parts


cdef list cut_around(Op part, list changed):
    """In pieces, so that the driver needn't record the long runs between these steps again."""
    cdef Recording base = part.keeps
    cdef Series* series = base.series
    cdef int index, first, end, done = 0
    cdef Op op, piece
    edges, pieces = {0, series.count}, []
    for index in sorted([index for op in changed for index in base.places[op]] + [series.count]):
        if index - done >= WORTH_KEEPING:
            edges |= {done, index}
        done = index + 1
    if len(edges) == 2 or not series.native or part.weight > 1:
        return [part]
    in_order = sorted(edges)
    for first, end in zip(in_order, in_order[1:]):
        piece = new_part(base.player, end - first, True, series.insists)
        for index in range(first, end):
            op = <Op>base.ops.items[index]
            append(piece, op, base.entries[index].level, op in base.places, True)
        pieces.append(piece)
    return pieces


cdef Op replaced(Op part, dict changes):
    cdef Recording base = part.keeps, recording
    cdef Op old, new, twin
    cdef int index
    changed = [op for op in base.places if op in changes]
    if not changed:
        return part
    twin = new_part(base.player, base.series.count, base.series.native, base.series.insists)
    twin.weight, twin.launches, twin.cost = part.weight, part.launches, part.cost
    recording = twin.keeps
    recording.base, recording.barriers = base, base.barriers
    recording.series.count = base.series.count
    memcpy(recording.entries, base.entries, base.series.count * sizeof(Entry))
    for old in changed:
        new = changes[old]
        push(&recording.ops, new)
        for index in base.places[old]:
            recording.entries[index].step = &new.step
            twin.launches += new.launches - old.launches
    return twin


cdef int level_of(Command command) except -1:
    cdef Command dep
    cdef int index
    for index in range(command.deps.count):
        dep = command_at(&command.deps, index)
        if dep.role == JOIN:
            command.level = max(command.level, dep.level or level_of(dep))
        else:
            command.level = max(command.level, dep.level + 1)
    return command.level


cdef Op new_part(Player player, int room, bint native, bint insists):
    cdef Op part = new_op(GRAPH, "graph", STEP_REPLAY, 0, 0, Cost(0))
    cdef Recording recording = Recording.__new__(Recording)
    recording.player, recording.entries = player, <Entry*>zeroed(room, sizeof(Entry))
    recording.series = <Series*>calloc(1, sizeof(Series))  # the player may be the one to free it
    if not recording.series:
        raise MemoryError
    recording.series.entries, recording.places = recording.entries, {}
    recording.series.native, recording.series.insists = native, insists
    part.step.code, part.keeps, part.weight = recording.series, recording, 0
    return part


cdef int append(Op part, Op op, int level, bint replaceable, bint in_one) except -1:
    cdef Recording recording = part.keeps
    cdef int count = recording.series.count
    recording.barriers += count > 0 and recording.entries[count - 1].level != level
    recording.entries[count] = Entry(&op.step, level, 0)
    recording.series.count += 1
    if replaceable:
        recording.places.setdefault(op, []).append(count)
    part.weight = 1 if in_one else part.weight + op.weight
    part.launches += op.launches
    part.cost.seconds += op.cost.seconds
    return push(&recording.ops, op)
