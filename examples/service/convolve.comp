#version 450
// A 5x5 convolution of RGBA pixels. Weights are in 256ths; alpha is kept and edges repeat.
layout(local_size_x = 16, local_size_y = 8) in;
layout(binding = 0) readonly buffer Source { uint source[]; };
layout(binding = 1) readonly buffer Weights { int weights[]; };
layout(binding = 2) writeonly buffer Target { uint target[]; };
layout(push_constant) uniform Size { int width; int height; };

void main() {
    int x = int(gl_GlobalInvocationID.x), y = int(gl_GlobalInvocationID.y);
    if (x >= width || y >= height) return;
    ivec3 sum = ivec3(128);
    for (int j = 0; j < 5; j++)
        for (int i = 0; i < 5; i++) {
            uint p = source[clamp(y + j - 2, 0, height - 1) * width + clamp(x + i - 2, 0, width - 1)];
            sum += weights[5 * j + i] * ivec3(p & 255, (p >> 8) & 255, (p >> 16) & 255);
        }
    uvec3 c = uvec3(clamp(sum >> 8, 0, 255));
    target[y * width + x] = c.x | c.y << 8 | c.z << 16 | (source[y * width + x] & 0xff000000u);
}
