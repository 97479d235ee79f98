/* Vector float32 functions. The polynomials are minimax fits, and results are within 2.5 units in the last place unless
   stated. NaN, the infinities and subnormal numbers are treated as the C library treats them. */
#pragma once

#define V vsplat_f32

INLINE vf32 horner(vf32 x, int count, const f32 *coefficients) {
    vf32 sum = V(coefficients[0]);
#pragma GCC unroll 8
    for (int i = 1; i < count; i++) sum = vfma(sum, x, V(coefficients[i]));
    return sum;
}
#define POLYNOMIAL(x, ...) horner(x, sizeof((f32[]){__VA_ARGS__}) / sizeof(f32), (const f32[]){__VA_ARGS__})

INLINE vf32 with_sign_of(vf32 size, vf32 x) { return (vf32)((vu32)size | (vu32)x & 0x80000000); }

/* Adding this rounds to a whole number, which then stands in the low bits. */
#define ROUNDER 0x1.8p23f

/* x * 2^n, for `shifted` = n + ROUNDER and |n| < 250. */
INLINE vf32 scaled(vf32 x, vf32 shifted) {
#if LANES == 16
    return __builtin_ia32_scalefps512_mask(x, shifted - ROUNDER, x, 0xffff, 4);
#else
    vi32 n = (vi32)shifted - (vi32)V(ROUNDER), half = n >> 1;
    return x * (vf32)(half + 127 << 23) * (vf32)(n - half + 127 << 23);
#endif
}

/* e^r - 1, for |r| <= ln(2) / 2. */
INLINE vf32 small_expm1(vf32 r) {
    return vfma(POLYNOMIAL(r, 0.0013946454f, 0.008366589f, 0.04166628f, 0.16666543f, 0.5f), r * r, r);
}

/* r, with x = n ln(2) + r. The first part of ln(2) is short, so its product is exact. */
INLINE vf32 reduced(vf32 x, vf32 *shifted) {
    *shifted = vfma(x, V(1.44269504f), V(ROUNDER));
    vf32 n = *shifted - ROUNDER;
    return vfma(n, V(-1.42860677e-6f), vfma(n, V(-0.693145752f), x));
}

INLINE vf32 bounded_exp(vf32 x) {
    vf32 shifted, r = reduced(x, &shifted);
    return scaled(small_expm1(r) + 1, shifted);
}

INLINE vf32 bounded_exp2(vf32 x) {
    vf32 shifted = x + ROUNDER;
    return scaled(small_expm1((x - (shifted - ROUNDER)) * 0.693147181f) + 1, shifted);
}

/* Underflow costs a hundred cycles on Intel cores, and masked scores are common. So those lanes compute e^0. */
INLINE vf32 vexp_f32(vf32 x) {
    vboolean vanishes = vlt_f32(x, V(-104));
    return vwhere_f32(vanishes, V(0), bounded_exp(vwhere_f32(vanishes, V(0), vbelow(V(89), x))));
}

INLINE vf32 vexp2_f32(vf32 x) { return bounded_exp2(vabove(V(-151), vbelow(V(129), x))); }

/* For the weights of a softmax, the greatest of which is 1. Those below 1e-26 are 0, so no product is subnormal.
   A short ln(2) costs digits only in weights that are too small to matter. */
INLINE vf32 vexp_weight_f32(vf32 x) {
    vf32 bounded = vabove(V(-60), x), shifted = vfma(bounded, V(1.44269504f), V(ROUNDER));
    vf32 r = vfma(shifted - ROUNDER, V(-0.693147181f), bounded);
    vf32 power = POLYNOMIAL(r, 0.0013946454f, 0.008366589f, 0.04166628f, 0.16666543f, 0.5f, 1, 1);
    return vwhere_f32(vlt_f32(x, V(-60)), V(0), scaled(power, shifted));
}

INLINE vf32 vexpm1_f32(vf32 x) {
    vf32 shifted, small = small_expm1(reduced(vabove(V(-20), vbelow(V(89), x)), &shifted));
    /* Half the power, because 2^128 is out of range while the result may not be. */
    vf32 half = scaled(V(0.5f), shifted);
    return vwhere_f32(vlt_f32(vabs_f32(x), V(1e-8f)), x, vfma(small, half, half - 0.5f) * 2);
}

INLINE vf32 vtanh_f32(vf32 x) {
    vf32 size = vbelow(V(10), vabs_f32(x)), square = size * size;
    vf32 rest = POLYNOMIAL(square, -0.005910618f, 0.020809807f, -0.053788133f, 0.13331978f, -0.33333302f);
    vf32 near = vfma(rest * square, size, size), far = 1 - 2 / (bounded_exp(size + size) + 1);
    return with_sign_of(vwhere_f32(vlt_f32(size, V(0.6f)), near, far), x);
}

#if LANES == 16
INLINE vf32 looked_up(vf32 table, vf32 shifted) {
    __asm__("vpermps %2, %1, %0" : "=v"(shifted) : "v"(shifted), "vm"(table));
    return shifted;
}

/* A polynomial for each of 16 intervals, whose middles run from 0 to 4. A register holds one coefficient of them all. */
INLINE vf32 verf_f32(vf32 x) {
    static const vf32 tables[] = {
        {0.00015119703f, 0.00010182813f, -3.1377415e-06f, -8.066443e-05f, -8.856802e-05f, -4.8783655e-05f, -6.1192754e-06f,
         1.499016e-05f, 1.665931e-05f, 1.0650931e-05f, 4.9883433e-06f, 1.8377822e-06f, 5.499813e-07f, 1.3608538e-07f,
         2.8149302e-08f, 4.903826e-09f},
        {0, 0.0006693002f, 0.0009212782f, 0.00068726344f, 0.00023702398f, -0.00011605798f, -0.00024728233f, -0.00021549591f,
         -0.00013093445f, -6.1690684e-05f, -2.3498691e-05f, -7.3918072e-06f, -1.9443612e-06f, -4.3116196e-07f,
         -8.1053116e-08f, -1.2969504e-08f},
        {-0.0071323807f, -0.005698071f, -0.002313671f, 0.0010529876f, 0.0029161011f, 0.0030806772f, 0.0022716804f,
         0.0013057623f, 0.00060999463f, 0.00023643846f, 7.695116e-05f, 2.1188414e-05f, 4.961269e-06f, 9.914781e-07f,
         1.6956733e-07f, 2.486931e-08f},
        {0, -0.019928128f, -0.03219959f, -0.033847824f, -0.027434234f, -0.01808252f, -0.009924924f, -0.004593985f,
         -0.0018068539f, -0.00060679193f, -0.0001745744f, -4.3129203e-05f, -9.165761e-06f, -1.6778162e-06f, -2.6481482e-07f,
         -3.6067167e-08f},
        {0.30090111f, 0.28024676f, 0.22640768f, 0.15866287f, 0.09644799f, 0.050856296f, 0.023261081f, 0.009228876f,
         0.0031761525f, 0.000948173f, 0.00024553167f, 5.5151995e-05f, 1.07460455e-05f, 1.8162264e-06f, 2.662718e-07f,
         3.386214e-08f},
        {0, 0.29391825f, 0.54929924f, 0.74210095f, 0.868572f, 0.94065356f, 0.9763484f, 0.9917061f, 0.997447f, 0.9993115f,
         0.9998376f, 0.9999665f, 0.999994f, 0.99999905f, 0.9999999f, 1},
    };
    vf32 size = vbelow(V(4), vabs_f32(x)), shifted = vfma(size, V(3.75f), V(ROUNDER));
    vf32 within = vfma(size, V(3.75f), ROUNDER - shifted), sum = looked_up(tables[0], shifted);
#pragma GCC unroll 8
    for (int i = 1; i < 6; i++) sum = vfma(sum, within, looked_up(tables[i], shifted));
    return with_sign_of(sum, x);
}
#else
INLINE vf32 verf_f32(vf32 x) {
    vf32 size = vbelow(V(4), vabs_f32(x));
    vf32 rest = POLYNOMIAL(size * size, -0.00061112916f, 0.005016228f, -0.026781958f, 0.1128223f, -0.37612534f, 0.12837915f);
    vf32 log2_erfc = POLYNOMIAL(size, 0.00020768763f, -0.0036590174f, 0.02920283f, -0.1441634f, -0.9256121f, -1.6232754f,
                                -0.00111726f);
    /* erfc is small and never subnormal, so a short polynomial does, and its exponent can simply be added to. */
    vf32 shifted = log2_erfc + ROUNDER, fraction = log2_erfc - (shifted - ROUNDER);
    vf32 power = POLYNOMIAL(fraction, 0.0013264726f, 0.009671513f, 0.055507336f, 0.24022242f, 0.693147f, 1);
    vf32 far = 1 - (vf32)((vu32)power + ((vu32)shifted << 23));
    return with_sign_of(vwhere_f32(vle_f32(V(0.9f), size), far, vfma(rest, size, size)), x);
}
#endif

/* Within 4 units in the last place. (1 + 2x) e^(x²) erfc(x) stays near 1, and is smooth in x / (x + 2). The leading half
   of x has an exact square, which shows what rounding drops from x². */
INLINE vf32 verfc_f32(vf32 x) {
    vf32 size = vbelow(V(10.1f), vabs_f32(x)), ratio = size / (size + 2), square = size * size;
    vf32 leading = (vf32)((vi32)size & ~0xfff), dropped = vfma(leading - size, leading + size, square - leading * leading);
    vf32 shifted, small = small_expm1(reduced(-square, &shifted) + dropped);
    vf32 rest = ratio * POLYNOMIAL(ratio - 0.5f, -0.036048558f, -0.22850892f, -0.20429601f, 0.28010628f, 0.41464406f,
                                   -0.46601364f, -0.6344658f, 1.6296989f, -1.4789698f, 0.55395675f);
    vf32 tail = scaled((vfma(rest, small, rest + small) + 1) / vfma(size, V(2), V(1)), shifted);
    return vwhere_f32(vlt_f32(x, V(0)), 2 - tail, vwhere_f32(vle_f32(V(10.1f), x), V(0), tail));
}

/* ln(m), with x = m * 2^exponent and m within a factor √2 of 1. */
INLINE vf32 log_parts(vf32 x, vf32 *exponent) {
    vboolean subnormal = vlt_f32(x, V(0x1p-126f));
    vi32 bits = (vi32)vwhere_f32(subnormal, x * 0x1p23f, x), power = bits - 0x3f3504f3 >> 23;
    *exponent = CONVERT(power, vf32) - vwhere_f32(subnormal, V(23), V(0));
    vf32 f = (vf32)(bits - (power << 23)) - 1;
    vf32 rest = POLYNOMIAL(f, -0.07862152f, 0.12883553f, -0.13128673f, 0.14180934f, -0.16624543f, 0.20002297f, -0.2500081f,
                           0.33333316f);
    return vfma(vfma(rest, f, V(-0.5f)), f * f, f);
}

INLINE vf32 log_with_edges(vf32 x, vf32 usual) {
    vf32 at_most_zero = vwhere_f32(veq_f32(x, V(0)), V(-INFINITY), V(NAN));
    return vwhere_f32(vlt_f32(V(0), x), vwhere_f32(vlt_f32(x, V(INFINITY)), usual, x), at_most_zero);
}

INLINE vf32 vlog_f32(vf32 x) {
    vf32 exponent, rest = log_parts(x, &exponent);
    return log_with_edges(x, vfma(exponent, V(0.693145752f), vfma(exponent, V(1.42860677e-6f), rest)));
}

INLINE vf32 vlog2_f32(vf32 x) {
    vf32 exponent, rest = log_parts(x, &exponent);
    return log_with_edges(x, vfma(rest, V(1.44269504f), exponent));
}

INLINE vf32 vlog1p_f32(vf32 x) {
    /* The first-order correction for what rounding 1 + x drops. */
    vf32 sum = x + 1, dropped = (x - (sum - 1)) / sum;
    vf32 result = vlog_f32(sum) + vwhere_f32(veq_f32(dropped, dropped), dropped, V(0));
    return vwhere_f32(veq_f32(x, V(0)), x, result);
}

/* sin(x + turns * π/2). Reducing x takes fused products and a modest size, and the C library does the rest. */
INLINE vf32 turned_sin(vf32 x, int turns) {
    if (!FUSES || !vall(vlt_f32(vabs_f32(x), V(1e5f))))
        return BY_LANE(turns ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]));
    vf32 shifted = vfma(x, V(0.636619772f), V(ROUNDER)), n = shifted - ROUNDER;
    vf32 r = vfma(n, V(0x1.ee59dap-50f), vfma(n, V(0x1.777a5cp-25f), vfma(n, V(-0x1.921fb6p0f), x))), square = r * r;
    vf32 sine = vfma(POLYNOMIAL(square, -0.00019505533f, 0.008332093f, -0.16666654f) * square, r, r);
    vf32 cosine = POLYNOMIAL(square, 2.4425914e-05f, -0.0013887262f, 0.041666646f, -0.5f, 1);
    vi32 quadrant = (vi32)shifted + turns;
    vf32 result = (vf32)((vi32)vwhere_f32(vmask(quadrant << 31 >> 31), cosine, sine) ^ (quadrant & 2) << 30);
    return turns ? result : vwhere_f32(veq_f32(x, V(0)), x, result);
}

INLINE vf32 vsin_f32(vf32 x) { return turned_sin(x, 0); }
INLINE vf32 vcos_f32(vf32 x) { return turned_sin(x, 1); }

/* The tangent and the inverse functions are within 4 units in the last place. */
INLINE vf32 vtan_f32(vf32 x) { return vsin_f32(x) / vcos_f32(x); }

INLINE vf32 vatan2_f32(vf32 y, vf32 x) {
    vf32 up = vabs_f32(y), across = vabs_f32(x);
    vboolean steep = vlt_f32(across, up);
    vf32 ratio = vwhere_f32(steep, across, up) / vwhere_f32(steep, up, across);
    /* Two zeros and two infinities have an angle, though no quotient. */
    ratio = vwhere_f32(veq_f32(up, across), vwhere_f32(veq_f32(up, V(0)), up, V(1)), ratio);
    vf32 square = ratio * ratio;
    vf32 rest = POLYNOMIAL(square, 0.002920686f, -0.016367905f, 0.043211825f, -0.07552212f, 0.10666004f, -0.14211056f,
                           0.19993773f, -0.33333153f);
    vf32 angle = vfma(rest * square, ratio, ratio);
    angle = vwhere_f32(steep, 1.57079633f - angle, angle);
    return with_sign_of(vwhere_f32(vlt_i32((vi32)x, (vi32){0}), 3.14159265f - angle, angle), y);
}

INLINE vf32 other_leg(vf32 x) { return vsqrt_f32(FUSES ? vfma(-x, x, V(1)) : (1 - x) * (1 + x)); }
INLINE vf32 vatan_f32(vf32 x) { return vatan2_f32(x, V(1)); }
INLINE vf32 vasin_f32(vf32 x) { return vatan2_f32(x, other_leg(x)); }
INLINE vf32 vacos_f32(vf32 x) { return vatan2_f32(other_leg(x), x); }

/* Exact. A modest quotient is rounded to at most one too many, and the fused product drops nothing. */
INLINE vf32 vrem_f32(vf32 x, vf32 y) {
    vf32 size = vabs_f32(x), divisor = vabs_f32(y), quotient = vtrunc_f32(size / divisor);
    if (!FUSES || !vall(vlt_f32(quotient, V(0x1p23f)) & vlt_f32(divisor, V(INFINITY))))
        return BY_LANE(__builtin_fmodf(x[lane], y[lane]));
    vf32 rest = vfma(-quotient, divisor, size);
    return with_sign_of(vwhere_f32(vlt_f32(rest, V(0)), rest + divisor, rest), x);
}

HELPER vf32 large_power(vf32 x, vf32 y) {
    halves_f64 a = vsplit_f64(CONVERT(x, vf64)), b = vsplit_f64(CONVERT(y, vf64));
    return CONVERT(vjoin_f64((halves_f64){rough_pow(a.low, b.low), rough_pow(a.high, b.high)}), vf32);
}

/* Within 5 units in the last place. The error grows with y, so large powers are taken in float64. */
INLINE vf32 vpow_f32(vf32 x, vf32 y) {
    vboolean vanishes = veq_i32((vi32)x, (vi32){0}) & vlt_f32(V(0), y);
    vboolean usual = vlt_f32(V(0), x) & vlt_f32(x, V(INFINITY)) & vlt_f32(vabs_f32(y), V(INFINITY));
    if (!FUSES || !vall(usual | vanishes)) return BY_LANE(__builtin_powf(x[lane], y[lane]));
    x = vwhere_f32(vanishes, V(1), x);
    if (!vall(vle_f32(vabs_f32(y), V(4)))) return vwhere_f32(vanishes, V(0), large_power(x, y));
    vf32 exponent, rest = log_parts(x, &exponent) * 1.44269504f;
    vf32 n = vround_f32(y * (exponent + rest)), fraction = vfma(y, rest, vfma(y, exponent, -n));
    vf32 result = scaled(small_expm1(fraction * 0.693147181f) + 1, vabove(V(-200), vbelow(V(200), n)) + ROUNDER);
    return vwhere_f32(vanishes, V(0), result);
}

/* The rarer functions are rounded from float64. */
#define DEFINE_NARROWED(name) INLINE vf32 v##name##_f32(vf32 x) { return CONVERT(v##name##_f64(CONVERT(x, vf64)), vf32); }
DEFINE_NARROWED(sinh) DEFINE_NARROWED(cosh) DEFINE_NARROWED(asinh) DEFINE_NARROWED(acosh) DEFINE_NARROWED(atanh)
DEFINE_NARROWED(lgamma)

#undef V
