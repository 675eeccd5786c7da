# A pipeline, with the descriptor writes that every launch of it fills in.

cdef struct Binding:
    int access  # which of a step's it takes
    int set

cdef struct Pipeline:
    Object handle
    Object layout
    uint32_t push_size
    bint pushes  # its descriptors, in place of having sets written
    int set_count
    Object* set_layouts
    Object* sets
    int count
    Binding* bindings
    DescriptorBufferInfo* buffers
    WriteDescriptorSet* writes


cdef class VulkanCode(Code):
    cdef Pipeline pipeline

    def __cinit__(self, Object handle, Object layout, uint32_t push_size, bint pushes,
                  list set_layouts not None, list bindings not None):
        """Each binding is the index of its access, its set, its number and its descriptor type."""
        cdef Pipeline* own = &self.pipeline
        cdef int index, kind, sets = len(set_layouts), count = len(bindings)
        cdef uint32_t number
        own.handle, own.layout, own.push_size, own.pushes = handle, layout, push_size, pushes
        own.set_count, own.count = sets, count
        own.set_layouts = <Object*>calloc(2 * sets + 1, sizeof(Object))
        own.bindings = <Binding*>calloc(count + 1, sizeof(Binding))
        own.buffers = <DescriptorBufferInfo*>calloc(count + 1, sizeof(DescriptorBufferInfo))
        own.writes = <WriteDescriptorSet*>calloc(count + 1, sizeof(WriteDescriptorSet))
        if not (own.set_layouts and own.bindings and own.buffers and own.writes):
            raise MemoryError
        own.sets = own.set_layouts + sets
        for index in range(sets):
            own.set_layouts[index] = set_layouts[index]
        for index in range(count):
            own.bindings[index].access, own.bindings[index].set, number, kind = bindings[index]
            own.writes[index] = WriteDescriptorSet(
                WRITE_DESCRIPTOR_SET, NULL, 0, number, 0, 1, kind, NULL, &own.buffers[index], NULL
            )
        self.pointer = own

    def __dealloc__(self):
        free(self.pipeline.set_layouts)
        free(self.pipeline.bindings)
        free(self.pipeline.buffers)
        free(self.pipeline.writes)
