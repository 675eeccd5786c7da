# Sub-buffers, by which a kernel is given part of an allocation.

cdef struct Handles:
    Handle* items
    int count
    int capacity

cdef struct SubBuffer:
    int64_t offset
    int64_t size
    Handle handle

cdef struct Kept:  # an allocation's, until it is freed
    Handles in_order
    SubBuffer* table  # open addressing, at most half full
    int slots

# Foreign calls add to the tables too, and two devices may adopt one allocation.
cdef PyThread_type_lock keeping = PyThread_allocate_lock()


cdef bint add(Handles* handles, Handle handle) noexcept nogil:
    cdef Handle* grown
    if handles.count == handles.capacity:
        grown = <Handle*>realloc(handles.items, (2 * handles.count + 8) * sizeof(Handle))
        if not grown:
            return False
        handles.items, handles.capacity = grown, 2 * handles.count + 8
    handles.items[handles.count] = handle
    handles.count += 1
    return True


cdef void release_all(Handles* handles, Release release) noexcept nogil:
    """Newest first: NVIDIA crashes on sub-buffers that overlap and go in any other order."""
    while handles.count:
        handles.count -= 1
        if handles.items[handles.count]:
            release(handles.items[handles.count])
    free(handles.items)


cdef Handle sub_buffer(
    Functions* cl, Storage* storage, int64_t offset, int64_t size, int* status
) noexcept nogil:
    cdef size_t[2] region = [offset, size]
    cdef Handle parent = <Handle><size_t>storage.handle
    return cl.clCreateSubBuffer(parent, 0, BUFFER_CREATE_TYPE_REGION, region, status)


cdef Handle find_or_make(
    Functions* cl, Handle first_uses, Storage* storage, int64_t offset, int64_t size, int* status
) noexcept nogil:
    """Needs `keeping`. A new one is used once on the queue `first_uses`, unless that is NULL."""
    cdef Kept* kept
    cdef SubBuffer* slot
    cdef Handle made
    if not storage.extra:
        storage.extra = calloc(1, sizeof(Kept))
    kept = <Kept*>storage.extra
    if not kept or (2 * kept.in_order.count >= kept.slots and not grow(kept)):
        status[0] = OUT_OF_HOST_MEMORY
        return NULL
    slot = find(kept.table, kept.slots, offset, size)
    if slot.handle:
        return slot.handle
    if not add(&kept.in_order, NULL):
        status[0] = OUT_OF_HOST_MEMORY
        return NULL
    made = sub_buffer(cl, storage, offset, size, status)
    kept.in_order.items[kept.in_order.count - 1] = made
    if made and first_uses:
        # This waits for no running kernel, and moves only adopted bytes that were on the host.
        status[0] = cl.clEnqueueMigrateMemObjects(first_uses, 1, &made, 0, 0, NULL, NULL)
        status[0] = status[0] or cl.clFinish(first_uses)
    if not status[0]:
        slot[0] = SubBuffer(offset, size, made)
    return slot.handle


cdef void release_kept(Functions* cl, Storage* storage) noexcept nogil:
    cdef Kept* kept = <Kept*>storage.extra
    if kept:
        release_all(&kept.in_order, cl.clReleaseMemObject)
        free(kept.table)
        free(kept)
        storage.extra = NULL


cdef SubBuffer* find(SubBuffer* table, int slots, int64_t offset, int64_t size) noexcept nogil:
    cdef uint64_t index = (<uint64_t>(offset + size // 2) * 0x9E3779B97F4A7C15ULL) >> 32
    cdef SubBuffer* slot = &table[index % slots]
    while slot.handle and (slot.offset != offset or slot.size != size):
        index += 1
        slot = &table[index % slots]
    return slot


cdef bint grow(Kept* kept) noexcept nogil:
    cdef int index, slots = max(2 * kept.slots, 32)
    cdef SubBuffer* table = <SubBuffer*>calloc(slots, sizeof(SubBuffer))
    cdef SubBuffer old
    if not table:
        return False
    for index in range(kept.slots):
        old = kept.table[index]
        if old.handle:
            find(table, slots, old.offset, old.size)[0] = old
    free(kept.table)
    kept.table, kept.slots = table, slots
    return True
