/* Vector float64 functions, each written for one register. docs/cpu.md states their errors. NaN, the infinities and
   subnormal numbers are treated as the C library treats them. */
#pragma once

#define H(x) ((f64)(x) - (hf64){0})
#define WIDE_ROUNDER 0x1.8p52
#define LN2 0x1.62e42fefa39efp-1
#define LN2_HIGH 0x1.62e42feep-1
#define LN2_LOW 0x1.a39ef35793c76p-33
#define LOG2_E 0x1.71547652b82fep0
#define HALF_PI 0x1.921fb54442d18p0
#define HALF_PI_LOW 0x1.1a62633145c07p-54

INLINE hf64 hfma(hf64 a, hf64 b, hf64 c) {
#ifdef __FMA__
    __asm__("vfmadd213pd %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
    return a;
#elif defined __aarch64__
    __asm__("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
    return c;
#else
    return a * b + c;
#endif
}

INLINE hf64 hsqrt(hf64 x) {
#ifdef __AVX2__
    __asm__("vsqrtpd %0, %0" : "+v"(x));
#else
    for (int lane = 0; lane < LANES / 2; lane++) x[lane] = __builtin_sqrt(x[lane]);
#endif
    return x;
}

INLINE hf64 habs(hf64 x) { return (hf64)((hu64)x & ~0ul >> 1); }
INLINE hf64 hsigned(hf64 size, hf64 x) { return (hf64)((hu64)size | (hu64)x & 1ul << 63); }

INLINE hf64 hround(hf64 x) { return PICK(habs(x) < 0x1p52, hsigned(habs(x) + 0x1p52 - 0x1p52, x), x); }
INLINE hf64 hfloor(hf64 x) { return PICK(hround(x) > x, hround(x) - 1, hround(x)); }
INLINE hf64 hceil(hf64 x) { return -hfloor(-x); }
INLINE hf64 htrunc(hf64 x) { return hsigned(hfloor(habs(x)), x); }

/* Two chains, in x², for the odd and the even terms. `count` is even. */
INLINE hf64 wide_horner(hf64 x, int count, const f64 *coefficients) {
    hf64 square = x * x, odd = H(coefficients[0]), even = H(coefficients[1]);
#pragma GCC unroll 16
    for (int i = 2; i < count; i += 2)
        odd = hfma(odd, square, H(coefficients[i])), even = hfma(even, square, H(coefficients[i + 1]));
    return hfma(odd, x, even);
}
#define WIDE_POLYNOMIAL(x, ...) wide_horner(x, sizeof((f64[]){__VA_ARGS__}) / sizeof(f64), (const f64[]){__VA_ARGS__})

/* Exponentials. */

/* 2^n, for `shifted` = n + WIDE_ROUNDER. */
INLINE hf64 two_to(hf64 shifted) { return (hf64)((hu64)shifted + 1023 << 52); }

/* x * 2^n, where 2^n itself may be out of range. */
INLINE hf64 wide_scaled(hf64 x, hf64 shifted) {
    hu64 whole = (hu64)shifted, half = whole >> 1;
    return x * two_to((hf64)half) * two_to((hf64)(whole - half));
}

/* e^r - 1 by Taylor's series, for |r| <= ln(2) / 2. */
INLINE hf64 wide_small_expm1(hf64 r) {
    hf64 rest = WIDE_POLYNOMIAL(r, 1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880, 1. / 40320,
                                1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5);
    return hfma(rest, r * r, r);
}

/* r, with x = n ln(2) + r and `shifted` = n + WIDE_ROUNDER. */
INLINE hf64 wide_reduced(hf64 x, hf64 *shifted) {
    *shifted = hfma(x, H(LOG2_E), H(WIDE_ROUNDER));
    hf64 n = *shifted - WIDE_ROUNDER;
    return hfma(n, H(-LN2_LOW), hfma(n, H(-LN2_HIGH), x));
}

/* e^(x + low), where `low` is what rounding dropped from x. Underflow is slow, and masked scores are common. So those
   lanes compute e^0. */
INLINE hf64 exp_of_sum(hf64 x, hf64 low) {
    hi64 vanishes = (hi64)(x < -746);
    hf64 shifted, r = wide_reduced(PICK(vanishes, H(0), PICK(x > 710, H(710), x)), &shifted);
    return PICK(vanishes, H(0), wide_scaled(wide_small_expm1(r + low) + 1, shifted));
}

INLINE hf64 hexp(hf64 x) { return exp_of_sum(x, H(-0.0)); }

INLINE hf64 hexp2(hf64 x) {
    x = PICK(x < -1076, H(-1076), PICK(x > 1025, H(1025), x));
    hf64 shifted = x + WIDE_ROUNDER;
    return wide_scaled(wide_small_expm1((x - (shifted - WIDE_ROUNDER)) * LN2) + 1, shifted);
}

INLINE hf64 hexpm1(hf64 x) {
    hf64 shifted, small = wide_small_expm1(wide_reduced(PICK(x < -40, H(-40), PICK(x > 710, H(710), x)), &shifted));
    /* Half the power, because 2^1024 is out of range while the result may not be. */
    hf64 half = two_to(shifted - 1);
    return PICK(habs(x) < 1e-17, x, hfma(small, half, half - 0.5) * 2);
}

INLINE hf64 htanh(hf64 x) {
    hf64 shifted, size = habs(x), small = wide_small_expm1(wide_reduced(2 * PICK(size > 20, H(20), size), &shifted));
    hf64 scale = two_to(shifted), grown = hfma(small, scale, scale - 1);
    return hsigned(grown / (grown + 2), x);
}

INLINE hf64 hsinh(hf64 x) {
    hf64 shifted, size = habs(x), small = wide_small_expm1(wide_reduced(PICK(size > 711, H(711), size), &shifted));
    hf64 scale = two_to(shifted), grown = hfma(small, scale, scale - 1);
    return hsigned(PICK(size < 20, 0.5 * (grown + grown / (grown + 1)), wide_scaled(small + 1, shifted - 1)), x);
}

INLINE hf64 hcosh(hf64 x) {
    hf64 shifted, size = habs(x), small = wide_small_expm1(wide_reduced(PICK(size > 711, H(711), size), &shifted));
    hf64 half = wide_scaled(small + 1, shifted - 1);
    return half + 0.25 / half;
}

/* Logarithms. With x = (1 + f) 2^n and s = f / (2 + f), ln(1 + f) is 2 artanh(s). */

INLINE hf64 wide_fraction(hf64 x, hf64 *n) {
    hi64 subnormal = (hi64)(x < 0x1p-1022);
    hu64 bits = (hu64)PICK(subnormal, x * 0x1p54, x), biased = bits + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd) >> 52;
    *n = (hf64)(biased | (hu64)H(0x1p52)) - (0x1p52 + 1023) - PICK(subnormal, H(54), H(0));
    return (hf64)(bits - (biased - 1023 << 52)) - 1;
}

/* ln(1 + f) + `low`. */
INLINE hf64 small_log1p(hf64 f, hf64 low) {
    hf64 s = f / (2 + f), z = s * s, half_square = 0.5 * f * f;
    hf64 rest = z * WIDE_POLYNOMIAL(z, 2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 0.4, 2. / 3);
    return f - (half_square - hfma(s, half_square + rest, low));
}

INLINE hf64 wide_log_with_edges(hf64 x, hf64 usual) {
    return PICK(x > 0, PICK(x < INFINITY, usual, x), PICK(x == 0, H(-INFINITY), H(NAN)));
}

INLINE hf64 hlog(hf64 x) {
    hf64 n, f = wide_fraction(x, &n);
    return wide_log_with_edges(x, hfma(n, H(LN2_HIGH), small_log1p(f, n * LN2_LOW)));
}

INLINE hf64 hlog2(hf64 x) {
    hf64 n, f = wide_fraction(x, &n);
    return wide_log_with_edges(x, hfma(small_log1p(f, H(0)), H(LOG2_E), n));
}

INLINE hf64 hlog1p(hf64 x) {
    /* The first-order correction for what rounding 1 + x drops. */
    hf64 n, sum = x + 1, f = wide_fraction(sum, &n), dropped = (x - (sum - 1)) / sum;
    hf64 usual = hfma(n, H(LN2_HIGH), small_log1p(f, hfma(n, H(LN2_LOW), dropped)));
    return PICK(x == 0, x, wide_log_with_edges(sum, usual));
}

/* ln(1 + near), or ln(2 size) where a square would overflow. */
INLINE hf64 inverse_hyperbolic(hf64 size, hf64 near) {
    hi64 far = (hi64)(size > 0x1p60);
    return hlog1p(PICK(far, size, near)) + PICK(far, H(LN2), H(0));
}

INLINE hf64 hasinh(hf64 x) { return hsigned(inverse_hyperbolic(habs(x), habs(x) + x * x / (1 + hsqrt(hfma(x, x, H(1))))), x); }
INLINE hf64 hacosh(hf64 x) { return PICK(x < 1, H(NAN), inverse_hyperbolic(x, x - 1 + hsqrt((x - 1) * (x + 1)))); }
INLINE hf64 hatanh(hf64 x) { return hsigned(0.5 * hlog1p(2 * habs(x) / (1 - habs(x))), x); }

/* For a finite x >= 0 and a modest y. The logarithm is kept as a sum of two numbers, which takes fused products. */
INLINE hf64 hpow(hf64 x, hf64 y) {
    hf64 n, f = wide_fraction(x, &n), below = 2 + f, inverse = 1 / below, s = f * inverse;
    hf64 s_low = hfma(-s, f - (below - 2), hfma(-s, below, f)) * inverse;
    hf64 z = s * s, cube = z * s, cube_low = hfma(hfma(s, s, -z), s, hfma(z, s, -cube));
    hf64 third = cube * (2. / 3), third_low = hfma(cube, H(0x1.5555555555555p-55), hfma(cube, H(2. / 3), -third));
    hf64 rest = WIDE_POLYNOMIAL(z, 2. / 23, 2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 0.4) * z * cube;
    hf64 near = 2 * s + third, whole = n * LN2_HIGH, sum = whole + near;
    hf64 low = hfma(cube_low, H(2. / 3), third_low) + hfma(2 * s_low, hfma(z, z, z) + 1, n * LN2_LOW);
    low = rest + (low + (third - (near - 2 * s)) + (near - (sum - whole)));
    hf64 high = sum + low, power = high * y;
    hf64 dropped = hfma(low - (high - sum), y, hfma(high, y, -power));
    return PICK(x == 0, H(0), exp_of_sum(power, PICK(habs(power) < 750, dropped, H(0))));
}

/* For a finite x > 0 and a finite y, with the digits and the range that a float32 needs. */
INLINE hf64 rough_pow(hf64 x, hf64 y) {
    hf64 n, f = wide_fraction(x, &n), s = f / (2 + f);
    hf64 power = y * hfma(s * LOG2_E, WIDE_POLYNOMIAL(s * s, 2. / 11, 2. / 9, 2. / 7, 0.4, 2. / 3, 2), n);
    power = PICK(habs(power) > 200, hsigned(H(200), power), power);
    hf64 shifted = power + WIDE_ROUNDER, r = (power - (shifted - WIDE_ROUNDER)) * LN2;
    return WIDE_POLYNOMIAL(r, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5, 1, 1) * two_to(shifted);
}

/* Angles. The polynomials from here on are Chebyshev fits. */

/* sin(x + turns * π/2), for a modest x and with fused products. */
INLINE hf64 wide_turned_sin(hf64 x, int turns) {
    hf64 shifted = hfma(x, H(1 / HALF_PI), H(WIDE_ROUNDER)), n = shifted - WIDE_ROUNDER;
    hf64 r = hfma(n, H(0x1.f1976b7ed8fbcp-110), hfma(n, H(-HALF_PI_LOW), hfma(n, H(-HALF_PI), x))), z = r * r;
    hf64 odd = WIDE_POLYNOMIAL(z, 1.5917412836707387e-10, -2.5051121875169608e-08, 2.755731605459391e-06,
                               -0.0001984126983666588, 0.008333333333330887, -0.16666666666666666);
    hf64 even = WIDE_POLYNOMIAL(z, -1.1382184214477387e-11, 2.087614003139097e-09, -2.755731724172776e-07,
                                2.48015872987077e-05, -0.0013888888888887359, 0.041666666666666664);
    hu64 quadrant = (hu64)shifted + turns;
    hf64 size = PICK(-(quadrant & 1), hfma(hfma(even, z, H(-0.5)), z, H(1)), hfma(odd * z, r, r));
    hf64 result = (hf64)((hu64)size ^ (quadrant & 2) << 62);
    return turns ? result : PICK(x == 0, x, result);
}

INLINE hf64 hsin(hf64 x) { return wide_turned_sin(x, 0); }
INLINE hf64 hcos(hf64 x) { return wide_turned_sin(x, 1); }
INLINE hf64 htan(hf64 x) { return hsin(x) / hcos(x); }

INLINE hf64 hatan2(hf64 y, hf64 x) {
    hf64 up = habs(y), across = habs(x);
    hi64 steep = (hi64)(across < up);
    hf64 ratio = PICK(steep, across, up) / PICK(steep, up, across);
    /* Two zeros and two infinities have an angle, though no quotient. */
    ratio = PICK(up == across, PICK(up == 0, up, H(1)), ratio);
    hi64 turned = (hi64)(ratio > 0.41421356);
    hf64 r = PICK(turned, (ratio - 1) / (ratio + 1), ratio), z = r * r;
    hf64 rest = WIDE_POLYNOMIAL(z, 0.01627552168389342, -0.03456132296826231, 0.04551233844829568, -0.05230375457576669,
                                0.058789182929757273, -0.06666423954373413, 0.07692296323157785, -0.09090908751706075,
                                0.11111111105119366, -0.14285714285659457, 0.19999999999999804, -0.3333333333333333);
    hf64 angle = PICK(turned, H(HALF_PI / 2), H(0)) + (r + hfma(rest * z, r, PICK(turned, H(HALF_PI_LOW / 2), H(0))));
    angle = PICK(steep, HALF_PI - angle, angle);
    return hsigned(PICK(-((hu64)x >> 63), 2 * HALF_PI - angle, angle), y);
}

INLINE hf64 wide_other_leg(hf64 x) { return hsqrt(FUSES ? hfma(-x, x, H(1)) : (1 - x) * (1 + x)); }
INLINE hf64 hatan(hf64 x) { return hatan2(x, H(1)); }
INLINE hf64 hasin(hf64 x) { return hatan2(x, wide_other_leg(x)); }
INLINE hf64 hacos(hf64 x) { return hatan2(wide_other_leg(x), x); }

/* The error function and the gamma function. */

INLINE hf64 erf_within_one(hf64 x) {
    hf64 rest = WIDE_POLYNOMIAL(x * x, -7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07,
                                1.6447424703317362e-06, -1.492473690741966e-05, 0.00012055294904839707,
                                -0.0008548325975389692, 0.0052239776071164225, -0.02686617064323777, 0.11283791670945006,
                                -0.37612638903183543, 0.12837916709551256);
    return hfma(rest, x, x);
}

/* (1 + 2x) e^(x²) erfc(x) stays near 1, and is smooth in (x - 4) / (x + 4). The leading half of x has an exact square. */
INLINE hf64 erfc_from_half(hf64 x) {
    x = PICK(x > 28, H(28), x);
    hf64 rest = WIDE_POLYNOMIAL((x - 4) / (x + 4), -1.0476718674668371e-08, -1.2224048303152388e-08, 1.0568025135820959e-07,
                                6.702452833728971e-08, -8.22559563206072e-07, 2.9955790685567077e-07, 5.7086428044048145e-06,
                                -1.12247322473501e-05, -2.4398983809134553e-05, 0.00015062249512264785,
                                -0.00019925671345040716, -0.0007577734486762808, 0.0050319699756138135, -0.01619773403826592,
                                0.03716751553818893, -0.06633036581360713, 0.09373283499828751, -0.10103906603625375,
                                0.0680970542546948, 0.015379652102619027, -0.13962111684056253, 0.2329951186255525);
    hf64 leading = (hf64)((hu64)x & ~0ul << 27), power = exp_of_sum(-leading * leading, (leading - x) * (leading + x));
    return hfma(rest, power, power) / (1 + 2 * x);
}

INLINE hf64 herf(hf64 x) { return PICK(habs(x) < 1, erf_within_one(x), hsigned(1 - erfc_from_half(habs(x)), x)); }

INLINE hf64 herfc(hf64 x) {
    hf64 tail = erfc_from_half(habs(x));
    return PICK(habs(x) < 0.5, 1 - erf_within_one(x), PICK(x < 0, 2 - tail, tail));
}

/* For a finite x > 0. Below 10, Γ(x + 1) = x Γ(x) leads to within 1/2 of 2. From there on, Stirling's series holds. */
INLINE hf64 hlgamma(hf64 x) {
    hf64 z = x - (x + 0x1p52 - 0x1p52), product = PICK(x > 0.5, x, hfma(x, x, x));
    product = PICK(x < 1.5, product, H(1));
#pragma GCC unroll 8
    for (int i = 2; i < 10; i++) product = PICK(x - z > i, product * (z + i), product);
    hf64 near = z * WIDE_POLYNOMIAL(z, 2.7475390051909663e-07, -5.811277768921246e-07, 9.242852225162277e-07,
                                    -1.9743106888421067e-06, 4.3828545383846665e-06, -9.45628851510172e-06,
                                    2.050601970174762e-05, -4.4923727564247656e-05, 9.945761692157133e-05,
                                    -0.00022315497746292723, 0.0005096695196526673, -0.0011927539009983087,
                                    0.002890510330865901, -0.007385551028935545, 0.02058080842778338, -0.06735230105319563,
                                    0.3224670334241132, 0.42278433509846713);
    hf64 logarithm = hlog(PICK(x < 10, product, x)), inverse = 1 / x;
    hf64 series = WIDE_POLYNOMIAL(inverse * inverse, -3617. / 122400, 1. / 156, -691. / 360360, 1. / 1188, -1. / 1680,
                                  1. / 1260, -1. / 360, 1. / 12);
    hf64 far = hfma(x - 0.5, logarithm - 1, hfma(series, inverse, H(0.4189385332046727)));
    return PICK(x < 10, near + PICK(x < 1.5, -logarithm, logarithm), far);
}

/* Both halves of a vector. A guarded function leaves it to the C library unless all of its lanes are `usual`. */

#define W vsplat_f64
#define DEFINE_UNARY(name, result)                                       \
    INLINE vf64 result(vf64 x) {                                         \
        halves_f64 a = vsplit_f64(x);                                    \
        return vjoin_f64((halves_f64){h##name(a.low), h##name(a.high)}); \
    }
#define DEFINE_BINARY(name, result)                                                     \
    INLINE vf64 result(vf64 x, vf64 y) {                                                \
        halves_f64 a = vsplit_f64(x), b = vsplit_f64(y);                                \
        return vjoin_f64((halves_f64){h##name(a.low, b.low), h##name(a.high, b.high)}); \
    }
#define WIDE_BY_LANE(expression) ({ vf64 result; EACH_LANE result[lane] = expression; result; })
#define DEFINE_PLAIN(name) DEFINE_UNARY(name, v##name##_f64)
#define DEFINE_GUARDED(name, usual)  \
    DEFINE_UNARY(name, usual_##name) \
    INLINE vf64 v##name##_f64(vf64 x) { return usual ? usual_##name(x) : WIDE_BY_LANE(__builtin_##name(x[lane])); }

DEFINE_PLAIN(abs) DEFINE_PLAIN(sqrt) DEFINE_PLAIN(round) DEFINE_PLAIN(floor) DEFINE_PLAIN(ceil) DEFINE_PLAIN(trunc)
DEFINE_PLAIN(exp) DEFINE_PLAIN(exp2) DEFINE_PLAIN(expm1) DEFINE_PLAIN(sinh) DEFINE_PLAIN(cosh) DEFINE_PLAIN(tanh)
DEFINE_PLAIN(log) DEFINE_PLAIN(log2) DEFINE_PLAIN(log1p) DEFINE_PLAIN(asinh) DEFINE_PLAIN(acosh) DEFINE_PLAIN(atanh)
DEFINE_PLAIN(asin) DEFINE_PLAIN(acos) DEFINE_PLAIN(atan) DEFINE_PLAIN(erf) DEFINE_PLAIN(erfc)
DEFINE_BINARY(atan2, vatan2_f64) DEFINE_BINARY(pow, usual_pow)
#define vexp_weight_f64 vexp_f64

INLINE boolean is_modest(vf64 x) { return FUSES && vall(vlt_f64(vabs_f64(x), W(1e9))); }
DEFINE_GUARDED(sin, is_modest(x)) DEFINE_GUARDED(cos, is_modest(x)) DEFINE_GUARDED(tan, is_modest(x))
DEFINE_GUARDED(lgamma, vall(vlt_f64(W(0), x) & vlt_f64(x, W(INFINITY))))

HELPER vf64 vpow_f64(vf64 x, vf64 y) {
    vboolean vanishes = veq_i64((vi64)x, (vi64){0}) & vlt_f64(W(0), y);
    boolean usual = is_modest(y) && vall(vlt_f64(W(0), x) & vlt_f64(x, W(INFINITY)) | vanishes);
    return usual ? usual_pow(x, y) : WIDE_BY_LANE(__builtin_pow(x[lane], y[lane]));
}

#undef W
#undef H
