# Turns steps into calls on a stream, or into the nodes of a graph. Statuses here are CUDA's own.

cdef enum:
    MOST_BRANCHES = 64  # of a graph, among which independent steps are dealt

cdef struct Parameter:
    int64_t offset  # of a value in the step's data; -1 for a buffer
    bint sized  # the buffer's bytes follow its address

cdef struct Kernel:
    Handle function
    int count
    Parameter* parameters
    # Room for one launch at a time, as only one player has the kernel.
    uint64_t* words
    void** pointers

cdef struct Ticket:
    Handle event
    Handle* times  # while timing: an event before and after each entry
    int count  # of those
    # While the submission is paused:
    Step* paused  # its entry's
    int resume  # the entry of that, if it is a replay
    bint counting  # `event` is that of reading the counts of groups

cdef struct Nodes:
    Handle items[MOST_BRANCHES]
    int count


cdef class CudaCode(Code):
    cdef Kernel kernel

    def __cinit__(self, size_t function, list parameters):
        """Each parameter is a value's offset or else -1, and whether it is `sized`."""
        cdef Kernel* kernel = &self.kernel
        kernel.function, kernel.count = <Handle>function, len(parameters)
        kernel.parameters = <Parameter*>calloc(kernel.count + 1, sizeof(Parameter))
        kernel.words = <uint64_t*>calloc(2 * kernel.count + 1, sizeof(uint64_t))
        kernel.pointers = <void**>calloc(2 * kernel.count + 1, sizeof(void*))
        if not (kernel.parameters and kernel.words and kernel.pointers):
            raise MemoryError
        for index, (offset, sized) in enumerate(parameters):
            kernel.parameters[index] = Parameter(offset, sized)
        self.pointer = kernel

    def __dealloc__(self):
        free(self.kernel.parameters)
        free(self.kernel.words)
        free(self.kernel.pointers)


cdef class Encoder(Player):
    cdef Functions cu
    cdef Handle context
    cdef int branches
    # Where calls go now: a graph if there is one, and else the stream.
    cdef Handle stream, graph
    cdef Ticket* ticket
    cdef int queue
    cdef uint32_t* counts  # that queue's part of the mailbox
    cdef Nodes before  # the last of each branch in the level before
    cdef Handle* tail  # the last node of the present branch, or NULL if it has none yet

    cdef void forget(self, void* recorded) noexcept nogil:
        self.cu.cuCtxSetCurrent(self.context)
        self.cu.cuGraphExecDestroy(recorded)

    cdef int play_step(self, Step* step) noexcept nogil:
        cdef Access* first = step.accesses
        if is_launch(step):
            return self.launch(step)
        if step.kind == STEP_REPLAY:
            return self.replay(<Series*>step.code)
        if step.kind == STEP_FILL:
            return self.fill(side_of(first), size_of(first), step.data, step.data_size)
        if step.kind == STEP_WRITE:
            return self.cu.cuMemcpyHtoDAsync(
                on_device(side_of(first)), step.data, step.data_size, self.stream
            )
        if step.kind == STEP_COPY:
            return self.copy_bytes(side_of(first), side_of(first + 1), size_of(first))
        if step.kind == STEP_STRIDED_COPY or step.kind == STEP_STRIDED_FILL:
            return play_strided(self, step)
        return 0

    cdef int copy_bytes(self, Side source, Side target, int64_t size) noexcept nogil:
        if source.storage.address:
            return self.cu.cuMemcpyHtoDAsync(on_device(target), on_host(source), size, self.stream)
        if target.storage.address:
            return self.cu.cuMemcpyDtoHAsync(on_host(target), on_device(source), size, self.stream)
        return self.copy_range(on_device(source), on_device(target), size)

    cdef int copy_box(self, Box* box) noexcept nogil:
        cdef CopyNode node
        cdef CopySide* side
        cdef Handle kernel = self.kernel_for(box.width, box.rows.length * box.slices.length)
        cdef int index
        if box.rows.length == box.slices.length == 1:
            return self.copy_bytes(box.sides[0], box.sides[1], box.width)
        if kernel:
            return self.gather(kernel, box)
        memset(&node, 0, sizeof(node))
        node.extent[0], node.extent[1] = box.width, box.rows.length
        node.extent[2] = box.slices.length
        for index in range(2):
            side = &node.target if index else &node.source
            side.pitch, side.height = box.rows.strides[index], box.rows.length
            if box.slices.length > 1:
                side.height = box.slices.strides[index] // side.pitch
            if box.sides[index].storage.address:
                side.memory_type, side.host = MEMORY_TYPE_HOST, on_host(box.sides[index])
            else:
                side.memory_type, side.device = MEMORY_TYPE_DEVICE, on_device(box.sides[index])
        return self.add_copy(&node) if self.graph else self.cu.cuMemcpy3DAsync(&node, self.stream)

    cdef int gather(self, Handle kernel, Box* box) noexcept nogil:
        """Page-locked memory has the same address on the device."""
        cdef Gather gather = gather_of(box, on_device(box.sides[0]), on_device(box.sides[1]))
        cdef void* parameter = &gather
        cdef KernelNode node
        memset(&node, 0, sizeof(node))
        node.function, node.parameters = kernel, &parameter
        node.grid[0] = <uint32_t>((gather.size // gather.unit - 1) // GATHER_GROUP + 1)
        node.block[0] = GATHER_GROUP
        node.grid[1] = node.grid[2] = node.block[1] = node.block[2] = 1
        return self.add_kernel(&node)

    cdef int read_counts(self, Step* step) noexcept nogil:
        """CUDA has no indirect launch. So it is PAUSED until the counts are in the mailbox."""
        cdef uint64_t counts = on_device(side_of(&step.accesses[step.items[0]]))
        cdef Ticket* ticket = self.ticket
        cdef int status
        if ticket.counting:
            status = self.cu.cuEventQuery(ticket.event)
        else:
            status = self.cu.cuMemcpyDtoHAsync(self.counts, counts, 12, self.stream)
            if status:
                return status
            self.pause(self.queue)
            status = self.cu.cuEventRecord(ticket.event, self.stream) or NOT_READY
        if status and status != NOT_READY:
            self.lose(-status)
        ticket.counting = status != 0
        return PAUSED if status else 0

    cdef int launch(self, Step* step) noexcept nogil:
        cdef Kernel* kernel = <Kernel*>step.code
        cdef Access* access = step.accesses + 1  # after the dynamic shared memory
        cdef KernelNode node
        cdef int index, status, at = 0
        if step.kind == STEP_LAUNCH_INDIRECT:
            status = NOT_IN_A_GRAPH if self.graph else self.read_counts(step)
            if status or not (self.counts[0] and self.counts[1] and self.counts[2]):
                return status
        for index in range(kernel.count):
            if kernel.parameters[index].offset >= 0:
                kernel.pointers[at] = step.data + kernel.parameters[index].offset
            else:
                kernel.words[at] = on_device(side_of(access)) if access.place else 0
                kernel.pointers[at] = &kernel.words[at]
                if kernel.parameters[index].sized:
                    at += 1
                    kernel.words[at] = 0 if access.flags & EMPTY else size_of(access)
                    kernel.pointers[at] = &kernel.words[at]
                access += 1
            at += 1
        memset(&node, 0, sizeof(node))
        node.function, node.parameters = kernel.function, kernel.pointers
        node.shared = <uint32_t>step.accesses.end
        for index in range(3):
            node.block[index] = step.local[index]
            node.grid[index] = <uint32_t>((step.items[index] - 1) // step.local[index] + 1)
            if step.kind == STEP_LAUNCH_INDIRECT:
                node.grid[index] = self.counts[index]
        return self.add_kernel(&node)

    cdef inline int add_kernel(self, KernelNode* node) noexcept nogil:
        cdef Handle made = NULL
        if not self.graph:
            return self.cu.cuLaunchKernel(
                node.function, node.grid[0], node.grid[1], node.grid[2], node.block[0],
                node.block[1], node.block[2], node.shared, self.stream, node.parameters, NULL,
            )
        return self.added(&made, self.cu.cuGraphAddKernelNode(
            &made, self.graph, self.needs(), self.need_count(), node
        ))

    cdef int copy_range(self, uint64_t source, uint64_t target, size_t size) noexcept nogil:
        cdef CopyNode node
        if not self.graph:
            return self.cu.cuMemcpyDtoDAsync(target, source, size, self.stream)
        memset(&node, 0, sizeof(node))
        node.source.memory_type = node.target.memory_type = MEMORY_TYPE_DEVICE
        node.source.device, node.target.device = source, target
        node.extent[0], node.extent[1], node.extent[2] = size, 1, 1
        return self.add_copy(&node)

    cdef int add_copy(self, CopyNode* node) noexcept nogil:
        cdef Handle made = NULL
        return self.added(&made, self.cu.cuGraphAddMemcpyNode(
            &made, self.graph, self.needs(), self.need_count(), node, self.context
        ))

    cdef int set_range(
        self, uint64_t target, size_t size, char* pattern, uint32_t length
    ) noexcept nogil:
        cdef MemsetNode node = MemsetNode(target, 0, 0, length, size // length, 1)
        cdef Handle made = NULL
        memcpy(&node.value, pattern, length)
        if self.graph:
            return self.added(&made, self.cu.cuGraphAddMemsetNode(
                &made, self.graph, self.needs(), self.need_count(), &node, self.context
            ))
        if length == 4:
            return self.cu.cuMemsetD32Async(target, node.value, node.width, self.stream)
        if length == 2:
            return self.cu.cuMemsetD16Async(target, <uint16_t>node.value, node.width, self.stream)
        return self.cu.cuMemsetD8Async(target, <uint8_t>node.value, node.width, self.stream)

    cdef int fill(self, Side side, int64_t total, char* pattern, int64_t length) noexcept nogil:
        """CUDA fills with an aligned pattern of up to 4 bytes. Others are laid once and doubled."""
        cdef uint64_t target = on_device(side)
        cdef int64_t done = 0, size
        cdef int status = 0
        if 4 % length == 0 and target % length == 0:
            return self.set_range(target, total, pattern, <uint32_t>length)
        while done < length and not status:
            size = 4
            while (target + done) % size or done + size > length:
                size //= 2
            status = self.set_range(target + done, size, pattern + done, <uint32_t>size)
            done += size
        while done < total and not status:
            size = min(done, total - done)
            status = self.copy_range(target, target + done, size)
            done += size
        return status

    cdef int replay(self, Series* series) noexcept nogil:
        cdef Ticket* ticket = self.ticket
        cdef int status = 0
        # Making a graph costs several replays, and most sets of slot values come only once.
        if series.native and (series.played or series.insists) and not ticket.counting:
            status = 0 if series.recorded else self.record(series)
            if status != NOT_IN_A_GRAPH or series.insists:
                return status or self.cu.cuGraphLaunch(series.recorded, self.stream)
            series.native, status = False, 0
        series.played = True
        while ticket.resume < series.count and not status:
            status = self.play_step(series.entries[ticket.resume].step)
            ticket.resume += not status
        return status

    cdef int record(self, Series* series) noexcept nogil:
        """Node by node: a stream's capture would make other threads' waits fail meanwhile."""
        cdef Handle graph = NULL, executable = NULL
        cdef Nodes tails
        cdef int index, place = 0
        cdef int status = self.cu.cuGraphCreate(&graph, 0)
        if status:
            return status
        self.graph, self.before.count, tails.count = graph, 0, 0
        for index in range(series.count):
            if index and series.entries[index].level != series.entries[index - 1].level:
                self.before, tails.count, place = tails, 0, 0
            if place < self.branches:
                tails.items[place], tails.count = NULL, place + 1
            self.tail = &tails.items[place % self.branches]
            place += 1
            status = status or self.play_step(series.entries[index].step)
        self.graph = NULL
        status = status or self.cu.cuGraphInstantiateWithFlags(&executable, graph, 0)
        self.cu.cuGraphDestroy(graph)
        if not status:
            self.remember(series, executable)
        return status

    cdef Handle* needs(self) noexcept nogil:
        return self.tail if self.tail[0] else &self.before.items[0] if self.before.count else NULL

    cdef size_t need_count(self) noexcept nogil:
        return 1 if self.tail[0] else self.before.count

    cdef int added(self, Handle* node, int status) noexcept nogil:
        self.tail[0] = node[0]
        return status


cdef inline uint64_t on_device(Side side) noexcept nogil:
    return side.storage.handle + side.offset


cdef inline char* on_host(Side side) noexcept nogil:
    return side.storage.address + side.offset
