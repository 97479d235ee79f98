/* Transposes in registers. */
#include "vector.h"

#define UNROLLED _Pragma("GCC unroll 16")

void tf_transpose(const f32 *square, i64 count, f32 *rows, i64 step) {
    vf32 now[LANES], next[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) now[i] = vload_f32(square + i * LANES);
    /* Each round moves one bit of the lane's number into the vector's, and one the other way. */
    UNROLLED for (int bit = 1; bit < LANES; bit *= 2) {
        vi32 low = (LANE_IDS & ~bit) + ((LANE_IDS & bit) != 0 & LANES);
        UNROLLED for (int i = 0; i < LANES; i++) next[i] = vpick(now[i & ~bit], now[i | bit], low + (i & bit));
        UNROLLED for (int i = 0; i < LANES; i++) now[i] = next[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++)
        if (i < count) vstore_f32(rows + i * step, now[i]);
}

/* Planes of at most four channels. Two rounds of zipping put whole vectors of pixels in order. */
static i64 zip(const f32 *planes, i64 channels, i64 pixels, f32 *out) {
    vi32 low = (LANE_IDS >> 1) + (LANE_IDS & 1) * LANES, high = low + LANES / 2;
    i64 pixel = 0;
    for (; pixel + LANES <= pixels; pixel += LANES) {
        vfour x;
        UNROLLED for (int i = 0; i < 4; i++) {
            const f32 *from = planes + imin(i, channels - 1) * pixels + pixel;
            x.at[i] = vload_f32(from);
            __builtin_prefetch(from + 256, 0, 2);
        }
        UNROLLED for (int round = 0; round < 2; round++)
            x = (vfour){{vpick(x.at[0], x.at[2], low), vpick(x.at[0], x.at[2], high), vpick(x.at[1], x.at[3], low),
                         vpick(x.at[1], x.at[3], high)}};
        UNROLLED for (int i = 0; i < 4; i++) {
            vstore_f32(out + 4 * pixel + i * LANES, x.at[i]);
            __builtin_prefetch(out + 4 * pixel + i * LANES + 1024, 0, 2);
        }
    }
    return pixel;
}

void tf_interleave(const f32 *planes, i64 channels, i64 pixels, f32 *out) {
    i64 pixel_size = (channels + 3) / 4 * 4;
    for (i64 pixel = channels <= 4 ? zip(planes, channels, pixels, out) : 0; pixel < pixels; pixel += LANES) {
        vboolean live = vfirst(pixels - pixel);
        for (i64 first = 0; first < channels; first += 4) {
            vfour four;
            UNROLLED for (int i = 0; i < 4; i++)
                four.at[i] = vload_where_f32(planes + imin(first + i, channels - 1) * pixels + pixel, live);
            four = vtranspose_fours(four);
            UNROLLED for (int i = 0; i < LANES; i++)
                if (pixel + i < pixels)
                    *(quarter *)(out + (pixel + i) * pixel_size + first) = ((quarter *)&four.at[i % 4])[i / 4];
        }
    }
}
