#version 450
// Copies a box of bytes between buffers, a word to each invocation. After a change, run:
//   glslangValidator -V -g0 --target-env vulkan1.1 box.comp -o box.spv
layout(local_size_x = 256) in;
layout(binding = 0) readonly buffer Source { uint source[]; };
layout(binding = 1) buffer Target { uint target[]; };
layout(push_constant) uniform Box {
    uint width, rows, size;
    uint from, from_row, from_slice;
    uint to, to_row, to_slice;
};

// Where the box's byte `index` lies in the source and in the target.
uvec2 place(uint index) {
    uint row = index / width;
    return uvec2(from, to) + index % width + row % rows * uvec2(from_row, to_row)
        + row / rows * uvec2(from_slice, to_slice);
}

uint byte_at(uint at) { return source[at / 4] >> at % 4 * 8 & 255; }

void main() {
    bool aligned = (width | from | from_row | from_slice | to | to_row | to_slice) % 4 == 0;
    uint step = gl_NumWorkGroups.x * gl_WorkGroupSize.x * 4;
    for (uint index = gl_GlobalInvocationID.x * 4; index < size; index += step) {
        uvec2 first = place(index);
        if (aligned) {
            target[first.y / 4] = source[first.x / 4];
        } else if (index + 3 < size && first.y % 4 == 0 && place(index + 3).y == first.y + 3) {
            uint word = 0;
            for (uint i = 0; i < 4; i++) word |= byte_at(place(index + i).x) << i * 8;
            target[first.y / 4] = word;
        } else {
            for (uint i = index; i < min(index + 4, size); i++) {
                uvec2 at = place(i);
                // Others write the rest of this word.
                atomicAnd(target[at.y / 4], ~(255u << at.y % 4 * 8));
                atomicOr(target[at.y / 4], byte_at(at.x) << at.y % 4 * 8);
            }
        }
    }
}
