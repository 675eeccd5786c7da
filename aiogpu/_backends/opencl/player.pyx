"""Plays batches into in-order OpenCL queues: one event and one flush for each."""

from cpython.pythread cimport (
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memset

from aiogpu._core.player cimport (
    ADDRESS_SHIFT,
    ALL_QUEUES,
    DETAIL_SHIFT,
    ENTIRE,
    GATHER_GROUP,
    LINEAR,
    LOCAL,
    NORMALIZED,
    PAUSED,
    SAMPLER,
    SAMPLER_CODES,
    SCRATCH_SIZE,
    STEP_COPY,
    STEP_FILL,
    STEP_LAUNCH_AT,
    STEP_LAUNCH_INDIRECT,
    STEP_REPLAY,
    STEP_STRIDED_COPY,
    STEP_STRIDED_FILL,
    STEP_WRITE,
    TEXELS,
    WORK_QUEUES,
    WRITES,
    Access,
    Allocation,
    Axis,
    Box,
    Code,
    Gather,
    Player,
    Region,
    Series,
    Side,
    Step,
    Storage,
    Submission,
    Texture,
    copy_texels,
    fills_allocation,
    gather_of,
    global_offset,
    is_launch,
    load,
    offset_of,
    play_strided,
    side_of,
    size_of,
)

include "functions.pxi"
include "sub_buffers.pxi"
include "copies.pxi"
include "launches.pxi"


cdef class OpenCLPlayer(Launcher):
    cdef Handle device
    cdef Handle handles[2][ALL_QUEUES]  # plain ones, and slower ones that can time work

    def __init__(self, look_up, size_t context, size_t device, size_t first_uses,
                 int64_t max_pattern, quirks, extension, list formats, bint polite):
        """`extension` is the version of `cl_khr_command_buffer`, if it is to be used."""
        # NVIDIA's enqueue blocks after about 340 unfinished commands.
        Player.__init__(self, WORK_QUEUES, 300, quirks.queues_share_objects, polite)
        load_functions(&self.cl, look_up, extension is not None)
        self.context, self.device, self.max_pattern = <Handle>context, <Handle>device, max_pattern
        self.first_uses = <Handle>first_uses
        self.keeps_sub_buffers = quirks.keeps_sub_buffers
        self.copies_texels = quirks.copies_texels
        self.copies_first_layer = quirks.copies_first_layer
        self.fills_fail = quirks.fills_fail
        self.polls_synchronise = quirks.polls_synchronise
        self.commands_take_properties = extension is not None and extension >= (0, 9, 5)
        self.nests_pitches = self.boxes_on_any_queue = self.gathers_on_device = True
        for index in range(min(len(formats), MOST_FORMATS)):
            self.formats[index] = formats[index]

    def __dealloc__(self):
        free(self.copied.items)

    def close(self):
        cdef int index
        Player.close(self)
        with nogil:
            for index in range(SAMPLER_CODES):
                if self.samplers[index]:
                    self.cl.clReleaseSampler(self.samplers[index])
                self.samplers[index] = NULL
            for index in range(ALL_QUEUES):
                if self.scratch[index].handle:
                    self.cl.clReleaseMemObject(<Handle><size_t>self.scratch[index].handle)
                self.scratch[index].handle = 0

    @property
    def queue_handles(self):
        """Those that were made, at first use. For when the thread has left."""
        cdef int timed, index
        found = [<size_t>self.handles[timed][index] for timed in range(2)
                 for index in range(ALL_QUEUES)]
        return [handle for handle in found if handle]

    def release_sub_buffers(self, Allocation allocation not None):
        with nogil:
            release_kept(&self.cl, &allocation.storage)

    def keep_sub_buffer(self, Allocation allocation not None, int64_t offset, int64_t size):
        """The status and the handle of one that goes with its allocation. For any thread."""
        cdef int status = 0
        cdef Handle handle
        with nogil:
            handle = self.kept_sub_buffer(&allocation.storage, offset, size, &status)
        return status, <size_t>handle

    cdef int submit(self, Submission* submission) noexcept nogil:
        cdef int status = 0, last = submission.count - 1
        cdef bint timed = submission.times != NULL
        cdef Step* step
        while last >= 0 and not submission.entries[last].step:
            last -= 1
        if last < 0 and not submission.ticket:
            return 0
        submission.refused = submission.count - submission.played
        status = self.begin(submission)
        # The queue is in order, so levels need no barriers.
        while not status and submission.played <= last:
            step = submission.entries[submission.played].step
            if step:
                if step != self.ticket.paused:  # which may have failed meanwhile
                    self.forget_counts(self.ticket)
                    self.ticket.resume = 0
                self.wants_events = timed or submission.played == last and step.kind != STEP_REPLAY
                status, submission.refused = self.play_step(step), 1
                self.ticket.paused = step if status == PAUSED else NULL
                if timed and not status:
                    self.ticket.others.items[2 * submission.played] = self.first
                    self.ticket.others.items[2 * submission.played + 1] = self.last
                    self.first = self.last = NULL
                elif not status:
                    self.ticket.handle, self.last = self.last, NULL
                self.release_events()
            submission.played += not status
        if status and submission.played <= last:
            return status
        if not status and not self.ticket.handle:
            status = self.cl.clEnqueueMarkerWithWaitList(self.queue, 0, NULL, &self.ticket.handle)
        status = status or self.cl.clFlush(self.queue)
        if status:
            self.lose(status)  # there is no telling any more what has been started
        return 0

    cdef bint has_ended(self, Submission* submission) noexcept nogil:
        cdef Ticket* ticket = <Ticket*>submission.ticket
        cdef int index
        cdef Handle event
        cdef uint64_t time
        if not self.is_complete(ticket.handle):
            return False
        for index in range(2 * submission.count if submission.times else 0):
            event, time = ticket.others.items[index], 0
            event = event if event else ticket.others.items[index | 1]
            if event:
                self.cl.clGetEventProfilingInfo(
                    event, PROFILING_COMMAND_START + (index & 1), sizeof(time), &time, NULL
                )
            submission.times[index] = time * 1e-9
        return True

    cdef void recycle(self, Submission* submission) noexcept nogil:
        if submission.ticket:
            self.free_ticket(<Ticket*>submission.ticket, self.cl.clReleaseEvent, True)

    cdef void abandon(self, Submission* submission) noexcept nogil:
        self.recycle(submission)  # the driver keeps an event for as long as it needs it

    cdef void forget(self, void* recorded) noexcept nogil:
        self.free_ticket(<Ticket*>recorded, self.cl.clReleaseCommandBufferKHR, False)

    cdef void free_ticket(self, Ticket* ticket, Release release, bint events) noexcept nogil:
        if ticket.handle:
            release(ticket.handle)
        self.forget_counts(ticket)
        release_all(&ticket.others, self.cl.clReleaseEvent if events else self.cl.clReleaseKernel)
        release_all(&ticket.memories, self.cl.clReleaseMemObject)
        free(ticket)

    cdef int begin(self, Submission* submission) noexcept nogil:
        cdef bint timed = submission.times != NULL
        cdef Handle* queue = &self.handles[timed][submission.queue]
        cdef int status = 0
        if not queue[0]:
            queue[0] = self.cl.clCreateCommandQueue(
                self.context, self.device, QUEUE_PROFILING_ENABLE if timed else 0, &status
            )
        if not status and not submission.ticket:
            self.ticket = <Ticket*>calloc(1, sizeof(Ticket))
            if not self.ticket:
                return OUT_OF_HOST_MEMORY
            while timed and self.ticket.others.count < 2 * submission.count:
                if not add(&self.ticket.others, NULL):
                    self.free_ticket(self.ticket, self.cl.clReleaseEvent, True)
                    return OUT_OF_HOST_MEMORY
            submission.ticket = self.ticket
        self.queue, self.ticket = queue[0], <Ticket*>submission.ticket
        self.queue_index = submission.queue
        return status

    cdef void release_events(self) noexcept nogil:
        if self.first:
            self.cl.clReleaseEvent(self.first)
        if self.last:
            self.cl.clReleaseEvent(self.last)
        self.first = self.last = NULL

    cdef int play_step(self, Step* step) noexcept nogil:
        cdef Access* first = step.accesses
        if is_launch(step):
            return self.launch(step)
        if step.kind == STEP_REPLAY:
            return self.replay(<Series*>step.code)
        if step.kind == STEP_FILL and first.place.storage.texture:
            return self.clear(side_of(first), step.data)
        if step.kind == STEP_FILL:
            return self.fill(side_of(first), size_of(first), step.data, step.data_size)
        if step.kind == STEP_WRITE:
            return self.write(side_of(first), step.data, step.data_size)
        if step.kind == STEP_COPY:
            return self.copy_bytes(side_of(first), side_of(first + 1), size_of(first))
        if step.kind == STEP_STRIDED_COPY or step.kind == STEP_STRIDED_FILL:
            return play_strided(self, step)
        return 0

    cdef int replay(self, Series* series) noexcept nogil:
        cdef int status = INVALID_OPERATION
        # A command buffer is tied to its queue, and PoCL refuses one while an earlier replay is
        # pending. The same steps then go one by one, and nothing has to wait.
        if series.native and self.queue == self.handles[0][0]:
            status = 0 if series.recorded else self.record(series)
            if status == NO_COMMAND_BUFFER and not series.insists:
                series.native, status = False, INVALID_OPERATION
            elif not status:
                status = self.cl.clEnqueueCommandBufferKHR(
                    0, NULL, (<Ticket*>series.recorded).handle, 0, NULL, self.event()
                )
        return self.play_series(series) if status == INVALID_OPERATION else status

    cdef int play_series(self, Series* series) noexcept nogil:
        cdef int status = 0
        while self.ticket.resume < series.count and not status:
            status = self.play_step(series.entries[self.ticket.resume].step)
            self.ticket.resume += not status
        return status

    cdef int record(self, Series* series) noexcept nogil:
        cdef Ticket* outer = self.ticket
        cdef Ticket* recorded = <Ticket*>calloc(1, sizeof(Ticket))
        cdef int status = 0
        if not recorded:
            return OUT_OF_HOST_MEMORY
        recorded.handle = self.cl.clCreateCommandBufferKHR(1, &self.queue, NULL, &status)
        self.ticket, self.buffer, self.after = recorded, recorded.handle, 0
        status = status or self.play_series(series)
        status = status or self.cl.clFinalizeCommandBufferKHR(self.buffer)
        self.ticket, self.buffer = outer, NULL
        if status:
            self.forget(recorded)
        else:
            self.remember(series, recorded)
        return status
