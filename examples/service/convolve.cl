// A 5x5 convolution of RGBA pixels. Weights are in 256ths; alpha is kept and edges repeat.
kernel void convolve(global const uint *source, global const int *weights, global uint *target,
                     int width, int height) {
    int x = get_global_id(0), y = get_global_id(1);
    if (x >= width || y >= height) return;
    int3 sum = 128;
    for (int j = 0; j < 5; j++)
        for (int i = 0; i < 5; i++) {
            uint p = source[clamp(y + j - 2, 0, height - 1) * width + clamp(x + i - 2, 0, width - 1)];
            sum += weights[5 * j + i] * (int3)(p & 255, (p >> 8) & 255, (p >> 16) & 255);
        }
    uint3 c = convert_uint3(clamp(sum >> 8, 0, 255));
    target[y * width + x] = c.x | c.y << 8 | c.z << 16 | (source[y * width + x] & 0xff000000u);
}
