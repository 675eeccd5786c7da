// Copies a box of narrow rows, 1, 4 or 16 bytes to a work-item. It takes player.pxd's `Gather`.
typedef struct { ulong unit, width, rows, size, starts[2], row_pitches[2], slice_pitches[2]; } Gather;

kernel void gather(global const uchar *source, global uchar *target, Gather box) {
    uint at = get_global_id(0) * box.unit, width = box.width, rows = box.rows;
    uint x = at % width, y = at / width % rows, z = at / width / rows;
    if (at >= box.size) return;
    source += box.starts[0] + x + y * box.row_pitches[0] + z * box.slice_pitches[0];
    target += box.starts[1] + x + y * box.row_pitches[1] + z * box.slice_pitches[1];
    if (box.unit == 16) *(global uint4 *)target = *(global const uint4 *)source;
    else if (box.unit == 4) *(global uint *)target = *(global const uint *)source;
    else *target = *source;
}
