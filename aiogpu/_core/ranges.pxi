# Ranges of bytes with a value each, in a treap. All that it does takes time log n for each range.

cdef uint32_t last_rank = 2463534242


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(64)
cdef class Range:
    cdef int64_t start, end
    cdef int64_t reach  # the furthest end in its subtree
    cdef uint32_t rank
    cdef Range left, right
    cdef object value

    cdef inline Range updated(self):
        self.reach = self.end
        if self.left is not None:
            self.reach = max(self.reach, self.left.reach)
        if self.right is not None:
            self.reach = max(self.reach, self.right.reach)
        return self

    cdef inline bint follows(self, int64_t start, int64_t end) noexcept:
        return self.start > start or (self.start == start and self.end > end)


cdef Range new_range(int64_t start, int64_t end, object value):
    global last_rank
    cdef Range made = Range.__new__(Range)
    last_rank ^= last_rank << 13
    last_rank ^= last_rank >> 17
    last_rank ^= last_rank << 5
    made.start, made.end, made.reach, made.rank, made.value = start, end, end, last_rank, value
    return made


@cython.final
@cython.internal
@cython.no_gc
cdef class Ranges:
    """They may overlap, unless they are only ever painted. No two are the same range."""

    cdef Range root
    cdef int64_t count
    cdef int64_t sweep_at  # for an owner that clears out old values when the count has doubled

    cdef int add(self, int64_t start, int64_t end, object value) except -1:
        self.root = inserted(self.root, new_range(start, end, value))
        self.count += 1
        return 0

    cdef int remove(self, Range old) except -1:
        self.root = without(self.root, old)
        self.count -= 1
        return 0

    cdef Range exactly(self, int64_t start, int64_t end):
        cdef Range node = self.root
        while node is not None and (node.start != start or node.end != end):
            node = node.left if node.follows(start, end) else node.right
        return node

    cdef inline object get(self, int64_t start, int64_t end):
        cdef Range node = self.exactly(start, end)
        return None if node is None else node.value

    cdef object first(self, int64_t start, int64_t end):
        """The value of the lowest range that meets this one."""
        cdef Range node = self.root
        while node is not None:
            if node.left is not None and node.left.reach > start:
                node = node.left
            elif node.start >= end:
                break
            elif node.end > start:
                return node.value
            else:
                node = node.right
        return None

    cdef Found find(self, int64_t start, int64_t end):
        """Those that meet this range, in order."""
        cdef Found found = Found.__new__(Found)
        gather(self.root, start, end, &found.ranges)
        return found

    cdef Found paint(self, int64_t start, int64_t end, object value):
        """Gives these bytes the value, or none. Returns the ranges that had some of them."""
        cdef Found found = self.find(start, end)
        cdef Range old
        cdef int index
        for index in range(found.ranges.count):
            old = found.at(index)
            self.remove(old)
            if old.start < start:
                self.add(old.start, start, old.value)
            if old.end > end:
                self.add(end, old.end, old.value)
        if value is not None:
            self.add(start, end, value)
        return found


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(8)
cdef class Found:
    cdef Refs ranges

    def __dealloc__(self):
        discard(&self.ranges)

    cdef inline Range at(self, int index):
        return <Range>self.ranges.items[index]


@cython.final
cdef class ByteSet:
    """A set of byte ranges."""

    cdef Ranges ranges

    def __cinit__(self):
        self.ranges = Ranges.__new__(Ranges)

    def add(self, int64_t start, int64_t end):
        cdef Found found = self.ranges.find(start - 1, end + 1)  # those that touch it are merged
        if start < end:
            if found.ranges.count:
                start = min(start, found.at(0).start)
                end = max(end, found.at(found.ranges.count - 1).end)
            self.ranges.paint(start, end, True)

    def meets(self, int64_t start, int64_t end):
        return start < end and self.ranges.first(start, end) is not None

    def covers(self, int64_t start, int64_t end):
        cdef Found found = self.ranges.find(start, start + 1)
        return found.ranges.count > 0 and found.at(0).end >= end


cdef Range inserted(Range node, Range new):
    cdef Range child
    if node is None:
        return new
    if node.follows(new.start, new.end):
        node.left = child = inserted(node.left, new)
        if child.rank > node.rank:
            node.left = child.right
            child.right = node.updated()
            return child.updated()
    else:
        node.right = child = inserted(node.right, new)
        if child.rank > node.rank:
            node.right = child.left
            child.left = node.updated()
            return child.updated()
    return node.updated()


cdef Range without(Range node, Range old):
    if node is old:
        node = merged(old.left, old.right)
        old.left = old.right = None
        return node
    if node.follows(old.start, old.end):
        node.left = without(node.left, old)
    else:
        node.right = without(node.right, old)
    return node.updated()


cdef Range merged(Range low, Range high):
    if low is None or high is None:
        return high if low is None else low
    if low.rank > high.rank:
        low.right = merged(low.right, high)
        return low.updated()
    high.left = merged(low, high.left)
    return high.updated()


cdef int gather(Range node, int64_t start, int64_t end, Refs* found) except -1:
    while node is not None and node.reach > start:
        gather(node.left, start, end, found)
        if node.start >= end:
            break
        if node.end > start:
            push(found, node)
        node = node.right
    return 0
