#version 450
#define SOURCE int
#include "image.glsl"

int shade(int x, int y) {
    int sum = 0;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++)
            sum += (2 - dx * dx) * (2 - dy * dy) * at(x + dx, y + dy);
    return sum >> 4;
}
