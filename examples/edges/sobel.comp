#version 450
#define SOURCE int
#include "image.glsl"

int shade(int x, int y) {
    int across = 0, down = 0;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++) {
            int value = at(x + dx, y + dy);
            across += dx * (2 - dy * dy) * value;
            down += dy * (2 - dx * dx) * value;
        }
    return min(abs(across) + abs(down), 255);
}
