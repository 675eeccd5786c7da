// What the three shaders share. Each defines SOURCE, the type of the pixels that it reads.

layout(local_size_x = 16, local_size_y = 8) in;
layout(binding = 0) readonly buffer Source { SOURCE source[]; };
layout(binding = 1) writeonly buffer Target { int target[]; };
layout(push_constant) uniform Size { int width; int height; };

// Past the border, the nearest pixel repeats.
SOURCE at(int x, int y) {
    return source[clamp(y, 0, height - 1) * width + clamp(x, 0, width - 1)];
}

int shade(int x, int y);

void main() {
    int x = int(gl_GlobalInvocationID.x), y = int(gl_GlobalInvocationID.y);
    // Vulkan rounds a launch up to whole groups.
    if (x < width && y < height) target[y * width + x] = shade(x, y);
}
