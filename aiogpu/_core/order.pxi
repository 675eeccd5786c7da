# The rules of ordering.
#
# 1. A command depends on the unfinished commands whose ranges conflict with its own.
# 2. The order of queueing respects those dependencies. So a command goes straight into the ready
#    line of its priority, at the end of its loop's turn, and a batch is the front of the highest.
# 3. The exception is a *held* command: one that waits for a build or a gate, or for a command that
#    is held. It joins its line when the last hold is lifted, which is after its dependencies have.
# 4. What a command depends on inherits its priority.
# 5. A *host* command (a large transfer, a foreign call, the marker of `after`) never joins a line.
#    It holds its dependants until its owner ends it.
# 6. A failing command keeps its place and runs as nothing. When its turn comes it spoils what it
#    was to write, and so fails whatever reads that later.
# 7. A pending command without dependants can be withdrawn, as if it had never been queued.
# 8. Batches on one queue end in turn. A batch waits for those on other queues that it needs.

cdef class Order:
    """Rules 1 to 7. A caller from Python holds `lock`, unless it is alone."""

    cdef readonly int64_t seq
    cdef readonly Ledger ledger
    cdef readonly int64_t running  # commands
    cdef object owner
    cdef CommandList joins
    cdef Books books
    cdef dict lines  # of ready commands, by priority
    cdef list priorities  # of those lines, inverted, as a heap
    cdef CommandList usual  # the line that was used last, and its priority:
    cdef int64_t usual_priority
    cdef readonly int64_t ready  # commands in all lines
    cdef int64_t lowest  # priority that any command has had
    cdef Refs lifts  # each entry from `lifted` on is one hold to take off
    cdef int lifted
    cdef Refs boosts  # commands that are held until their dependencies have their priority
    cdef Refs freed  # memories that were dropped and are no longer in use
    cdef Refs litter  # long lists of readers that have all ended
    cdef Refs news  # commands that have ended, and have a failure or a callback
    cdef bint notifying
    cdef dict callbacks  # by command, and not in it, so that the collector sees them
    cdef readonly set failed  # streams with new failures, for the owner to take
    cdef readonly list raised  # foreign calls that have inherited a priority, likewise

    def __cinit__(self, *args, **named):
        self.ledger, self.joins = Ledger(), CommandList()
        self.lines, self.priorities, self.callbacks, self.failed = {}, [], {}, set()
        self.lowest, self.raised = INT64_MAX, []
        self.books = Books.__new__(Books)
        self.books.ledger, self.books.joins = self.ledger, self.joins

    def __dealloc__(self):
        discard(&self.lifts)
        discard(&self.boosts)
        discard(&self.freed)
        discard(&self.litter)
        discard(&self.news)

    def add_fence(self, StreamState stream not None, bint of_device=False):
        cdef Ledger ledger = self.ledger if of_device else stream
        cdef Command fence = self.new_command(None, stream, FENCE)
        fence.priority = INT64_MIN
        if not ledger.count:
            fence.state = DONE
            return fence
        if ledger.fences is None:
            ledger.fences = deque()
        ledger.fences.append(fence)
        fence.line, ledger.next_fence = ledger, ledger.next_fence or fence.seq
        return fence

    def add_marker(self, StreamState stream not None, list deps not None, Turn turn=None):
        """A host command that the stream's later work waits for. It is no work itself."""
        cdef Command marker = self.new_command(None, stream, MARKER)
        marker.holds = marker.marks.gated = 1
        for dep in deps:
            follow(marker, dep)
        self.follow_marker(marker)
        self.depend(marker, 0, turn)
        stream.marker, marker.stream = marker, None  # the collector couldn't see that cycle
        return marker

    def end_marker(self, Command marker not None, failure=None):
        cdef Command waiter
        cdef int index
        if marker.role != MARKER or marker.state != PENDING:
            return
        marker.failure = marker.failure or failure
        marker.state = DONE if marker.failure is None else FAILED
        self.let_go(marker)
        discard(&marker.deps)
        for index in range(0 if marker.failure is None else marker.waiters.count):
            waiter = command_at(&marker.waiters, index)
            if waiter.state == PENDING and waiter.failure is None:
                waiter.failure = marker.failure
        self.release_waiters(marker)
        if marker.marks.watched:
            push(&self.news, marker)
        self.notify()

    def resolve(self, Command command not None, Op op=None, failure=None):
        """Takes off the hold that it was queued with. A guess is given its `op` with that."""
        if command.state == PENDING:
            if op is not None:
                command.op.parts = [op]
            if command.failure is None:
                command.failure = failure
            push(&self.lifts, command)

    def share(self, Command command not None, Memory variables not None):
        """Adds a write of its program's own variables to a held guess."""
        cdef Op op = command.op
        cdef int earlier = command.deps.count
        if command.state != PENDING or not command.holds or op.step.kind:
            raise ValueError
        op.make_room(1)
        variables.users += 1
        track_write(command, op.use(variables, 0, variables.size, WRITES))
        self.depend(command, earlier, None)

    def callbacks_of(self, Command command not None):
        """The ordered set of those that are called with it when it ends."""
        callbacks = {}
        if command.state < DONE:  # nothing here lets another thread run, so it needs no lock
            callbacks, command.marks.watched = self.callbacks.setdefault(command, callbacks), True
        return callbacks

    def blocker_of(self, Command command not None):
        """One of its dependencies that has not ended, if there is any."""
        cdef Refs* deps = &command.deps
        while deps.count and not is_unfinished(deps.items[deps.count - 1]):
            truncate(deps, deps.count - 1)
        return command_at(deps, deps.count - 1) if deps.count else None

    def keep(self, Command command not None):
        """From now on it is never withdrawn, and doesn't end its stream's tail."""
        command.marks.kept = True

    def start_host(self, Command command not None):
        """Marks a host command as running. It has a `failure` then if its input is bad."""
        if command.state == PENDING and command.op is not None:
            self.start(command)
            command.failure = command.failure or fault_met(command.op)

    def end_host(self, Command command not None, failure=None):
        if command.state < DONE and command.op is not None:
            command.failure = command.failure or failure
            mark_faults(command.op, command.failure)
            self.release_waiters(command)
            self.end(command, DONE)
            self.notify()

    cdef inline Command new_command(self, Op op, StreamState stream, int role):
        cdef Command command = Command.__new__(Command)
        self.seq += 1
        command.op, command.stream, command.role = op, stream, role
        command.seq, command.priority = self.seq, stream.priority
        return command

    cdef Command add(self, Op op, StreamState stream, Turn turn, bint held, bint fresh):
        """`fresh` is for a new buffer's contents, which nothing has a reason to wait for."""
        cdef Command command = self.new_command(op, stream, WORK)
        cdef bint abandoned = track(command)
        take_memory(op)
        link(self.ledger, command)
        link(stream, command)
        self.lowest = min(self.lowest, command.priority)
        if held:
            command.holds = command.marks.gated = 1
            extra_of(command).context = copy_context()
        if stream.marker is not None and not fresh:
            self.follow_marker(command)
        self.depend(command, 0, turn)
        if not command.holds:
            self.enter(command, turn)
        if abandoned:
            command.failure = command.failure or self.owner.abandoned_read(command)
        return command

    cdef inline int enter(self, Command command, Turn turn) except -1:
        if turn is None:
            return self.make_ready(command)
        command.line = turn
        link(turn, command)
        return 0

    cdef int make_ready(self, Command command) except -1:
        cdef CommandList line = self.usual
        if line is None or self.usual_priority != command.priority:
            line = self.lines.get(command.priority)
            if line is None:
                if len(self.lines) > 2 * self.ready + LEAST_SWEEP:
                    self.drop_empty_lines()
                line = self.lines[command.priority] = CommandList()
                line.link = IN_LINE
                heappush(self.priorities, ~command.priority)
            self.usual, self.usual_priority = line, command.priority
        command.line = line
        link(line, command)
        self.ready += 1
        return 0

    cdef int drop_empty_lines(self) except -1:
        """Under ever higher priorities, they would never come to the top of the heap."""
        self.lines = {key: line for key, line in self.lines.items() if line.count}
        self.priorities = sorted([~key for key in self.lines])
        return 0

    cdef inline void leave_line(self, Command command) noexcept:
        if command.line is not None:
            self.ready -= type(command.line) is not Turn
            unlink(command.line, command)
            command.line = None

    cdef int release(self, Turn turn) except -1:
        cdef Command command
        while turn.first:
            command = <Command>turn.first
            unlink(turn, command)
            self.make_ready(command)
        turn.streak = 0
        return 0

    cdef int depend(self, Command command, int start, Turn turn) except -1:
        """Acts on its dependencies from `start` on."""
        cdef Command dep
        cdef bint outranks = False
        cdef int index, holds = 0
        for index in range(start, command.deps.count):
            dep = command_at(&command.deps, index)
            if not dep.seq:
                dep.seq, dep.priority = command.seq, command.priority
                link(self.joins, dep)
                self.depend(dep, 0, turn)
                if not dep.holds:
                    self.enter(dep, turn)
            dep.dependants += 1
            outranks |= dep.priority < command.priority
            if dep.holds:
                holds += 1
                command.marks.gated |= dep.marks.gated
                push(&dep.waiters, command)
            elif type(dep.line) is Turn and dep.line is not turn:
                self.release(<Turn>dep.line)  # another loop's, which may be slow to turn
        if outranks:
            # Left for later, when the highest goes first. Else each of a chain with rising
            # priorities would walk it all.
            holds += 1
            push(&self.boosts, command)
        if holds:
            command.holds += holds
            self.leave_line(command)
        return 0

    cdef int follow_marker(self, Command command) except -1:
        cdef Command marker = command.stream.marker
        if marker is None or marker.state == PENDING:
            follow(command, marker)
        elif marker.failure is None:
            command.stream.marker = None
        else:
            command.failure = marker.failure
        return 0

    cdef int release_waiters(self, Command command) except -1:
        cdef int index
        if not self.lifts.count and command.waiters.count > AT_ONCE:
            self.lifts, command.waiters = command.waiters, self.lifts
        for index in range(command.waiters.count):
            if command_at(&command.waiters, index).state == PENDING:
                push(&self.lifts, command_at(&command.waiters, index))
        discard(&command.waiters)
        return 0

    cdef int lift_some(self) except -1:
        cdef Command command, dep
        cdef int index, most = self.lifted + AT_ONCE
        while self.lifted < min(self.lifts.count, most):
            command = command_at(&self.lifts, self.lifted)
            Py_XDECREF(self.lifts.items[self.lifted])
            self.lifts.items[self.lifted] = NULL
            self.lifted += 1
            command.holds -= 1
            if not command.holds and command.state == PENDING:
                for index in range(command.deps.count):
                    dep = command_at(&command.deps, index)
                    if type(dep.line) is Turn:
                        self.release(<Turn>dep.line)
                self.make_ready(command)
                self.release_waiters(command)
        if self.lifted == self.lifts.count:
            self.lifts.count = self.lifted = 0
        return 0

    cdef int boost_all(self) except -1:
        cdef Command command
        sort(self.boosts.items, self.boosts.count, sizeof(PyObject*), compare_priority)
        while self.boosts.count:
            command = pop(&self.boosts)
            if command.state == PENDING:
                self.boost(command)
                push(&self.lifts, command)
        return 0

    cdef int boost(self, Command urgent) except -1:
        """Raises all that it waits for to its priority."""
        cdef Found stack = Found.__new__(Found), moved = Found.__new__(Found)
        cdef Command command = urgent
        cdef int index
        while True:
            for index in range(command.deps.count):
                push(&stack.ranges, command_at(&command.deps, index))
            if command.role == FENCE and self.lowest < urgent.priority:
                ahead_of(command, urgent.priority, &stack.ranges)
            while stack.ranges.count:
                command = pop(&stack.ranges)
                if command.state == PENDING and command.priority < urgent.priority:
                    break
            else:
                break
            command.priority = urgent.priority
            if type(command.line) is CommandList:
                push(&moved.ranges, command)
            elif command.op is not None and command.op.sort == FOREIGN and not command.marks.kept:
                self.raised.append(command)
        sort_by_seq(&moved.ranges)
        for index in range(moved.ranges.count):
            self.leave_line(command_at(&moved.ranges, index))
            self.make_ready(command_at(&moved.ranges, index))
        return 0

    cdef int let_go(self, Command command) except -1:
        """Stops counting it among the dependants of others, and ends the joins left with none."""
        cdef Found unneeded = Found.__new__(Found)
        cdef Command dep, first = command
        cdef int index
        while True:
            for index in range(command.deps.count):
                dep = command_at(&command.deps, index)
                dep.dependants -= 1
                if dep.role == JOIN and dep.state == PENDING and not dep.dependants:
                    push(&unneeded.ranges, dep)
            if command is not first:
                self.end(command, WITHDRAWN)
            if not unneeded.ranges.count:
                return 0
            command = pop(&unneeded.ranges)
            self.release_waiters(command)

    cdef inline void start(self, Command command) noexcept:
        command.state = RUNNING
        if command.role == WORK:
            self.running += 1
            if not command.marks.kept and command.op.sort != BUFFER_FENCE:
                command.stream.floor = max(command.stream.floor, command.seq)

    cdef int end(self, Command command, int state) except -1:
        """Ends work or a join, and the fences behind it. `notify` then tells whoever waits."""
        cdef bint has_run = command.state == RUNNING
        cdef Refs* waiters
        cdef int index
        self.leave_line(command)
        command.state = state if command.failure is None else FAILED
        if command.role == JOIN:
            unlink(self.joins, command)
        else:
            self.running -= has_run
            unlink(self.ledger, command)
            unlink(command.stream, command)
            if command.stream.settled == <PyObject*>command:
                command.stream.settled = NULL
            leave_memory(command.op, has_run, &self.freed, &self.litter)
        for index in range(command.deps.count if command.holds else 0):
            # Work is given up last first, so a gate's list shrinks and needn't be freed at once.
            waiters = &command_at(&command.deps, index).waiters
            if waiters.count and waiters.items[waiters.count - 1] == <PyObject*>command:
                truncate(waiters, waiters.count - 1)
        command.op = command.batch = None
        discard(&command.deps)
        discard(&command.waiters)
        if command.extra is not None:
            discard(&command.extra.filled)
        if command.marks.watched or command.failure is not None:
            push(&self.news, command)
        if command.role == WORK:
            if command.stream.next_fence:
                self.pass_fences(command.stream)
            if self.ledger.next_fence:
                self.pass_fences(self.ledger)
        return 0

    cdef int pass_fences(self, Ledger ledger) except -1:
        while ledger.next_fence and not (
            ledger.first and (<Command>ledger.first).seq < ledger.next_fence
        ):
            self.end_fence(ledger, None)
        return 0

    cdef int end_fence(self, Ledger ledger, object failure) except -1:
        cdef Command fence = ledger.fences.popleft()
        fence.state, fence.failure, fence.line = DONE if failure is None else FAILED, failure, None
        ledger.next_fence = (<Command>ledger.fences[0]).seq if ledger.fences else 0
        return push(&self.news, fence) if fence.marks.watched else 0

    cdef int notify(self) except -1:
        """Runs Python, so it comes only when all is in order. A callback may end more."""
        cdef Command command
        cdef int index = 0, noted = 0
        if self.notifying or not self.news.count:
            return 0
        self.notifying, bug = True, None
        while index < self.news.count:
            try:
                # First, since whoever hears of a fence looks for the failures ahead of it.
                while noted < self.news.count:
                    noted += 1
                    self.note_failure(command_at(&self.news, noted - 1))
                command = command_at(&self.news, index)
                index += 1
                if command.marks.watched:
                    for callback in list(self.callbacks.pop(command, ())):
                        callback(command)
            except BaseException as error:
                bug = error  # the others must still hear, as they are in no ledger any more
        truncate(&self.news, 0)
        self.notifying = False
        if bug is not None:
            raise bug
        return 0

    cdef int note_failure(self, Command command) except -1:
        cdef StreamState stream = command.stream
        failure, seq = command.failure, command.seq
        if failure is None or command.role != WORK:
            return 0
        if stream.failures is None:
            stream.failures = {}
        reached = stream.failures.get(failure)
        if reached is not None or not failure.is_seen(stream, seq):
            first, last = reached or (seq, seq)
            stream.failures[failure] = (min(first, seq), max(last, seq))
            self.failed.add(stream)
        return 0
