/* The image and output transforms of F(2×2, 3×3) and F(4×4, 3×3). winograd.py has the matching one for the weights.

   The polynomials are evaluated at 0, ±1 and ∞, or at 0, ±NEAR, ±FAR and ∞. */
#include "vector.h"

#define UNROLLED _Pragma("GCC unroll 6")

INLINE void forward(int n, const vf32 *d, vf32 *v) {
    if (n == 2) {
        v[0] = d[2] - d[0], v[1] = d[2] + d[1], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
        return;
    }
    const f32 near2 = NEAR * NEAR, far2 = FAR * FAR;
    vf32 even = d[4] - far2 * d[2], odd = d[3] - far2 * d[1];
    v[1] = even + NEAR * odd, v[2] = even - NEAR * odd;
    even = d[4] - near2 * d[2], odd = d[3] - near2 * d[1];
    v[3] = even + FAR * odd, v[4] = even - FAR * odd;
    v[0] = d[4] - (near2 + far2) * d[2] + near2 * far2 * d[0];
    v[5] = d[5] - (near2 + far2) * d[3] + near2 * far2 * d[1];
}

INLINE void backward(int n, const vf32 *m, vf32 *y) {
    vf32 near_even = m[1] + m[2], near_odd = m[1] - m[2];
    if (n == 2) {
        y[0] = m[0] + near_even, y[1] = near_odd + m[3];
        return;
    }
    vf32 far_even = m[3] + m[4], far_odd = m[3] - m[4];
    y[0] = m[0] + near_even + far_even;
    y[1] = NEAR * near_odd + FAR * far_odd;
    y[2] = NEAR * NEAR * near_even + FAR * FAR * far_even;
    y[3] = m[5] + NEAR * NEAR * NEAR * near_odd + FAR * FAR * FAR * far_odd;
}

INLINE void transform_in(int n, const image_tile *tile) {
    const f32 *const *pixels = tile->pixels;
    i64 channels = tile->channels, plane_step = tile->plane_step;
    i64 next_pixels = tile->next_pixels, next_planes = tile->next_planes;
    for (i64 channel = 0; channel < channels; channel += LANES) {
        vboolean live = vfirst(channels - channel);
        vf32 halfway[6][6], from[6], to[6];
        for (int y = 0; y < n + 2; y++) {
            UNROLLED for (int x = 0; x < n + 2; x++) {
                const f32 *pixel = pixels[y * (n + 2) + x] + channel;
                from[x] = vload_where_f32(pixel, live);
                if (x >= 2) __builtin_prefetch(pixel + next_pixels, 0, 2);
            }
            forward(n, from, to);
            UNROLLED for (int x = 0; x < n + 2; x++) halfway[x][y] = to[x];
        }
        for (int x = 0; x < n + 2; x++) {
            forward(n, halfway[x], to);
            f32 *plane = tile->planes + x * plane_step + channel;
            UNROLLED for (int y = 0; y < n + 2; y++, plane += (n + 2) * plane_step) {
                vstore_f32(plane, to[y]);
                __builtin_prefetch(plane + next_planes, 0, 2);
            }
        }
    }
}

INLINE void transform_out(int n, const f32 *planes, i64 channels, f32 *outputs) {
    for (i64 channel = 0; channel < channels; channel += LANES) {
        vf32 halfway[4][6], from[6], to[4];
        for (int y = 0; y < n + 2; y++) {
            UNROLLED for (int x = 0; x < n + 2; x++) from[x] = vload_f32(planes + (y * (n + 2) + x) * channels + channel);
            backward(n, from, to);
            UNROLLED for (int x = 0; x < n; x++) halfway[x][y] = to[x];
        }
        for (int x = 0; x < n; x++) {
            backward(n, halfway[x], to);
            UNROLLED for (int y = 0; y < n; y++) vstore_f32(outputs + (y * n + x) * channels + channel, to[y]);
        }
    }
}

void tf_winograd_in_2(const image_tile *tile) { transform_in(2, tile); }
void tf_winograd_in_4(const image_tile *tile) { transform_in(4, tile); }
void tf_winograd_out_2(const f32 *planes, i64 channels, f32 *outputs) { transform_out(2, planes, channels, outputs); }
void tf_winograd_out_4(const f32 *planes, i64 channels, f32 *outputs) { transform_out(4, planes, channels, outputs); }
