# Packs the arguments of a kernel that is written in Python. It takes any view, as a binding with a
# start and strides, and any size, which its code trims (`_languages/python/geometry.py`).

cdef enum:
    FROM_VALUE, FROM_START, FROM_STRIDE, FROM_LENGTH, FROM_SIZE, FROM_FIRST, FROM_FOLDED, FROM_PLAIN

cdef tuple SOURCES = ("value", "start", "stride", "length", "size", "first", "folded", "plain")

cdef struct Form:
    int ndim  # -1 for a value
    int shift  # from bytes to what the kernel's offsets count
    int itemsize
    bint is_bytewise
    bint takes_any_number
    bint is_bool

cdef struct Field:
    int source
    int argument
    int axis
    int64_t offset


@cython.final
cdef class ArrayPacker(Packer):
    """Its rules are those of the Python function's parameters."""

    cdef Form* forms
    cdef Field* fields
    cdef int field_count
    cdef tuple kinds  # of each parameter: its dtype, or the types of value that it is chosen for
    cdef tuple bound  # each argument that is bound, with its flags
    cdef object local  # that it was built for, where that matters
    cdef int64_t usual[3]
    cdef int exact_axes
    cdef int dimensions  # that it asks about; 0 once a size with others has been warned of
    cdef bint has_barrier, has_block, can_fold

    def lay_out(self, forms, fields, bound, translation, local, bint has_block):
        """A form is special if it is a bool, or an array that is moved a byte at a time."""
        cdef Field* field
        cdef int index
        if self.forms or len(forms) != self.count:
            raise ValueError
        self.forms = <Form*>zeroed(self.count + 1, sizeof(Form))
        self.fields = <Field*>zeroed(len(fields) + 1, sizeof(Field))
        self.kinds, self.bound = tuple([form[0] for form in forms]), tuple(bound)
        for index, (kind, ndim, is_special) in enumerate(forms):
            if ndim is None:
                self.forms[index] = Form(-1, 0, 0, False, kind is None, is_special)
            else:
                shift = 0 if is_special else kind.itemsize.bit_length() - 1
                self.forms[index] = Form(ndim, shift, kind.itemsize, is_special, False, False)
        for source, argument, axis, offset in fields:
            field = &self.fields[self.field_count]
            field[0] = Field(SOURCES.index(source), argument, axis, offset)
            if not 0 <= offset <= self.values_size - 4:
                raise ValueError
            self.can_fold |= field.source == FROM_FOLDED
            self.field_count += 1
        self.local, self.usual, self.has_block = local, translation.local, has_block
        self.dimensions = translation.dimensions
        self.exact_axes, self.has_barrier = translation.exact_axes, translation.has_barrier
        while not self.bounds.fixed[0] and product(self.usual) > self.bounds.max_local_items:
            self.usual[self.usual[1] > 1] //= 2

    def __dealloc__(self):
        PyMem_Free(self.forms)
        PyMem_Free(self.fields)

    cdef bint is_for(self, object local, tuple args) except -1:
        """Whether it is the kernel's build for these."""
        cdef Form* form
        cdef int index
        if len(args) != self.count or (self.bounds.fixed[0] and not is_same(local, self.local)):
            return False
        for index in range(self.count):
            form, arg = &self.forms[index], args[index]
            if form.ndim >= 0:
                if not self.fits(index, arg) or is_bytewise(<View>arg, form) != form.is_bytewise:
                    return False
            elif form.takes_any_number:
                if isinstance(arg, View):
                    return False
            elif type(arg) is not (<tuple>self.kinds[index])[0]:
                if type(arg) is not (<tuple>self.kinds[index])[1]:
                    return False
        return True

    cdef inline bint fits(self, int index, object arg) except -1:
        cdef View view
        if not isinstance(arg, View):
            return False
        view, kind = <View>arg, self.kinds[index]
        return (
            len(view._shape) == self.forms[index].ndim
            and (view._dtype is kind or view._dtype == kind)
            and view._kind is None
        )

    cpdef Op pack(self, object size, object local, tuple args, dict named):
        cdef Shape shape
        cdef int64_t[3] groups = [0, 0, 0]
        cdef int64_t[12] geometry  # three for each source from the size on
        cdef int index
        cdef list exact = None
        cdef Op op
        placement = self.read_shape(size, local, &shape)
        if named or len(args) != self.count:
            args = self.checks.arrange(args, named)
        if len(args) != self.count or not self.forms:
            raise ValueError
        for index in range(self.count):
            if self.forms[index].ndim >= 0:
                self.check_view(index, args[index])
        self.trim(&shape, placement, geometry, size, local)
        op = new_op(LAUNCH, self.name, STEP_LAUNCH,
                    (self.trailing is not None) + len(self.bound) + self.has_block,
                    self.values_size, FREE)
        if self.trailing is not None:  # the player looks for dynamic shared memory here
            op.use_other(NULL, 0, 0, LOCAL)
        for index in range(self.field_count):
            self.fill(&self.fields[index], args, geometry, op.step.data)
        for pair in self.bound:
            index = (<tuple>pair)[0]
            exact = self.bind(index, <View>args[index], (<tuple>pair)[1], op, exact)
        if self.has_block:
            op.use_other(NULL, 0, self.values_size, INLINE)
        if exact is not None:
            op.use_all(exact)
        problem = fit(&shape, &self.bounds, &op.step, groups)
        if problem is not None:
            self.checks.refuse_size(problem, size, local, (groups[0], groups[1], groups[2]))
            raise ValueError
        return self.finish(op, placement if isinstance(placement, View) else None, groups)

    cdef inline int check_view(self, int index, object arg) except -1:
        cdef Form* form = &self.forms[index]
        cdef View view
        if not self.fits(index, arg):
            self.refuse("form", index, arg)
        view = <View>arg
        if view._engine is not self.engine or view._memory is None or (
            self.rules[index].writes and view._readonly
        ):
            self.refuse("access", index, view)
        if not form.is_bytewise and is_bytewise(view, form):
            self.refuse("form", index, view)
        if (view._end - view._start + (view._start & self.alignment - 1)) >> form.shift > INT32_MAX:
            self.refuse("elements", index, view)
        return 0

    cdef inline int fill(self, Field* field, tuple args, int64_t* geometry, char* data) except -1:
        cdef int64_t number
        cdef uint32_t word
        cdef View view
        cdef int axis
        if field.source >= FROM_SIZE:
            number = geometry[3 * (field.source - FROM_SIZE) + field.axis]
        elif field.source == FROM_VALUE:
            arg = args[field.argument]
            if type(arg) is bool and self.forms[field.argument].is_bool:
                word = arg is True
                memcpy(data + field.offset, &word, sizeof(word))
            elif not self.pack_number(field.argument, arg, data + field.offset):
                self.pack_value(field.argument, arg, data + field.offset, None)
            return 0
        else:
            view = <View>args[field.argument]
            if field.source == FROM_LENGTH:
                number = view._shape[field.axis]
                if number > INT32_MAX:  # of an empty array
                    self.refuse("elements", field.argument, view)
            elif field.source == FROM_START:
                number = view._start & self.alignment - 1
            elif view._strides is not None:
                number = view._strides[field.axis]
            else:
                number = self.forms[field.argument].itemsize
                for axis in range(field.axis + 1, len(view._shape)):
                    number = times(number, view._shape[axis])
            if field.source != FROM_LENGTH:
                number >>= self.forms[field.argument].shift
        word = <uint32_t>number
        memcpy(data + field.offset, &word, sizeof(word))
        return 0

    cdef inline list bind(self, int index, View view, int flags, Op op, list exact):
        """Returns `exact`, with the view's own bytes if the binding has to take in others."""
        cdef int64_t start = view._start - (view._start & self.alignment - 1)
        cdef Access* access
        if view._start == view._end:
            access = op.use(view._memory, 0, 0, flags)
            access.flags |= WRITES * self.bounds.rounds_up  # as for a native kernel
            return exact
        if view._end - start > self.rules[index].most:
            self.refuse("size", index, view)
        if start == view._start and view._strides is None:
            op.use(view._memory, start, view._end, flags)
            return exact
        op.use(view._memory, start, view._end, flags & (READS | WRITES))
        return view._uses(flags) if exact is None else exact + view._uses(flags)

    cdef inline int trim(self, Shape* shape, object placement, int64_t* geometry, object size,
                         object local) except -1:
        """Makes the shape one of whole groups, and notes what the kernel must know of it."""
        cdef bint is_indirect = placement is not None and type(placement) is not tuple
        cdef bint folds = False
        cdef int64_t total, each
        cdef int axis
        if self.dimensions and shape.dimensions != self.dimensions and not shape.counts_groups:
            if shape.dimensions < self.dimensions or shape.size[self.dimensions] > 1:
                self.dimensions = 0
                self.checks.warn_of_size(size)
        if not shape.local_dimensions:
            if self.has_barrier or shape.counts_groups:
                self.refuse("no_local", -1, size)
            shape.local, shape.local_dimensions = self.usual, 3
        for axis in range(3):
            each = max(shape.local[axis], 1)
            total = times(shape.size[axis], each) if shape.counts_groups else shape.size[axis]
            geometry[axis] = UINT32_MAX if is_indirect else total
            geometry[3 + axis] = min(placement[axis], HUGE) if type(placement) is tuple else 0
            if total > INT32_MAX - geometry[3 + axis]:
                self.refuse("too_many", -1, size)
            shape.size[axis] = total if each == 1 else (total + each - 1) // each
            if axis >= self.exact_axes and shape.size[axis] * each != total:
                self.refuse("undivided", -1, (size, local))
            folds |= shape.size[axis] > self.bounds.max_groups[axis]
        shape.counts_groups, geometry[6] = True, 0
        total = product(shape.size)
        if folds and self.can_fold and 0 < total <= INT32_MAX:
            geometry[6] = total
            each = self.bounds.max_groups[0]
            shape.size[2] = (total - 1) // (each * self.bounds.max_groups[1]) + 1
            shape.size[1] = (total - 1) // (each * shape.size[2]) + 1
            shape.size[0] = (total - 1) // (shape.size[1] * shape.size[2]) + 1
        geometry[9] = 0 if geometry[6] or placement is not None and not is_indirect else geometry[0]
        return 0


cdef inline bint is_bytewise(View view, Form* form) except -1:
    cdef int64_t all_bits = view._start
    if view._strides is not None:
        for stride in view._strides:
            all_bits |= <int64_t>stride
    return all_bits & (form.itemsize - 1) != 0


cdef inline bint is_same(object local, object other) except -1:
    return local is other or (type(local) is type(other) and local == other)


cdef class Dispatcher:
    """The call of a kernel in Python, which finds the build that suits its arguments."""

    cdef readonly object _key  # in each engine's `array_packers`
    cdef type task
    cdef int count

    def __init__(self, type task not None, int count):
        self._key, self.task, self.count = object(), task, count

    def __call__(self, size, /, *args, local=None, **named):
        cdef ArrayPacker packer
        cdef list packers = None
        if named or len(args) != self.count:
            args = self._arranged(args, named)
        for arg in args:
            if isinstance(arg, View):
                engine = (<View>arg)._engine
                packers = (<dict?>engine.array_packers).get(self._key)
                break
        for packer in packers or ():
            if packer.is_for(local, args):
                task = (<Core?>engine.core).launch(self.task, packer, size, local, args, None)
                if task is not None:
                    return task
        return self._launch(size, local, args)
