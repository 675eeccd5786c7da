# Batches, and how much work may be submitted at once.
#
# Submitted work can be neither withdrawn nor overtaken, so the window holds only enough to keep
# the device busy: a count of commands, and a span of device time.

cdef double RELAXED = 0.025
cdef double URGENT = 0.0008  # while streams of different priorities are about
cdef double URGENT_LASTS = 30
# What an operation counts as until it has been timed: few enough go out that a slow one is found
# before the window is full of it.
cdef double UNKNOWN = 0.001
cdef double BRIEF = 0.0002  # anything longer is worth a queue of its own
cdef double LEAST_COST = 1e-7

cdef enum:
    MOST_BATCHES = 40  # work that trickles in behind these gathers into one
    MOST_TRANSFERS = 64

WINDOW_SECONDS = (RELAXED, URGENT, URGENT_LASTS, UNKNOWN)


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Batch:
    """What goes to the driver in one submission."""

    cdef Submission submission
    cdef Refs commands
    cdef Refs ops  # of each of those, what it runs here; None for nothing
    cdef Refs needs  # batches
    cdef int64_t number
    cdef int64_t needed_by  # the number of the last batch to have it among its needs
    cdef int64_t load  # nanoseconds of long work that it does or waits for
    cdef double posted

    def __dealloc__(self):
        discard(&self.commands)
        discard(&self.ops)
        discard(&self.needs)
        PyMem_Free(self.submission.entries)
        PyMem_Free(self.submission.needs)
        PyMem_Free(self.submission.times)

    @property
    def queue(self):
        return self.submission.queue

    @property
    def seconds(self):
        return self.submission.seconds

    @property
    def waits_for(self):
        cdef int index
        return [<Batch>self.needs.items[index] for index in range(self.needs.count)]

    @property
    def entries(self):
        """What it runs, in order: each command with its level and its operation or part."""
        cdef Entry* entries = self.submission.entries
        cdef int i
        return [
            (command_at(&self.commands, entries[i].index), entries[i].level, self.op_of(i))
            for i in range(self.submission.count)
            if entries[i].step
        ]

    cdef inline Op op_of(self, int entry):
        return <Op>self.ops.items[self.submission.entries[entry].index]

    cdef int seal(self) except -1:
        """Makes the player's form of it, sorted by level. Returns the number of barriers."""
        cdef Submission* submission = &self.submission
        cdef int index, level, levels = 1, barriers = 0, total = 0
        cdef int* starts
        for index in range(self.commands.count):
            levels = max(levels, command_at(&self.commands, index).level + 1)
        submission.entries = <Entry*>zeroed(
            1, submission.count * sizeof(Entry) + levels * sizeof(int)
        )
        starts = <int*>(submission.entries + submission.count)
        for index in range(self.commands.count):
            if self.ops.items[index] != <PyObject*>None:
                starts[command_at(&self.commands, index).level] += 1
        for level in range(levels):
            barriers += level > 0 and starts[level] > 0
            starts[level], total = total, total + starts[level]
        for index in range(self.commands.count):
            if self.ops.items[index] != <PyObject*>None:
                level = command_at(&self.commands, index).level
                submission.entries[starts[level]] = Entry(
                    &(<Op>self.ops.items[index]).step, level, index
                )
                starts[level] += 1
        if self.needs.count:
            submission.needs = <Submission**>zeroed(self.needs.count, sizeof(Submission*))
            submission.need_count = self.needs.count
            for index in range(self.needs.count):
                submission.needs[index] = &(<Batch>self.needs.items[index]).submission
        return barriers

    cdef int report(self, list observers) except -1:
        cdef Submission* submission = &self.submission
        cdef int index
        ran, timings = [], []
        for index in range(submission.count):
            if submission.entries[index].step:
                command = command_at(&self.commands, submission.entries[index].index)
                ran.append((command, self.op_of(index).launches, self.op_of(index).moved()))
                timings.append((submission.times[2 * index], submission.times[2 * index + 1]))
        if submission.queue >= WORK_QUEUES:
            timings = []  # another engine of the device's may have another clock
        for observer in observers:
            observer.ran(ran, self.posted, submission.began, submission.ended, timings)
        return 0


@cython.final
cdef class Window:
    cdef readonly int capacity, batch_capacity
    cdef readonly list batches  # in the order in which they were made
    cdef readonly int weight
    cdef readonly double budget
    cdef int transfers
    cdef double urgent_until

    def __init__(self, int capacity, int batch_capacity):
        self.capacity, self.batch_capacity = capacity, batch_capacity
        self.batches, self.budget = [], RELAXED

    cpdef void expect_priorities(self, double now) noexcept:
        self.budget, self.urgent_until = URGENT, now + URGENT_LASTS

    cdef int room(self, int64_t priority, int queue, double* seconds) noexcept:
        """The weight and the seconds that the next batch may take. It may run over by one."""
        cdef Batch batch
        cdef bint urgent = False
        cdef int rivals = 0, count = len(self.batches) - self.transfers
        seconds[0] = self.budget
        if queue >= WORK_QUEUES:
            return self.transfers < MOST_TRANSFERS
        for batch in self.batches:
            if batch.submission.queue >= WORK_QUEUES:
                continue
            # Urgent work doesn't wait for a window that lesser work has filled.
            urgent |= batch.submission.priority < priority
            # Queues share the device, which matters only if something urgent may come.
            if batch.submission.priority >= priority and (
                batch.submission.queue == queue or self.budget == URGENT
            ):
                seconds[0] -= batch.submission.seconds
                rivals += 1
        if rivals == 1:
            # One more stands behind a lone batch, so that the device has no gap between them.
            seconds[0] = max(seconds[0], self.budget / 2)
        if seconds[0] <= 0 or count >= MOST_BATCHES + urgent * MOST_BATCHES // 8:
            return 0
        return min(self.capacity + urgent * self.capacity // 8 - self.weight, self.batch_capacity)

    cdef int enter(self, Batch batch) except -1:
        self.batches.append(batch)
        self.count(batch, 1)
        return 0

    cdef int leave(self, Batch batch) except -1:
        self.batches.remove(batch)
        self.count(batch, -1)
        return 0

    cdef inline void count(self, Batch batch, int sign) noexcept:
        if batch.submission.queue >= WORK_QUEUES:
            self.transfers += sign
        else:
            self.weight += sign * batch.submission.weight

    cpdef void learn(self, Batch batch, double seconds, double now) noexcept:
        """Corrects the costs in a batch that ran for this long."""
        cdef double factor, expected = 0, unknown = 0
        cdef Cost cost
        cdef int index
        if batch.submission.priority:
            self.expect_priorities(now)
        elif self.budget == URGENT and now > self.urgent_until:
            self.budget = RELAXED
        if seconds < BRIEF and batch.submission.seconds < BRIEF:
            return  # expected to be brief, and it was
        for index in range(batch.submission.count):
            if batch.submission.entries[index].step:
                cost = batch.op_of(index).cost
                expected += cost.seconds
                unknown += 0 if cost.known else cost.seconds
        if not expected:
            return
        # One late look, which finds several batches ended, must not make slow work seem free.
        factor = max(
            seconds / expected, min((batch.submission.ended - batch.posted) / expected, 0.5)
        )
        if factor <= 2:
            unknown = 0
        elif unknown:  # a surprise is put down to the newcomers, if there are any
            factor = (seconds - expected + unknown) / unknown
        for index in range(batch.submission.count):
            cost = batch.op_of(index).cost
            if not batch.submission.entries[index].step or cost.corrected == batch.number:
                continue
            if not (unknown and cost.known):
                cost.seconds = max(cost.seconds * factor, LEAST_COST)
                cost.known, cost.corrected = True, batch.number
