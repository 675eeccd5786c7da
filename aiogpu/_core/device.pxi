# One device's scheduler, joined to its pools, its player and the turns of its callers' loops.

cdef enum:
    STREAK = 128  # commands in a row after which the device starts without waiting for the turn
    FEW = 8  # commands of a lone request
    LONE_AWAITS = 48  # that may end in one turn without suspending their caller
    POLL_WEIGHT = 64  # among more commands than this, waking the loop costs each next to nothing
    PACE = 64  # awaits in a row that one task may pass without suspending

cdef double LONE_SECONDS = 500e-6  # likewise
cdef double POLL_SECONDS = 500e-6  # a loop polls for less work than this, and else sleeps


@cython.final
cdef class Core(Scheduler):
    """The methods that every request comes by take `lock` themselves."""

    cdef readonly Player player
    cdef readonly MemoryPool pool, pinned
    cdef readonly list observers
    cdef readonly dict turns  # that are open, by loop
    cdef readonly int64_t max_queued  # below zero, nothing may be queued any more
    cdef public double spin_seconds  # for which a lone request is watched without suspending
    cdef int64_t last_retirable  # batch
    cdef Staging staging
    cdef object current, stage  # context variables
    cdef Turn turn  # the last to be used
    cdef Cost staged_cost
    cdef int64_t retired  # as the player counts them
    cdef double progressed  # when a batch was last posted or retired

    def __init__(self, owner, Player player not None, Window window not None,
                 MemoryPool pool not None, MemoryPool pinned not None, Allocation staging not None,
                 current, stage, int64_t max_queued):
        Scheduler.__init__(self, owner, window, player.queues, player.shares_allocations)
        self.player, self.pool, self.pinned, self.staging = player, pool, pinned, Staging(staging)
        player.mailbox = <uint32_t*>(staging.storage.address + CHUNK * CHUNKS)
        self.current, self.stage, self.max_queued = current, stage, max_queued
        self.observers, self.turns, self.last_retirable = [], {}, INT64_MAX
        self.staged_cost, self.spin_seconds = Cost(2e-6, True), 100e-6

    # Queueing

    cpdef launch(self, type task, Packer packer, size, local, tuple args, dict named):
        """Queues on the current stream. Returns None if that takes more care."""
        cdef StreamState stream = get_value(self.current)
        cdef Handle handle
        cdef Op op
        if packer is None or stream.redirects or self.max_queued < 0:
            return None
        op = packer.pack(size, local, args, named)
        handle = task.__new__(task)
        handle._engine, handle._command = self.owner, self.put(op, stream, False, False, False)
        return handle

    def queue(self, Op op not None, StreamState stream not None, bint held=False, bint fresh=False,
              bint kept=False):
        return self.put(op, stream, held, fresh, kept)

    def allocate(self, type buffer, tuple shape, dtype, size, bint host=False, bint granted=False,
                 form=None):
        """A buffer, or an image of that `form`, if a block is at hand. Unless it was `granted`,
        the pool must have room too, and the caller no need to yield."""
        cdef MemoryPool pool = self.pinned if host else self.pool
        cdef View view
        cdef Lease lease
        if not 0 <= size <= pool.largest or (not granted and self.must_yield()):
            return None
        guard.acquire()
        try:
            self.collect()
            if self.max_queued < 0 or (not granted and <int64_t>size > pool.room - pool.in_use):
                return None
            lease = pool.take(size, form)
        finally:
            guard.release()
        if lease is None:
            return None
        view = buffer.__new__(buffer)
        view._engine, view._memory, view._lease = self.owner, lease.memory, lease
        view._end, view._dtype, view._shape = lease.memory.size, dtype, shape
        view._kind = None if form is None else form.kind
        return view

    def upload(self, View view not None, array, StreamState stream not None, bint fresh,
               bint or_inline):
        """Queues a small write of contiguous bytes. Returns None if staging has no room for it,
        unless the command may hold them itself."""
        cdef int64_t size = view.nbytes_of()
        cdef Op op
        guard.acquire()
        try:
            self.check_room()
            op = self.staging.transfer(view, False, self.staged_cost) if size else None
            if op is not None:
                copy_host(array, room_of(op), size, False)
            elif or_inline and 0 < size <= CHUNK and view._strides is view._kind is None:
                op = new_op(UPLOAD, "write", STEP_WRITE, 1, size, self.staged_cost)
                op.use_view(view, OVERWRITE)
                copy_host(array, op.step.data, size, False)
            else:
                return None
            return self.put(op, stream, False, fresh, True)
        finally:
            guard.release()

    def download_op(self, View view not None):
        """A small read, for `copy_out` once it has run. None if staging has no room for it."""
        if not 0 < view.nbytes_of() <= CHUNK:
            return None
        guard.acquire()
        try:
            return self.staging.transfer(view, True, self.staged_cost)
        finally:
            guard.release()

    def copy_out(self, Op op not None, array):
        """False if the device has stopped, and its staging memory is gone."""
        cdef bytes saved
        if op.sort != DOWNLOAD:
            raise ValueError
        if op.chunk >= 0 and self.max_queued >= 0:
            copy_host(array, room_of(op), op.moved(), True)
            return True
        saved = self.staging.saved.get(op.chunk)
        if saved is not None:
            copy_host(array, <char*>saved + op.step.accesses[1].start % CHUNK, op.moved(), True)
        return saved is not None

    def stop(self, bint keeps_reads):
        """From now on nothing is queued, submitted or allocated."""
        if keeps_reads and self.max_queued >= 0:
            self.staging.save()
        self.max_queued = -1

    cdef Command put(self, Op op, StreamState stream, bint held, bint fresh, bint kept):
        cdef Command command
        cdef Turn turn
        guard.acquire()
        try:
            turn = self.present_turn()
            self.check_room()
            if self.pool.notes.count:
                self.pool.read_notes()
            self.settle_memory(op, stream, turn, not fresh and op.sort < UPLOAD)
            command = self.add(op, stream, turn, held, fresh)
            command.marks.kept = kept
            for observer in self.observers:
                observer.queued(command)
            item = get_value(self.stage)
            if item is not None:
                item.queues(op, fresh)
            if turn is None:
                self.dispatch()  # with no loop, nothing tells when the caller is done
                if self.ready or self.has_lifts:
                    self.player.wake_keeper()
            elif turn.streak_stream != <PyObject*>stream:
                turn.streak_stream, turn.streak = <PyObject*>stream, 1
            elif turn.streak < STREAK:
                turn.streak += 1
            else:
                self.release(turn)
                self.advance()
            return command
        finally:
            guard.release()

    cdef inline int check_room(self) except -1:
        if self.ledger.count >= self.max_queued:
            self.owner.refuse_work()
            raise ValueError
        return 0

    cdef inline int settle_memory(self, Op op, StreamState stream, Turn turn, bint moves) except -1:
        """Gives the new buffers that it writes the blocks of dropped ones, where that suits."""
        cdef Access* access
        cdef Memory memory
        cdef Command first
        cdef Op zeroing
        cdef int index, earlier
        for index in range(op.count):
            access = &op.step.accesses[index]
            if not is_buffer(access):
                continue
            memory = memory_of(access)
            if memory.dropped:  # by another thread, or by an argument's own conversion
                self.owner.refuse_released()
                raise ValueError
            if memory.zeroing is not None:
                zeroing, memory.zeroing = memory.zeroing, None
                self.put(zeroing, stream, False, True, True)
            memory.fixed |= op.sort == GRAPH
            # Only with all of it written does any other user have to wait for this command anyway.
            if not (moves and access.flags & WRITES and access.flags & ENTIRE) or memory.fixed:
                continue
            first = memory.writer
            if memory.unused:
                memory.unused = False  # it may be passed twice
                self.pool.reuse(memory, op, stream, INT64_MAX)
            elif memory.users == 1 and is_first_contents(first, memory, stream):
                # Its zeros or upload might have been for any stream, so it has not moved yet.
                if self.pool.reuse(memory, op, stream, first.seq):
                    earlier = first.deps.count
                    follow_predecessor(first, memory)
                    self.leave_line(first)
                    self.depend(first, earlier, turn)
                    if not first.holds:
                        self.enter(first, turn)
        return 0

    # Turns

    def open_turn(self, loop):
        cdef Turn turn = Turn.__new__(Turn)
        turn.loop, turn.running, turn.token = loop, loop.running, loop.token
        turn.may_go_on, turn.callbacks, turn.began = loop.may_go_on, [], clock_seconds()
        self.turns[loop] = self.turn = turn
        shared_swap(&self.player.quiet, 1)
        self.note_turns()
        return turn

    def end_turn(self, Turn turn not None):
        if not turn.ended:
            turn.ended = True
            del self.turns[turn.loop]
            self.note_turns()
            if self.turn is turn:
                self.turn = None
            self.release(turn)

    def release_other_turns(self):
        """For a caller that waits for any work at all. Another loop may be slow to turn."""
        present = self.present_turn()
        for turn in list(self.turns.values()):
            if turn is not present:
                self.release(turn)

    cdef int note_turns(self) except -1:
        cdef Turn oldest = next(iter(self.turns.values()), None) if self.turns else None
        self.player.note_turns(0 if oldest is None else oldest.began)
        return 0

    cdef inline Turn present_turn(self):
        cdef Turn turn = self.turn
        if turn is None or turn.running() is not turn.token:
            turn = self.turn = self.owner.present_turn()
        return turn

    cpdef bint must_yield(self) except -1:
        """Calls that finish at once don't suspend, so that a request's work stays in one batch.
        This keeps a long run of them from starving the loop, or from ignoring a cancellation."""
        cdef Turn turn
        cdef size_t task
        guard.acquire()
        try:
            turn = self.present_turn()
        finally:
            guard.release()
        if turn is None:
            return False
        turn.paces += 1
        if turn.paces < PACE // 2:
            return False
        task = id(turn.loop.current_task())  # at only some, as it is slow to ask
        if task != turn.paced_task:
            turn.paced_task, turn.paces = task, 0
        return turn.paces > 0

    def submit_awaited(self, Command command not None):
        """For a caller that is about to wait. True if it has ended and the caller may go on.

        A lone request has nobody to share a batch with, and a brief one ends sooner than the loop
        could turn. So it is submitted now and watched for a moment, a few times in each turn.
        """
        cdef Turn turn
        if command.state >= DONE or self.max_queued < 0:
            return False
        guard.acquire()
        try:
            turn = self.present_turn()
            if turn is None or len(self.turns) > 1:
                for other in list(self.turns.values()):
                    if other is command.line or command.role == FENCE:
                        self.release(other)
            if turn is None:
                return False
            if not self.is_lone(turn):
                # A large transfer has a submission to itself, and so gains nothing by waiting.
                if turn.count >= STREAK or command.op is not None and command.op.transfer_queue:
                    self.release(turn)
                    self.advance()
                return False
            self.release(turn)
            self.dispatch()
            if not turn.may_go_on:
                return False
            self.watch(command)
        finally:
            guard.release()
        if command.state < DONE and (command.holds or command.op is None) and not guard.depth:
            sharing = self.owner.sharing
            if sharing is not None:
                sharing.watch(command)
        return command.state >= DONE

    def watch_brief_work(self):
        """For a thread that has just let a lone request's last commands go. Seeing them end here
        saves waking the keeper on the way to the loop."""
        cdef double seconds = 0
        cdef Batch batch
        for batch in self.window.batches:
            seconds += batch.submission.seconds
        if 0 < self.ledger.count <= FEW and seconds < self.spin_seconds and self.max_queued >= 0:
            self.watch(<Command>self.ledger.last)

    cdef bint is_lone(self, Turn turn) except -1:
        cdef PyObject* command = self.ledger.first
        cdef double seconds = 0
        cdef size_t task
        cdef Op op
        if self.window.batches or self.ledger.count > FEW or turn.lone_awaits >= LONE_AWAITS:
            return False
        while command:
            op = next_op(<Command>command)
            seconds += 0 if op is None or op.transfer_queue else op.cost.seconds
            command = (<Command>command).links[<int>IN_DEVICE].next
        if seconds > 4 * self.spin_seconds:
            return False  # it loses little by waiting for others to join it
        # Where other tasks queue work too, the rest of the turn is better spent on one batch.
        task = id(turn.loop.current_task())
        turn.lone_awaits += 1
        if turn.lone_task not in (0, task) or clock_seconds() - turn.began > LONE_SECONDS:
            turn.lone_awaits = LONE_AWAITS
        turn.lone_task = task
        return turn.lone_awaits < LONE_AWAITS

    cdef int watch(self, Command command) except -1:
        cdef double until = clock_seconds() + self.spin_seconds
        cdef Batch batch
        for batch in self.window.batches:
            if batch.submission.queue >= WORK_QUEUES or batch.number > self.last_retirable:
                return 0
        while command.state < DONE and self.window.batches:
            if shared_get(&self.player.ended) != self.retired:
                self.reap()
            elif clock_seconds() > until or guard.waiting:
                break
            elif self.spin_seconds > 1:  # a driver that is written in Python needs the GIL
                with nogil:
                    spin_once(True)
            else:
                spin_once(self.player.polite)
        return 0

    # Progress

    cpdef int advance(self) except -1:
        """Retires what has ended and submits what can go."""
        self.reap()
        return self.dispatch()

    cpdef int collect(self) except -1:
        """Returns dropped memory that no command uses to its pool."""
        cdef Memory memory
        if self.pool.notes.count:
            self.pool.read_notes()
        if self.pinned.notes.count:
            self.pinned.read_notes()
        while self.freed.count:
            memory = pop(&self.freed)
            (self.pinned if memory.block.host else self.pool).free(memory)
        return 0

    def mend_refusal(self, fail):
        """If the driver has refused something: fails that by `fail(status, command, op)`."""
        cdef Submission* refused = <Submission*><intptr_t>shared_get(&self.player.halted)
        cdef Batch batch
        for batch in self.window.batches if refused else ():
            if &batch.submission == refused:
                status = refused.status
                self.reject(batch, refused.played, refused.refused,
                            lambda command, op: fail(status, command, op))
                self.player.resume()

    def should_poll(self):
        """Whether the work in flight is so near its end that a loop should look again."""
        cdef double seconds = 0, waited = clock_seconds() - self.progressed
        cdef Batch batch
        if not self.window.batches or self.ready or self.max_queued < 0:
            return False
        if self.player.polite:
            return waited < self.spin_seconds
        if self.window.weight > POLL_WEIGHT:
            return False
        if shared_get(&self.player.near):
            return True
        for batch in self.window.batches:
            seconds += batch.submission.seconds
        return seconds < POLL_SECONDS and waited < 2 * seconds + 200e-6

    def hold_completions(self, bint on):
        """For tests: batches that are submitted from now on seem not to end."""
        self.last_retirable, self.retired = self.batch_count if on else INT64_MAX, -1

    def stop_polling(self):
        """From now on the keeper is woken when a batch ends."""
        shared_swap(&self.player.quiet, 0)
        if shared_get(&self.player.ended) != self.retired:
            self.player.wake_keeper()

    cdef int dispatch(self) except -1:
        cdef Batch batch
        while self.max_queued >= 0:
            batch = self.take()
            if batch is None:
                break
            if self.observers:
                batch.submission.times = <double*>zeroed(2 * batch.submission.count, sizeof(double))
            self.player.in_flight.append(batch)
            batch.posted = self.progressed = clock_seconds()
            self.player.post(&batch.submission)
        return 0

    cpdef int reap(self) except -1:
        cdef int64_t serial, ended = shared_get(&self.player.ended)
        cdef Batch batch
        cdef int index = 0
        if ended == self.retired:
            return 0
        self.retired, self.progressed = ended, clock_seconds()
        while index < len(self.window.batches):
            batch = self.window.batches[index]
            serial = shared_get(&batch.submission.serial)
            # A later one might be seen without what it needed.
            if not 0 < serial <= ended or batch.number > self.last_retirable:
                index += 1
                continue
            if batch.submission.count:
                self.window.learn(batch, batch.submission.ran, self.progressed)
                if batch.submission.times != NULL and self.observers:
                    batch.report(self.observers)
            self.end_batch(batch)
            if self.player.in_flight:
                self.player.in_flight.remove(batch)
        return self.notify()
