# Commands, and the lists that they stand in.

cdef enum:
    PENDING, RUNNING, DONE, FAILED, WITHDRAWN

cdef tuple STATUS = ("pending", "running", "done", "failed", "withdrawn")

cdef enum:  # the roles of a command
    WORK
    FENCE  # ends when all that is ahead of it in a ledger has
    MARKER  # what a stream's later work waits for, until its owner ends it
    JOIN  # stands for many commands, so that many others needn't each depend on them all

cdef enum:  # a command's links
    IN_DEVICE, IN_STREAM, IN_LINE

cdef extern from *:
    "typedef struct { unsigned char kept: 1, watched: 1, gated: 1; } Marks;"
    ctypedef struct Marks:
        bint kept  # never withdrawn
        bint watched
        bint gated  # its holds may last, unlike those for a change of priority

cdef struct Link:
    PyObject* previous
    PyObject* next


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(64)
cdef class Extra:
    """What few commands need."""

    cdef Refs filled  # ranges that it is the first to write, with their memories
    cdef object context  # the caller's, for the log
    cdef int next_part

    def __dealloc__(self):
        discard(&self.filled)


@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Command:
    """One place in the order of work. A million may be queued, so it is kept small."""

    cdef readonly Op op  # None once it has ended, so that an old task keeps nothing alive
    cdef readonly StreamState stream  # None for a join or a marker
    cdef readonly object failure
    cdef readonly int64_t seq
    cdef readonly int64_t priority
    cdef Link links[3]
    cdef CommandList line  # of the ready ones or of a turn; for a fence, its ledger
    cdef Batch batch  # the last to have had it, until that ends
    cdef Extra extra
    cdef Refs deps
    cdef Refs waiters  # commands that are held because this one is
    cdef readonly int dependants
    cdef readonly int holds  # reasons why it can't be made ready yet
    cdef int level
    cdef unsigned char state
    cdef unsigned char role
    cdef Marks marks

    def __dealloc__(self):
        discard(&self.deps)
        discard(&self.waiters)

    @property
    def status(self):
        return STATUS[self.state]

    @property
    def pending(self):
        return self.state == PENDING

    def has_ended(self):
        return self.state >= DONE

    @property
    def succeeded(self):
        return self.state == DONE

    @property
    def context(self):
        """Of the caller who queued it, if it was held."""
        return None if self.extra is None else self.extra.context


cdef class Handle:
    """A command and its device, which `Task` extends."""

    cdef readonly object _engine
    cdef readonly Command _command

    def __init__(self, engine, Command command not None):
        self._engine, self._command = engine, command


cdef inline Extra extra_of(Command command):
    if command.extra is None:
        command.extra = Extra.__new__(Extra)
    return command.extra


cdef inline Command command_at(Refs* refs, int index):
    return <Command>refs.items[index]


cdef inline bint is_unfinished(PyObject* command) noexcept:
    return (<Command>command).state < DONE


cdef int compact(Refs* commands) noexcept:
    """Drops those that have ended, and returns how many are left."""
    cdef int index, left = 0
    for index in range(commands.count):
        if is_unfinished(commands.items[index]):
            commands.items[left], commands.items[index] = (
                commands.items[index], commands.items[left]
            )
            left += 1
    truncate(commands, left)
    return left


cdef inline int push_compacting(Refs* commands, Command command) except -1:
    if commands.count and commands.count == commands.capacity:
        if 2 * compact(commands) > commands.capacity:
            grow(commands)
    return push(commands, command)


cdef extern from "stdlib.h":
    # Declared as keeping the GIL, or each comparison would have to ask for it.
    void sort "qsort"(void*, size_t, size_t, int (*)(const void*, const void*) noexcept)


cdef int compare_seq(const void* first, const void* second) noexcept:
    cdef Command a = <Command>(<PyObject**>first)[0], b = <Command>(<PyObject**>second)[0]
    if a.seq != b.seq:
        return 1 if a.seq > b.seq else -1
    return (b.role == JOIN) - (a.role == JOIN)  # a join has the number of the one that it is for


cdef int compare_priority(const void* first, const void* second) noexcept:
    cdef Command a = <Command>(<PyObject**>first)[0], b = <Command>(<PyObject**>second)[0]
    if a.priority != b.priority:
        return 1 if a.priority > b.priority else -1
    return compare_seq(first, second)


cdef inline void sort_by_seq(Refs* commands) noexcept:
    if commands.count > 1:
        sort(commands.items, commands.count, sizeof(PyObject*), compare_seq)


cdef class CommandList:
    """Commands in order, linked through themselves, so that any can leave at once."""

    cdef PyObject* first
    cdef PyObject* last
    cdef readonly int64_t count
    cdef int link

    def __dealloc__(self):
        while self.first:
            unlink(self, <Command>self.first)


cdef inline void link(CommandList commands, Command command) noexcept:
    Py_INCREF(command)
    command.links[commands.link] = Link(commands.last, NULL)
    if commands.last:
        (<Command>commands.last).links[commands.link].next = <PyObject*>command
    else:
        commands.first = <PyObject*>command
    commands.last = <PyObject*>command
    commands.count += 1


cdef inline void unlink(CommandList commands, Command command) noexcept:
    cdef Link own = command.links[commands.link]
    if own.previous:
        (<Command>own.previous).links[commands.link].next = own.next
    else:
        commands.first = own.next
    if own.next:
        (<Command>own.next).links[commands.link].previous = own.previous
    else:
        commands.last = own.previous
    commands.count -= 1
    Py_XDECREF(<PyObject*>command)


cdef class Ledger(CommandList):
    """Unfinished commands in the order they were queued, and the fences among them."""

    cdef object fences  # a deque, once there has been one
    cdef int64_t next_fence  # the number of the first, or 0
    cdef int64_t raised_priority  # all commands up to `raised_seq` have at least this one
    cdef int64_t raised_seq


cdef class StreamState(Ledger):
    """The scheduler's side of a stream."""

    cdef readonly int64_t priority
    cdef public StreamState parent
    cdef public bint redirects  # work queued "on" it goes elsewhere: it was left, or is recording
    cdef public object context  # of whoever opened it, for the log
    # Failures that nobody has seen, with the first and last command that each reached.
    cdef public dict failures
    cdef readonly int64_t cut_short  # the first command that closing withdrew, or 0
    cdef readonly Command marker
    cdef int64_t floor  # the last command that has begun and could have been withdrawn
    cdef bint withdrawing  # in slices, between which none of its tail may start
    cdef int64_t reached  # the earliest command that those have come to
    cdef PyObject* settled  # from this command on, all stay and stand in no other's way
    cdef object __weakref__

    def __cinit__(self):
        self.link = IN_STREAM

    def __init__(self, priority=0):
        cdef int overflow = 0
        self.priority = PyLong_AsLongLongAndOverflow(priority, &overflow)
        if overflow:
            self.priority = INT64_MAX if overflow > 0 else INT64_MIN

    cpdef StreamState nearest_open(self):
        """Where work that is queued on it goes."""
        cdef StreamState stream = self
        while stream.redirects and stream.parent is not None:
            stream = stream.parent
        return stream


@cython.final
cdef class Turn(CommandList):
    """What one loop has queued since it last turned. That stays pending until it is released."""

    cdef readonly object loop
    cdef readonly list callbacks  # for its end
    cdef readonly bint ended
    cdef object running, token  # the one gives the other on that loop
    cdef bint may_go_on  # an await needn't suspend
    cdef PyObject* streak_stream  # only compared
    cdef int streak  # commands in a row on that stream
    cdef double began
    cdef size_t lone_task  # which task has had its work submitted at once, and how often
    cdef int lone_awaits
    cdef size_t paced_task  # which task is passing awaits without suspending, and how many
    cdef int paces

    def __cinit__(self):
        self.link = IN_LINE


cdef int ahead_of(Command fence, int64_t priority, Refs* found) except -1:
    """Adds the commands that it waits for, but for those that have been raised that far."""
    cdef Ledger ledger = <Ledger>fence.line
    cdef int64_t raised = ledger.raised_seq if ledger.raised_priority >= priority else 0
    cdef PyObject* command = ledger.last
    if fence.seq > raised:
        while command and (<Command>command).seq > raised:
            if (<Command>command).seq < fence.seq:
                push(found, <Command>command)
            command = (<Command>command).links[ledger.link].previous
        ledger.raised_priority, ledger.raised_seq = priority, fence.seq
    return 0


@cython.final
@cython.internal
@cython.no_gc
cdef class Books:
    """Breaks the cycles among unfinished commands when a device is dropped with some."""

    cdef CommandList ledger, joins

    def __dealloc__(self):
        dismantle(self.joins)
        dismantle(self.ledger)


cdef void dismantle(CommandList commands) noexcept:
    cdef Command command
    cdef int index
    while commands is not None and commands.first:
        command = <Command>commands.first
        unlink(commands, command)
        if command.line is not None:
            unlink(command.line, command)
        if command.role == WORK:
            unlink(command.stream, command)
            command.stream.fences = command.stream.marker = None
            command.stream.settled = NULL
            for index in range(command.op.count):
                if is_buffer(&command.op.step.accesses[index]):
                    memory_of(&command.op.step.accesses[index]).forget()
        command.line = command.op = command.batch = None
        discard(&command.deps)
        discard(&command.waiters)
    if type(commands) is Ledger:
        (<Ledger>commands).fences = None
