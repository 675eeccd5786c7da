# Copies and fills, on a queue or into a command buffer.

cdef enum:
    NO_COMMAND_BUFFER = 2  # our status: the driver's command buffers don't take one of the steps

NO_COMMAND_BUFFER_STATUS = NO_COMMAND_BUFFER

cdef struct Ticket:  # of a submission, or of a command buffer
    Handle handle  # its last event, or the command buffer
    Handles memories  # sub-buffers and images that were made for it alone
    Handles others  # each entry's first and last event while timing, or the buffer's kernels
    # While the submission is paused:
    Step* paused  # its entry's
    int resume  # the entry of that, if it is a replay
    Handle counted  # the event of reading the counts of groups


cdef class Copier(Player):
    cdef Functions cl
    cdef Handle context
    cdef int64_t max_pattern
    cdef bint fills_fail, copies_first_layer, commands_take_properties
    cdef Storage scratch[ALL_QUEUES]
    # Where calls go now: a queue, or else a command buffer.
    cdef Handle queue, buffer
    cdef int queue_index
    cdef Ticket* ticket
    cdef bint wants_events
    cdef Handle first, last  # events of the present step
    cdef uint32_t points[2]  # in a command buffer: the latest command, and the one being added
    cdef uint32_t after  # 1 once it has a command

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

    cdef Handle own(self, Handle memory, int* status) noexcept nogil:
        """It is released with the ticket."""
        if memory and not add(&self.ticket.memories, memory):
            self.cl.clReleaseMemObject(memory)
            status[0] = OUT_OF_HOST_MEMORY
        return memory

    cdef int copy_bytes(self, Side source, Side target, int64_t size) noexcept nogil:
        if source.storage.texture or target.storage.texture:
            return copy_texels(self, source, target, size)
        if source.storage.address:
            return self.write(target, address_of(source), size)
        if target.storage.address:
            return self.cl.clEnqueueReadBuffer(
                self.queue, memory_of(source), 0, source.offset, size, address_of(target), 0, NULL,
                self.event(),
            )
        return self.copy_range(
            memory_of(source), source.offset, memory_of(target), target.offset, size
        )

    cdef int copy_box(self, Box* box) noexcept nogil:
        cdef size_t[3] extent = [box.width, box.rows.length, box.slices.length]
        cdef size_t[2][3] origins
        cdef size_t[2] rows, slices
        cdef int side, host = box.sides[1].storage.address != NULL
        cdef HostBox transfer = self.cl.clEnqueueWriteBufferRect
        cdef Handle kernel = NULL
        if box.rows.length == box.slices.length == 1:
            return self.copy_bytes(box.sides[0], box.sides[1], box.width)
        if self.buffer:
            return NO_COMMAND_BUFFER
        if not box.sides[host].storage.address:
            kernel = self.kernel_for(box.width, box.rows.length * box.slices.length)
        if kernel:
            return self.gather(kernel, box)
        if overhangs(box, 0) or overhangs(box, 1):
            return self.copy_last_apart(box[0])
        for side in range(2):
            origins[side][0] = 0 if box.sides[side].storage.address else box.sides[side].offset
            origins[side][1] = origins[side][2] = 0
            rows[side] = box.rows.strides[side]
            slices[side] = box.slices.strides[side] if box.slices.length > 1 else 0
        if not box.sides[host].storage.address:
            return self.cl.clEnqueueCopyBufferRect(
                self.queue, memory_of(box.sides[0]), memory_of(box.sides[1]), origins[0],
                origins[1], extent, rows[0], slices[0], rows[1], slices[1], 0, NULL, self.event(),
            )
        if host:
            transfer = self.cl.clEnqueueReadBufferRect
        side = not host
        return transfer(
            self.queue, memory_of(box.sides[side]), 0, origins[side], origins[host], extent,
            rows[side], slices[side], rows[host], slices[host], address_of(box.sides[host]), 0,
            NULL, self.event(),
        )

    cdef int gather(self, Handle kernel, Box* box) noexcept nogil:
        cdef Gather gather = gather_of(box, box.sides[0].offset, box.sides[1].offset)
        cdef Handle source = memory_of(box.sides[0]), target = memory_of(box.sides[1])
        cdef size_t local = GATHER_GROUP
        cdef size_t items = (gather.size // gather.unit + local - 1) // local * local
        return (
            self.cl.clSetKernelArg(kernel, 0, sizeof(Handle), &source)
            or self.cl.clSetKernelArg(kernel, 1, sizeof(Handle), &target)
            or self.cl.clSetKernelArg(kernel, 2, sizeof(Gather), &gather)
            or self.cl.clEnqueueNDRangeKernel(
                self.queue, kernel, 1, NULL, &items, &local, 0, NULL, self.event()
            )
        )

    cdef int copy_last_apart(self, Box box) noexcept nogil:
        cdef Axis* axis = &box.slices if box.slices.length > 1 else &box.rows
        cdef int status
        axis.length -= 1
        status = self.copy_box(&box)
        box.sides[0].offset += axis.length * axis.strides[0]
        box.sides[1].offset += axis.length * axis.strides[1]
        axis.length = 1
        return status or self.copy_box(&box)

    cdef int copy_region(self, Side* sides, Region* region) noexcept nogil:
        cdef Handle source = memory_of(sides[0]), target = memory_of(sides[1])
        cdef int image = sides[0].storage.texture == NULL
        cdef Side other = sides[not image]
        cdef HostRegion transfer = self.cl.clEnqueueReadImage
        cdef size_t[3] origin, extent
        if self.buffer:
            return NO_COMMAND_BUFFER
        to_coordinates(sides[image].storage.texture, region.origin, origin, 0)
        to_coordinates(sides[image].storage.texture, region.extent, extent, 1)
        if other.storage.address:
            if image:
                transfer = self.cl.clEnqueueWriteImage
            return transfer(
                self.queue, memory_of(sides[image]), 0, origin, extent, 0, 0, address_of(other), 0,
                NULL, self.event(),
            )
        if other.storage.texture:
            return self.cl.clEnqueueCopyImage(
                self.queue, source, target, origin, origin, extent, 0, NULL, self.event()
            )
        if self.copies_first_layer and sides[image].storage.texture.dimensions == 1:
            if origin[1] + extent[1] > 1:
                return self.copy_layers(sides[image], other, image, origin[1], extent[1])
        return self.copy_with_buffer(memory_of(sides[image]), other, image, origin, extent)

    cdef int copy_with_buffer(
        self, Handle image, Side buffer, bint inward, size_t* origin, size_t* extent
    ) noexcept nogil:
        cdef Handle memory = memory_of(buffer)
        if inward:
            return self.cl.clEnqueueCopyBufferToImage(
                self.queue, memory, image, buffer.offset, origin, extent, 0, NULL, self.event()
            )
        return self.cl.clEnqueueCopyImageToBuffer(
            self.queue, image, memory, origin, extent, buffer.offset, 0, NULL, self.event()
        )

    cdef int copy_layers(
        self, Side image, Side buffer, bint inward, size_t first, size_t count
    ) noexcept nogil:
        """Of a 1-D image, one by one, through an image that has a single layer."""
        cdef Texture* texture = image.storage.texture
        cdef uint32_t[2] format = [texture.views[0], texture.views[1]]
        cdef size_t[3] extent = [texture.extent[0], 1, 1], start = [0, 0, 0], at = [0, first, 0]
        cdef ImageDescription description
        cdef Handle between
        cdef int status = 0
        memset(&description, 0, sizeof(description))
        description.type, description.sizes[0], description.sizes[3] = IMAGE1D_ARRAY, extent[0], 1
        between = self.own(self.cl.clCreateImage(
            self.context, MEM_READ_WRITE, format, &description, NULL, &status
        ), &status)
        while at[1] < first + count and not status:
            if inward:
                status = self.copy_with_buffer(between, buffer, True, start, extent)
                status = status or self.cl.clEnqueueCopyImage(
                    self.queue, between, memory_of(image), start, at, extent, 0, NULL, self.event()
                )
            else:
                status = self.cl.clEnqueueCopyImage(
                    self.queue, memory_of(image), between, at, start, extent, 0, NULL, self.event()
                ) or self.copy_with_buffer(between, buffer, False, start, extent)
            at[1] += 1
            buffer.offset += extent[0] * texture.texel
        return status

    cdef int clear(self, Side image, char* colour) noexcept nogil:
        cdef size_t[3] origin = [0, 0, 0], extent
        if self.buffer:
            return NO_COMMAND_BUFFER
        to_coordinates(image.storage.texture, image.storage.texture.extent, extent, 1)
        return self.cl.clEnqueueFillImage(
            self.queue, memory_of(image), colour, origin, extent, 0, NULL, self.event()
        )

    cdef int find_scratch(self, Side* scratch) noexcept nogil:
        cdef Storage* storage = &self.scratch[self.queue_index]
        cdef int status = 0
        if not storage.handle:
            storage.handle = <size_t>self.cl.clCreateBuffer(
                self.context, MEM_READ_WRITE, SCRATCH_SIZE, NULL, &status
            )
        storage.size, scratch[0] = SCRATCH_SIZE, Side(storage, 0)
        return status

    cdef int write(self, Side target, char* source, int64_t size) noexcept nogil:
        return self.cl.clEnqueueWriteBuffer(
            self.queue, memory_of(target), 0, target.offset, size, source, 0, NULL, self.event()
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

    cdef int fill(self, Side target, int64_t total, char* pattern, int64_t length) noexcept nogil:
        """OpenCL fills with an aligned pattern of 2**n bytes. Others are laid once and doubled."""
        cdef Handle memory = memory_of(target)
        cdef int64_t start = target.offset, done = 0, size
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

    cdef uint32_t* earlier(self) noexcept nogil:
        # Early versions don't promise that recorded commands keep their order by themselves.
        return &self.points[0] if self.after else NULL

    cdef int added(self, int status) noexcept nogil:
        self.points[0], self.after = self.points[1], 1
        return status


cdef inline Handle memory_of(Side side) noexcept nogil:
    return <Handle><size_t>side.storage.handle


cdef inline char* address_of(Side side) noexcept nogil:
    return side.storage.address + side.offset


cdef inline bint overhangs(Box* box, int side) noexcept nogil:
    """NVIDIA wants the gap after the last row to lie in the buffer too."""
    cdef Axis* axis = &box.slices if box.slices.length > 1 else &box.rows
    cdef Storage* storage = box.sides[side].storage
    cdef int64_t end = box.sides[side].offset + axis.length * axis.strides[side]
    return storage.address == NULL and end > storage.size


cdef void to_coordinates(Texture* texture, int64_t* ours, size_t* its, size_t none) noexcept nogil:
    """The layers of a 1-D image are its second coordinate."""
    its[0], its[1], its[2] = ours[0], ours[1], ours[2]
    if texture.dimensions == 1:
        its[1], its[2] = ours[2], none
