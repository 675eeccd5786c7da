// Grey, blur and edges. The arithmetic is in integers, so every device gives the same picture.

// Past the border, the nearest pixel repeats.
int at(global const int *image, int x, int y, int width, int height) {
    return image[clamp(y, 0, height - 1) * width + clamp(x, 0, width - 1)];
}

kernel void grey(global const uint *source, global int *target, int width, int height) {
    int x = get_global_id(0), y = get_global_id(1);
    uint rgba = source[y * width + x];
    uint red = rgba & 255, green = rgba >> 8 & 255, blue = rgba >> 16 & 255;
    target[y * width + x] = (77 * red + 150 * green + 29 * blue) >> 8;
}

kernel void blur(global const int *source, global int *target, int width, int height) {
    int x = get_global_id(0), y = get_global_id(1), sum = 0;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++)
            sum += (2 - dx * dx) * (2 - dy * dy) * at(source, x + dx, y + dy, width, height);
    target[y * width + x] = sum >> 4;
}

kernel void sobel(global const int *source, global int *target, int width, int height) {
    int x = get_global_id(0), y = get_global_id(1), across = 0, down = 0;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++) {
            int value = at(source, x + dx, y + dy, width, height);
            across += dx * (2 - dy * dy) * value;
            down += dy * (2 - dx * dx) * value;
        }
    target[y * width + x] = min(abs(across) + abs(down), 255u);
}
