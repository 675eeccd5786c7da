# Rule 7: taking commands back.

cdef class Withdrawals(Order):
    def withdraw(self, Command command not None):
        """Returns whether it went."""
        if command.op is None or command.marks.kept:
            return False
        if command.state != PENDING or command.dependants:
            return False
        self.take_back(command)
        self.notify()
        return True

    def withdraw_tail(self, StreamState stream not None, int most):
        """Takes its commands last first, up to one that must stay. The stream must have been left.

        Returns whether it stopped at `most`, unless that is negative. Then none of the rest starts
        until it is called again.
        """
        cdef Found kept = Found.__new__(Found)
        cdef PyObject* previous = stream.last
        cdef int64_t left = INT64_MAX // 2 if most < 0 else most
        cdef Command command
        if not stream.withdrawing:
            stream.reached, stream.settled = INT64_MAX, NULL
        elif stream.settled:
            previous = (<Command>stream.settled).links[<int>IN_STREAM].previous
        while previous != NULL and (<Command>previous).seq > stream.floor and left:
            command = <Command>previous
            previous = command.links[<int>IN_STREAM].previous
            self.give_up_markers(stream, command.seq)
            if command.state != PENDING or command.dependants:
                if not command.marks.kept:
                    break
            elif not command.marks.kept:
                self.take_back(command)
            else:
                # No reason to stop. It is put back afterwards, to depend on none of those that go.
                if follows_work(command):
                    untrack(command)
                    push(&kept.ranges, command)
                self.let_go(command)
                discard(&command.deps)
            if command.marks.kept and not kept.ranges.count:
                stream.settled = <PyObject*>command
            # Those that each slice must take out again make it longer, so that the sum is linear.
            left += -1 if command.seq < stream.reached else 1
            stream.reached = min(stream.reached, command.seq)
        while kept.ranges.count:
            self.put_back(pop(&kept.ranges))
        stream.withdrawing = not left
        self.notify()
        return not left

    def end_all(self, failure, bint running, int most):
        """Fails the pending commands, or withdraws them if there is no failure; and the `running`
        ones too. It goes last first, and returns whether it stopped at `most`, with more to do."""
        cdef PyObject* previous = self.ledger.last
        cdef Command command
        if failure is not None:
            self.fail_fences(self.ledger, failure)
        while previous and most:
            command = <Command>previous
            previous = command.links[<int>IN_DEVICE].previous
            if running or command.state == PENDING:
                command.failure = failure
                if failure is not None:
                    self.fail_fences(command.stream, failure)
                else:
                    command.stream.cut_short = command.seq
                self.end(command, WITHDRAWN)
                most -= 1
        while not previous and self.joins.first:
            self.end(<Command>self.joins.first, WITHDRAWN)
        self.notify()
        return self.sweep_litter() or previous != NULL

    cdef bint sweep_litter(self) noexcept:
        """Returns whether any is left."""
        cdef Refs* commands
        if self.litter.count:
            commands = &(<Readers>self.litter.items[self.litter.count - 1]).commands
            truncate(commands, max(commands.count - 2 * AT_ONCE, 0))
            if not commands.count:
                truncate(&self.litter, self.litter.count - 1)
        return self.litter.count > 0

    cdef int take_back(self, Command command) except -1:
        self.let_go(command)
        untrack(command)
        self.release_waiters(command)
        command.failure = None
        return self.end(command, WITHDRAWN)

    cdef int put_back(self, Command command) except -1:
        cdef Turn turn = <Turn>command.line if type(command.line) is Turn else None
        self.leave_line(command)  # it may get a new join, which must stand ahead of it
        track(command)
        self.depend(command, 0, turn)
        return 0 if command.holds else self.enter(command, turn)

    cdef int give_up_markers(self, StreamState stream, int64_t after) except -1:
        """Those that hold nothing back no longer pin what they wait for. Their owners end them."""
        cdef Command dep, marker = stream.marker
        cdef int index
        while marker is not None and marker.seq > after and not marker.dependants:
            stream.marker = None
            for index in range(marker.deps.count):
                dep = command_at(&marker.deps, index)
                if dep.role == MARKER:
                    stream.marker = dep
            self.let_go(marker)
            discard(&marker.deps)
            marker = stream.marker
        return 0

    cdef int fail_fences(self, Ledger ledger, object failure) except -1:
        while ledger.next_fence:
            self.end_fence(ledger, failure)
        return 0


cdef bint follows_work(Command command) noexcept:
    cdef int index
    for index in range(command.deps.count):
        if is_unfinished(command.deps.items[index]):
            if command_at(&command.deps, index).role != MARKER:
                return True
    return False
