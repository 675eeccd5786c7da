# Records steps into command buffers, and recycles those with all that they need.

cdef enum:
    SCRATCH_BYTES = 256 * 1024
    SEED_BYTES = 4096
    SETS_IN_POOL = 256
    DESCRIPTORS_IN_POOL = 1024  # of each type

cdef struct Room:  # a piece of host memory that the device can read, or a descriptor pool
    Object handle
    char* address
    int64_t size  # bytes, or descriptors of each type
    int64_t used
    int sets
    Room* next

cdef struct Commands:  # a command buffer
    Handle handle
    bint for_transfers
    bint begun  # ahead of time, for one submit
    Room* scratch
    Room* pools
    Object fence  # once it has been the last of a submission
    bint signalled
    Object timestamps  # a query pool, once it has been the first of a timed one
    Commands* next  # in its submission, or among the spare ones
    Commands* older  # of all that were made


cdef class Encoder(Player):
    cdef Functions vk
    cdef Handle device
    cdef Object command_pools[2]  # for kernels, and for transfers
    cdef object allocate
    cdef Commands* spare[2]
    cdef Commands* newest
    cdef Room* spare_scratch
    cdef Room* spare_pools
    # What is being recorded:
    cdef Commands* commands
    cdef Pipeline* bound
    cdef bint writes_host

    cdef int begin(self, bint for_transfers, uint32_t usage) noexcept nogil:
        """Sets `commands`, even if it fails, unless there is no memory for that."""
        cdef CommandBufferBeginInfo begin = CommandBufferBeginInfo(
            COMMAND_BUFFER_BEGIN_INFO, NULL, usage, NULL
        )
        cdef CommandBufferAllocateInfo allocate = CommandBufferAllocateInfo(
            COMMAND_BUFFER_ALLOCATE_INFO, NULL, self.command_pools[for_transfers], 0, 1
        )
        cdef Commands* commands = self.spare[for_transfers]
        cdef int status = 0
        if commands:
            self.spare[for_transfers] = commands.next
        else:
            commands = <Commands*>calloc(1, sizeof(Commands))
            if commands:
                commands.for_transfers = for_transfers
                commands.older, self.newest = self.newest, commands
        self.commands, self.bound, self.writes_host = commands, NULL, False
        if not commands:
            return ERROR_OUT_OF_HOST_MEMORY
        commands.next = NULL
        if commands.begun:
            commands.begun = False
            if usage == ONE_TIME_SUBMIT:
                return 0
            status = self.vk.vkEndCommandBuffer(commands.handle)
        if not commands.handle:
            status = self.vk.vkAllocateCommandBuffers(self.device, &allocate, &commands.handle)
        return status or self.vk.vkBeginCommandBuffer(commands.handle, &begin)

    cdef int end(self, int status) noexcept nogil:
        """Takes the status of the recording so far."""
        cdef Commands* commands = self.commands
        if self.writes_host and not status:
            # A fence alone doesn't make the device's writes visible to the host.
            self.barrier_of(STAGE_TRANSFER, ACCESS_TRANSFER_WRITE, STAGE_HOST, ACCESS_HOST_READ)
        status = status or self.vk.vkEndCommandBuffer(commands.handle)
        if status and commands:
            commands.handle = NULL  # half recorded, it can't be begun again; it goes with the pool
        self.commands = NULL
        return status

    cdef void put_back(self, Commands* commands) noexcept nogil:
        """It, and those after it."""
        cdef Commands* following
        while commands:
            following = commands.next
            move_all(&commands.scratch, &self.spare_scratch)
            move_all(&commands.pools, &self.spare_pools)
            commands.next = self.spare[commands.for_transfers]
            self.spare[commands.for_transfers] = commands
            commands = following

    cdef void destroy_all(self) noexcept nogil:
        cdef Commands* commands
        cdef Room* room
        while self.newest:
            commands, self.newest = self.newest, self.newest.older
            move_all(&commands.scratch, &self.spare_scratch)
            move_all(&commands.pools, &self.spare_pools)
            if commands.fence:
                self.vk.vkDestroyFence(self.device, commands.fence, NULL)
            if commands.timestamps:
                self.vk.vkDestroyQueryPool(self.device, commands.timestamps, NULL)
            free(commands)
        self.spare[0] = self.spare[1] = NULL
        while self.spare_pools:
            room, self.spare_pools = self.spare_pools, self.spare_pools.next
            self.vk.vkDestroyDescriptorPool(self.device, room.handle, NULL)
            free(room)
        while self.spare_scratch:
            room, self.spare_scratch = self.spare_scratch, self.spare_scratch.next
            free(room)

    cdef void barrier(self) noexcept nogil:
        # One global barrier is what drivers do anyway, and is far cheaper than one for each buffer.
        cdef uint32_t stages = STAGE_COMPUTE | STAGE_TRANSFER
        cdef uint32_t writes = ACCESS_SHADER_WRITE | ACCESS_TRANSFER_WRITE
        cdef uint32_t reads = ACCESS_SHADER_READ | ACCESS_UNIFORM_READ | ACCESS_TRANSFER_READ
        self.barrier_of(stages, writes, stages, reads | writes)

    cdef void barrier_of(
        self, uint32_t stages, uint32_t access, uint32_t next_stages, uint32_t next_access
    ) noexcept nogil:
        cdef GlobalBarrier info = GlobalBarrier(MEMORY_BARRIER, NULL, access, next_access)
        self.vk.vkCmdPipelineBarrier(
            self.commands.handle, stages, next_stages, 0, 1, &info, 0, NULL, 0, NULL
        )

    cdef int encode(self, Step* step) noexcept nogil:
        cdef Access* first = step.accesses
        if step.kind == STEP_LAUNCH:
            return self.launch(step)
        if step.kind == STEP_REPLAY:
            return self.encode_series(<Series*>step.code)
        if step.kind == STEP_FILL:
            return self.fill(first, step.data, step.data_size)
        if step.kind == STEP_WRITE:
            return self.write(first, 0, size_of(first), step.data, step.data_size)
        if step.kind == STEP_COPY:
            self.writes_host |= first[1].place.storage.address != NULL
            self.copy_range(
                first.place.storage.handle, offset_of(first), first[1].place.storage.handle,
                offset_of(first + 1), size_of(first),
            )
        return 0

    cdef int encode_series(self, Series* series) noexcept nogil:
        cdef int index, status = 0
        for index in range(series.count):
            if index and series.entries[index].level != series.entries[index - 1].level:
                self.barrier()
            status = status or self.encode(series.entries[index].step)
        return status

    cdef int launch(self, Step* step) noexcept nogil:
        cdef Pipeline* pipeline = <Pipeline*>step.code
        cdef Handle handle = self.commands.handle
        cdef Access* access
        cdef char* address
        cdef int index, status
        cdef uint32_t[3] groups
        if self.bound != pipeline:
            self.vk.vkCmdBindPipeline(handle, BIND_POINT_COMPUTE, pipeline.handle)
            self.bound = pipeline
        for index in range(pipeline.count):
            access = &step.accesses[pipeline.bindings[index].access]
            if access.flags & INLINE:
                status = self.stash(size_of(access), &pipeline.buffers[index], &address)
                if status:
                    return status
                memcpy(address, step.data + access.start, size_of(access))
            else:
                pipeline.buffers[index] = DescriptorBufferInfo(
                    access.place.storage.handle, offset_of(access), size_of(access)
                )
        if pipeline.pushes:
            self.vk.vkCmdPushDescriptorSetKHR(
                handle, BIND_POINT_COMPUTE, pipeline.layout, pipeline.set_count - 1,
                pipeline.count, pipeline.writes,
            )
        elif pipeline.count:
            status = self.bind_sets(pipeline)
            if status:
                return status
        if pipeline.push_size:
            self.vk.vkCmdPushConstants(
                handle, pipeline.layout, SHADER_STAGE_COMPUTE, 0, pipeline.push_size, step.data
            )
        for index in range(3):
            groups[index] = <uint32_t>((step.items[index] - 1) // step.local[index] + 1)
        self.vk.vkCmdDispatch(handle, groups[0], groups[1], groups[2])
        return 0

    cdef int bind_sets(self, Pipeline* pipeline) noexcept nogil:
        cdef Room* pool = self.commands.pools
        cdef DescriptorSetAllocateInfo info
        cdef int index, status
        if (
            not pool
            or pool.used + pipeline.count > pool.size
            or pool.sets + pipeline.set_count > SETS_IN_POOL
        ):
            status = self.add_pool(max(pipeline.count, DESCRIPTORS_IN_POOL))
            if status:
                return status
            pool = self.commands.pools
        pool.used += pipeline.count
        pool.sets += pipeline.set_count
        info = DescriptorSetAllocateInfo(
            DESCRIPTOR_SET_ALLOCATE_INFO, NULL, pool.handle, pipeline.set_count,
            pipeline.set_layouts,
        )
        status = self.vk.vkAllocateDescriptorSets(self.device, &info, pipeline.sets)
        if status:
            return status
        for index in range(pipeline.count):
            pipeline.writes[index].set = pipeline.sets[pipeline.bindings[index].set]
        self.vk.vkUpdateDescriptorSets(self.device, pipeline.count, pipeline.writes, 0, NULL)
        self.vk.vkCmdBindDescriptorSets(
            self.commands.handle, BIND_POINT_COMPUTE, pipeline.layout, 0, pipeline.set_count,
            pipeline.sets, 0, NULL,
        )
        return 0

    cdef int add_pool(self, uint32_t size) noexcept nogil:
        cdef DescriptorPoolSize[2] sizes = [
            DescriptorPoolSize(STORAGE_BUFFER, size), DescriptorPoolSize(UNIFORM_BUFFER, size)
        ]
        cdef DescriptorPoolCreateInfo info = DescriptorPoolCreateInfo(
            DESCRIPTOR_POOL_CREATE_INFO, NULL, 0, SETS_IN_POOL, 2, &sizes[0]
        )
        cdef Room* pool = take_room(&self.spare_pools, size)
        cdef int status
        if pool:
            status = self.vk.vkResetDescriptorPool(self.device, pool.handle, 0)
        else:
            pool = <Room*>calloc(1, sizeof(Room))
            if not pool:
                return ERROR_OUT_OF_HOST_MEMORY
            pool.size = size
            status = self.vk.vkCreateDescriptorPool(self.device, &info, NULL, &pool.handle)
            if status:
                free(pool)
                return status
        pool.next, self.commands.pools = self.commands.pools, pool
        return status

    cdef int stash(self, int64_t size, DescriptorBufferInfo* where, char** address) noexcept nogil:
        """Finds room that the device can read for as long as this command buffer is in use."""
        cdef Room* room = self.commands.scratch
        cdef int status = 0
        if not room or room.used + size > room.size:
            room = take_room(&self.spare_scratch, size)
            if not room:
                with gil:  # rare, as it is kept
                    room = self.new_scratch(max(size, SCRATCH_BYTES), &status)
            if not room:
                return status or ERROR_OUT_OF_HOST_MEMORY
            room.next, self.commands.scratch = self.commands.scratch, room
        where[0] = DescriptorBufferInfo(room.handle, room.used, size)
        address[0] = room.address + room.used
        room.used += (size + 255) // 256 * 256  # the strictest alignment that a device may ask
        return 0

    cdef Room* new_scratch(self, int64_t size, int* status) noexcept:
        cdef Room* room
        cdef Allocation allocation
        made = self.allocate(size)
        if isinstance(made, int):
            status[0] = made
            return NULL
        allocation, room = made, <Room*>calloc(1, sizeof(Room))
        if room:
            room[0] = Room(allocation.storage.handle, allocation.storage.address, size, 0, 0, NULL)
        return room

    cdef void copy_range(
        self, Object source, uint64_t start, Object target, uint64_t to, uint64_t size
    ) noexcept nogil:
        """Whole words go apart from the odd bytes at either end.

        MoltenVK gives a region that is not all aligned words to one GPU thread, byte by byte.
        """
        cdef BufferCopy[3] regions
        cdef uint64_t[4] edges = [0, 0, 0, size]
        cdef int index, count = 0
        if not (start ^ to) & 3 and size >= 8:
            edges[1] = (4 - start % 4) % 4
            edges[2] = size - (size - edges[1]) % 4
        for index in range(3):
            if edges[index] < edges[index + 1]:
                regions[count] = BufferCopy(
                    start + edges[index], to + edges[index], edges[index + 1] - edges[index]
                )
                count += 1
        self.vk.vkCmdCopyBuffer(self.commands.handle, source, target, count, regions)

    cdef int write(
        self, Access* target, int64_t start, int64_t size, char* pattern, int64_t length
    ) noexcept nogil:
        """Sets part of the target as if all of it were filled with the pattern."""
        # Placed within a word as the target is, so that the copy can be aligned.
        cdef int64_t index, to = offset_of(target) + start, skew = to % 4
        cdef DescriptorBufferInfo where
        cdef char* address
        cdef int status = self.stash(skew + size, &where, &address)
        if status:
            return status
        if start + size <= length:
            memcpy(address + skew, pattern + start, size)
        else:
            for index in range(size):
                address[skew + index] = pattern[(start + index) % length]
        self.copy_range(where.buffer, where.offset + skew, target.place.storage.handle, to, size)
        return 0

    cdef int fill(self, Access* target, char* pattern, int64_t length) noexcept nogil:
        """Vulkan fills whole aligned words with one word. All else is copied from a seed."""
        cdef Object buffer = target.place.storage.handle
        cdef int64_t start = offset_of(target), total = size_of(target), unit = length, done, size
        cdef int64_t head = (4 - start % 4) % 4, tail = total - (start + total) % 4
        cdef uint32_t word
        cdef int index, status = 0
        if 4 % length == 0 and head < tail:
            for index in range(4):
                (<char*>&word)[index] = pattern[(head + index) % length]
            self.vk.vkCmdFillBuffer(self.commands.handle, buffer, start + head, tail - head, word)
            if head:
                status = self.write(target, 0, head, pattern, length)
            if tail < total:
                status = status or self.write(target, tail, total - tail, pattern, length)
            return status
        while unit % 4:  # whole words, so that every copy can be aligned
            unit += length
        done = min(unit * max(SEED_BYTES // unit, 1), total)
        status = self.write(target, 0, done, pattern, length)
        while done < total and not status:
            size = min(done, total - done)
            self.barrier()
            self.copy_range(buffer, start, buffer, start + done, size)
            done += size
        return status


cdef Room* take_room(Room** spare, int64_t size) noexcept nogil:
    cdef Room* room
    while spare[0] and spare[0].size < size:
        spare = &spare[0].next
    room = spare[0]
    if room:
        spare[0], room.used, room.sets = room.next, 0, 0
    return room


cdef void move_all(Room** source, Room** target) noexcept nogil:
    cdef Room* room
    while source[0]:
        room = source[0]
        source[0], room.next = room.next, target[0]
        target[0] = room
