"""The thread that plays batches into a driver, and watches for their end, without the GIL.

It is the only one that touches the driver's queues, so a driver that blocks holds up nothing else.
A backend subclasses `Player` to encode and submit; the order and the waiting are here.
"""

from cpython.pythread cimport (
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
)
from libc.stdint cimport intptr_t
from libc.stdlib cimport free
from libc.string cimport memset

include "handover.pxi"
include "signals.pxi"
include "strided.pxi"

# MoltenVK's submit blocks past 64 unfinished ones.
cdef int MOST_SUBMISSIONS = 60
# Waking a thread costs more than a small launch takes, so the player spins for a while first.
cdef double SPIN_SECONDS = 250e-6
cdef double TURN_SPIN_SECONDS = 0.0015  # while a loop is in a turn that is likely to bring more
cdef double POLITE_SPIN_SECONDS = 50e-6
# Shortly before work is expected to end, it spins again, and then has a loop woken to poll.
cdef double LEAD_SECONDS = 400e-6
cdef double WAKING_SECONDS = 300e-6
# Transfers this short come one after another, each when its caller has heard of the last.
cdef double SHORT_TRANSFER_SECONDS = 0.002
cdef double FORESEEABLE_SECONDS = 0.02
cdef double LONGEST_NAP = 0.004
cdef double TICK_SECONDS = 0.01  # after which a loop's turn counts as overdue
cdef int STOPPED = 1  # as a status; those of drivers are negative

STOPPED_STATUS, WORK_QUEUE_COUNT, LONGEST_ROW = STOPPED, WORK_QUEUES, SCRATCH_SIZE


cdef class Allocation:
    """One allocation of the driver's, which a backend makes and frees."""

    def __init__(self, int64_t size, uint64_t handle, size_t address=0, uint64_t device_address=0):
        self.storage = Storage(handle, <char*>address, size, NULL, device_address, NULL)

    def hold_image(self, form, bint any_queue, tuple views):
        self.texture.extent, self.texture.views = form.extent, views
        self.texture.texel, self.texture.any_queue = form.kind.format.size, any_queue
        self.texture.dimensions, self.texture.layered = form.kind.dimensions, form.kind.layered
        self.storage.texture = &self.texture

    @property
    def size(self):
        return self.storage.size

    @property
    def address(self):
        """Where the host sees it; 0 for device memory."""
        return <size_t>self.storage.address


cdef class Code:
    """A loaded kernel, in the form that its backend's player takes."""


cdef class Player:
    def __cinit__(self, *args, **named):
        self._work.lock, self._news.lock = new_lock(), new_lock()
        self.in_flight = []  # whatever owns the submissions, which must outlast the driver's use
        self._accepting = True

    def __init__(self, int queues, int capacity, bint shares_allocations, bint polite):
        """`capacity` is how many commands the driver takes without blocking.

        Without `shares_allocations`, two queues may not use parts of one allocation at a time.
        A `polite` player shares its cores with the device, and so hardly spins.
        """
        self.queues = max(1, min(queues, WORK_QUEUES))
        self._capacity = capacity
        self.shares_allocations = shares_allocations
        self.polite = polite

    def __dealloc__(self):
        if self._work.lock:
            PyThread_free_lock(self._work.lock)
        if self._news.lock:
            PyThread_free_lock(self._news.lock)

    cdef int submit(self, Submission* submission) noexcept nogil:
        """Plays the entries from `played` on, and sets `ticket` if anything has to be waited for.

        Returns 0, PAUSED, or the driver's status with `played` and `refused` set.
        """
        return 0

    cdef bint has_ended(self, Submission* submission) noexcept nogil:
        """Whether its writes are visible to the host and to every queue. Fills `times` if so."""
        return True

    cdef void recycle(self, Submission* submission) noexcept nogil:
        """Takes back its ticket."""

    cdef void abandon(self, Submission* submission) noexcept nogil:
        """Gives up the ticket of a copy that may still be running."""

    cdef void forget(self, void* recorded) noexcept nogil:
        """Frees what was given to `remember`."""

    # These add to the step that is being played, and return the driver's status.

    cdef int copy_box(self, Box* box) noexcept nogil:
        """An axis of length 1 may have any strides."""
        return 0

    cdef int copy_region(self, Side* sides, Region* region) noexcept nogil:
        """A side that is no image has the texels one after another, from its offset."""
        return 0

    cdef int fill(self, Side target, int64_t total, char* pattern, int64_t length) noexcept nogil:
        return 0

    cdef int find_scratch(self, Side* scratch) noexcept nogil:
        """SCRATCH_SIZE bytes that no other queue uses."""
        return 0

    cdef void barrier(self) noexcept nogil:
        """Has what follows see what came before. A queue that runs in order needs nothing."""

    def gather_by(self, load):
        """For a driver that is slow at narrow rows. `load` gives a kernel's handle, or 0."""
        self._load_gather, self._gathers = load, True

    cdef void* kernel_for(self, int64_t width, int64_t rows) noexcept nogil:
        """NULL where the driver's own copy will do."""
        if not self._gathers or width >= WIDE_ROW or rows < MANY_ROWS or width * rows >> 31:
            return NULL
        if not self._gather:
            with gil:
                self._gather = self._load_gather()
            self._gathers = self._gather != 0
        return <void*>self._gather

    def play(self):
        """The body of the thread. Returns after `stop`, once all that can be is submitted."""
        with nogil:
            self._play()

    def stop(self):
        self._accepting = False
        shared_swap(&self._stopping, 1)
        ring(&self._work)

    def close(self):
        """Ends what was still running, unless the device is lost.

        Call it after `play` has returned and the device is idle.
        """
        cdef int queue
        cdef void* recorded
        self._accepting = False
        with nogil:
            for queue in range(ALL_QUEUES):
                while self._running[queue].first and not shared_get(&self.lost):
                    self._end(pop(&self._running[queue], NULL))
                while self._running[queue].first:
                    self.recycle(pop(&self._running[queue], NULL))
                while self._waiting[queue].first:
                    self.recycle(pop(&self._waiting[queue], NULL))
        # With the GIL, as `drop` has, so that the two never meet.
        while self._recorded:
            recorded = self._unlink(self._recorded)
            with nogil:
                self.forget(recorded)
        self._free_dropped()
        self.in_flight = []

    def copy(
        self,
        Allocation source not None,
        int64_t start,
        Allocation target not None,
        int64_t to,
        int64_t size,
        bint entire,
        tuple strided=None,
    ):
        """Copies to or from host memory beside other work, and waits. Returns the status.

        `entire` says that nothing else is using the allocation on the device. `strided` is a
        shape, the bytes of an element, and each side's strides or None.
        """
        cdef Place[2] places = [
            Place(&source.storage, start, size, NULL), Place(&target.storage, to, size, NULL)
        ]
        cdef Access[2] accesses = [Access(&places[0], 0, size, 0), Access(&places[1], 0, size, 0)]
        cdef Axis[MOST_AXES + 1] room  # for a layout and its axes
        cdef Step step
        cdef bint aside = entire or self.shares_allocations
        cdef int queue = DOWNLOAD_QUEUE if target.storage.address else UPLOAD_QUEUE
        memset(&step, 0, sizeof(step))
        step.kind, step.accesses, step.data = STEP_COPY, &accesses[0], <char*>room
        if strided is not None:
            lay_out(<Layout*>room, strided[0], strided[1], strided[2], strided[3])
            step.kind, aside = STEP_STRIDED_COPY, aside and self.boxes_on_any_queue
        if min(start, to, size) < 0 or (
            max(start + span_of(&step, 0) - source.size, to + span_of(&step, 1) - target.size) > 0
        ):
            raise ValueError
        aside = aside and suits_any_queue(&source.storage) and suits_any_queue(&target.storage)
        return self._run(&step, queue if aside else 0, size)

    def prepare(self, Allocation image not None):
        """Makes a new image ready for every use, and waits. Returns the status."""
        cdef Place place = Place(&image.storage, 0, image.size, NULL)
        cdef Access access = Access(&place, 0, image.size, 0)
        cdef Step step
        memset(&step, 0, sizeof(step))
        step.kind, step.accesses = STEP_PREPARE, &access
        return self._run(&step, UPLOAD_QUEUE, 0)

    cdef int _run(self, Step* step, int queue, int64_t size) except? -1:
        cdef Entry entry = Entry(step, 0, 0)
        cdef Submission submission
        if not self._accepting:
            return STOPPED
        memset(&submission, 0, sizeof(submission))
        submission.entries, submission.count, submission.weight = &entry, 1, 1
        submission.seconds, submission.queue = size / 20e9, queue
        submission.done = new_lock()
        self.post(&submission)
        with nogil:
            PyThread_acquire_lock(submission.done, 1)
        PyThread_free_lock(submission.done)
        return submission.status

    def note_lost(self, int status):
        self.lose(status)

    @property
    def lost_status(self):
        return shared_get(&self.lost)

    @property
    def has_trouble(self):
        """Whether the device is lost, or the driver has refused something."""
        return shared_get(&self.lost) != 0 or shared_get(&self.halted) != 0

    def alert(self):
        """Wakes the keeper. Safe from a destructor."""
        self.wake_keeper()

    cdef void wake_keeper(self) noexcept nogil:
        shared_swap(&self._alerts, 1)
        ring(&self._news)

    def wait_for_news(self):
        """For the keeper: sleeps until an alert, or until a loop's turn is overdue (then True)."""
        cdef int64_t rings, turns, began
        cdef double now
        cdef bint overdue = False
        with nogil:
            while True:
                rings, now = shared_get(&self._news.rings), clock_seconds()
                if now >= self._looked + TICK_SECONDS or not shared_get(&self._ticking):
                    # Cleared before looking, so that a turn which begins just now rings again.
                    shared_swap(&self._ticking, 0)
                    turns, began = shared_get(&self._turns), shared_get(&self._oldest_turn)
                    if turns != self._turns_seen or began:
                        shared_swap(&self._ticking, 1)
                    overdue = 0 < began < (now - TICK_SECONDS) * 1e6
                    self._turns_seen, self._looked = turns, now
                if shared_swap(&self._alerts, 0) or overdue:
                    break
                sleep(&self._news, rings, TICK_SECONDS if shared_get(&self._ticking) else -1)
        return overdue

    cdef void note_turns(self, double oldest) noexcept:
        """Takes when the oldest open turn began, or 0 if there is none."""
        shared_swap(&self._oldest_turn, <int64_t>(oldest * 1e6))
        shared_add(&self._turns, 1)
        if not shared_get(&self._ticking):
            ring(&self._news)

    cdef void post(self, Submission* submission) noexcept:
        push(&self._inbox, submission, <void**>&submission.next)
        ring(&self._work)

    cdef void resume(self) noexcept:
        shared_swap(&self.halted, 0)
        ring(&self._work)

    cdef void drop(self, Series* series) noexcept:
        """Frees a series that no unfinished submission has."""
        if series.recorded:
            push(&self._dropped, series, <void**>&series.dropped)
            ring(&self._work)
        else:
            free(series)

    cdef void remember(self, Series* series, void* recorded) noexcept nogil:
        series.recorded, series.previous, series.next = recorded, NULL, self._recorded
        if self._recorded:
            self._recorded.previous = series
        self._recorded = series

    cdef int pause(self, int queue) noexcept nogil:
        """Begins a wait for the device, whose naps start short again. Returns PAUSED."""
        self._paused_at[queue] = clock_seconds()
        return PAUSED

    cdef void lose(self, int status) noexcept nogil:
        shared_replace(&self.lost, 0, status)
        self.wake_keeper()

    cdef void _play(self) noexcept nogil:
        cdef double nap, active = clock_seconds()
        cdef int64_t rings, lost
        cdef bint moved, stopping, waiting
        cdef int queue
        while True:
            rings, stopping = shared_get(&self._work.rings), shared_get(&self._stopping)
            self._receive()
            self._free_dropped()
            moved = waiting = False
            for queue in range(ALL_QUEUES):
                if self._waiting[queue].first and not shared_get(&self.lost):
                    moved |= self._submit_next(queue)
                if self._running[queue].first and not shared_get(&self.lost):
                    moved |= self._poll(queue)
                waiting |= self._waiting[queue].first != NULL
            lost = shared_get(&self.lost)
            if waiting and not lost and not shared_get(&self.halted):
                stopping = False
            if lost or stopping:
                for queue in range(ALL_QUEUES):
                    self._fail_copies(&self._waiting[queue], <int>lost or STOPPED)
                    self._fail_copies(&self._running[queue], <int>lost or STOPPED)
            if stopping:
                return
            if moved:
                active = clock_seconds()
            elif lost:
                sleep(&self._work, rings, -1)
            else:
                nap = self._nap(active)
                if nap:
                    sleep(&self._work, rings, nap)
                else:
                    spin_once(self.polite)

    cdef void _receive(self) noexcept nogil:
        cdef Submission* newest
        cdef Submission* oldest = NULL
        cdef Submission* following
        if not shared_get(&self._inbox):
            return
        newest = <Submission*><intptr_t>shared_swap(&self._inbox, 0)
        while newest:
            following, newest.next = newest.next, oldest
            oldest, newest = newest, following
        while oldest:
            following = oldest.next
            append(&self._waiting[oldest.queue], oldest)
            oldest = following

    cdef bint _submit_next(self, int queue) noexcept nogil:
        cdef Submission* before = NULL
        cdef Submission* submission = self._waiting[queue].first
        cdef double paused_at = self._paused_at[queue]
        cdef int status
        if shared_get(&self.halted):
            return False
        while not self._is_ready(submission):
            before, submission = submission, submission.next
            if queue < WORK_QUEUES or not submission:
                return False
        if not submission.paused:
            submission.began = clock_seconds()
        status = self.submit(submission)
        submission.paused = status == PAUSED
        if submission.paused:
            return self._paused_at[queue] != paused_at
        submission.status = status
        if status and not submission.done:
            # Later submissions may depend on what was refused, and only the scheduler can tell.
            shared_swap(&self.halted, <intptr_t>submission)
            self.wake_keeper()
            return True
        pop(&self._waiting[queue], before)
        self._weight += submission.weight
        self._submissions += 1
        if status:
            self._end(submission)
        else:
            append(&self._running[queue], submission)
        return True

    cdef bint _is_ready(self, Submission* submission) noexcept nogil:
        cdef Submission* ahead = self._running[submission.queue].last
        cdef int index
        if self._submissions >= MOST_SUBMISSIONS:
            return False
        # A driver may time work on a queue of its own, so the two kinds must not be in it at once.
        if ahead and (ahead.times == NULL) != (submission.times == NULL):
            return False
        if ahead and self._weight + submission.weight > self._capacity:
            return False
        for index in range(submission.need_count):
            if not shared_get(&submission.needs[index].serial):
                return False
        return True

    cdef bint _poll(self, int queue) noexcept nogil:
        cdef Line* line = &self._running[queue]
        cdef bint moved = False
        while line.first and (not line.first.ticket or self.has_ended(line.first)):
            self._end(pop(line, NULL))
            moved = True
        return moved

    cdef void _end(self, Submission* submission) noexcept nogil:
        cdef double now = clock_seconds()
        cdef Submission ended = submission[0]  # its owner may free it as soon as it hears
        submission.ended = now
        submission.ran = now - max(submission.began, self._last_end[submission.queue])
        self._last_end[submission.queue] = now
        self._weight -= submission.weight
        self._submissions -= 1
        if submission.done:
            PyThread_release_lock(submission.done)
        else:
            shared_swap(&submission.serial, shared_get(&self.ended) + 1)
            shared_add(&self.ended, 1)
            if not shared_get(&self.quiet):
                self.wake_keeper()
        self.recycle(&ended)

    cdef double _nap(self, double active) noexcept nogil:
        """How long to sleep before looking again: 0 to spin, and -1 until there is more work."""
        cdef double now = clock_seconds(), nap = -1, age, waited, left
        cdef double spin = TURN_SPIN_SECONDS if shared_get(&self._oldest_turn) else SPIN_SECONDS
        cdef bint spins = now - active < (POLITE_SPIN_SECONDS if self.polite else spin)
        cdef bint near = False
        cdef Submission* first
        cdef int queue
        for queue in range(ALL_QUEUES):
            first = self._running[queue].first
            if not first and self._waiting[queue].first and self._waiting[queue].first.paused:
                first = self._waiting[queue].first
            if not first:
                continue
            age = now - max(first.began, self._last_end[queue])
            # Naps grow with the wait, so they add a few percent to it and cost next to no CPU.
            waited = min(age, now - self._paused_at[queue]) if first.paused else age
            nap = min(waited / 32 + 20e-6, LONGEST_NAP if nap < 0 else nap)
            # With more behind it the device has no gap to fear.
            if not (self.polite or first.next) and first.seconds < FORESEEABLE_SECONDS:
                left = first.seconds - age
                if queue >= WORK_QUEUES and first.seconds < SHORT_TRANSFER_SECONDS:
                    left = 0
                if left > LEAD_SECONDS:
                    nap = min(nap, left - LEAD_SECONDS + 1e-6)
                elif age < first.seconds + 2 * LEAD_SECONDS:
                    spins = True
                    near |= not first.done and left < WAKING_SECONDS
        if near != shared_get(&self.near):
            shared_swap(&self.near, near)
            if near and not shared_get(&self.quiet):
                self.wake_keeper()
        return 0 if spins else nap

    cdef void _fail_copies(self, Line* line, int status) noexcept nogil:
        """Lets the threads go that wait in `copy`."""
        cdef Submission* before = NULL
        cdef Submission* submission = line.first
        while submission:
            if submission.done:
                pop(line, before)
                self.abandon(submission)
                submission.status = status
                PyThread_release_lock(submission.done)
            else:
                before = submission
            submission = before.next if before else line.first

    cdef void _free_dropped(self) noexcept nogil:
        cdef Series* series
        cdef Series* following
        if not shared_get(&self._dropped):
            return
        series = <Series*><intptr_t>shared_swap(&self._dropped, 0)
        while series:
            following = series.dropped
            if series.recorded:
                self.forget(self._unlink(series))
            free(series)
            series = following

    cdef void* _unlink(self, Series* series) noexcept nogil:
        cdef void* recorded = series.recorded
        if series.previous:
            series.previous.next = series.next
        else:
            self._recorded = series.next
        if series.next:
            series.next.previous = series.previous
        series.recorded = NULL
        return recorded


def clock():
    """The clock of a submission's times."""
    return clock_seconds()
