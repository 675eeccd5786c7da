# Launches: their arguments and their sizes.

cdef enum:
    MOST_FORMATS = 64

cdef int[4] ADDRESS_MODES = [0x1131, 0x1132, 0x1133, 0x1134]  # by the bits of a sampler's code

cdef struct Parameter:
    int64_t offset  # of a value in the step's data; -1 for anything else
    size_t size

cdef struct Kernel:
    Handle handle
    Handle program
    char* name
    int count
    Parameter* parameters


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


cdef class Launcher(Copier):
    cdef bint keeps_sub_buffers, copies_texels, polls_synchronise
    cdef Handle first_uses  # a queue on which each new sub-buffer is used once, or NULL
    cdef Handles copied  # for the present launch: accesses, each followed by its copy
    cdef Handle samplers[SAMPLER_CODES]
    cdef uint32_t formats[MOST_FORMATS][3]  # OpenCL's order and type for ours, and a texel's bytes

    cdef int launch(self, Step* step) noexcept nogil:
        cdef Kernel* kernel = <Kernel*>step.code
        cdef Handle memory, handle = kernel.handle
        cdef Access* access = step.accesses
        cdef Parameter* parameter
        cdef size_t[3] items = [step.items[0], step.items[1], step.items[2]]
        cdef size_t[3] local = [step.local[0], step.local[1], step.local[2]]
        cdef size_t* group = &local[0] if local[0] else NULL
        cdef size_t[3] start
        cdef size_t* offset = NULL
        cdef int index, status = 0, dimensions = step.dimensions
        cdef bint has_new_image = False
        if step.kind == STEP_LAUNCH_AT:
            offset = &start[0]
            for index in range(3):
                start[index] = global_offset(step)[index]
        elif step.kind == STEP_LAUNCH_INDIRECT:
            status = NO_COMMAND_BUFFER if self.buffer else self.read_counts(step)
            for index in range(0 if status else 3):
                items[index] = self.mailbox[4 * self.queue_index + index] * local[index]
                dimensions = max(dimensions, index + 1) if items[index] > 1 else dimensions
            if status or not (items[0] and items[1] and items[2]):
                return status
        if self.buffer:
            # PoCL 3.1 reads a kernel's arguments at replay, so each command has its own kernel.
            if not add(&self.ticket.others, NULL):
                return OUT_OF_HOST_MEMORY
            handle = self.cl.clCreateKernel(kernel.program, kernel.name, &status)
            self.ticket.others.items[self.ticket.others.count - 1] = handle
        self.copied.count = 0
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
            elif access.flags & SAMPLER:
                memory = self.sampler(access.flags >> DETAIL_SHIFT, &status)
                status = status or self.cl.clSetKernelArg(handle, index, sizeof(Handle), &memory)
            elif not access.place:
                status = self.cl.clSetKernelArg(handle, index, sizeof(Handle), NULL)
            else:
                if access.flags & TEXELS:
                    memory, has_new_image = self.view_texels(access, &status), True
                else:
                    memory = self.argument(access, &status)
                status = status or self.cl.clSetKernelArg(handle, index, sizeof(Handle), &memory)
            access += 1
        if status:
            return status
        if not self.buffer:
            # A texel buffer's image is a part of an allocation too, and this is its first use.
            if has_new_image and self.first_uses:
                PyThread_acquire_lock(keeping, 1)
            status = self.cl.clEnqueueNDRangeKernel(
                self.queue, handle, dimensions, offset, items, group, 0, NULL, self.event()
            )
            if has_new_image and self.first_uses:
                PyThread_release_lock(keeping)
            return status or self.copy_back()
        status = self.added(self.cl.clCommandNDRangeKernelKHR(
            self.buffer, NULL, NULL, handle, dimensions, offset, items, group,
            self.after, self.earlier(), &self.points[1], NULL,
        ))
        return NO_COMMAND_BUFFER if status == INVALID_OPERATION else status or self.copy_back()

    cdef Handle argument(self, Access* access, int* status) noexcept nogil:
        """The memory object that gives a kernel this range."""
        cdef Storage* storage = access.place.storage
        cdef int64_t size = 256, room = access.place.capacity - access.start
        cdef Handle made
        if fills_allocation(access):
            return memory_of(side_of(access))
        if access.flags & ENTIRE:
            return self.kept_sub_buffer(storage, offset_of(access), room, status)
        if self.keeps_sub_buffers:
            while size < size_of(access):
                size *= 2
            return self.kept_sub_buffer(storage, offset_of(access), min(size, room), status)
        made = sub_buffer(&self.cl, storage, offset_of(access), size_of(access), status)
        return self.own(made, status)

    cdef Handle kept_sub_buffer(
        self, Storage* storage, int64_t offset, int64_t size, int* status
    ) noexcept nogil:
        PyThread_acquire_lock(keeping, 1)
        cdef Handle handle = find_or_make(&self.cl, self.first_uses, storage, offset, size, status)
        PyThread_release_lock(keeping)
        return handle

    cdef Handle view_texels(self, Access* access, int* status) noexcept nogil:
        cdef uint32_t* format = self.formats[access.flags >> DETAIL_SHIFT]
        cdef Handle memory = memory_of(side_of(access))
        cdef ImageDescription description
        if offset_of(access) and self.copies_texels:
            memory = self.copy_of(access, status)
        elif offset_of(access):
            memory = self.argument(access, status)
        if status[0]:
            return NULL
        memset(&description, 0, sizeof(description))
        description.type, description.buffer = IMAGE1D_BUFFER, memory
        description.sizes[0] = size_of(access) // format[2]
        PyThread_acquire_lock(keeping, 1)
        memory = self.cl.clCreateImage(
            self.context, MEM_READ_WRITE, format, &description, NULL, status
        )
        PyThread_release_lock(keeping)
        return self.own(memory, status)

    cdef Handle copy_of(self, Access* access, int* status) noexcept nogil:
        cdef Handle made = self.own(
            self.cl.clCreateBuffer(self.context, MEM_READ_WRITE, size_of(access), NULL, status),
            status,
        )
        if access.flags & WRITES and not (add(&self.copied, access) and add(&self.copied, made)):
            status[0] = OUT_OF_HOST_MEMORY
        status[0] = status[0] or self.copy_range(
            memory_of(side_of(access)), offset_of(access), made, 0, size_of(access)
        )
        return made

    cdef inline int copy_back(self) noexcept nogil:
        cdef Access* access
        cdef int index, status = 0
        for index in range(0, self.copied.count, 2):
            access = <Access*>self.copied.items[index]
            status = status or self.copy_range(
                self.copied.items[index + 1], 0, memory_of(side_of(access)), offset_of(access),
                size_of(access),
            )
        return status

    cdef Handle sampler(self, int code, int* status) noexcept nogil:
        if not self.samplers[code]:
            self.samplers[code] = self.cl.clCreateSampler(
                self.context, code & NORMALIZED != 0, ADDRESS_MODES[code >> ADDRESS_SHIFT & 3],
                FILTER_NEAREST + (code & LINEAR), status,
            )
        return self.samplers[code]

    cdef int read_counts(self, Step* step) noexcept nogil:
        """OpenCL has no indirect launch. So it is PAUSED until the counts are in the mailbox."""
        cdef Side counts = side_of(&step.accesses[step.items[0]])
        cdef Ticket* ticket = self.ticket
        cdef int status
        if not ticket.counted:
            status = self.cl.clEnqueueReadBuffer(
                self.queue, memory_of(counts), 0, counts.offset, 12,
                self.mailbox + 4 * self.queue_index, 0, NULL, &ticket.counted,
            )
            if status:
                return status
            status = self.cl.clFlush(self.queue)
            if status:
                self.lose(status)
            return self.pause(self.queue_index)
        if not self.is_complete(ticket.counted):
            return PAUSED
        self.forget_counts(ticket)
        return 0

    cdef void forget_counts(self, Ticket* ticket) noexcept nogil:
        if ticket.counted:
            self.cl.clReleaseEvent(ticket.counted)
        ticket.counted = NULL

    cdef bint is_complete(self, Handle event) noexcept nogil:
        cdef int state = 0
        cdef int status = self.cl.clGetEventInfo(
            event, EVENT_COMMAND_EXECUTION_STATUS, sizeof(state), &state, NULL
        )
        if not status and not state and not self.polls_synchronise:
            status = self.cl.clWaitForEvents(1, &event)  # returns at once
        if status or state < 0:
            self.lose(status or state)
        return not (status or state)
