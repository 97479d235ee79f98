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

INLINE void transform_in(int n, const f32 *const *pixels, i64 channels, f32 *planes, i64 plane_step) {
    for (i64 channel = 0; channel < channels; channel += LANES) {
        vboolean live = vfirst(channels - channel);
        vf32 halfway[6][6], from[6], to[6];
        for (int y = 0; y < n + 2; y++) {
            UNROLLED for (int x = 0; x < n + 2; x++) from[x] = vload_where_f32(pixels[y * (n + 2) + x] + channel, live);
            forward(n, from, to);
            UNROLLED for (int x = 0; x < n + 2; x++) halfway[x][y] = to[x];
        }
        for (int x = 0; x < n + 2; x++) {
            forward(n, halfway[x], to);
            UNROLLED for (int y = 0; y < n + 2; y++) vstore_f32(planes + (y * (n + 2) + x) * plane_step + channel, to[y]);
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

#define DEFINE_TRANSFORMS(n)                                                                       \
    void tf_winograd_in_##n(const f32 *const *pixels, i64 channels, f32 *planes, i64 plane_step) { \
        transform_in(n, pixels, channels, planes, plane_step);                                     \
    }                                                                                              \
    void tf_winograd_out_##n(const f32 *planes, i64 channels, f32 *outputs) { transform_out(n, planes, channels, outputs); }
DEFINE_TRANSFORMS(2)
DEFINE_TRANSFORMS(4)
