# Records steps: launches through `Launcher`, and copies and fills here.

cdef enum:
    SEED_BYTES = 4096
    FEW_ROWS = 16  # of a box, which are copied one by one; likewise those of `wide_row` bytes
    ROWS_AT_ONCE = 256
    MOST_BOUND = (128 << 20) - 512  # every device can bind this, and the alignment ahead of it
    BOX_GROUP = 256  # the local size in box.comp

cdef struct BoxConstants:  # as in box.comp
    uint32_t width
    uint32_t rows
    uint32_t size
    uint32_t sides[2][3]  # an offset and two pitches


cdef class Encoder(Launcher):
    cdef object load_box_copy
    cdef Pipeline* box_copy
    cdef int64_t wide_row

    cdef int encode(self, Step* step) noexcept nogil:
        cdef Access* first = step.accesses
        if is_launch(step):
            return self.launch(step)
        if step.kind == STEP_REPLAY:
            return self.encode_series(<Series*>step.code)
        if step.kind == STEP_FILL and first.place.storage.texture:
            self.clear(first.place.storage, step.data)
        elif step.kind == STEP_FILL:
            return self.fill(side_of(first), size_of(first), step.data, step.data_size)
        elif step.kind == STEP_WRITE:
            return self.write(side_of(first), 0, size_of(first), step.data, step.data_size)
        elif step.kind == STEP_COPY:
            self.writes_host |= first[1].place.storage.address != NULL
            if first.place.storage.texture or first[1].place.storage.texture:
                return copy_texels(self, side_of(first), side_of(first + 1), size_of(first))
            self.copy_range(
                first.place.storage.handle, offset_of(first), first[1].place.storage.handle,
                offset_of(first + 1), size_of(first),
            )
        elif step.kind == STEP_STRIDED_COPY or step.kind == STEP_STRIDED_FILL:
            return play_strided(self, step)
        elif step.kind == STEP_PREPARE:
            self.make_general(first.place.storage)
        return 0

    cdef int encode_series(self, Series* series) noexcept nogil:
        cdef int index, status = 0
        for index in range(series.count):
            if index and series.entries[index].level != series.entries[index - 1].level:
                self.barrier()
            status = status or self.encode(series.entries[index].step)
        return status

    cdef void make_general(self, Storage* image) noexcept nogil:
        """An image's one transition. In that layout the barriers of buffers serve for it too."""
        cdef ImageBarrier info = ImageBarrier(
            IMAGE_MEMORY_BARRIER, NULL, 0, ACCESS_ANY, LAYOUT_UNDEFINED, LAYOUT_GENERAL, -1, -1,
            image.handle, levels_of(image.texture),
        )
        self.vk.vkCmdPipelineBarrier(
            self.commands.handle, STAGE_TOP, STAGE_ALL, 0, 0, NULL, 0, NULL, 1, &info
        )

    cdef void clear(self, Storage* image, char* colour) noexcept nogil:
        cdef Levels levels = levels_of(image.texture)
        self.vk.vkCmdClearColorImage(
            self.commands.handle, image.handle, LAYOUT_GENERAL, colour, 1, &levels
        )

    cdef int copy_region(self, Side* sides, Region* region) noexcept nogil:
        cdef Object source = sides[0].storage.handle, target = sides[1].storage.handle
        cdef bint is_upload = sides[0].storage.texture == NULL
        cdef Handle handle = self.commands.handle
        cdef BufferImageCopy info
        cdef ImageCopy both
        cdef int index
        memset(&info, 0, sizeof(info))
        info.offset, info.layers = sides[not is_upload].offset, Layers(ASPECT_COLOUR, 0, 0, 1)
        for index in range(3):
            info.origin[index], info.extent[index] = region.origin[index], region.extent[index]
        if sides[is_upload].storage.texture.layered:
            info.layers.first, info.layers.count = info.origin[2], info.extent[2]
            info.origin[2], info.extent[2] = 0, 1
        if is_upload:
            self.vk.vkCmdCopyBufferToImage(handle, source, target, LAYOUT_GENERAL, 1, &info)
        elif not sides[1].storage.texture:
            self.vk.vkCmdCopyImageToBuffer(handle, source, LAYOUT_GENERAL, target, 1, &info)
        else:
            both.source_layers = both.target_layers = info.layers
            both.source_origin, both.target_origin = info.origin, info.origin
            both.extent = info.extent
            self.vk.vkCmdCopyImage(handle, source, LAYOUT_GENERAL, target, LAYOUT_GENERAL, 1, &both)
        return 0

    cdef int find_scratch(self, Side* scratch) noexcept nogil:
        cdef DescriptorBufferInfo where
        cdef char* address
        cdef int status = 0
        if not self.between.handle:
            status = self.stash(SCRATCH_SIZE, &where, &address)
            self.between.handle, self.between_at = 0 if status else where.buffer, where.offset
        scratch[0] = Side(&self.between, self.between_at)
        return status

    cdef int copy_box(self, Box* box) noexcept nogil:
        """Vulkan has no rectangular copy, and a GPU is slow at many short regions."""
        cdef BufferCopy[ROWS_AT_ONCE] regions
        cdef int64_t row, rows = box.rows.length * box.slices.length
        cdef int count = 0
        self.writes_host |= box.sides[1].storage.address != NULL
        if rows > FEW_ROWS and box.width < self.wide_row:
            return self.copy_by_kernel(box[0])
        # One command's sources and targets may not overlap, which those of a box never do.
        for row in range(rows):
            regions[count] = BufferCopy(start_of(box, 0, row), start_of(box, 1, row), box.width)
            count += 1
            if count == ROWS_AT_ONCE or row + 1 == rows:
                self.vk.vkCmdCopyBuffer(
                    self.commands.handle, box.sides[0].storage.handle, box.sides[1].storage.handle,
                    count, regions,
                )
                count = 0
        return 0

    cdef int copy_by_kernel(self, Box box) noexcept nogil:
        cdef int64_t span, last = box.rows.length * box.slices.length - 1
        cdef BoxConstants constants
        cdef Place[2] places
        cdef Access[2] accesses
        cdef Step step
        cdef int side, status = 0
        for side in range(2):
            span = start_of(&box, side, last) + box.width - box.sides[side].offset
            if span > MOST_BOUND:
                return self.copy_in_halves(box)
            constants.sides[side][0] = box.sides[side].offset % 256
            constants.sides[side][1] = box.rows.strides[side]
            constants.sides[side][2] = box.slices.strides[side]
            places[side] = Place(box.sides[side].storage, box.sides[side].offset & -256, 0, NULL)
            accesses[side] = Access(&places[side], 0, (constants.sides[side][0] + span + 3) & -4, 0)
        if not self.box_copy:
            with gil:  # once
                status = self.find_box_copy()
        if status:
            return status
        constants.width, constants.rows = box.width, box.rows.length
        constants.size = box.width * (last + 1)
        step.kind, step.code, step.accesses = STEP_LAUNCH, self.box_copy, &accesses[0]
        step.data = <char*>&constants
        for side in range(3):
            step.local[side] = step.items[side] = 1
        step.local[0], step.items[0] = BOX_GROUP, min((constants.size + 3) // 4, BOX_GROUP << 14)
        # It is bound to more than its own bytes, and shares words with whatever lies beside them.
        self.barrier()
        status = self.launch(&step)
        self.barrier()
        return status

    cdef int copy_in_halves(self, Box box) noexcept nogil:
        cdef Axis* axis = &box.slices if box.slices.length > 1 else &box.rows
        cdef int64_t total = axis.length
        cdef int status
        axis.length = total // 2
        status = self.copy_box(&box)
        box.sides[0].offset += axis.length * axis.strides[0]
        box.sides[1].offset += axis.length * axis.strides[1]
        axis.length = total - axis.length
        return status or self.copy_box(&box)

    cdef int find_box_copy(self) noexcept:
        loaded = self.load_box_copy()
        if isinstance(loaded, int):
            return loaded
        self.box_copy = <Pipeline*>(<Code>loaded).pointer
        return 0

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
        self, Side target, int64_t start, int64_t size, char* pattern, int64_t length
    ) noexcept nogil:
        """Sets part of the target as if all of it were filled with the pattern."""
        # Placed within a word as the target is, so that the copy can be aligned.
        cdef int64_t index, to = target.offset + start, skew = to % 4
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
        self.copy_range(where.buffer, where.offset + skew, target.storage.handle, to, size)
        return 0

    cdef int fill(self, Side target, int64_t total, char* pattern, int64_t length) noexcept nogil:
        """Vulkan fills whole aligned words with one word. All else is copied from a seed."""
        cdef Object buffer = target.storage.handle
        cdef int64_t start = target.offset, unit = length, done, size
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


cdef inline Levels levels_of(Texture* texture) noexcept nogil:
    return Levels(ASPECT_COLOUR, 0, 1, 0, texture.extent[2] if texture.layered else 1)


cdef inline int64_t start_of(Box* box, int side, int64_t row) noexcept nogil:
    """Of a row, counted through all the slices."""
    return (
        box.sides[side].offset
        + row % box.rows.length * box.rows.strides[side]
        + row // box.rows.length * box.slices.strides[side]
    )
