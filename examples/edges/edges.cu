// Grey, blur and edges. The arithmetic is in integers, so every device gives the same picture.
// A launch with no `local` runs exactly its size, so these need no check of their bounds.

__device__ int column() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ int row() { return blockIdx.y * blockDim.y + threadIdx.y; }

// Past the border, the nearest pixel repeats.
__device__ int at(const int *image, int x, int y, int width, int height) {
    return image[min(max(y, 0), height - 1) * width + min(max(x, 0), width - 1)];
}

__global__ void grey(const unsigned *source, int *target, int width, int height) {
    int x = column(), y = row();
    unsigned rgba = source[y * width + x];
    unsigned red = rgba & 255, green = rgba >> 8 & 255, blue = rgba >> 16 & 255;
    target[y * width + x] = (77 * red + 150 * green + 29 * blue) >> 8;
}

__global__ void blur(const int *source, int *target, int width, int height) {
    int x = column(), y = row(), sum = 0;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++)
            sum += (2 - dx * dx) * (2 - dy * dy) * at(source, x + dx, y + dy, width, height);
    target[y * width + x] = sum >> 4;
}

__global__ void sobel(const int *source, int *target, int width, int height) {
    int x = column(), y = row(), across = 0, down = 0;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++) {
            int value = at(source, x + dx, y + dy, width, height);
            across += dx * (2 - dy * dy) * value;
            down += dy * (2 - dx * dx) * value;
        }
    target[y * width + x] = min(abs(across) + abs(down), 255);
}
