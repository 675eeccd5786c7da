# Rule 7: taking commands back.

cdef class Withdrawals(Order):
    def withdraw(self, Command command not None):
        """Returns whether it went."""
        if command.op is None or command.kept or command.state != PENDING or command.dependants:
            return False
        self.take_back(command)
        self.notify()
        return True

    def withdraw_tail(self, StreamState stream not None, int most):
        """Takes its commands last first, up to one that must stay. The stream must have been left.

        Returns whether it stopped at `most`. Then none of the rest starts until it is called again.
        """
        cdef Found kept = Found.__new__(Found)
        cdef PyObject* previous = stream.last
        cdef Command command
        while previous != NULL and (<Command>previous).seq > stream.floor and most:
            command = <Command>previous
            previous = command.links[<int>IN_STREAM].previous
            self.give_up_markers(stream, command.seq)
            if command.state != PENDING or command.dependants:
                if not command.kept:
                    break
            elif command.kept:
                # No reason to stop. It is put back afterwards, to depend on none of those that go.
                self.let_go(command)
                untrack(command)
                discard(&command.deps)
                push(&kept.ranges, command)
            else:
                self.take_back(command)
                most -= 1
        while kept.ranges.count:
            command = pop(&kept.ranges)
            track(command)
            self.depend(command, 0, <Turn>command.line if type(command.line) is Turn else None)
        stream.withdrawing = most == 0
        self.notify()
        return not most

    def end_all(self, failure, bint running, int most):
        """Fails the pending commands, or withdraws them if there is no failure; and the `running`
        ones too. Returns whether it stopped at `most`, with more to do."""
        cdef PyObject* following = self.ledger.first
        cdef Command command
        if failure is not None:
            self.fail_fences(self.ledger, failure)
        while following and most:
            command = <Command>following
            following = command.links[<int>IN_DEVICE].next
            if running or command.state == PENDING:
                command.failure = failure
                if failure is not None:
                    self.fail_fences(command.stream, failure)
                self.end(command, WITHDRAWN)
                most -= 1
        while not following and self.joins.first:
            self.end(<Command>self.joins.first, WITHDRAWN)
        self.notify()
        return following != NULL

    cdef int take_back(self, Command command) except -1:
        self.let_go(command)
        untrack(command)
        self.release_waiters(command)
        command.failure = None
        return self.end(command, WITHDRAWN)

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
