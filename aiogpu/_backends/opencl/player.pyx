"""Plays batches into in-order OpenCL queues: one event and one flush for each."""

from cpython.pythread cimport (
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, realloc

from aiogpu._core.player cimport (
    ALL_QUEUES,
    ENTIRE,
    LOCAL,
    STEP_COPY,
    STEP_FILL,
    STEP_LAUNCH,
    STEP_REPLAY,
    STEP_WRITE,
    WORK_QUEUES,
    Access,
    Allocation,
    Code,
    Player,
    Series,
    Step,
    Storage,
    Submission,
    fills_allocation,
    load,
    offset_of,
    size_of,
)

include "functions.pxi"
include "sub_buffers.pxi"

cdef enum:
    OUT_OF_HOST_MEMORY = -6
    INVALID_OPERATION = -59
    NO_COMMAND_BUFFER = 2  # ours: the driver's command buffers don't take one of the kernels

NO_COMMAND_BUFFER_STATUS = NO_COMMAND_BUFFER

cdef struct Parameter:
    int64_t offset  # of a value in the step's data; -1 for anything else
    size_t size

cdef struct Kernel:
    Handle handle
    Handle program
    char* name
    int count
    Parameter* parameters

cdef struct Ticket:  # of a submission, or of a command buffer
    Handle handle  # its last event, or the command buffer
    Handles memories  # sub-buffers that were made for it alone
    Handles others  # each entry's first and last event while timing, or the buffer's kernels


cdef class OpenCLCode(Code):
    cdef Kernel kernel
    cdef bytes name

    def __cinit__(self, size_t handle, size_t program, bytes name not None, list parameters):
        """Each parameter is a value's offset and size, or None."""
        self.name = name
        self.kernel = Kernel(<Handle>handle, <Handle>program, name, len(parameters), NULL)
        self.kernel.parameters = <Parameter*>calloc(len(parameters) + 1, sizeof(Parameter))
        if not self.kernel.parameters:
            raise MemoryError
        for index, value in enumerate(parameters):
            self.kernel.parameters[index].offset = value[0] if value else -1
            self.kernel.parameters[index].size = value[1] if value else 0
        self.pointer = &self.kernel

    def __dealloc__(self):
        free(self.kernel.parameters)


cdef class OpenCLPlayer(Player):
    cdef Functions cl
    cdef Handle context, device
    cdef Handle handles[2][ALL_QUEUES]  # plain ones, and slower ones that can time work
    cdef int64_t max_pattern
    cdef bint keeps_sub_buffers, fills_fail, polls_synchronise, commands_take_properties
    # Where calls go now: a queue, or else a command buffer.
    cdef Handle queue, buffer
    cdef Ticket* ticket
    cdef bint wants_events
    cdef Handle first, last  # events of the present step
    cdef uint32_t points[2]  # in a command buffer: the latest command, and the one being added
    cdef uint32_t after  # 1 once it has a command

    def __init__(self, look_up, size_t context, size_t device, int64_t max_pattern, quirks,
                 extension, bint polite):
        """`extension` is the version of `cl_khr_command_buffer`, if it is to be used."""
        # NVIDIA's enqueue blocks after about 340 unfinished commands.
        Player.__init__(self, WORK_QUEUES, 300, quirks.queues_share_objects, polite)
        load_functions(&self.cl, look_up, extension is not None)
        self.context, self.device, self.max_pattern = <Handle>context, <Handle>device, max_pattern
        self.keeps_sub_buffers = quirks.keeps_sub_buffers
        self.fills_fail = quirks.fills_fail
        self.polls_synchronise = quirks.polls_synchronise
        self.commands_take_properties = extension is not None and extension >= (0, 9, 5)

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
            handle = kept_sub_buffer(&self.cl, &allocation.storage, offset, size, &status)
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
                self.wants_events = timed or submission.played == last and step.kind != STEP_REPLAY
                status, submission.refused = self.play_step(step), 1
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
        cdef int index, state = 0
        cdef Handle event
        cdef uint64_t time
        cdef int status = self.cl.clGetEventInfo(
            ticket.handle, EVENT_COMMAND_EXECUTION_STATUS, sizeof(state), &state, NULL
        )
        if not status and not state and not self.polls_synchronise:
            status = self.cl.clWaitForEvents(1, &ticket.handle)  # returns at once
        if status or state < 0:
            self.lose(status or state)
        if status or state:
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
        return status

    cdef Handle* event(self) noexcept nogil:
        """Where the next call puts its event. A step's first and last are kept."""
        if not self.wants_events:
            return NULL
        if self.last and self.first:
            self.cl.clReleaseEvent(self.last)
        elif self.last:
            self.first = self.last
        self.last = NULL
        return &self.last

    cdef void release_events(self) noexcept nogil:
        if self.first:
            self.cl.clReleaseEvent(self.first)
        if self.last:
            self.cl.clReleaseEvent(self.last)
        self.first = self.last = NULL

    cdef int play_step(self, Step* step) noexcept nogil:
        cdef Access* first = step.accesses
        if step.kind == STEP_LAUNCH:
            return self.launch(step)
        if step.kind == STEP_REPLAY:
            return self.replay(<Series*>step.code)
        if step.kind == STEP_FILL:
            return self.fill(first, step.data, step.data_size)
        if step.kind == STEP_WRITE:
            return self.write(first, step.data, step.data_size)
        if step.kind != STEP_COPY:
            return 0
        if first.place.storage.address:
            return self.write(first + 1, address_of(first), size_of(first))
        if first[1].place.storage.address:
            return self.cl.clEnqueueReadBuffer(
                self.queue, memory_of(first), 0, offset_of(first), size_of(first),
                address_of(first + 1), 0, NULL, self.event(),
            )
        return self.copy_range(
            memory_of(first), offset_of(first), memory_of(first + 1), offset_of(first + 1),
            size_of(first),
        )

    cdef int launch(self, Step* step) noexcept nogil:
        cdef Kernel* kernel = <Kernel*>step.code
        cdef Handle memory, handle = kernel.handle
        cdef Access* access = step.accesses
        cdef Parameter* parameter
        cdef size_t[3] items = [step.items[0], step.items[1], step.items[2]]
        cdef size_t[3] local = [step.local[0], step.local[1], step.local[2]]
        cdef size_t* group = &local[0] if local[0] else NULL
        cdef int index, status = 0
        if self.buffer:
            # PoCL 3.1 reads a kernel's arguments at replay, so each command has its own kernel.
            if not add(&self.ticket.others, NULL):
                return OUT_OF_HOST_MEMORY
            handle = self.cl.clCreateKernel(kernel.program, kernel.name, &status)
            self.ticket.others.items[self.ticket.others.count - 1] = handle
        for index in range(kernel.count):
            parameter = &kernel.parameters[index]
            if status:
                break
            if parameter.offset >= 0:
                status = self.cl.clSetKernelArg(
                    handle, index, parameter.size, step.data + parameter.offset
                )
                continue
            if access.flags & LOCAL:
                status = self.cl.clSetKernelArg(handle, index, access.end, NULL)
            elif not access.place:
                status = self.cl.clSetKernelArg(handle, index, sizeof(Handle), NULL)
            else:
                memory = self.argument(access, &status)
                status = status or self.cl.clSetKernelArg(handle, index, sizeof(Handle), &memory)
            access += 1
        if status:
            return status
        if not self.buffer:
            return self.cl.clEnqueueNDRangeKernel(
                self.queue, handle, step.dimensions, NULL, items, group, 0, NULL, self.event()
            )
        status = self.added(self.cl.clCommandNDRangeKernelKHR(
            self.buffer, NULL, NULL, handle, step.dimensions, NULL, items, group,
            self.after, self.earlier(), &self.points[1], NULL,
        ))
        return NO_COMMAND_BUFFER if status == INVALID_OPERATION else status

    cdef Handle argument(self, Access* access, int* status) noexcept nogil:
        """The memory object that gives a kernel this range."""
        cdef Storage* storage = access.place.storage
        cdef int64_t size = 256, room = access.place.capacity - access.start
        cdef Handle made
        if fills_allocation(access):
            return memory_of(access)
        if access.flags & ENTIRE:
            return kept_sub_buffer(&self.cl, storage, offset_of(access), room, status)
        if self.keeps_sub_buffers:
            while size < size_of(access):
                size *= 2
            return kept_sub_buffer(&self.cl, storage, offset_of(access), min(size, room), status)
        if not add(&self.ticket.memories, NULL):
            status[0] = OUT_OF_HOST_MEMORY
            return NULL
        made = sub_buffer(&self.cl, storage, offset_of(access), size_of(access), status)
        self.ticket.memories.items[self.ticket.memories.count - 1] = made
        return made

    cdef int write(self, Access* target, char* source, int64_t size) noexcept nogil:
        return self.cl.clEnqueueWriteBuffer(
            self.queue, memory_of(target), 0, offset_of(target), size, source, 0, NULL, self.event()
        )

    cdef int copy_range(
        self, Handle source, size_t start, Handle target, size_t to, size_t size
    ) noexcept nogil:
        if not self.buffer:
            return self.cl.clEnqueueCopyBuffer(
                self.queue, source, target, start, to, size, 0, NULL, self.event()
            )
        if self.commands_take_properties:
            return self.added((<NewCopyCommand>self.cl.clCommandCopyBufferKHR)(
                self.buffer, NULL, NULL, source, target, start, to, size,
                self.after, self.earlier(), &self.points[1], NULL,
            ))
        return self.added((<OldCopyCommand>self.cl.clCommandCopyBufferKHR)(
            self.buffer, NULL, source, target, start, to, size,
            self.after, self.earlier(), &self.points[1], NULL,
        ))

    cdef int fill_range(
        self, Handle memory, char* pattern, size_t length, size_t start, size_t size
    ) noexcept nogil:
        if not self.buffer:
            return self.cl.clEnqueueFillBuffer(
                self.queue, memory, pattern, length, start, size, 0, NULL, self.event()
            )
        if self.commands_take_properties:
            return self.added((<NewFillCommand>self.cl.clCommandFillBufferKHR)(
                self.buffer, NULL, NULL, memory, pattern, length, start, size,
                self.after, self.earlier(), &self.points[1], NULL,
            ))
        return self.added((<OldFillCommand>self.cl.clCommandFillBufferKHR)(
            self.buffer, NULL, memory, pattern, length, start, size,
            self.after, self.earlier(), &self.points[1], NULL,
        ))

    cdef int fill(self, Access* target, char* pattern, int64_t length) noexcept nogil:
        """OpenCL fills with an aligned pattern of 2**n bytes. Others are laid once and doubled."""
        cdef Handle memory = memory_of(target)
        cdef int64_t start = offset_of(target), total = size_of(target), done = 0, size
        cdef char[4] word
        cdef int index, status = 0
        if self.fills_fail:
            status, done = self.write(target, pattern, length), length
        elif self.max_pattern % length == 0 and start % length == 0:
            if length < 4 and start % 4 == 0 and total % 4 == 0:
                for index in range(4):  # CPU drivers store one pattern at a time
                    word[index] = pattern[index % length]
                return self.fill_range(memory, word, 4, start, total)
            return self.fill_range(memory, pattern, length, start, total)
        while done < length and not status:
            size = self.max_pattern
            while (start + done) % size or done + size > length:
                size //= 2
            status = self.fill_range(memory, pattern + done, size, start + done, size)
            done += size
        while done < total and not status:
            size = min(done, total - done)
            status = self.copy_range(memory, start, memory, start + done, size)
            done += size
        return status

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
        cdef int index, status = 0
        for index in range(series.count):
            status = status or self.play_step(series.entries[index].step)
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

    cdef uint32_t* earlier(self) noexcept nogil:
        # Early versions don't promise that recorded commands keep their order by themselves.
        return &self.points[0] if self.after else NULL

    cdef int added(self, int status) noexcept nogil:
        self.points[0], self.after = self.points[1], 1
        return status


cdef inline Handle memory_of(Access* access) noexcept nogil:
    return <Handle><size_t>access.place.storage.handle


cdef inline char* address_of(Access* access) noexcept nogil:
    return access.place.storage.address + offset_of(access)
