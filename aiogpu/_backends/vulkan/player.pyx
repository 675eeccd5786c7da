"""Plays batches into Vulkan queues: one submit and one fence for each."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memset

from aiogpu._core.player cimport (
    ADDRESS_SHIFT,
    ALL_QUEUES,
    DETAIL_SHIFT,
    DOWNLOAD_QUEUE,
    INLINE,
    LINEAR,
    LIST,
    NORMALIZED,
    SAMPLER_CODES,
    SCRATCH_SIZE,
    STEP_COPY,
    STEP_FILL,
    STEP_LAUNCH,
    STEP_LAUNCH_AT,
    STEP_LAUNCH_INDIRECT,
    STEP_PREPARE,
    STEP_REPLAY,
    STEP_STRIDED_COPY,
    STEP_STRIDED_FILL,
    STEP_WRITE,
    UPLOAD_QUEUE,
    WORK_QUEUES,
    Access,
    Allocation,
    Axis,
    Box,
    Code,
    Entry,
    Place,
    Player,
    Region,
    Series,
    Side,
    Step,
    Storage,
    Submission,
    Texture,
    copy_texels,
    global_offset,
    is_launch,
    load,
    offset_of,
    play_strided,
    side_of,
    size_of,
)

include "functions.pxi"
include "code.pxi"
include "commands.pxi"
include "launches.pxi"
include "encoder.pxi"

cdef enum:
    MOST_TIMED = 512  # entries of one submission


cdef class VulkanPlayer(Encoder):
    """A submission's ticket is its first `Commands`, which has the fence and the timestamps."""

    cdef Handle handles[ALL_QUEUES]
    cdef double tick_seconds
    cdef uint64_t tick_mask  # 0 if the device has no timestamps
    cdef Handle* buffers  # of the submission that is being recorded
    cdef int buffer_count, buffer_room

    def __init__(self, look_up, size_t device, list queues, tuple transfer_queues,
                 tuple command_pools, bint pushes, int tick_bits, double tick_seconds, allocate,
                 load_box_copy, list formats, bint is_cpu, bint polite):
        """`allocate` takes a size and gives host memory, and `load_box_copy` gives the code of
        box.comp. Either may give a result code instead, and keeps what it has made."""
        Player.__init__(self, len(queues), 4096, True, polite)
        load_functions(&self.vk, look_up, pushes)
        self.device, self.allocate = <Handle>device, allocate
        self.load_box_copy, self.boxes_within_one = load_box_copy, True
        self.wide_row = 64 if is_cpu else 64 << 10
        for index in range(min(len(formats), MOST_FORMATS)):
            self.formats[index] = formats[index]
        for index in range(self.queues):
            self.handles[index] = <Handle><size_t>queues[index]
        self.handles[<int>UPLOAD_QUEUE] = <Handle><size_t>transfer_queues[0]
        self.handles[<int>DOWNLOAD_QUEUE] = <Handle><size_t>transfer_queues[1]
        self.command_pools[0], self.command_pools[1] = command_pools
        self.tick_mask, self.tick_seconds = (<object>1 << tick_bits) - 1, tick_seconds

    def __dealloc__(self):
        free(self.buffers)

    def close(self):
        Player.close(self)
        with nogil:
            self.destroy_all()

    cdef int submit(self, Submission* submission) noexcept nogil:
        cdef SubmitInfo info = SubmitInfo(SUBMIT_INFO, NULL, 0, NULL, NULL, 0, NULL, 0, NULL)
        cdef int index, status
        for index in range(submission.count):
            if submission.entries[index].step:
                break
        else:
            return 0
        self.buffer_count = 0
        status = self.record(submission)
        cdef Commands* ticket = <Commands*>submission.ticket
        status = status or self.prepare_fence(ticket)
        if not status:
            info.count, info.buffers = self.buffer_count, self.buffers
            status = self.vk.vkQueueSubmit(self.handles[submission.queue], 1, &info, ticket.fence)
        if status:
            self.put_back(ticket)
            submission.ticket, submission.refused = NULL, submission.count
        else:
            submission.played, ticket.signalled = submission.count, True
        return status

    cdef bint has_ended(self, Submission* submission) noexcept nogil:
        cdef Commands* ticket = <Commands*>submission.ticket
        cdef int status = self.vk.vkGetFenceStatus(self.device, ticket.fence)
        if status < 0:
            self.lose(status)  # there is no telling any more what the device has finished with
        if not status and self.is_timed(submission):
            self.read_times(submission, ticket.timestamps)
        return not status

    cdef void recycle(self, Submission* submission) noexcept nogil:
        cdef Commands* ticket
        self.put_back(<Commands*>submission.ticket)
        if self._submissions or not submission.ticket or submission.queue >= WORK_QUEUES:
            return
        # While the device is idle, so that the next lone request doesn't wait for it.
        if self.begin(False, ONE_TIME_SUBMIT):
            ticket = self.commands
            self.end(ERROR_OUT_OF_HOST_MEMORY)
        else:
            ticket, self.commands = self.commands, NULL
            ticket.begun = True
            self.prepare_fence(ticket)
        self.put_back(ticket)

    cdef void forget(self, void* recorded) noexcept nogil:
        self.put_back(<Commands*>recorded)

    cdef int record(self, Submission* submission) noexcept nogil:
        cdef bint timed = self.is_timed(submission)
        cdef Entry* entry
        cdef Series* series
        cdef Commands* latest
        cdef int index, status = 0, level = 0
        for index in range(submission.count):
            series = native_series(&submission.entries[index])
            if series and not series.recorded:
                status = status or self.record_series(series)
        status = status or self.begin(submission.queue >= WORK_QUEUES, ONE_TIME_SUBMIT)
        submission.ticket = latest = self.commands
        if timed and not status:
            status = self.reset_timestamps(latest, 2 * submission.count)
        for index in range(submission.count):
            entry = &submission.entries[index]
            if status:
                break
            if entry.level != level and entry.step:
                level = entry.level
                self.barrier()
            if timed:
                self.stamp(submission, 2 * index)
            series = native_series(entry)
            if series:
                # Barriers reach across command buffers, as long as they are submitted in order.
                status = self.finish(0, not (index or level or timed))
                status = status or self.add_buffer((<Commands*>series.recorded).handle)
                if not status and (timed or index + 1 < submission.count):
                    status = self.begin(False, ONE_TIME_SUBMIT)
                    latest.next = self.commands
                    latest = self.commands
            elif entry.step:
                status = self.encode(entry.step)
            if timed and not status:
                self.stamp(submission, 2 * index + 1)
        return self.finish(status, False) if self.commands else status

    cdef int record_series(self, Series* series) noexcept nogil:
        cdef int status = self.begin(False, SIMULTANEOUS_USE)
        cdef Commands* commands = self.commands
        status = self.end(status or self.encode_series(series))
        if status:
            self.put_back(commands)
        else:
            self.remember(series, commands)
        return status

    cdef int finish(self, int status, bint empty) noexcept nogil:
        cdef Handle handle = self.commands.handle
        status = self.end(status)
        return status if status or empty else self.add_buffer(handle)

    cdef int add_buffer(self, Handle handle) noexcept nogil:
        cdef Handle* grown
        if self.buffer_count == self.buffer_room:
            grown = <Handle*>realloc(self.buffers, (2 * self.buffer_room + 8) * sizeof(Handle))
            if not grown:
                return ERROR_OUT_OF_HOST_MEMORY
            self.buffers, self.buffer_room = grown, 2 * self.buffer_room + 8
        self.buffers[self.buffer_count] = handle
        self.buffer_count += 1
        return 0

    cdef int prepare_fence(self, Commands* ticket) noexcept nogil:
        cdef FenceCreateInfo info = FenceCreateInfo(FENCE_CREATE_INFO, NULL, 0)
        cdef int status = 0
        if not ticket.fence:
            return self.vk.vkCreateFence(self.device, &info, NULL, &ticket.fence)
        if ticket.signalled:
            status = self.vk.vkResetFences(self.device, 1, &ticket.fence)
            ticket.signalled = status != 0
        return status

    cdef bint is_timed(self, Submission* submission) noexcept nogil:
        return (
            submission.times != NULL
            and self.tick_mask != 0
            and submission.queue < WORK_QUEUES
            and submission.count <= MOST_TIMED
        )

    cdef int reset_timestamps(self, Commands* ticket, int count) noexcept nogil:
        cdef QueryPoolCreateInfo info = QueryPoolCreateInfo(
            QUERY_POOL_CREATE_INFO, NULL, 0, QUERY_TYPE_TIMESTAMP, 2 * MOST_TIMED, 0
        )
        cdef int status = 0
        if not ticket.timestamps:
            status = self.vk.vkCreateQueryPool(self.device, &info, NULL, &ticket.timestamps)
        if not status:
            self.vk.vkCmdResetQueryPool(ticket.handle, ticket.timestamps, 0, count)
        return status

    cdef void stamp(self, Submission* submission, int index) noexcept nogil:
        cdef Object pool = (<Commands*>submission.ticket).timestamps
        self.vk.vkCmdWriteTimestamp(self.commands.handle, STAGE_BOTTOM, pool, index)

    cdef void read_times(self, Submission* submission, Object pool) noexcept nogil:
        cdef uint64_t[2 * MOST_TIMED] ticks
        cdef int index, count = 2 * submission.count
        if self.vk.vkGetQueryPoolResults(
            self.device, pool, 0, count, count * sizeof(uint64_t), ticks, 8, QUERY_RESULT_64
        ):
            return
        for index in range(count):  # the counter may wrap
            submission.times[index] = self.tick_seconds * (
                <double>ticks[0] + <double>((ticks[index] - ticks[0]) & self.tick_mask)
            )


cdef inline Series* native_series(Entry* entry) noexcept nogil:
    if entry.step and entry.step.kind == STEP_REPLAY and (<Series*>entry.step.code).native:
        return <Series*>entry.step.code
    return NULL
