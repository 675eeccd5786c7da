// A 5x5 convolution of RGBA pixels. Weights are in 256ths; alpha is kept and edges repeat.
__device__ int clamp(int value, int low, int high) { return min(max(value, low), high); }

__global__ void convolve(const unsigned *source, const int *weights, unsigned *target,
                         int width, int height) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    int sum[] = {128, 128, 128};
    for (int j = 0; j < 5; j++)
        for (int i = 0; i < 5; i++) {
            int at = clamp(y + j - 2, 0, height - 1) * width + clamp(x + i - 2, 0, width - 1);
            for (int c = 0; c < 3; c++)
                sum[c] += weights[5 * j + i] * int(source[at] >> 8 * c & 255);
        }
    unsigned pixel = source[y * width + x] & 0xff000000u;
    for (int c = 0; c < 3; c++) pixel |= clamp(sum[c] >> 8, 0, 255) << 8 * c;
    target[y * width + x] = pixel;
}
