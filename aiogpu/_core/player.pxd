# The plain data that crosses to the player's thread, and what a backend's player implements.

from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t


cdef extern from "system.h" nogil:
    int64_t shared_get(int64_t*)
    int64_t shared_add(int64_t*, int64_t)
    int64_t shared_swap(int64_t*, int64_t)
    bint shared_replace(int64_t*, int64_t, int64_t)
    double clock_seconds()
    void spin_once(bint polite)

cdef extern from "pythread.h" nogil:
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long microseconds, int interruptible)

cdef enum:
    # Queues 0 to 7 run kernels, each in order. Those for large transfers take them in any order.
    WORK_QUEUES = 8
    UPLOAD_QUEUE = 8
    DOWNLOAD_QUEUE = 9
    ALL_QUEUES = 10

cdef enum:  # the kinds of step
    STEP_NONE
    STEP_LAUNCH  # an access for each parameter that is no value; the values are the data
    STEP_LAUNCH_AT  # likewise, and the data ends with a global offset
    STEP_LAUNCH_INDIRECT  # likewise, and `items[0]` says which access has the counts of groups
    STEP_COPY  # from the first access to the second; one may be host memory, and either an image
    STEP_WRITE  # of the data to the access
    STEP_FILL  # of the access, with the data as its pattern, or as an image's colour
    STEP_STRIDED_COPY  # as STEP_COPY, from where the accesses start; the data is a `Layout`
    STEP_STRIDED_FILL  # the data is a `Layout`, and then the pattern
    STEP_PREPARE  # a new image
    STEP_REPLAY

cdef enum:
    PAUSED = 1 << 20  # a status: the submission waits for the device, and is to be played on later
    MOST_AXES = 64
    SCRATCH_SIZE = 2 << 20  # no row of an image is longer

cdef enum:  # the flags of an access
    READS = 1  # it follows earlier writes
    WRITES = 2  # and earlier reads
    NEEDS = 4  # it fails if these bytes are spoiled
    COVERS = 8  # it makes them good again
    SPOILS = 16  # if it fails
    ENTIRE = 32  # all of its buffer
    EMPTY = 64  # an empty view, which is bound as one byte
    LOCAL = 128  # no buffer, but `end` bytes of local memory
    INLINE = 256  # no buffer, but this range of the step's data
    LIST = 512  # no buffer, but this range of the step's accesses
    SAMPLER = 1024  # no buffer
    TEXELS = 2048  # a buffer that is bound as an image
    DETAIL_SHIFT = 16  # the bits from here on hold a sampler's code, or the texels' format

cdef enum:  # a sampler's code
    LINEAR = 1
    ADDRESS_SHIFT = 1  # two bits: clamp to the edge, border, repeat, mirrored repeat
    NORMALIZED = 8
    SAMPLER_CODES = 16

cdef struct Texture:  # an image, whose bytes are counted as if they lay in C order
    int64_t extent[3]  # width, height, and depth or layers
    int64_t texel  # bytes
    int dimensions
    bint layered
    bint any_queue  # those for transfers can copy its rows
    uint64_t views[3]  # the backend's own

cdef struct Storage:  # one allocation of the driver's
    uint64_t handle
    char* address  # where the host sees it; NULL for device memory
    int64_t size
    void* extra  # the backend's own
    uint64_t device_address  # 0 if there is none
    Texture* texture  # NULL unless it is an image

cdef struct Place:  # where one buffer lies
    Storage* storage
    int64_t offset
    int64_t capacity
    void* owner  # its Memory, which is not for the player

cdef packed struct Access:
    Place* place  # NULL if it is no buffer, or was left out
    int64_t start
    int64_t end
    int flags

cdef struct Step:
    unsigned char kind
    unsigned char dimensions
    uint16_t local[3]  # zeros where the driver chooses
    int64_t items[3]
    void* code  # a Code's pointer, or a Series
    Access* accesses
    char* data
    int64_t data_size

cdef struct Axis:
    int64_t length
    int64_t strides[2]  # in the source and in the target

cdef struct Layout:  # followed by its axes, outermost first
    int64_t run  # bytes of an element
    int64_t count

cdef struct Side:  # where a copy starts
    Storage* storage
    int64_t offset

cdef struct Box:  # a rectangular copy
    Side sides[2]
    int64_t width  # bytes
    Axis rows
    Axis slices

cdef struct Gather:  # a box, for the kernel that copies narrow rows. Its size is under 2**31
    uint64_t unit  # bytes for each work-item
    uint64_t width
    uint64_t rows
    uint64_t size
    uint64_t starts[2]
    uint64_t row_pitches[2]
    uint64_t slice_pitches[2]

cdef enum:
    GATHER_GROUP = 256  # its local size

cdef struct Region:  # of an image
    int64_t origin[3]
    int64_t extent[3]
    int64_t size

cdef struct Entry:
    Step* step  # NULL once it is known to fail
    int level  # a barrier stands wherever this rises, counting from 0
    int index  # of its command in the batch

cdef struct Series:  # the steps of a graph
    Entry* entries
    int count
    bint native  # to be replayed from a command buffer of the driver's
    bint insists  # and to fail if the driver can't
    bint played  # at least once
    void* recorded  # that command buffer, once the player has made it
    Series* previous  # among those that have one
    Series* next
    Series* dropped  # the next one that waits to be freed

cdef struct Submission:
    Entry* entries
    int count
    int queue
    int weight
    int64_t priority
    double seconds  # how long it is expected to take
    double* times  # if it is to be timed: room for the start and end of each entry
    Submission** needs  # on other queues, which must have ended first
    int need_count
    PyThread_type_lock done  # released at its end, if a thread waits for that
    # The player's own, until `serial` is set or it halts:
    int played  # entries that the driver has taken
    int refused  # and how many after those it has refused
    int status  # the driver's word for why
    bint paused
    void* ticket
    double began
    double ended
    double ran  # from when its queue came to it
    Submission* next
    int64_t serial  # 0 until it has ended; then its number among those that have

cdef struct Line:
    Submission* first
    Submission* last

cdef struct Bell:  # wakes one sleeper, and costs little if that is awake
    int64_t rings
    int64_t asleep
    PyThread_type_lock lock


cdef class Allocation:
    cdef Storage storage
    cdef Texture texture


cdef class Code:
    cdef void* pointer


cdef class Player:
    cdef readonly int queues
    cdef readonly bint shares_allocations
    cdef readonly bint polite
    cdef readonly list in_flight
    cdef int _capacity
    cdef uint32_t* mailbox  # page-locked: four words for each work queue
    # How its driver takes a `Box`:
    cdef bint nests_pitches  # a slice's pitch must be a whole number of rows
    cdef bint boxes_within_one  # both sides may lie in one allocation, however they are laid out
    cdef bint boxes_on_any_queue
    cdef bint gathers_on_device  # its kernel for narrow rows can't reach the host's memory
    cdef object _load_gather
    cdef size_t _gather
    cdef bint _gathers
    # Shared between threads:
    cdef int64_t ended  # how many of the scheduler's submissions have
    cdef int64_t halted  # the refused submission, until the scheduler has failed what needs it
    cdef int64_t lost  # the driver's status, once nothing can go on
    cdef int64_t quiet  # a loop is about to look, so the keeper needn't be woken
    cdef int64_t near  # a submission is expected to end in a moment
    cdef int64_t _turns  # of loops, that have begun or ended
    cdef int64_t _oldest_turn  # when that began, in microseconds
    cdef int64_t _ticking
    cdef int64_t _alerts
    cdef int64_t _inbox
    cdef int64_t _dropped
    cdef int64_t _stopping
    cdef Bell _work
    cdef Bell _news
    # Under the GIL:
    cdef bint _accepting
    # The keeper's:
    cdef int64_t _turns_seen
    cdef double _looked
    # The player's thread's:
    cdef Line _waiting[ALL_QUEUES]
    cdef Line _running[ALL_QUEUES]
    cdef double _last_end[ALL_QUEUES]
    cdef double _paused_at[ALL_QUEUES]
    cdef int _weight
    cdef int _submissions
    cdef Series* _recorded

    # For a backend to implement.
    cdef int submit(self, Submission* submission) noexcept nogil
    cdef bint has_ended(self, Submission* submission) noexcept nogil
    cdef void recycle(self, Submission* submission) noexcept nogil
    cdef void abandon(self, Submission* submission) noexcept nogil
    cdef void forget(self, void* recorded) noexcept nogil
    cdef int copy_box(self, Box* box) noexcept nogil
    cdef int copy_region(self, Side* sides, Region* region) noexcept nogil
    cdef int fill(self, Side target, int64_t total, char* pattern, int64_t length) noexcept nogil
    cdef int find_scratch(self, Side* scratch) noexcept nogil
    cdef void barrier(self) noexcept nogil
    # For it to call.
    cdef void remember(self, Series* series, void* recorded) noexcept nogil
    cdef int pause(self, int queue) noexcept nogil
    cdef void* kernel_for(self, int64_t width, int64_t rows) noexcept nogil
    cdef void lose(self, int status) noexcept nogil
    # For the core.
    cdef void post(self, Submission* submission) noexcept
    cdef void resume(self) noexcept
    cdef void drop(self, Series* series) noexcept
    cdef void note_turns(self, double oldest) noexcept
    cdef void wake_keeper(self) noexcept nogil

    cdef int _run(self, Step* step, int queue, int64_t size) except? -1
    cdef void _play(self) noexcept nogil
    cdef void _receive(self) noexcept nogil
    cdef bint _submit_next(self, int queue) noexcept nogil
    cdef bint _is_ready(self, Submission* submission) noexcept nogil
    cdef bint _poll(self, int queue) noexcept nogil
    cdef void _end(self, Submission* submission) noexcept nogil
    cdef double _nap(self, double active) noexcept nogil
    cdef void _fail_copies(self, Line* line, int status) noexcept nogil
    cdef void _free_dropped(self) noexcept nogil
    cdef void* _unlink(self, Series* series) noexcept nogil


cdef int play_strided(Player player, Step* step) noexcept nogil
cdef int copy_texels(Player player, Side source, Side target, int64_t size) noexcept nogil
cdef Gather gather_of(Box* box, uint64_t source, uint64_t target) noexcept nogil
cdef void lay_out(Layout* layout, tuple shape, int64_t run, tuple source, tuple target) except *


cdef inline Axis* axes_of(Layout* layout) noexcept nogil:
    return <Axis*>(layout + 1)


cdef inline bint is_launch(Step* step) noexcept nogil:
    return STEP_LAUNCH <= step.kind <= STEP_LAUNCH_INDIRECT


cdef inline int64_t* global_offset(Step* step) noexcept nogil:
    return <int64_t*>(step.data + step.data_size) - 3


cdef inline bint suits_any_queue(Storage* storage) noexcept nogil:
    return storage.texture == NULL or storage.texture.any_queue


cdef inline Side side_of(Access* access) noexcept nogil:
    return Side(access.place.storage, access.place.offset + access.start)


cdef inline int64_t offset_of(Access* access) noexcept nogil:
    return access.place.offset + access.start


cdef inline int64_t size_of(Access* access) noexcept nogil:
    return access.end - access.start


cdef inline bint fills_allocation(Access* access) noexcept nogil:
    """Whether no other buffer, and no other part of this one, lies in its allocation."""
    return access.flags & ENTIRE and access.place.capacity == access.place.storage.size


cdef inline void load(void* slot, size_t address) noexcept:
    """Puts a driver's function in a player's table."""
    (<size_t*>slot)[0] = address
