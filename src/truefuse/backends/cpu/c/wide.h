/* Vectors of 64-bit lanes, which take two registers. Compilers would compare and select those lane by lane, so each
   operation is written for one register. */
#pragma once

/* A total is kept as halves from one trip of a loop to the next. GCC would keep a whole vector in memory. */
#define DEFINE_HALVES(T)                                                                                   \
    typedef T h##T __attribute__((vector_size(sizeof(vf32))));                                             \
    typedef struct { h##T low, high; } halves_##T;                                                         \
    typedef union { v##T all; halves_##T halves; } either_##T;                                             \
    INLINE halves_##T vsplit_##T(v##T x) { either_##T a = {x}; return (halves_##T){a.halves.low, a.halves.high}; } \
    INLINE v##T vjoin_##T(halves_##T x) { either_##T a; a.halves.low = x.low, a.halves.high = x.high; return a.all; }
DEFINE_HALVES(f64) DEFINE_HALVES(i64) DEFINE_HALVES(u64)

#if LANES == 16
typedef long long plain_i64 __attribute__((vector_size(64)));
#define COMPARE_f64(a, b, for_floats, for_integers) __builtin_ia32_cmppd512_mask(a, b, for_floats, 0xff, 4)
#define COMPARE_i64(a, b, for_floats, for_integers) __builtin_ia32_cmpq512_mask((plain_i64)a, (plain_i64)b, for_integers, 0xff)
#define COMPARE_u64(a, b, for_floats, for_integers) __builtin_ia32_ucmpq512_mask((plain_i64)a, (plain_i64)b, for_integers, 0xff)
#define COMPARED(T, a, b, sign, ...) \
    __builtin_ia32_kunpckhi((u8)COMPARE_##T(a.high, b.high, __VA_ARGS__), (u8)COMPARE_##T(a.low, b.low, __VA_ARGS__))
#define WINNER_i64(a, b, name, sign) ({ __asm__("vp" #name "sq %1, %0, %0" : "+v"(a) : "v"(b)); a; })
#define WINNER_u64(a, b, name, sign) ({ __asm__("vp" #name "uq %1, %0, %0" : "+v"(a) : "v"(b)); a; })
INLINE hi64 half_of_mask(vboolean m, int high) { return (hi64)__builtin_ia32_cvtmask2q512(m >> 8 * high); }
#else
#define COMPARED(T, a, b, sign, ...) vmask((vi32)vpick((vf32)(a.low sign b.low), (vf32)(a.high sign b.high), 2 * LANE_IDS))
#define WINNER_i64(a, b, name, sign) PICK(a sign b, a, b)
#define WINNER_u64 WINNER_i64
INLINE hi64 half_of_mask(vboolean m, int high) { return (hi64)vpick((vf32)m, (vf32)m, LANE_IDS + high * LANES >> 1); }
#endif

#define DEFINE_WIDE_COMPARISON(T, name, ...)             \
    INLINE vboolean v##name##_##T(v##T x, v##T y) {      \
        halves_##T a = vsplit_##T(x), b = vsplit_##T(y); \
        return COMPARED(T, a, b, __VA_ARGS__);           \
    }
#define WINNER_f64(a, b, name, sign) PICK((a sign b) | (a != a), a, b)
#define DEFINE_EXTREME(T, name, sign)                                                            \
    INLINE v##T v##name##_##T(v##T x, v##T y) {                                                  \
        halves_##T a = vsplit_##T(x), b = vsplit_##T(y);                                         \
        return vjoin_##T((halves_##T){WINNER_##T(a.low, b.low, name, sign),          \
                                      WINNER_##T(a.high, b.high, name, sign)});      \
    }
#define DEFINE_WIDE_ORDER(T)                                                                                          \
    DEFINE_WIDE_COMPARISON(T, eq, ==, 0, 0) DEFINE_WIDE_COMPARISON(T, ne, !=, 4, 4)                                   \
    DEFINE_WIDE_COMPARISON(T, lt, <, 17, 1) DEFINE_WIDE_COMPARISON(T, le, <=, 18, 2)                                  \
    DEFINE_EXTREME(T, max, >) DEFINE_EXTREME(T, min, <)                                                               \
    INLINE v##T vwhere_##T(vboolean m, v##T yes, v##T no) {                                                           \
        halves_##T a = vsplit_##T(yes), b = vsplit_##T(no);                                                           \
        return vjoin_##T((halves_##T){PICK(half_of_mask(m, 0), a.low, b.low), PICK(half_of_mask(m, 1), a.high, b.high)}); \
    }
DEFINE_WIDE_ORDER(f64) DEFINE_WIDE_ORDER(i64) DEFINE_WIDE_ORDER(u64)

INLINE vi64 vabs_i64(vi64 x) { return vmax_i64(x, -x); }
