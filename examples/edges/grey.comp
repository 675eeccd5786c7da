#version 450
#define SOURCE uint
#include "image.glsl"

int shade(int x, int y) {
    uint rgba = at(x, y);
    uint red = rgba & 255, green = rgba >> 8 & 255, blue = rgba >> 16 & 255;
    return int((77 * red + 150 * green + 29 * blue) >> 8);
}
