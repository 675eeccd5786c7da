# Checks and packs a kernel's arguments, by a table that is made once.

cdef enum:
    BUFFER, UNIFORM, LOCAL_ARRAY, VALUE

cdef tuple RULE_KINDS = ("buffer", "uniform", "local", "value")

cdef struct Rule:
    int kind
    bint readonly
    bint padded  # so a buffer's shape matters too
    char number  # "f", "i" or "u" for a value that is one number; else 0
    int64_t offset  # of a value in the data
    int64_t size  # of a value, or of a uniform block that is given as one
    int64_t least  # bytes of a buffer
    int64_t most

LEFT_OUT = object()  # in place of the argument for a parameter that is never used
cdef object left_out = LEFT_OUT


@cython.final
cdef class Packer:
    """For anything but plain buffers and numbers it asks its `checks`, which convert or raise."""

    cdef Rule* rules
    cdef int count
    cdef int accesses
    cdef bint has_uniforms
    cdef int64_t values_size
    cdef int64_t alignment
    cdef int64_t local_room  # for `local` arrays
    cdef bint always_checks_local
    cdef object trailing  # the type of `Local`, if one may follow the declared arguments
    cdef bint needs_trailing
    cdef Bounds bounds
    cdef list accepted  # of each parameter: the last dtype to fit, or NumPy's type for its number
    cdef list costs  # by the bits in the number of work-items
    cdef object checks, engine, kernel
    cdef Code code
    cdef str name
    cdef Memory variables  # the program's own, if it writes them

    def __cinit__(self, checks, engine, kernel, Memory variables, list rules not None,
                  int64_t values_size, backend, trailing):
        cdef Rule* rule
        self.checks, self.engine, self.kernel, self.variables = checks, engine, kernel, variables
        self.name, self.code, self.values_size = kernel.signature.name, kernel.code, values_size
        self.rules = <Rule*>zeroed(len(rules) + 1, sizeof(Rule))
        self.accepted, self.costs = [], [None] * 64
        for kind, readonly, padded, number, offset, size, least, most in rules:
            rule = &self.rules[self.count]
            rule[0] = Rule(RULE_KINDS.index(kind), readonly, padded, 0, offset, size, least, most)
            if size < 0 or (rule.kind == VALUE and not 0 <= offset <= values_size - size):
                raise ValueError
            if number is not None and number.itemsize == size:
                rule.number = ord(number.kind)
            self.accepted.append(number.type if rule.number else None)
            self.accesses += rule.kind != VALUE
            self.has_uniforms |= rule.kind == UNIFORM
            self.count += 1
        limits = engine.info.limits
        self.alignment = max(limits.alignment, 1)
        self.local_room = limits.max_local_memory - kernel.local_memory
        # A GPU's compiler checks a kernel's own arrays, and may count a few bytes more than they
        # take. A CPU driver aborts the process instead.
        self.always_checks_local = engine.info.kind == "cpu"
        if kernel.signature.local_size:
            self.bounds.fixed = kernel.signature.local_size
        self.bounds.max_local, self.bounds.max_groups = limits.max_local_size, limits.max_groups
        self.bounds.max_local_items = kernel.max_local_items
        self.bounds.rounds_up, self.bounds.picks_local = backend.rounds_up, backend.picks_local
        self.trailing, self.needs_trailing = trailing, kernel.signature.needs_local
        self.accesses += trailing is not None

    def __dealloc__(self):
        PyMem_Free(self.rules)

    cpdef Op pack(self, object size, object local, tuple args, dict named):
        cdef Shape shape
        cdef int64_t[3] groups = [0, 0, 0]
        cdef int64_t items, data_size = self.values_size, local_size = 0
        cdef Rule* rule
        cdef Op op
        cdef int index, scale = 0
        if self.code is None:
            self.checks.refuse_launch()
        self.read_shape(size, local, &shape)
        if args and type(args[-1]) is self.trailing:
            local_size, args = min(args[-1].nbytes, HUGE >> 16), args[:-1]
        elif self.needs_trailing:
            self.refuse("no_local_memory", -1, None)
        if named or len(args) != self.count:
            args = self.checks.arrange(args, named)
        if len(args) != self.count or self.code is None:
            raise ValueError
        for index in range(self.count if self.has_uniforms else 0):
            if self.rules[index].kind == UNIFORM and not isinstance(args[index], View):
                data_size += self.rules[index].size
        op = new_op(LAUNCH, self.name, STEP_LAUNCH, self.accesses + (self.variables is not None),
                    data_size, FREE)
        if self.trailing is not None:  # first, where the player finds it without counting
            op.use_other(NULL, 0, local_size, LOCAL)
        data_size = self.values_size
        for index in range(self.count):
            rule, arg = &self.rules[index], args[index]
            if rule.kind == VALUE:
                if not self.pack_number(index, arg, op.step.data + rule.offset):
                    self.pack_value(index, arg, op.step.data + rule.offset)
            elif rule.kind == LOCAL_ARRAY:
                items = 0 if arg is left_out else min(self.checks.local(index, arg), HUGE >> 16)
                local_size += items
                op.use_other(NULL, 0, items or 4, LOCAL)  # OpenCL refuses 0 bytes
            elif isinstance(arg, View):
                self.pack_buffer(index, <View>arg, op)
            elif rule.kind == UNIFORM and data_size + rule.size <= op.step.data_size:
                self.pack_value(index, arg, op.step.data + data_size)
                op.use_other(NULL, data_size, data_size + rule.size, INLINE)
                data_size += rule.size
            elif arg is left_out:
                op.use_other(NULL, 0, 0, 0)
            else:
                self.refuse("buffer", index, arg)
        if (local_size or self.always_checks_local) and local_size > self.local_room:
            self.refuse("local_memory", -1, local_size)
        problem = fit(&shape, &self.bounds, &op.step, groups)
        if problem is not None:
            self.checks.refuse_size(problem, size, local, (groups[0], groups[1], groups[2]))
            raise ValueError
        items = product(op.step.items)
        if not items:
            return new_op(LAUNCH, self.name, STEP_NONE, 0, 0, FREE)
        if self.variables is not None:
            op.use(self.variables, 0, self.variables.size, UPDATE)
        # Launches of about the same size take about the same time.
        while items >> scale:
            scale += 1
        if self.costs[scale] is None:
            self.costs[scale] = Cost(UNKNOWN)
        op.cost, op.keeps, op.launches = <Cost>self.costs[scale], self.kernel, 1
        op.step.code = self.code.pointer
        return op

    cdef inline int read_shape(self, object size, object local, Shape* shape) except -1:
        shape.counts_groups = False
        shape.dimensions = read_sizes(size, shape.size)
        shape.local_dimensions = 0 if local is None else read_sizes(local, shape.local)
        if not shape.dimensions or (local is not None and not shape.local_dimensions):
            size, local, shape.counts_groups = self.checks.plain_shape(size, local)
            shape.dimensions = read_sizes(size, shape.size)
            shape.local_dimensions = 0 if local is None else read_sizes(local, shape.local)
            if not shape.dimensions:
                raise ValueError
        return 0

    cdef int pack_buffer(self, int index, View view, Op op) except -1:
        cdef Rule* rule = &self.rules[index]
        cdef Memory memory = view._memory
        cdef int64_t size = view._end - view._start
        cdef Access* access
        if view._engine is not self.engine or memory is None:
            self.refuse("buffer", index, view)
        if view._dtype is not self.accepted[index] or rule.padded:
            self.checks.elements(index, view)
            self.accepted[index] = view._dtype
        if size and view._start and view._start % self.alignment:
            self.refuse("alignment", index, view)
        if not rule.least <= size <= rule.most:
            self.refuse("size", index, view)
        access = op.use(memory, view._start, view._end,
                        READ if rule.readonly or view._readonly else UPDATE)
        if not size and self.bounds.rounds_up:
            access.flags |= WRITES  # its one byte is bound, and so must be ordered like any other
        return 0

    cdef inline bint pack_number(self, int index, object arg, char* out) except -1:
        """Takes the plain cases, and returns whether this was one."""
        cdef Rule* rule = &self.rules[index]
        cdef int overflow = 0, bits = 8 * <int>rule.size
        cdef int64_t whole = 0
        cdef double number
        cdef float single
        if not rule.number:
            return False
        if type(arg) is float and rule.number == c"f":
            number = arg
        elif type(arg) is int:
            whole = PyLong_AsLongLongAndOverflow(arg, &overflow)
            number = <double>whole
        elif type(arg) is self.accepted[index]:
            copy_host(arg, out, rule.size, False)
            return True
        else:
            return False
        if overflow:
            return False
        if rule.number == c"f":
            single = <float>number
            if bits == 16 or (bits == 32 and isinf(single) and not isinf(number)):
                return False
            memcpy(out, <void*>&number if bits == 64 else <void*>&single, rule.size)
            return True
        if rule.number == c"u":
            if whole < 0 or (bits < 64 and whole >> bits):
                return False
        elif whole >> (bits - 1) not in (0, -1):
            return False
        memcpy(out, &whole, rule.size)  # the low bytes, on every host that has these drivers
        return True

    cdef int pack_value(self, int index, object arg, char* out) except -1:
        cdef bytes packed = self.checks.value(index, arg)
        if len(packed) < self.rules[index].size:
            raise ValueError
        memcpy(out, <char*>packed, self.rules[index].size)
        return 0

    cdef int refuse(self, str problem, int index, object arg) except -1:
        self.checks.refuse(problem, index, arg)
        raise ValueError
