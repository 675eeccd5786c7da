# News between two threads of Python, without the tens of microseconds that waking one takes.

cdef double HANDING_SECONDS = 40e-6
cdef int64_t waits = 0  # how often a thread has let go of the GIL for one


cdef class Signal:
    """Any thread may send. Several may spin on it at once, but only one may sleep."""

    cdef Bell bell
    cdef int64_t sent, waits_at_sending
    cdef bint polite

    def __cinit__(self, bint polite):
        self.bell.lock, self.polite = new_lock(), polite

    def __dealloc__(self):
        if self.bell.lock:
            PyThread_free_lock(self.bell.lock)

    @property
    def count(self):
        return shared_get(&self.sent)

    def send(self):
        shared_swap(&self.waits_at_sending, shared_get(&waits))
        shared_add(&self.sent, 1)
        ring(&self.bell)

    def rouse(self):
        ring(&self.bell)

    def spin(self, int64_t count, double seconds):
        with nogil:
            shared_add(&waits, 1)
            self.watch(count, seconds)
        return shared_get(&self.sent) != count

    def wait(self, int64_t count):
        cdef int64_t rings
        with nogil:
            shared_add(&waits, 1)
            while not self.watch(count, POLITE_SPIN_SECONDS if self.polite else SPIN_SECONDS):
                rings = shared_get(&self.bell.rings)
                if shared_get(&self.sent) == count:
                    sleep(&self.bell, rings, -1)

    cdef bint watch(self, int64_t count, double seconds) noexcept nogil:
        cdef double until = clock_seconds() + seconds
        while shared_get(&self.sent) == count:
            if clock_seconds() > until:
                return False
            spin_once(self.polite)
        # The sender is likely to wait next. Asking for the GIL before that would mean sleeping.
        until = clock_seconds() + (0 if self.polite else HANDING_SECONDS)
        while shared_get(&waits) <= shared_get(&self.waits_at_sending) and clock_seconds() < until:
            spin_once(False)
        return True
