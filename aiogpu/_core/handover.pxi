# How work and news pass between threads, with no lock that either could be kept waiting for.

cdef PyThread_type_lock new_lock() except NULL:
    """One that is held, so that acquiring it waits for a release."""
    cdef PyThread_type_lock lock = PyThread_allocate_lock()
    if not lock:
        raise MemoryError
    PyThread_acquire_lock(lock, 1)
    return lock


cdef void ring(Bell* bell) noexcept nogil:
    shared_add(&bell.rings, 1)
    if shared_get(&bell.asleep) and shared_swap(&bell.asleep, 0):
        PyThread_release_lock(bell.lock)


cdef void sleep(Bell* bell, int64_t rings, double seconds) noexcept nogil:
    """Returns at once if it has rung since `rings` was read. Negative seconds are for ever."""
    cdef long long microseconds = <long long>(seconds * 1e6) if seconds >= 0 else -1
    shared_swap(&bell.asleep, 1)
    if shared_get(&bell.rings) == rings:
        if PyThread_acquire_lock_timed(bell.lock, microseconds, 0) == 1:
            return
    if not shared_swap(&bell.asleep, 0):
        PyThread_acquire_lock(bell.lock, 1)  # a release is on its way, and must not be left over


cdef void push(int64_t* stack, void* item, void** link) noexcept nogil:
    cdef int64_t top
    while True:
        top = shared_get(stack)
        link[0] = <void*><intptr_t>top
        if shared_replace(stack, top, <intptr_t>item):
            return


cdef void append(Line* line, Submission* submission) noexcept nogil:
    submission.next = NULL
    if line.last:
        line.last.next = submission
    else:
        line.first = submission
    line.last = submission


cdef Submission* pop(Line* line, Submission* before) noexcept nogil:
    """Takes out the one after `before`, or else the first."""
    cdef Submission* taken = before.next if before else line.first
    if before:
        before.next = taken.next
    else:
        line.first = taken.next
    if line.last == taken:
        line.last = before
    return taken
