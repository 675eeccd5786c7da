# Rule 8: making batches of the ready commands, and choosing a queue for each.
#
# Brief work is quickest in one batch on one queue. So only long work spreads out: it stays behind
# the long work that it depends on, and else takes the queue with the least. Brief work follows
# what it depends on, and else keeps out of the way of long work.

cdef class Scheduler(Withdrawals):
    """It needs no driver: a test can `queue`, `take` and `retire`."""

    cdef readonly Window window
    cdef readonly int64_t launches, submissions, barriers
    cdef int queues
    cdef bint shares_allocations
    cdef int64_t batch_count
    cdef int64_t loads[WORK_QUEUES]  # of their batches
    cdef int64_t last_long[WORK_QUEUES]  # the number of the last batch with long work
    cdef int64_t total_load

    def __init__(self, owner, Window window not None, int queues, bint shares_allocations):
        self.owner, self.window = owner, window
        self.queues, self.shares_allocations = max(1, min(queues, WORK_QUEUES)), shares_allocations

    def queue(self, Op op not None, StreamState stream not None, bint held=False,
              bint fresh=False):
        return self.add(op, stream, None, held, fresh)

    @property
    def has_lifts(self):
        """Whether there is more to do, even if `take` has just returned nothing."""
        return self.lifts.count > 0 or self.boosts.count > 0 or self.litter.count > 0

    cpdef Batch take(self):
        """The next batch, if any work is ready and the window has room."""
        cdef CommandList line
        cdef Batch batch
        cdef Submission* submission
        cdef Command command
        cdef double seconds
        cdef int queue, weight
        self.sweep_litter()
        if self.boosts.count:
            self.boost_all()
        if self.lifts.count:
            self.lift_some()
        if not self.ready:
            return None
        line = self.highest_line()
        command = <Command>line.first
        queue = self.queue_for(command, next_op(command))
        weight = self.window.room(command.priority, queue, &seconds)
        if weight <= 0:
            return None
        self.batch_count += 1
        batch = Batch.__new__(Batch)
        batch.number = self.batch_count
        submission = &batch.submission
        submission.queue, submission.priority = queue, command.priority
        while line.first and submission.weight < weight and submission.seconds < seconds:
            if not self.place(<Command>line.first, batch, weight):
                break
        if not batch.commands.count:
            return None
        self.barriers += batch.seal()
        self.submissions += batch.submission.count > 0
        self.window.enter(batch)
        return batch

    def reject(self, Batch batch not None, int start, int count, fail):
        """The driver refused these entries. Fails each by `fail(command, op)`, then its readers."""
        cdef Command command
        cdef Entry* entry
        cdef dict so_far = {}
        cdef int index
        for index in range(max(start, 0), min(start + count, batch.submission.count)):
            command = command_at(&batch.commands, batch.submission.entries[index].index)
            if command.failure is None and command.state < DONE:
                command.failure = fail(command, batch.op_of(index))
        for batch in self.window.batches:
            for index in range(batch.commands.count):
                command = command_at(&batch.commands, index)
                if command.op is not None:
                    judge_again(command, so_far)
            for index in range(batch.submission.played, batch.submission.count):
                entry = &batch.submission.entries[index]
                if entry.step and command_at(&batch.commands, entry.index).failure is not None:
                    entry.step = NULL
                    self.launches -= batch.op_of(index).launches

    def retire(self, Batch batch not None):
        self.end_batch(batch)
        self.notify()

    cdef int end_batch(self, Batch batch) except -1:
        cdef Command command
        cdef int index
        self.window.leave(batch)
        if batch.submission.queue < WORK_QUEUES:
            self.loads[batch.submission.queue] -= batch.load
            self.total_load -= batch.load
        for index in range(batch.commands.count):
            command = command_at(&batch.commands, index)
            if command.batch is batch and command.state == RUNNING:
                self.end(command, DONE)
            elif command.batch is batch:
                command.batch = None  # more of its parts are to come
        # A later batch may still refer to this one, and must not keep a whole line of them.
        batch.submission.count = 0
        discard(&batch.commands)
        discard(&batch.ops)
        discard(&batch.needs)
        return 0

    cdef CommandList highest_line(self):
        cdef CommandList line = self.usual
        if line is not None and line.count == self.ready and len(self.lines) == 1:
            return line
        while True:
            priority = ~self.priorities[0]
            line = self.lines[priority]
            if line.first:
                return line
            heappop(self.priorities)
            del self.lines[priority]
            if line is self.usual:
                self.usual = None

    cdef bint place(self, Command command, Batch batch, int weight) except -1:
        """Adds it to the batch if it belongs there. Returns whether another may follow."""
        cdef Submission* submission = &batch.submission
        cdef Op op = next_op(command)
        cdef bint is_first = not batch.commands.count, lasts = is_long(op)
        cdef int index
        if command.role == WORK and command.stream.withdrawing:
            if command.seq > command.stream.floor:
                return False
        if not is_first:
            if self.queue_for(command, op) != submission.queue or needs_more(command, batch):
                return False
            # What is ahead of it may be needed on other queues, long before this ends.
            if lasts and self.queues > 1 and self.last_long[submission.queue] != batch.number:
                return False
        if op is not None and op.weight > 1 and submission.weight + op.weight > weight:
            if not is_first or self.window.weight:
                return False
        command.level = 0
        for index in range(command.deps.count):
            self.follow_batch(command, command_at(&command.deps, index), batch)
        if command.batch is not None:  # its last part
            self.follow_batch(command, command, batch)
        if command.role == WORK:
            judge(command)
        op = None if command.failure is not None else op
        push(&batch.commands, command)
        push(&batch.ops, op)
        command.batch = batch
        submission.weight += 1 if op is None else op.weight
        if op is not None:
            submission.count += 1
            submission.seconds += op.cost.seconds
            self.launches += op.launches
            if op.step.kind == STEP_REPLAY:
                self.barriers += (<Recording>op.keeps).barriers
            if lasts:
                self.add_load(batch, <int64_t>(op.cost.seconds * 1e9))
                if submission.queue < WORK_QUEUES:
                    self.last_long[submission.queue] = batch.number
            if command.op.parts is not None and len(command.op.parts) > 1:
                extra_of(command)
                command.extra.next_part += 1
                if command.extra.next_part < len(command.op.parts):
                    command.dependants += 1  # begun, so it can't be withdrawn
                    return False
        self.leave_line(command)
        self.start(command)
        return submission.queue < WORK_QUEUES

    cdef inline int follow_batch(self, Command command, Command dep, Batch batch) except -1:
        cdef Batch other = dep.batch
        if other is batch:
            # A join runs nothing, and stands behind the barrier that its dependants need.
            command.level = max(command.level, dep.level + (dep.role != JOIN))
        elif other is None:
            pass
        elif not is_apart(other, batch):
            command.level = max(command.level, 1)
        elif other.needed_by != batch.number:
            other.needed_by = batch.number
            push(&batch.needs, other)
            self.add_load(batch, other.load)
        return 0

    cdef inline void add_load(self, Batch batch, int64_t load) noexcept:
        load = min(load, <int64_t>1e13 - batch.load)
        batch.load += load
        if batch.submission.queue < WORK_QUEUES:
            self.loads[batch.submission.queue] += load
            self.total_load += load

    cdef inline int queue_for(self, Command command, Op op) noexcept:
        cdef Batch other
        cdef int64_t latest = 0
        cdef int index, queue, home = -1, least = 0
        if op is not None and not self.shares_allocations and not stands_alone(command.op):
            return 0
        if op is not None and op.transfer_queue:
            return op.transfer_queue
        if not self.total_load:
            return 0
        for index in range(command.deps.count + 1):
            other = command_at(&command.deps, index - 1).batch if index else command.batch
            if other is None or other.submission.queue >= WORK_QUEUES:
                continue
            queue = other.submission.queue
            if home < 0 or self.loads[queue] > self.loads[home]:
                home, latest = queue, 0
            if queue == home:
                latest = max(latest, other.number)
        if home >= 0 and self.loads[home] and (latest >= self.last_long[home] or not is_long(op)):
            return home
        if home >= 0 and not self.loads[home] and is_long(op):
            return home
        for queue in range(self.queues):
            if self.loads[queue] < self.loads[least]:
                least = queue
        return least


cdef inline Op next_op(Command command):
    """What it has yet to give the driver, if anything."""
    cdef Op op = command.op
    if op is not None and op.parts:
        op = <Op>op.parts[0 if command.extra is None else command.extra.next_part]
    return None if op is None or not op.step.kind else op


cdef inline bint is_long(Op op) noexcept:
    return op is not None and op.cost.known and op.cost.seconds > BRIEF


cdef inline bint is_apart(Batch first, Batch second) noexcept:
    """Whether no queue keeps the two in order."""
    cdef int queue = first.submission.queue
    return queue != second.submission.queue or queue >= WORK_QUEUES


cdef inline bint needs_more(Command command, Batch batch) noexcept:
    """Whether it would make the batch wait for another that it has no need of yet."""
    cdef Batch other
    cdef int index
    for index in range(command.deps.count + 1):
        other = command_at(&command.deps, index - 1).batch if index else command.batch
        if other is not None and other is not batch and other.needed_by != batch.number:
            if is_apart(other, batch):
                return True
    return False


cdef bint stands_alone(Op op) noexcept:
    """Whether each buffer that it uses on the device has an allocation to itself."""
    cdef Access* access
    cdef int index
    for index in range(op.count):
        access = &op.step.accesses[index]
        if access.place and access.place.storage and not access.place.storage.address:
            if not fills_allocation(access):
                return False
    return True
