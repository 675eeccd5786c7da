# Records launches: their descriptors, their push constants and their sizes.

cdef enum:
    SETS_IN_POOL = 256
    DESCRIPTORS_IN_POOL = 1024  # of each type
    MOST_FORMATS = 64

cdef int[4] ADDRESS_MODES = [2, 3, 0, 1]  # by the bits of a sampler's code


cdef class Launcher(Recorder):
    cdef int formats[MOST_FORMATS]  # Vulkan's numbers for ours

    cdef int launch(self, Step* step) noexcept nogil:
        cdef Pipeline* pipeline = <Pipeline*>step.code
        cdef Handle handle = self.commands.handle
        cdef int index, status = 0
        if self.bound != pipeline:
            self.vk.vkCmdBindPipeline(handle, BIND_POINT_COMPUTE, pipeline.handle)
            self.bound = pipeline
        for index in range(pipeline.count):
            status = self.fill_in(&pipeline.writes[index], &pipeline.bindings[index], step)
            if status:
                return status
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
                handle, pipeline.layout, SHADER_STAGE_COMPUTE, 0, pipeline.push_size,
                with_addresses(pipeline, step) if pipeline.pointer_count else step.data,
            )
        self.dispatch(step)
        return 0

    cdef inline void dispatch(self, Step* step) noexcept nogil:
        cdef Handle handle = self.commands.handle
        cdef uint32_t[3] groups, base
        cdef Access* counts
        cdef int index
        if step.kind == STEP_LAUNCH_INDIRECT and self.is_offset:
            self.vk.vkCmdDispatch(handle, 0, 0, 0)  # or lavapipe would keep that base
            self.barrier()
        self.is_offset = step.kind == STEP_LAUNCH_AT
        if step.kind == STEP_LAUNCH_INDIRECT:
            # Only here, as every other barrier would be slower for covering that stage.
            self.barrier_of(STAGE_COMPUTE | STAGE_TRANSFER,
                            ACCESS_SHADER_WRITE | ACCESS_TRANSFER_WRITE,
                            STAGE_INDIRECT, ACCESS_INDIRECT_READ)
            counts = &step.accesses[step.items[0]]
            self.vk.vkCmdDispatchIndirect(handle, counts.place.storage.handle, offset_of(counts))
            self.barrier_of(STAGE_INDIRECT, 0, STAGE_COMPUTE | STAGE_TRANSFER, 0)
            return
        for index in range(3):
            groups[index] = <uint32_t>((step.items[index] - 1) // step.local[index] + 1)
        if step.kind == STEP_LAUNCH:
            self.vk.vkCmdDispatch(handle, groups[0], groups[1], groups[2])
            return
        for index in range(3):
            base[index] = <uint32_t>(global_offset(step)[index] // step.local[index])
        self.vk.vkCmdDispatchBase(
            handle, base[0], base[1], base[2], groups[0], groups[1], groups[2]
        )

    cdef inline int fill_in(
        self, WriteDescriptorSet* write, Binding* binding, Step* step
    ) noexcept nogil:
        cdef Access* access = &step.accesses[binding.access]
        cdef int64_t index, given = 1
        cdef char* address
        cdef int status = 0
        if access.flags & INLINE:
            status = self.stash(size_of(access), write.buffers, &address)
            if not status:
                memcpy(address, step.data + access.start, size_of(access))
            return status
        if access.flags & LIST:
            access, given = step.accesses + access.start, size_of(access)
        for index in range(given):
            if write.buffers:
                write.buffers[index] = DescriptorBufferInfo(
                    access.place.storage.handle, offset_of(access), size_of(access)
                )
            elif write.texels:
                status = status or self.view_texels(access, &write.texels[index])
            else:
                status = status or self.describe_image(access, binding, write, &write.images[index])
            access += 1
        for index in range(given, write.count):  # every descriptor must be valid, used or not
            if write.buffers:
                write.buffers[index] = write.buffers[given - 1]
            elif write.texels:
                write.texels[index] = write.texels[given - 1]
            else:
                write.images[index] = write.images[given - 1]
        return status

    cdef int describe_image(
        self, Access* access, Binding* binding, WriteDescriptorSet* write, DescriptorImageInfo* info
    ) noexcept nogil:
        cdef int code = access.flags >> DETAIL_SHIFT, status = 0
        info[0] = DescriptorImageInfo(0, 0, LAYOUT_GENERAL)
        if access.place:
            info.view = access.place.storage.texture.views[binding.view]
        if write.kind <= 1:  # a sampler, alone or combined
            status = 0 if self.samplers[code] else self.add_sampler(code)
            info.sampler = self.samplers[code]
        return status

    cdef int add_sampler(self, int code) noexcept nogil:
        cdef SamplerCreateInfo info
        cdef Object made = 0
        cdef int index, status
        memset(&info, 0, sizeof(info))
        info.type, info.unnormalized = SAMPLER_CREATE_INFO, not code & NORMALIZED
        info.filters[0] = info.filters[1] = code & LINEAR
        for index in range(3):
            info.addresses[index] = ADDRESS_MODES[code >> ADDRESS_SHIFT & 3]
        status = self.vk.vkCreateSampler(self.device, &info, NULL, &made)
        self.samplers[code] = 0 if status else made
        return status

    cdef int view_texels(self, Access* access, Object* view) noexcept nogil:
        cdef BufferViewCreateInfo info = BufferViewCreateInfo(
            BUFFER_VIEW_CREATE_INFO, NULL, 0, access.place.storage.handle,
            self.formats[access.flags >> DETAIL_SHIFT], offset_of(access), size_of(access),
        )
        cdef Room* room = <Room*>calloc(1, sizeof(Room))
        cdef int status = ERROR_OUT_OF_HOST_MEMORY
        if room:
            status = self.vk.vkCreateBufferView(self.device, &info, NULL, view)
        if status:
            free(room)
        else:
            room.handle, room.next, self.commands.views = view[0], self.commands.views, room
        return status

    cdef int bind_sets(self, Pipeline* pipeline) noexcept nogil:
        cdef Room* pool = self.commands.pools
        cdef DescriptorSetAllocateInfo info
        cdef int index, status
        if (
            not pool
            or pool.used + pipeline.descriptors > pool.size
            or pool.sets + pipeline.set_count > SETS_IN_POOL
        ):
            status = self.add_pool(max(pipeline.descriptors, DESCRIPTORS_IN_POOL))
            if status:
                return status
            pool = self.commands.pools
        pool.used += pipeline.descriptors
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
        cdef DescriptorPoolSize[DESCRIPTOR_TYPES] sizes
        cdef DescriptorPoolCreateInfo info = DescriptorPoolCreateInfo(
            DESCRIPTOR_POOL_CREATE_INFO, NULL, 0, SETS_IN_POOL, DESCRIPTOR_TYPES, &sizes[0]
        )
        cdef Room* pool = take_room(&self.spare_pools, size)
        cdef int kind, status
        for kind in range(DESCRIPTOR_TYPES):
            sizes[kind] = DescriptorPoolSize(kind, size)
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


cdef char* with_addresses(Pipeline* pipeline, Step* step) noexcept nogil:
    """They are put in only now, since a new buffer may move until it is first used."""
    cdef Access* access
    cdef uint64_t address
    cdef int index
    memcpy(pipeline.constants, step.data, pipeline.push_size)
    for index in range(pipeline.pointer_count):
        access = &step.accesses[pipeline.pointers[index].access]
        address = access.place.storage.device_address + offset_of(access) if access.place else 0
        memcpy(pipeline.constants + pipeline.pointers[index].offset, &address, sizeof(address))
    return pipeline.constants
