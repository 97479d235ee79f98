/* Vectors of float64, which take two registers. Compilers would compare and select those lane by lane, so each
   operation is written for one register. The functions are within 2.5 units in the last place. */
#pragma once

typedef f64 hf64 __attribute__((vector_size(sizeof(vf32))));
typedef i64 hi64 __attribute__((vector_size(sizeof(vf32))));
typedef u64 hu64 __attribute__((vector_size(sizeof(vf32))));

#define PICK(m, yes, no) (__typeof__(yes))((hi64)(m) & (hi64)(yes) | ~(hi64)(m) & (hi64)(no))

typedef union {
    vf64 all;
    struct {
        hf64 low, high;
    };
} halves_f64;

#define DEFINE_WIDE_COMPARISON(name, sign)                                                             \
    INLINE vboolean v##name##_f64(vf64 x, vf64 y) {                                                    \
        halves_f64 a = {x}, b = {y};                                                                   \
        return vmask((vi32)vpick((vf32)(a.low sign b.low), (vf32)(a.high sign b.high), 2 * LANE_IDS)); \
    }
DEFINE_WIDE_COMPARISON(eq, ==) DEFINE_WIDE_COMPARISON(ne, !=) DEFINE_WIDE_COMPARISON(lt, <) DEFINE_WIDE_COMPARISON(le, <=)

#define DEFINE_EXTREME(name, sign)                                              \
    INLINE vf64 v##name##_f64(vf64 x, vf64 y) {                                 \
        halves_f64 a = {x}, b = {y};                                            \
        a.low = PICK((a.low sign b.low) | (a.low != a.low), a.low, b.low);      \
        a.high = PICK((a.high sign b.high) | (a.high != a.high), a.high, b.high); \
        return a.all;                                                           \
    }
DEFINE_EXTREME(max, >) DEFINE_EXTREME(min, <)

INLINE vf64 vwhere_f64(vboolean m, vf64 yes, vf64 no) {
    halves_f64 a = {yes}, b = {no};
    vf32 bits = (vf32)vbits(m);
    a.low = PICK(vpick(bits, bits, LANE_IDS >> 1), a.low, b.low);
    a.high = PICK(vpick(bits, bits, LANE_IDS + LANES >> 1), a.high, b.high);
    return a.all;
}

#define H(x) ((f64)(x) - (hf64){0})
#define WIDE_ROUNDER 0x1.8p52
#define LN2_HIGH 0x1.62e42feep-1
#define LN2_LOW 0x1.a39ef35793c76p-33

INLINE hf64 hfma(hf64 a, hf64 b, hf64 c) {
#ifdef __FMA__
    __asm__("vfmadd213pd %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
    return a;
#else
    return a * b + c;
#endif
}

/* Two chains, in x², for the odd and the even terms. `count` is even. */
INLINE hf64 wide_horner(hf64 x, int count, const f64 *coefficients) {
    hf64 square = x * x, odd = H(coefficients[0]), even = H(coefficients[1]);
#pragma GCC unroll 8
    for (int i = 2; i < count; i += 2)
        odd = hfma(odd, square, H(coefficients[i])), even = hfma(even, square, H(coefficients[i + 1]));
    return hfma(odd, x, even);
}
#define WIDE_POLYNOMIAL(x, ...) wide_horner(x, sizeof((f64[]){__VA_ARGS__}) / sizeof(f64), (const f64[]){__VA_ARGS__})

/* 2^n, for `shifted` = n + WIDE_ROUNDER. */
INLINE hf64 two_to(hf64 shifted) { return (hf64)((hu64)shifted + 1023 << 52); }

/* e^r - 1 by Taylor's series, with x = n ln(2) + r and `shifted` = n + WIDE_ROUNDER. */
INLINE hf64 reduced_expm1(hf64 x, hf64 *shifted) {
    *shifted = hfma(x, H(0x1.71547652b82fep0), H(WIDE_ROUNDER));
    hf64 n = *shifted - WIDE_ROUNDER, r = hfma(n, H(-LN2_LOW), hfma(n, H(-LN2_HIGH), x));
    hf64 rest = WIDE_POLYNOMIAL(r, 1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880, 1. / 40320,
                                1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5);
    return hfma(rest, r * r, r);
}

/* Underflow is slow, and masked scores are common. So those lanes compute e^0. */
INLINE hf64 hexp(hf64 x) {
    hi64 vanishes = (hi64)(x < -746);
    hf64 shifted, power = reduced_expm1(PICK(vanishes, H(0), PICK(x > 710, H(710), x)), &shifted) + 1;
    hu64 whole = (hu64)shifted, half = whole >> 1;
    return PICK(vanishes, H(0), power * two_to((hf64)half) * two_to((hf64)(whole - half)));
}

INLINE hf64 habs(hf64 x) { return (hf64)((hu64)x & ~0ul >> 1); }

INLINE hf64 htanh(hf64 x) {
    hf64 shifted, size = habs(x), small = reduced_expm1(2 * PICK(size > 20, H(20), size), &shifted);
    hf64 scale = two_to(shifted), grown = hfma(small, scale, scale - 1);
    return (hf64)((hu64)(grown / (grown + 2)) | (hu64)x & 1ul << 63);
}

/* With x = (1 + f) 2^n and s = f / (2 + f), ln(1 + f) is 2 artanh(s). */
INLINE hf64 hlog(hf64 x) {
    hi64 subnormal = (hi64)(x < 0x1p-1022);
    hu64 bits = (hu64)PICK(subnormal, x * 0x1p54, x), biased = bits + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd) >> 52;
    hf64 n = (hf64)(biased | (hu64)H(0x1p52)) - (0x1p52 + 1023) - PICK(subnormal, H(54), H(0));
    hf64 f = (hf64)(bits - (biased - 1023 << 52)) - 1, s = f / (2 + f), z = s * s, half_square = 0.5 * f * f;
    hf64 rest = z * WIDE_POLYNOMIAL(z, 2. / 21, 2. / 19, 2. / 17, 2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 0.4, 2. / 3);
    hf64 usual = hfma(n, H(LN2_HIGH), f - (half_square - hfma(s, half_square + rest, n * LN2_LOW)));
    return PICK(x > 0, PICK(x < INFINITY, usual, x), PICK(x == 0, H(-INFINITY), H(NAN)));
}

#define DEFINE_WIDE_FUNCTION(name)                          \
    INLINE vf64 v##name##_f64(vf64 x) {                     \
        halves_f64 a = {x};                                 \
        a.low = h##name(a.low), a.high = h##name(a.high);   \
        return a.all;                                       \
    }
DEFINE_WIDE_FUNCTION(abs) DEFINE_WIDE_FUNCTION(exp) DEFINE_WIDE_FUNCTION(tanh) DEFINE_WIDE_FUNCTION(log)
#define vexp_weight_f64 vexp_f64

#undef H
#undef PICK
