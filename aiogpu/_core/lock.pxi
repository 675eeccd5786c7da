# The lock on the state of all devices.

cdef extern from "Python.h":
    bint Py_IsInitialized()


@cython.final
cdef class Lock:
    """Reentrant, and nearly free unless contended, because the GIL guards its fields.

    One serves the whole process, since work on one device can wait for work on another. Nothing
    waits for a driver or a loop while it is held.
    """

    cdef unsigned long owner
    cdef int depth
    cdef int waiting
    cdef list put_off  # until its holder lets go
    cdef PyThread_type_lock baton  # released to hand it to a thread that waits

    def __cinit__(self):
        self.reset()

    def reset(self):
        """For a forked child, which lacks the thread that may have held it."""
        self.depth = self.waiting = 0
        self.put_off = None
        self.baton = PyThread_allocate_lock()
        if not self.baton:
            raise MemoryError
        PyThread_acquire_lock(self.baton, 1)

    @property
    def held(self):
        """By this thread."""
        return self.depth > 0 and self.owner == <unsigned long>PyThread_get_thread_ident()

    def after_release(self, action):
        if self.held:
            self.put_off = self.put_off or []
            self.put_off.append(action)
        else:
            call_quietly(action)

    def __enter__(self):
        self.acquire()

    def __exit__(self, kind, error, traceback):
        self.release()

    cdef inline void acquire(self) noexcept:
        cdef unsigned long me = PyThread_get_thread_ident()
        if self.owner != me if self.depth else self.waiting:
            self.wait()
        self.owner = me
        self.depth += 1

    cdef inline void release(self) noexcept:
        if self.depth:
            self.depth -= 1
            if not self.depth and self.waiting:
                PyThread_release_lock(self.baton)
            if not self.depth and self.put_off is not None:
                self.catch_up()

    cdef void catch_up(self) noexcept:
        actions, self.put_off = self.put_off, None
        for action in actions:
            call_quietly(action)

    cdef void wait(self) noexcept:
        cdef bint handed = False
        self.waiting += 1
        # At the interpreter's exit, a daemon thread may have been stopped while it held it.
        while not handed and Py_IsInitialized():
            with nogil:
                handed = PyThread_acquire_lock_timed(self.baton, 100000, 0) == 1
        self.waiting -= 1
        self.depth = 0


cdef void call_quietly(object action) noexcept:
    """An exception goes to `sys.unraisablehook`."""
    action()


cdef Lock guard = Lock()
lock = guard
