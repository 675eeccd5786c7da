# A pipeline, with the descriptor writes that every launch of it fills in.

cdef struct Binding:
    int access  # which of a step's it takes
    int set
    int view  # which of an image's

cdef struct Pointer:  # a device address among the push constants
    int access
    int offset

cdef struct Pipeline:
    Object handle
    Object layout
    uint32_t push_size
    bint pushes  # its descriptors, in place of having sets written
    int set_count
    Object* set_layouts
    Object* sets
    int count
    int descriptors
    Binding* bindings
    WriteDescriptorSet* writes
    DescriptorBufferInfo* room  # for what the writes point to, of which these are the largest
    int pointer_count
    Pointer* pointers
    char* constants  # room for the push constants, with the addresses put in


cdef class VulkanCode(Code):
    cdef Pipeline pipeline

    def __cinit__(self, Object handle, Object layout, uint32_t push_size, bint pushes,
                  list set_layouts not None, list bindings not None, list pointers not None):
        """Each pointer is the index of its access, and its offset."""
        cdef Pipeline* own = &self.pipeline
        cdef int index, sets = len(set_layouts), count = len(bindings)
        cdef DescriptorBufferInfo* room
        own.handle, own.layout, own.push_size, own.pushes = handle, layout, push_size, pushes
        own.set_count, own.count, own.pointer_count = sets, count, len(pointers)
        own.descriptors = sum([binding.length for binding in bindings])
        own.set_layouts = <Object*>calloc(2 * sets + 1, sizeof(Object))
        own.bindings = <Binding*>calloc(count + 1, sizeof(Binding))
        own.writes = <WriteDescriptorSet*>calloc(count + 1, sizeof(WriteDescriptorSet))
        own.room = <DescriptorBufferInfo*>calloc(own.descriptors + 1, sizeof(DescriptorBufferInfo))
        own.pointers = <Pointer*>calloc(1, own.pointer_count * sizeof(Pointer) + push_size + 1)
        if not (own.set_layouts and own.bindings and own.writes and own.room and own.pointers):
            raise MemoryError
        own.sets, own.constants = own.set_layouts + sets, <char*>(own.pointers + own.pointer_count)
        for index in range(sets):
            own.set_layouts[index] = set_layouts[index]
        for index in range(own.pointer_count):
            own.pointers[index].access, own.pointers[index].offset = pointers[index]
        room = own.room
        for index, binding in enumerate(bindings):
            own.bindings[index] = Binding(binding.access, binding.set, binding.view)
            own.writes[index] = WriteDescriptorSet(
                WRITE_DESCRIPTOR_SET, NULL, 0, binding.number, 0, binding.length, binding.type,
                NULL, NULL, NULL,
            )
            if binding.type >= UNIFORM_BUFFER:
                own.writes[index].buffers = room
            elif binding.type >= UNIFORM_TEXEL_BUFFER:
                own.writes[index].texels = <Object*>room
            else:
                own.writes[index].images = <DescriptorImageInfo*>room
            room += own.writes[index].count
        self.pointer = own

    def __dealloc__(self):
        free(self.pipeline.set_layouts)
        free(self.pipeline.bindings)
        free(self.pipeline.writes)
        free(self.pipeline.room)
        free(self.pipeline.pointers)
