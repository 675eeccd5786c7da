# The size of a launch, checked against the kernel and the device.

cdef int64_t HUGE = <int64_t>1 << 62  # stands for any larger size

cdef enum:
    WARP = 32
    USUAL_GROUP = 256

cdef struct Shape:
    int64_t size[3]
    int64_t local[3]
    int dimensions
    int local_dimensions  # 0 if none was given
    bint counts_groups

cdef struct Bounds:
    int64_t fixed[3]  # zeros, unless the source fixes the local size
    int64_t max_local[3]
    int64_t max_local_items
    int64_t max_groups[3]
    bint rounds_up  # to whole groups
    bint picks_local  # where neither the source nor the call gives one


cdef inline int read_sizes(object given, int64_t* sizes) noexcept:
    """Returns how many there are, or 0 if it is no plain int or tuple of them."""
    cdef int index, count = 1
    sizes[1] = sizes[2] = 1
    if type(given) is not tuple:
        sizes[0] = read_size(given)
    else:
        count = min(len(<tuple>given), 4)
        for index in range(count % 4):
            sizes[index] = read_size((<tuple>given)[index])
    return count if 0 < count < 4 and min(sizes[0], sizes[1], sizes[2]) >= 0 else 0


cdef inline int64_t read_size(object given) noexcept:
    cdef int overflow = 0
    cdef int64_t size
    if type(given) is not int:
        return -1
    size = PyLong_AsLongLongAndOverflow(given, &overflow)
    return HUGE if overflow > 0 else min(size, HUGE)


cdef inline int64_t times(int64_t a, int64_t b) noexcept:
    return HUGE if (a | b) >> 31 and b and a > HUGE // b else a * b


cdef inline int64_t product(int64_t* sizes) noexcept:
    return times(times(sizes[0], sizes[1]), sizes[2])


cdef int64_t divisor(int64_t size, int64_t most) noexcept:
    """The largest of whole warps if there is one, and else the largest."""
    cdef int64_t each = most // WARP * WARP
    if size <= most:
        return max(size, 1)
    while each and size % each:
        each -= WARP
    each = each or most
    while size % each:
        each -= 1
    return each


cdef void pick_local(int64_t* size, Bounds* bounds, int64_t* local) noexcept:
    """A group that divides the size, so that no work-item lies outside it."""
    cdef int64_t most = min(<int64_t>USUAL_GROUP, bounds.max_local_items)
    cdef int index
    while True:
        # A row of one warp comes first, so that the other dimensions get a share.
        local[0] = 1 if size[1] == size[2] == 1 else divisor(size[0], min(<int64_t>WARP, most))
        local[1] = local[2] = 1
        for index in (1, 2, 0):
            local[index] = 1
            local[index] = divisor(
                size[index], min(most // product(local), bounds.max_local[index])
            )
        if product(local) >= WARP or most >= bounds.max_local_items:
            return
        most = bounds.max_local_items


cdef str fit(Shape* shape, Bounds* bounds, Step* step, int64_t* groups):
    """Sets the step's sizes and the least number of groups, or names what is wrong."""
    cdef int64_t* local = &shape.local[0] if shape.local_dimensions else &bounds.fixed[0]
    cdef bint is_set = shape.local_dimensions or bounds.fixed[0]
    cdef int64_t[3] picked
    cdef int64_t each
    cdef int index
    if not is_set and bounds.picks_local and not shape.counts_groups:
        local, is_set = &picked[0], True
        pick_local(shape.size, bounds, local)
    for index in range(3 if shape.local_dimensions else 0):
        if bounds.fixed[0]:
            if local[index] != bounds.fixed[index]:
                return "fixed"
        elif not product(local):
            return "zero"
        elif local[index] > bounds.max_local[index]:
            return "max_local_size"
    if shape.local_dimensions and not bounds.fixed[0] and product(local) > bounds.max_local_items:
        return "max_local_items"
    if not is_set and (shape.counts_groups or bounds.rounds_up):
        return "no_local"
    step.dimensions = max(1, shape.local_dimensions) if shape.counts_groups else shape.dimensions
    for index in range(3):
        if local[index] > UINT16_MAX:
            return "max_local_size"
        step.local[index] = <uint16_t>local[index]
        step.items[index] = shape.size[index]
        if shape.counts_groups:
            step.items[index] = times(shape.size[index], local[index])
            if step.items[index] > 1:
                step.dimensions = max(step.dimensions, index + 1)
    if not product(step.items):
        return None
    for index in range(3):
        each = local[index] if is_set else max(bounds.max_local[index], 1)
        groups[index] = 1 if step.items[index] <= each else (step.items[index] - 1) // each + 1
        if is_set and not bounds.rounds_up and groups[index] * each != step.items[index]:
            if step.items[index] < HUGE:
                return "undivided"
    for index in range(3):
        if groups[index] > bounds.max_groups[index]:
            return "max_groups"
    return "max_groups" if not bounds.rounds_up and product(groups) >> 32 else None
