# Begins and ends command buffers, and recycles them with all that they need.

cdef enum:
    SCRATCH_BYTES = 256 * 1024

cdef struct Room:  # a piece of host memory that the device can read, a descriptor pool or a view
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
    Room* views  # of texel buffers, which are not kept
    Object fence  # once it has been the last of a submission
    bint signalled
    Object timestamps  # a query pool, once it has been the first of a timed one
    Commands* next  # in its submission, or among the spare ones
    Commands* older  # of all that were made


cdef class Recorder(Player):
    cdef Functions vk
    cdef Handle device
    cdef Object command_pools[2]  # for kernels, and for transfers
    cdef object allocate
    cdef Commands* spare[2]
    cdef Commands* newest
    cdef Room* spare_scratch
    cdef Room* spare_pools
    cdef Object samplers[SAMPLER_CODES]
    # What is being recorded:
    cdef Commands* commands
    cdef Pipeline* bound
    cdef bint writes_host
    cdef bint is_offset  # the last dispatch had a base
    cdef Storage between  # room for copies that take two steps, once there is one
    cdef int64_t between_at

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
        self.between.handle, self.is_offset = 0, False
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
            self.empty(commands)
            commands.next = self.spare[commands.for_transfers]
            self.spare[commands.for_transfers] = commands
            commands = following

    cdef void empty(self, Commands* commands) noexcept nogil:
        cdef Room* view
        move_all(&commands.scratch, &self.spare_scratch)
        move_all(&commands.pools, &self.spare_pools)
        while commands.views:
            view, commands.views = commands.views, commands.views.next
            self.vk.vkDestroyBufferView(self.device, view.handle, NULL)
            free(view)

    cdef void destroy_all(self) noexcept nogil:
        cdef Commands* commands
        cdef Room* room
        cdef int code
        for code in range(SAMPLER_CODES):
            if self.samplers[code]:
                self.vk.vkDestroySampler(self.device, self.samplers[code], NULL)
                self.samplers[code] = 0
        while self.newest:
            commands, self.newest = self.newest, self.newest.older
            self.empty(commands)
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
