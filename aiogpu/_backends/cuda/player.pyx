"""Plays batches into CUDA streams, with one event for each.

A queue is a stream for each hardware priority, joined so that its batches still end in turn.
The statuses that leave this module are CUDA's, negated.
"""

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from aiogpu._core.player cimport (
    ALL_QUEUES,
    EMPTY,
    GATHER_GROUP,
    PAUSED,
    STEP_COPY,
    STEP_FILL,
    STEP_LAUNCH_INDIRECT,
    STEP_REPLAY,
    STEP_STRIDED_COPY,
    STEP_STRIDED_FILL,
    STEP_WRITE,
    WORK_QUEUES,
    Access,
    Box,
    Code,
    Gather,
    Player,
    Series,
    Side,
    Step,
    Submission,
    clock_seconds,
    gather_of,
    is_launch,
    load,
    play_strided,
    shared_get,
    shared_swap,
    side_of,
    size_of,
    spin_once,
)

include "functions.pxi"
include "encoder.pxi"

cdef enum:
    LEVELS = 6  # of priority, at most
    SPARE_TICKETS = 64

cdef double SPIN_SECONDS = 200e-6  # of a thread that waits for another library's stream

NOT_IN_A_GRAPH_STATUS = -NOT_IN_A_GRAPH


cdef class CudaPlayer(Encoder):
    cdef Handle streams[ALL_QUEUES][LEVELS]
    cdef Handle latest[ALL_QUEUES]
    cdef int lowest, levels
    cdef bint entered
    cdef Ticket* spare[SPARE_TICKETS]
    cdef int spare_count
    # CUDA gives only the time between two events, as a float. So each is measured from a near one.
    cdef Handle epoch
    cdef double epoch_seconds
    cdef int64_t prints

    def __init__(self, look_up, size_t context, int lowest, int highest, int branches, bint polite):
        # A launch blocks after 1,021 unfinished ones.
        Player.__init__(self, WORK_QUEUES, 900, True, polite)
        load_functions(&self.cu, look_up)
        self.context, self.lowest = <Handle>context, lowest
        self.levels = max(1, min(lowest - highest + 1, LEVELS))
        self.branches = max(1, min(branches, MOST_BRANCHES))
        self.nests_pitches = self.boxes_within_one = self.boxes_on_any_queue = True

    @property
    def stream_handles(self):
        cdef int queue, level
        found = [<size_t>self.streams[queue][level] for queue in range(ALL_QUEUES)
                 for level in range(LEVELS)]
        return [handle for handle in found if handle]

    def hardware_priority(self, int64_t priority):
        return self.lowest - self.level_of(priority)

    def expect_printing(self):
        shared_swap(&self.prints, 1)

    def release_events(self):
        with nogil:
            while self.spare_count:
                self.spare_count -= 1
                self.free_ticket(self.spare[self.spare_count])
            if self.epoch:
                self.cu.cuEventDestroy(self.epoch)
                self.epoch = NULL

    def follow(self, size_t stream, size_t other):
        cdef Handle event = NULL
        cdef int status
        with nogil:
            status = self.enter() or self.cu.cuEventCreate(&event, EVENT_DISABLE_TIMING)
            status = status or self.join(<Handle>stream, <Handle>other, event)
            if event:
                self.cu.cuEventDestroy(event)
        return -status

    def wait_for(self, size_t stream):
        cdef double until = clock_seconds() + (0 if self.polite else SPIN_SECONDS)
        cdef Handle event = NULL
        cdef int status
        with nogil:
            status = self.enter() or self.cu.cuEventCreate(
                &event, EVENT_DISABLE_TIMING | EVENT_BLOCKING_SYNC
            )
            status = status or self.cu.cuEventRecord(event, <Handle>stream) or NOT_READY
            while status == NOT_READY and clock_seconds() < until:
                spin_once(False)
                status = self.cu.cuEventQuery(event)
            if status == NOT_READY:
                status = self.cu.cuEventSynchronize(event)
            if event:
                self.cu.cuEventDestroy(event)
        return -status

    cdef int enter(self) noexcept nogil:
        """In the usual mode, our calls would spoil a graph that another thread is capturing."""
        cdef int mode = CAPTURE_MODE_RELAXED
        return (
            self.cu.cuCtxSetCurrent(self.context)
            or self.cu.cuThreadExchangeStreamCaptureMode(&mode)
        )

    cdef int submit(self, Submission* submission) noexcept nogil:
        cdef int status, last = submission.count - 1
        cdef Ticket* ticket
        cdef Handle* times
        cdef Step* step
        while last >= 0 and not submission.entries[last].step:
            last -= 1
        if last < 0 and not submission.ticket:
            return 0
        submission.refused = submission.count - submission.played
        status = self.begin(submission)
        if status and not (submission.played or submission.paused):
            self.recycle(submission)
            submission.ticket = NULL
            return -status
        ticket = self.ticket = <Ticket*>submission.ticket
        self.queue, self.counts = submission.queue, self.mailbox + 4 * submission.queue
        # The stream is in order, so levels need no barriers.
        while not status and submission.played <= last:
            step = submission.entries[submission.played].step
            if step:
                if step != ticket.paused:  # which may have failed meanwhile
                    ticket.counting = ticket.resume = 0
                times = ticket.times + 2 * submission.played if ticket.times else NULL
                status = self.play_timed(step, times) if times else self.play_step(step)
                ticket.paused = step if status == PAUSED else NULL
                if status:
                    submission.refused = 1
                    return PAUSED if status == PAUSED else -status
            submission.played += 1
        status = status or self.cu.cuEventRecord(ticket.event, self.stream)
        if status:
            self.lose(-status)  # there is no telling any more when its work ends
        return 0

    cdef bint has_ended(self, Submission* submission) noexcept nogil:
        cdef Ticket* ticket = <Ticket*>submission.ticket
        cdef int status = self.cu.cuEventQuery(ticket.event)
        if not status and shared_get(&self.prints):
            status = self.cu.cuEventSynchronize(ticket.event)  # only a wait flushes `printf`
        if status and status != NOT_READY:
            self.lose(-status)
        if not status and ticket.times:
            self.read_times(ticket, submission.times)
        return not status

    cdef void recycle(self, Submission* submission) noexcept nogil:
        cdef Ticket* ticket = <Ticket*>submission.ticket
        if ticket and not ticket.times and self.spare_count < SPARE_TICKETS:
            self.spare[self.spare_count] = ticket
            self.spare_count += 1
        elif ticket:
            self.free_ticket(ticket)

    cdef void abandon(self, Submission* submission) noexcept nogil:
        self.recycle(submission)  # an event may be recorded again, or destroyed, at any time

    cdef void free_ticket(self, Ticket* ticket) noexcept nogil:
        cdef int index
        for index in range(ticket.count):
            if ticket.times[index]:
                self.cu.cuEventDestroy(ticket.times[index])
        if ticket.event:
            self.cu.cuEventDestroy(ticket.event)
        free(ticket.times)
        free(ticket)

    cdef inline int level_of(self, int64_t priority) noexcept nogil:
        """All negative priorities share the lowest."""
        return <int>min(max(priority, -1), self.levels - 2) + 1

    cdef int begin(self, Submission* submission) noexcept nogil:
        cdef int status = 0, level = self.level_of(submission.priority)
        cdef Handle* stream = &self.streams[submission.queue][level]
        cdef Handle* latest = &self.latest[submission.queue]
        if not self.entered:
            status = self.enter()
            self.entered = not status
        if not status and not stream[0]:
            status = self.cu.cuStreamCreateWithPriority(
                stream, STREAM_NON_BLOCKING, self.lowest - level
            )
        if not status and not submission.ticket:
            status = self.take_ticket(submission)
        if not status and latest[0] and latest[0] != stream[0]:
            status = self.join(stream[0], latest[0], (<Ticket*>submission.ticket).event)
        if not status:
            self.stream = latest[0] = stream[0]
        return status

    cdef int join(self, Handle stream, Handle other, Handle event) noexcept nogil:
        return self.cu.cuEventRecord(event, other) or self.cu.cuStreamWaitEvent(stream, event, 0)

    cdef int take_ticket(self, Submission* submission) noexcept nogil:
        cdef Ticket* ticket
        cdef int status = 0
        if self.spare_count:
            self.spare_count -= 1
            ticket = self.spare[self.spare_count]
            ticket.paused = NULL
        else:
            ticket = <Ticket*>calloc(1, sizeof(Ticket))
            if not ticket:
                return OUT_OF_MEMORY
            status = self.cu.cuEventCreate(&ticket.event, EVENT_DISABLE_TIMING)
        if not status and submission.times:
            ticket.times = <Handle*>calloc(2 * submission.count, sizeof(Handle))
            ticket.count = 2 * submission.count if ticket.times else 0
            status = 0 if ticket.times else OUT_OF_MEMORY
        if status:
            self.free_ticket(ticket)
        else:
            submission.ticket = ticket
        return status

    cdef int play_timed(self, Step* step, Handle* events) noexcept nogil:
        cdef int status = 0 if self.ticket.counting else (
            self.cu.cuEventCreate(&events[0], 0)
            or self.cu.cuEventCreate(&events[1], 0)
            or self.cu.cuEventRecord(events[0], self.stream)
        )
        status = status or self.play_step(step)
        if not status:  # if this fails, the step merely has no time
            self.cu.cuEventRecord(events[1], self.stream)
        return status

    cdef void read_times(self, Ticket* ticket, double* times) noexcept nogil:
        cdef float milliseconds = 0
        cdef Handle event
        cdef int index
        for index in range(ticket.count):
            event = ticket.times[index]
            if not event:
                continue
            if self.cu.cuEventElapsedTime(&milliseconds, self.epoch or event, event):
                continue
            # Events on other streams may be earlier, and a time must be positive.
            times[index] = (self.epoch_seconds or 1e4) + milliseconds * 1e-3
            if index % 2 == 0 and (not self.epoch or milliseconds > 100):
                ticket.times[index], self.epoch = self.epoch, event
                self.epoch_seconds = times[index]
