/* Vectors of LANES elements. Each operation has a portable form, and most have one for x86 that compilers would miss.

   A `vboolean` is a mask. &, | and ^ work on it; all else goes through the helpers. */
#pragma once
#include "scalar.h"

#if defined __AVX512F__
#define LANES 16
#define LANE_IDS ((vi32){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#elif defined __AVX2__
#define LANES 8
#define LANE_IDS ((vi32){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define LANES 4
#define LANE_IDS ((vi32){0, 1, 2, 3})
#endif

/* Whether `vfma` rounds only once. */
#if defined __FMA__ || defined __aarch64__
#define FUSES 1
#else
#define FUSES 0
#endif

#define INLINE static inline __attribute__((always_inline, unused))
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)
#define CONVERT __builtin_convertvector

/* GCC would store a vector of two registers by way of the stack, so that is stored in halves. */
#define DEFINE_VECTOR(T)                                                                  \
    typedef T v##T __attribute__((vector_size(LANES * sizeof(T))));                       \
    typedef v##T unaligned_##T __attribute__((aligned(1), may_alias));                    \
    INLINE v##T vsplat_##T(T x) { return x - (v##T){0}; }                                 \
    INLINE v##T vload_##T(const T *p) { return *(const unaligned_##T *)p; }               \
    INLINE void vstore_##T(T *p, v##T x) {                                                \
        typedef T half __attribute__((vector_size(sizeof x / 2), aligned(1), may_alias)); \
        union { v##T all; half halves[2]; } both = {x};                                   \
        if (sizeof(T) < 8) *(unaligned_##T *)p = x;                                       \
        else ((half *)p)[0] = both.halves[0], ((half *)p)[1] = both.halves[1];            \
    }
#define EACH_TYPE(DO) DO(i8) DO(i16) DO(i32) DO(i64) DO(u8) DO(u16) DO(u32) DO(u64) DO(f32) DO(f64)
EACH_TYPE(DEFINE_VECTOR)

/* Masks. `vmask` and `vbits` convert from and to lanes of all ones or all zeros. */

#if LANES == 16
typedef u16 vboolean;
INLINE vboolean vmask(vi32 bits) { return __builtin_ia32_cvtd2mask512(bits); }
INLINE vi32 vbits(vboolean m) { return __builtin_ia32_cvtmask2d512(m); }
INLINE vboolean vsplat_boolean(boolean x) { return -x; }
INLINE vboolean vfirst(i64 count) { return count < LANES ? (1u << count) - 1 : 0xffff; }
INLINE u32 vlanes_on(vboolean m) { return m; }
#define DEFINE_COMPARISON(name, sign, for_floats, for_integers)                                                      \
    INLINE vboolean name##_f32(vf32 a, vf32 b) { return __builtin_ia32_cmpps512_mask(a, b, for_floats, 0xffff, 4); } \
    INLINE vboolean name##_i32(vi32 a, vi32 b) { return __builtin_ia32_cmpd512_mask(a, b, for_integers, 0xffff); }
#else
typedef vi32 vboolean;
INLINE vboolean vmask(vi32 bits) { return bits; }
INLINE vi32 vbits(vboolean m) { return m; }
INLINE vboolean vsplat_boolean(boolean x) { return vsplat_i32(-x); }
INLINE vboolean vfirst(i64 count) { return LANE_IDS < (i32)imin(count, LANES); }
INLINE u32 vlanes_on(vboolean m) {
#if LANES == 8
    return __builtin_ia32_movmskps256((vf32)m);
#else
    vi32 bits = m & 1 << LANE_IDS;
    return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}
#define DEFINE_COMPARISON(name, sign, for_floats, for_integers)     \
    INLINE vboolean name##_f32(vf32 a, vf32 b) { return a sign b; } \
    INLINE vboolean name##_i32(vi32 a, vi32 b) { return a sign b; }
#endif
DEFINE_COMPARISON(veq, ==, 0, 0)
DEFINE_COMPARISON(vne, !=, 4, 4)
DEFINE_COMPARISON(vlt, <, 17, 1)
DEFINE_COMPARISON(vle, <=, 18, 2)

INLINE boolean vall(vboolean m) { return vlanes_on(m) == (1u << LANES) - 1; }
#define EACH_LANE_OF(m) for (u32 on = vlanes_on(m), lane; on && (lane = __builtin_ctz(on), 1); on &= on - 1)

INLINE vf32 vwhere_f32(vboolean m, vf32 yes, vf32 no) {
#if LANES == 16 && !defined __clang__
    return __builtin_ia32_blendmps_512_mask(no, yes, m);
#elif LANES == 8
    return __builtin_ia32_blendvps256(no, yes, (vf32)m);
#else
    return (vf32)((vi32)yes & vbits(m) | (vi32)no & ~vbits(m));
#endif
}
INLINE vi32 vwhere_i32(vboolean m, vi32 yes, vi32 no) { return (vi32)vwhere_f32(m, (vf32)yes, (vf32)no); }

/* The lanes `which` of `a` followed by `b`. */
INLINE vf32 vpick(vf32 a, vf32 b, vi32 which) {
#ifdef __clang__
    vf32 picked;
    EACH_LANE picked[lane] = which[lane] < LANES ? a[which[lane] % LANES] : b[which[lane] % LANES];
    return picked;
#else
    return __builtin_shuffle(a, b, which);
#endif
}

/* Between 32-bit lanes and narrower ones. GCC would take them one by one, or half a register at a time. */

#if LANES == 16
#define DEFINE_WIDTHS(T, widen, narrow)                                                                      \
    INLINE vi32 vfrom_##T(v##T x) { vi32 y; __asm__(widen " %1, %0" : "=v"(y) : "vm"(x)); return y; }        \
    INLINE v##T vto_##T(vi32 x) { v##T y; __asm__(narrow " %1, %0" : "=v"(y) : "v"(x)); return y; }
#elif LANES == 8
INLINE vu8 vlow_bytes(vi32 x) {
    vi32 each_half, joined;
    __asm__("vpshufb %2, %1, %0" : "=x"(each_half) : "x"(x), "x"(vsplat_i32(0x0c080400)));
    __asm__("vpermd %1, %2, %0" : "=x"(joined) : "x"(each_half), "x"((vi32){0, 4}));
    typedef i64 quarters __attribute__((vector_size(32)));
    return (vu8)((quarters)joined)[0];
}
INLINE vu16 vlow_halves(vi32 x) {
    union { vi32 all; vu16 halves[2]; } both;
    vi32 even = {0x05040100, 0x0d0c0908, 0, 0, 0x05040100, 0x0d0c0908};
    __asm__("vpshufb %2, %1, %0; vpermq $8, %0, %0" : "=x"(both.all) : "x"(x), "x"(even));
    return both.halves[0];
}
#define DEFINE_WIDTHS(T, widen, narrow)                                                                      \
    INLINE vi32 vfrom_##T(v##T x) { vi32 y; __asm__(widen " %1, %0" : "=x"(y) : "m"(x)); return y; }         \
    INLINE v##T vto_##T(vi32 x) { return sizeof(T) == 1 ? CONVERT(vlow_bytes(x), v##T) : CONVERT(vlow_halves(x), v##T); }
#else
#define DEFINE_WIDTHS(T, widen, narrow)                         \
    INLINE vi32 vfrom_##T(v##T x) { return CONVERT(x, vi32); }  \
    INLINE v##T vto_##T(vi32 x) { return CONVERT(x, v##T); }
#endif
DEFINE_WIDTHS(u8, "vpmovzxbd", "vpmovdb")
DEFINE_WIDTHS(i8, "vpmovsxbd", "vpmovdb")
DEFINE_WIDTHS(u16, "vpmovzxwd", "vpmovdw")
DEFINE_WIDTHS(i16, "vpmovsxwd", "vpmovdw")

/* The other integers of up to 32 bits are compared as int32. Flipping the top bit keeps the order of a uint32. */

#define PICK(m, yes, no) (__typeof__(yes))((m) & (__typeof__(m))(yes) | ~(m) & (__typeof__(m))(no))
#define DEFINE_ORDER(T, as_i32, as_bits)                                                                  \
    INLINE vboolean veq_##T(v##T a, v##T b) { return veq_i32(as_i32(a), as_i32(b)); }                     \
    INLINE vboolean vne_##T(v##T a, v##T b) { return vne_i32(as_i32(a), as_i32(b)); }                     \
    INLINE vboolean vlt_##T(v##T a, v##T b) { return vlt_i32(as_i32(a), as_i32(b)); }                     \
    INLINE vboolean vle_##T(v##T a, v##T b) { return vle_i32(as_i32(a), as_i32(b)); }                     \
    INLINE v##T vwhere_##T(vboolean m, v##T yes, v##T no) { return PICK(as_bits(vbits(m)), yes, no); }    \
    INLINE v##T vmax_##T(v##T a, v##T b) { return PICK(a < b, b, a); }                                    \
    INLINE v##T vmin_##T(v##T a, v##T b) { return PICK(a < b, a, b); }
#define FLIPPED(x) (vi32)((x) ^ 0x80000000)
DEFINE_ORDER(u8, vfrom_u8, vto_u8) DEFINE_ORDER(i8, vfrom_i8, vto_i8) DEFINE_ORDER(u32, FLIPPED, )
DEFINE_ORDER(u16, vfrom_u16, vto_u16) DEFINE_ORDER(i16, vfrom_i16, vto_i16)

/* Arithmetic. `vabove` and `vbelow` are a maximum and a minimum that give `b` if either operand is NaN. */

#define BY_LANE(expression) ({ vf32 result; EACH_LANE result[lane] = expression; result; })
#define ON_NEON(instruction, x) ({ vf32 result; __asm__(instruction " %0.4s, %1.4s" : "=w"(result) : "w"(x)); result; })

#if LANES == 16
#define ROUNDED(x, mode, neon, portable) __builtin_ia32_rndscaleps_mask(x, mode, x, 0xffff, 4)
#ifdef __clang__
INLINE vf32 vabove(vf32 a, vf32 b) { return __builtin_ia32_maxps512(a, b, 4); }
INLINE vf32 vbelow(vf32 a, vf32 b) { return __builtin_ia32_minps512(a, b, 4); }
INLINE vf32 vsqrt_f32(vf32 x) { return __builtin_ia32_sqrtps512(x, 4); }
#else
INLINE vf32 vabove(vf32 a, vf32 b) { return __builtin_ia32_maxps512_mask(a, b, a, 0xffff, 4); }
INLINE vf32 vbelow(vf32 a, vf32 b) { return __builtin_ia32_minps512_mask(a, b, a, 0xffff, 4); }
INLINE vf32 vsqrt_f32(vf32 x) { return __builtin_ia32_sqrtps512_mask(x, x, 0xffff, 4); }
#endif
INLINE vf32 vfma(vf32 a, vf32 b, vf32 c) { return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xffff, 4); }
#elif LANES == 8
#define ROUNDED(x, mode, neon, portable) __builtin_ia32_roundps256(x, mode)
INLINE vf32 vabove(vf32 a, vf32 b) { return __builtin_ia32_maxps256(a, b); }
INLINE vf32 vbelow(vf32 a, vf32 b) { return __builtin_ia32_minps256(a, b); }
INLINE vf32 vsqrt_f32(vf32 x) { return __builtin_ia32_sqrtps256(x); }
INLINE vf32 vfma(vf32 a, vf32 b, vf32 c) { return __builtin_ia32_vfmaddps256(a, b, c); }
#else
INLINE vf32 vabove(vf32 a, vf32 b) { return vwhere_f32(a > b, a, b); }
INLINE vf32 vbelow(vf32 a, vf32 b) { return vwhere_f32(a < b, a, b); }
#ifdef __aarch64__
#define ROUNDED(x, mode, neon, portable) ON_NEON(neon, x)
INLINE vf32 vsqrt_f32(vf32 x) { return ON_NEON("fsqrt", x); }
INLINE vf32 vfma(vf32 a, vf32 b, vf32 c) {
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
}
#else
#define ROUNDED(x, mode, neon, portable) BY_LANE(portable(x[lane]))
INLINE vf32 vsqrt_f32(vf32 x) { return BY_LANE(__builtin_sqrtf(x[lane])); }
INLINE vf32 vfma(vf32 a, vf32 b, vf32 c) { return a * b + c; }
#endif
#endif

INLINE vf32 vround_f32(vf32 x) { return ROUNDED(x, 8, "frintn", __builtin_rintf); }
INLINE vf32 vfloor_f32(vf32 x) { return ROUNDED(x, 9, "frintm", __builtin_floorf); }
INLINE vf32 vceil_f32(vf32 x) { return ROUNDED(x, 10, "frintp", __builtin_ceilf); }
INLINE vf32 vtrunc_f32(vf32 x) { return ROUNDED(x, 11, "frintz", __builtin_truncf); }
INLINE vf32 vabs_f32(vf32 x) { return (vf32)((vi32)x & 0x7fffffff); }
INLINE vf32 vmax_f32(vf32 a, vf32 b) { return vwhere_f32(veq_f32(a, a), vabove(a, b), a); }
INLINE vf32 vmin_f32(vf32 a, vf32 b) { return vwhere_f32(veq_f32(a, a), vbelow(a, b), a); }
INLINE vi32 vmax_i32(vi32 a, vi32 b) { return vwhere_i32(vlt_i32(a, b), b, a); }
INLINE vi32 vmin_i32(vi32 a, vi32 b) { return vwhere_i32(vlt_i32(a, b), a, b); }
INLINE vi32 vabs_i32(vi32 x) { return vmax_i32(x, -x); }

/* x / divisor, given 1 / divisor as high + low. It is ten times as fast as dividing, and rounds the same way in all but
   a few cases in a hundred million, where it is off by one in the last place. */
INLINE vf32 vdivide(vf32 x, f32 divisor, f32 high, f32 low) {
    return FUSES ? vfma(x, vsplat_f32(high), x * low) : x / divisor;
}

INLINE vf32 vat_least_f32(vf32 x, vf32 least) { return vabove(x, least); }
INLINE vi32 vnearest(vf32 x) {
#if LANES > 4
    vi32 whole;
    __asm__("vcvtps2dq %1, %0" : "=v"(whole) : "v"(x));
    return whole;
#else
    return CONVERT(vround_f32(x), vi32);
#endif
}
/* Truncates and wraps, as a cast through int64 does. */
INLINE vi32 vwhole(vf32 x) {
    vi32 whole = CONVERT(x, vi32);
    vboolean large = vle_f32(vsplat_f32(0x1p31f), vabs_f32(x));
    if (__builtin_expect(vlanes_on(large), 0)) whole = CONVERT(CONVERT(x, vi64), vi32);
    return whole;
}
/* Only AVX-512 converts floats to int64, and most floats fit an int32. */
INLINE vi64 vlong(vf32 x) {
    if (LANES < 16 && vall(vlt_f32(vabs_f32(x), vsplat_f32(0x1p31f)))) return CONVERT(CONVERT(x, vi32), vi64);
    return CONVERT(x, vi64);
}

/* The 16-bit floats. */

INLINE vf32 vwiden_bf16(vu16 x) { return (vf32)(vfrom_u16(x) << 16); }
INLINE vu16 vnarrow_bf16(vf32 x) {
    vu32 bits = (vu32)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    if (__builtin_expect(vlanes_on(vne_f32(x, x)), 0)) {
        vboolean loses_nan = veq_i32((vi32)bits & 0x7f0000, (vi32){0});
        rounded = vwhere_u32(veq_f32(x, x), rounded, vwhere_u32(loses_nan, bits | 0x400000, bits));
    }
    return vto_u16((vi32)(rounded >> 16));
}
#if LANES == 16
INLINE vf32 vwiden_f16(vu16 x) { return __builtin_ia32_vcvtph2ps512_mask((vi16)x, (vf32){0}, 0xffff, 4); }
INLINE vu16 vnarrow_f16(vf32 x) { return (vu16)__builtin_ia32_vcvtps2ph512_mask(x, 0, (vi16){0}, 0xffff); }
#elif LANES == 8
INLINE vf32 vwiden_f16(vu16 x) {
    vf32 wide;
    __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "x"(x));
    return wide;
}
INLINE vu16 vnarrow_f16(vf32 x) { return (vu16)__builtin_ia32_vcvtps2ph256(x, 0); }
#elif defined __aarch64__
typedef __fp16 vhalf __attribute__((vector_size(8)));
INLINE vf32 vwiden_f16(vu16 x) { return CONVERT((vhalf)x, vf32); }
INLINE vu16 vnarrow_f16(vf32 x) { return (vu16)CONVERT(x, vhalf); }
#else
INLINE vf32 vwiden_f16(vu16 x) { return BY_LANE(widen_f16(x[lane])); }
INLINE vu16 vnarrow_f16(vf32 x) { return (vu16){narrow_f16(x[0]), narrow_f16(x[1]), narrow_f16(x[2]), narrow_f16(x[3])}; }
#endif

INLINE vf32 vchecked(vf32 x, vboolean live, const i32 *code, i32 *status) {
    vboolean large = vle_f32(vsplat_f32(65520), vabs_f32(x));
    if (__builtin_expect(vlanes_on(large), 0))
        if (vlanes_on(large & live & vlt_f32(vabs_f32(x), vsplat_f32(INFINITY))) && !*status) *status = *code;
    return x;
}

/* Across the lanes. Every lane of the result holds the answer. */

#define SWAPPED(x, distance) (__typeof__(x))vpick((vf32)x, (vf32)x, LANE_IDS ^ distance)
#define vadd(a, b) ((a) + (b))
#define vmul(a, b) ((a) * (b))
#define ACROSS(combine, x) ({                                  \
    __typeof__(x) all = x;                                     \
    if (LANES > 8) all = combine(all, SWAPPED(all, 8 % LANES)); \
    if (LANES > 4) all = combine(all, SWAPPED(all, 4 % LANES)); \
    all = combine(all, SWAPPED(all, 2));                       \
    combine(all, SWAPPED(all, 1));                             \
})

/* Each lane combined with those before it, and with the total `before` them all. The earlier operand stands first. */
#define LATER(x, distance, fill) \
    (__typeof__(x))vpick((vf32)x, (vf32)fill, LANE_IDS - distance + ((LANE_IDS < distance) & 2 * LANES))
#define RUNNING(combine, before, x, identity) ({                    \
    __typeof__(x) run = x;                                          \
    run = combine(LATER(run, 1, identity), run);                    \
    run = combine(LATER(run, 2, identity), run);                    \
    if (LANES > 4) run = combine(LATER(run, 4, identity), run);     \
    if (LANES > 8) run = combine(LATER(run, 8, identity), run);     \
    combine(before, run);                                           \
})
#define LAST_LANE(x) (__typeof__(x))vpick((vf32)x, (vf32)x, vsplat_i32(LANES - 1))

/* Three more totals that take turns with one, so that an addition need not wait for the one before. Passing them along
   costs only moves between registers. */
typedef struct {
    vf32 next, second, third;
} vturns;

INLINE void vtake_turns(vf32 *total, vturns *others) {
    vf32 latest = *total;
    *total = others->next, *others = (vturns){others->second, others->third, latest};
}

INLINE vf32 vturns_sum(vf32 total, vturns others) { return (total + others.next) + (others.second + others.third); }

/* A long sum: the latest few terms, the total of the rest, and what rounding has dropped from that. */
typedef struct {
    vf32 recent, total, dropped;
    vturns others;
    int count;
} vsum;

INLINE void vsum_carry(vsum *sum, boolean has_turns) {
    if (has_turns) sum->recent = vturns_sum(sum->recent, sum->others), sum->others = (vturns){0};
    vf32 total = sum->total + sum->recent, taken = total - sum->total;
    sum->dropped += (sum->total - (total - taken)) + (sum->recent - taken);
    sum->total = total, sum->recent = (vf32){0}, sum->count = 0;
}

/* Call this after each addition to `recent`. Carrying only now and then keeps the loop at one addition a term. */
INLINE void vsum_step(vsum *sum, boolean has_turns) {
    if (has_turns) vtake_turns(&sum->recent, &sum->others);
    if (__builtin_expect(++sum->count == (has_turns ? 64 : 32), 0)) vsum_carry(sum, has_turns);
}

INLINE vf32 vsum_result(vsum sum, boolean has_turns) {
    vsum_carry(&sum, has_turns);
    return sum.total + vwhere_f32(veq_f32(sum.dropped, sum.dropped), sum.dropped, (vf32){0});
}

#include "access.h"
#include "wide.h"
#include "wide_functions.h"
#include "functions.h"
