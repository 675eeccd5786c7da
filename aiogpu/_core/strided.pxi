# Takes strided copies and fills, and ranges of images, apart into what drivers can do.

cdef int64_t MOST_PITCH = 0x7FFFFFFF
# NVIDIA's rectangular copy takes over half a nanosecond for a row, however narrow.
cdef int64_t WIDE_ROW = 512, MANY_ROWS = 16384


cdef void lay_out(Layout* layout, tuple shape, int64_t run, tuple source, tuple target) except *:
    """Takes each side's strides, or None if it is contiguous."""
    cdef Axis* axes = axes_of(layout)
    cdef int64_t packed = run
    cdef int index
    if len(shape) > MOST_AXES:
        raise ValueError
    layout.run, layout.count = run, len(shape)
    for index in reversed(range(len(shape))):
        axes[index].length = shape[index]
        axes[index].strides[0] = packed if source is None else source[index]
        axes[index].strides[1] = packed if target is None else target[index]
        packed *= axes[index].length


cdef int64_t span_of(Step* step, int side) noexcept:
    """From the first byte that a copy touches on that side to the last."""
    cdef Layout* layout = <Layout*>step.data
    cdef int64_t span
    cdef int index
    if step.kind != STEP_STRIDED_COPY:
        return size_of(step.accesses + side)
    span = layout.run
    for index in range(layout.count):
        span += (axes_of(layout)[index].length - 1) * axes_of(layout)[index].strides[side]
    return span


cdef int play_strided(Player player, Step* step) noexcept nogil:
    cdef Layout* layout = <Layout*>step.data
    cdef Axis* axes = axes_of(layout)
    cdef char* pattern = <char*>(axes + layout.count)
    cdef Side first = side_of(step.accesses)
    if step.kind == STEP_STRIDED_COPY:
        return copy_any(player, first, side_of(step.accesses + 1), axes, layout.count, layout.run)
    return fill_strided(player, first, layout, pattern, step.data + step.data_size - pattern)


cdef int copy_texels(Player player, Side source, Side target, int64_t size) noexcept nogil:
    """Whole rows of an image: the rest of a slice, then whole slices, then the start of one."""
    cdef Side[2] sides = [source, target]
    cdef Side* image = &sides[source.storage.texture == NULL]
    cdef Texture* texture = image.storage.texture
    cdef int64_t row = texture.extent[0] * texture.texel, height = texture.extent[1], rows
    cdef Region region
    cdef int status = 0
    while size >= row and not status:
        rows = size // row
        region.origin[0], region.extent[0] = 0, texture.extent[0]
        region.origin[1] = image.offset // row % height
        region.origin[2] = image.offset // row // height
        region.extent[1] = min(rows, height - region.origin[1])
        region.extent[2] = rows // height if region.extent[1] == height else 1
        region.size = row * region.extent[1] * region.extent[2]
        status = player.copy_region(sides, &region)
        sides[0].offset += region.size
        sides[1].offset += region.size
        size -= region.size
    return status


cdef int merge_axes(Axis* axes, int count, Axis* merged, int64_t* run) noexcept nogil:
    """Joins what is contiguous on both sides. Those left are put innermost first, and counted."""
    cdef Axis axis
    cdef Axis* inner
    cdef int index, left = 0
    for index in range(count - 1, -1, -1):
        axis, inner = axes[index], merged + max(left - 1, 0)
        if axis.length == 1:
            continue
        if not left and axis.strides[0] == axis.strides[1] == run[0]:
            run[0] *= axis.length
        elif left and (
            axis.strides[0] == inner.strides[0] * inner.length
            and axis.strides[1] == inner.strides[1] * inner.length
        ):
            inner.length *= axis.length
        else:
            merged[left] = axis
            left += 1
    return left


cdef int copy_any(
    Player player, Side source, Side target, Axis* axes, int count, int64_t run
) noexcept nogil:
    cdef Axis[MOST_AXES] merged
    cdef int64_t width = run, rows = 1
    cdef int index, left = merge_axes(axes, count, merged, &width)
    if player.gathers_on_device and (source.storage.address or target.storage.address):
        for index in range(left):
            rows *= merged[index].length
        if player.kernel_for(width, rows):
            return copy_through_scratch(player, source, target, axes, count, run)
    if source.storage.texture != NULL or target.storage.texture != NULL or (
        left and source.storage == target.storage and not player.boxes_within_one
    ):
        return copy_through_scratch(player, source, target, axes, count, run)
    return copy_boxes(player, source, target, merged, left, width)


cdef int copy_through_scratch(
    Player player, Side source, Side target, Axis* axes, int count, int64_t run
) noexcept nogil:
    cdef Axis[MOST_AXES] part
    cdef Side scratch
    cdef int64_t each = run, start = 0, most
    cdef int index, status
    for index in range(count):
        part[index] = axes[index]
        each *= axes[index].length if index else 1
    most, status = SCRATCH_SIZE // each, player.find_scratch(&scratch)
    while start < axes.length and not status:
        part[0].length = min(max(most, 1), axes.length - start)
        if most:
            player.barrier()
            status = copy_packed(player, source, scratch, part, count, run, 1)
            player.barrier()
            status = status or copy_packed(player, scratch, target, part, count, run, 0)
        elif count > 1:
            status = copy_through_scratch(player, source, target, axes + 1, count - 1, run)
        else:
            status = copy_any(player, source, target, axes, 0, run)
        start += part[0].length
        source.offset += part[0].length * axes.strides[0]
        target.offset += part[0].length * axes.strides[1]
    return status


cdef int copy_packed(
    Player player, Side source, Side target, Axis* axes, int count, int64_t run, int side
) noexcept nogil:
    """As if that side were contiguous."""
    cdef Axis[MOST_AXES] own
    cdef int64_t size = run
    cdef int index
    for index in range(count - 1, -1, -1):
        own[index] = axes[index]
        own[index].strides[side] = size
        size *= axes[index].length
    if source.storage.texture or target.storage.texture:
        return copy_texels(player, source, target, size)
    return copy_any(player, source, target, own, count, run)


cdef int copy_boxes(
    Player player, Side source, Side target, Axis* axes, int count, int64_t width
) noexcept nogil:
    """The two longest axes make a box, if the driver takes them. The others are looped over."""
    cdef Axis[MOST_AXES] loops
    cdef Box box
    cdef int first = longest(axes, count, -1), second = longest(axes, count, first)
    cdef int index, left = 0
    if second >= 0 and player.nests_pitches:
        if not (
            is_nested(&axes[min(first, second)], &axes[max(first, second)])
            or player.kernel_for(width, axes[first].length * axes[second].length)
        ):
            second = -1
    if 0 <= second < first:
        first, second = second, first
    box.sides[0], box.sides[1], box.width = source, target, width
    box.rows.length = box.slices.length = 1
    box.rows.strides[0] = box.rows.strides[1] = box.slices.strides[0] = box.slices.strides[1] = 0
    for index in range(count):
        if index == first:
            box.rows = axes[index]
        elif index == second:
            box.slices = axes[index]
        else:
            loops[left] = axes[index]
            left += 1
    return repeat_box(player, box, loops, left)


cdef int longest(Axis* axes, int count, int besides) noexcept nogil:
    cdef int index, found = -1
    for index in range(count):
        if index != besides and max(axes[index].strides[0], axes[index].strides[1]) <= MOST_PITCH:
            if found < 0 or axes[index].length > axes[found].length:
                found = index
    return found


cdef inline bint is_nested(Axis* rows, Axis* slices) noexcept nogil:
    return not (slices.strides[0] % rows.strides[0] or slices.strides[1] % rows.strides[1])


cdef int repeat_box(Player player, Box box, Axis* loops, int count) noexcept nogil:
    cdef int64_t done = 0
    cdef int status = 0
    if not count:
        return player.copy_box(&box)
    while done < loops[count - 1].length and not status:
        status = repeat_box(player, box, loops, count - 1)
        box.sides[0].offset += loops[count - 1].strides[0]
        box.sides[1].offset += loops[count - 1].strides[1]
        done += 1
    return status


cdef Gather gather_of(Box* box, uint64_t source, uint64_t target) noexcept nogil:
    """Takes where each side starts, as the kernel counts it."""
    cdef Gather gather
    cdef uint64_t bits = box.width
    cdef int side
    gather.starts[0], gather.starts[1] = source, target
    gather.width, gather.rows = box.width, box.rows.length
    gather.size = box.width * box.rows.length * box.slices.length
    for side in range(2):
        gather.row_pitches[side] = box.rows.strides[side]
        gather.slice_pitches[side] = box.slices.strides[side]
        bits |= gather.starts[side] | gather.row_pitches[side] | gather.slice_pitches[side]
    gather.unit = 1 if bits % 4 else 4 if bits % 16 else 16
    return gather


cdef int fill_strided(
    Player player, Side target, Layout* layout, char* pattern, int64_t length
) noexcept nogil:
    """No driver fills a box. So one run is filled, and what is done is doubled along each axis."""
    cdef Axis[MOST_AXES] merged, axes
    cdef Axis* axis = &axes[0] + MOST_AXES  # the outermost of those that are done
    cdef int64_t width = layout.run, done
    cdef int index, count = merge_axes(axes_of(layout), layout.count, merged, &width)
    cdef int status = player.fill(target, width, pattern, length)
    cdef Side rest = target
    for index in range(count):
        axis -= 1
        axis[0], done = merged[index], 1
        while done < merged[index].length and not status:
            axis.length = min(done, merged[index].length - done)
            rest.offset = target.offset + done * axis.strides[0]
            player.barrier()
            status = copy_any(player, target, rest, axis, index + 1, width)
            done += axis.length
        axis.length = done
    return status
