# Checks and packs a kernel's arguments, by a table that is made once.

cdef enum:
    BUFFER, UNIFORM, LOCAL_ARRAY, VALUE, IMAGE, COMBINED, TEXEL_BUFFER, LONE_SAMPLER

cdef tuple RULE_KINDS = (
    "buffer", "uniform", "local", "value", "image", "combined", "texels", "sampler"
)

cdef struct Rule:
    int kind
    bint readonly
    bint writes  # surely, so it takes nothing that is read-only
    bint nullable
    bint padded  # so a buffer's shape matters too
    char number  # "f", "i" or "u" for a value that is one number; else 0
    int count  # of an array of descriptors; else 0
    int64_t offset  # of a value in the data
    int64_t size  # of a value, or of a uniform block that is given as one
    int64_t least  # bytes of a buffer
    int64_t most

cdef struct Sampling:  # in one launch, with a bit for each sampler's code
    int given  # samplers of their own
    int possible  # with any of the images that come without one

LEFT_OUT = object()  # in place of the argument for a parameter that is never used
cdef object left_out = LEFT_OUT


cdef class Packer:
    """For anything but plain buffers and numbers it asks its `checks`, which convert or raise."""

    cdef Rule* rules
    cdef int count
    cdef int accesses
    cdef int weight
    cdef bint has_uniforms
    cdef bint uses_addresses
    cdef int64_t values_size
    cdef int64_t alignment
    cdef int64_t local_room  # for `local` arrays
    cdef bint always_checks_local
    cdef object trailing  # the type of `Local`, if one may follow the declared arguments
    cdef bint needs_trailing
    cdef object sampler_type
    cdef Bounds bounds
    # Of each parameter: the last dtype to fit, NumPy's type for its number, or the kinds of image
    # that fit, each with the samplers that it can be read through.
    cdef list accepted
    cdef list costs  # by the bits in the number of work-items
    cdef object checks, engine, kernel
    cdef Code code
    cdef str name
    cdef Memory variables  # the program's own, if it writes them

    def __cinit__(self, checks, engine, kernel, Memory variables, list rules not None,
                  int64_t values_size, backend, trailing, sampler_type):
        cdef Rule* rule
        cdef int descriptors = 0
        self.checks, self.engine, self.kernel, self.variables = checks, engine, kernel, variables
        self.name, self.code, self.values_size = kernel.signature.name, kernel.code, values_size
        self.rules = <Rule*>zeroed(len(rules) + 1, sizeof(Rule))
        self.accepted, self.costs = [], [None] * 64
        for given in rules:
            rule, number = &self.rules[self.count], given.number
            rule[0] = Rule(RULE_KINDS.index(given.kind), given.readonly, given.writes,
                           given.nullable, given.padded, 0, given.room, given.offset, given.size,
                           given.least, given.most)
            if rule.size < 0 or (
                rule.kind == VALUE and not 0 <= rule.offset <= values_size - rule.size
            ):
                raise ValueError
            if number is not None and number.itemsize == rule.size:
                rule.number = ord(number.kind)
            self.accepted.append(number.type if rule.number else {})
            descriptors += rule.count
            self.accesses += rule.kind != VALUE
            self.has_uniforms |= rule.kind == UNIFORM
            self.count += 1
        self.weight = 1 + descriptors // 64  # each launch in flight holds them all
        self.uses_addresses, self.sampler_type = kernel.signature.uses_addresses, sampler_type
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
        cdef Sampling sampling = Sampling(0, 0)
        cdef int index
        cdef list lists = None
        cdef list reached = [] if self.uses_addresses else None
        if self.code is None:
            self.checks.refuse_launch()
        placement = self.read_shape(size, local, &shape)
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
        if type(placement) is tuple:
            data_size = (data_size + 7) // 8 * 8 + sizeof(groups)
        op = new_op(LAUNCH, self.name, STEP_LAUNCH, self.accesses + (self.variables is not None),
                    data_size, FREE)
        if self.trailing is not None:  # first, where the player finds it without counting
            op.use_other(NULL, 0, local_size, LOCAL)
        data_size = self.values_size
        for index in range(self.count):
            rule, arg = &self.rules[index], args[index]
            if rule.kind == VALUE:
                if not self.pack_number(index, arg, op.step.data + rule.offset):
                    self.pack_value(index, arg, op.step.data + rule.offset, reached)
            elif rule.kind == LOCAL_ARRAY:
                items = 0 if arg is left_out else min(self.checks.local(index, arg), HUGE >> 16)
                local_size += items
                op.use_other(NULL, 0, items or 4, LOCAL)  # OpenCL refuses 0 bytes
            elif rule.count and arg is not left_out:
                lists = [*(lists or ()), (op.count, index, self.checks.items(index, arg))]
                op.use_other(NULL, 0, 0, 0)
            elif rule.kind == UNIFORM and not isinstance(arg, View):
                if data_size + rule.size > op.step.data_size:
                    raise ValueError
                self.pack_value(index, arg, op.step.data + data_size, reached)
                op.use_other(NULL, data_size, data_size + rule.size, INLINE)
                data_size += rule.size
            else:
                reached = self.pack_resource(index, arg, op, &sampling, reached)
        if self.variables is not None:
            op.use(self.variables, 0, self.variables.size, UPDATE)
        if lists is not None:
            reached = self.pack_lists(lists, op, &sampling, reached)
        if reached:
            self.pack_reached(reached, op)
        if sampling.possible and sampling.given & ~sampling.possible:
            self.refuse("sampling", -1, sampling.given & ~sampling.possible)
        if (local_size or self.always_checks_local) and local_size > self.local_room:
            self.refuse("local_memory", -1, local_size)
        problem = fit(&shape, &self.bounds, &op.step, groups)
        if problem is not None:
            self.checks.refuse_size(problem, size, local, (groups[0], groups[1], groups[2]))
            raise ValueError
        return self.finish(op, placement, groups)

    cdef inline Op finish(self, Op op, object placement, int64_t* groups):
        cdef int64_t items = product(op.step.items)
        cdef int scale = 0
        if not items:
            return new_op(LAUNCH, self.name, STEP_NONE, 0, 0, FREE)
        if placement is not None:
            self.place(placement, op, groups)
        # Launches of about the same size take about the same time.
        while items >> scale and op.step.kind != STEP_LAUNCH_INDIRECT:
            scale += 1
        if self.costs[scale] is None:
            self.costs[scale] = Cost(UNKNOWN)
        op.cost, op.keeps, op.launches = <Cost>self.costs[scale], self.kernel, 1
        op.step.code, op.weight = self.code.pointer, self.weight
        return op

    cdef inline object read_shape(self, object size, object local, Shape* shape):
        """Returns the launch's offset, the buffer with its counts of groups, or None."""
        shape.counts_groups, placement = False, None
        shape.dimensions = read_sizes(size, shape.size)
        shape.local_dimensions = 0 if local is None else read_sizes(local, shape.local)
        if not shape.dimensions or (local is not None and not shape.local_dimensions):
            size, local, shape.counts_groups, placement = self.checks.plain_shape(size, local)
            shape.dimensions = read_sizes(size, shape.size)
            shape.local_dimensions = 0 if local is None else read_sizes(local, shape.local)
            if not shape.dimensions:
                raise ValueError
        return placement

    cdef int place(self, object placement, Op op, int64_t* groups) except -1:
        cdef View counts
        cdef int64_t offset
        cdef int index
        if isinstance(placement, View):
            counts = placement
            op.step.kind, op.step.items[0] = STEP_LAUNCH_INDIRECT, op.count
            return op.use_all([(counts._memory, counts._start, counts._start + 12, READ)])
        op.step.kind = STEP_LAUNCH_AT
        for index in range(3):
            offset = global_offset(&op.step)[index] = min(placement[index], HUGE)
            if self.bounds.rounds_up and offset % op.step.local[index]:
                self.refuse("offset", -1, placement)
            if offset + op.step.items[index] >= HUGE or self.bounds.rounds_up and (
                offset // op.step.local[index] + groups[index] > self.bounds.max_groups[index]
            ):
                self.refuse("far_offset", -1, placement)
        return 0

    cdef inline list pack_resource(self, int index, object arg, Op op, Sampling* sampling,
                                   list reached):
        """Fills one access. Returns `reached`, with any more that the argument leads to."""
        cdef Rule* rule = &self.rules[index]
        if arg is left_out or (arg is None and rule.nullable):
            op.use_other(NULL, 0, 0, 0)
        elif rule.kind != BUFFER and rule.kind != UNIFORM:
            self.pack_opaque(index, arg, op, sampling)
        elif isinstance(arg, View):
            self.pack_buffer(index, <View>arg, op)
        else:
            self.refuse("buffer", index, arg)
        if isinstance(arg, View) and (<View>arg)._reach is not None:
            reached = [] if reached is None else reached
            reached.extend((<View>arg)._reach)
        return reached

    cdef list pack_lists(self, list lists, Op op, Sampling* sampling, list reached):
        cdef int at, index, first
        for at, index, items in lists:
            first = op.count
            op.make_room(len(items))
            for item in items:
                reached = self.pack_resource(index, item, op, sampling, reached)
            op.step.accesses[at] = Access(NULL, first, op.count, LIST)
        return reached

    cdef int pack_reached(self, list reached, Op op) except -1:
        cdef View view
        uses = []
        for view in reached:
            if view._engine is not self.engine or view._memory is None:
                self.refuse("reached", -1, view)
            uses += view._uses(READ if view._readonly else UPDATE)
        return op.use_all(uses)

    cdef int pack_opaque(self, int index, object arg, Op op, Sampling* sampling) except -1:
        """An image, a sampler, both, or a texel buffer."""
        cdef Rule* rule = &self.rules[index]
        cdef int detail = 0, possible
        cdef View view
        image = sampler = arg
        if rule.kind == COMBINED:
            if not isinstance(arg, (tuple, list)) or len(arg) != 2:
                self.refuse("opaque", index, arg)
            image, sampler = arg
        if rule.kind == COMBINED or rule.kind == LONE_SAMPLER:
            if type(sampler) is not self.sampler_type:
                self.refuse("opaque", index, arg)
            detail = sampler._code
        if rule.kind == LONE_SAMPLER:
            sampling.given |= 1 << detail
            op.use_other(NULL, 0, 0, SAMPLER | detail << DETAIL_SHIFT)
            return 0
        if not isinstance(image, View):
            self.refuse("opaque", index, arg)
        view = <View>image
        if view._engine is not self.engine or view._memory is None or (
            rule.writes and view._readonly
        ):
            self.refuse("access", index, view)
        if rule.kind == TEXEL_BUFFER:
            detail = self.checks.images.texel_format(index, view)
        else:
            known = (<dict>self.accepted[index]).get(view._kind)
            if known is None:
                known = self.accepted[index][view._kind] = self.checks.images.samplers(index, view)
            possible = known
            if rule.kind == IMAGE:
                sampling.possible |= possible
            elif not possible >> detail & 1:
                self.refuse("sampler", index, arg)
        op.use(view._memory, view._start, view._end,
               (READ if rule.readonly or view._readonly else UPDATE) | detail << DETAIL_SHIFT
               | (TEXELS if rule.kind == TEXEL_BUFFER else 0))
        return 0

    cdef int pack_buffer(self, int index, View view, Op op) except -1:
        cdef Rule* rule = &self.rules[index]
        cdef Memory memory = view._memory
        cdef int64_t size = view._end - view._start
        cdef Access* access
        if view._engine is not self.engine or memory is None or view._kind is not None:
            self.refuse("buffer", index, view)
        if view._strides is not None:
            self.refuse("strides", index, view)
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

    cdef int pack_value(self, int index, object arg, char* out, list reached) except -1:
        cdef bytes packed = self.checks.value(index, arg, reached)
        if len(packed) < self.rules[index].size:
            raise ValueError
        memcpy(out, <char*>packed, self.rules[index].size)
        return 0

    cdef int refuse(self, str problem, int index, object arg) except -1:
        self.checks.refuse(problem, index, arg)
        raise ValueError
