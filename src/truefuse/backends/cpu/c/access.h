/* Masked, strided and indexed memory. Lanes that a mask turns off never touch memory, and are loaded as zero. */
#pragma once

#define IS_FIRST_HALF(m) (vlanes_on(m) == (1u << LANES / 2) - 1)
#define DEFINE_MASKED(T)                                            \
    HELPER v##T vload_some_##T(const T *p, vboolean m) {            \
        v##T x = {0};                                               \
        EACH_LANE_OF(m) x[lane] = p[lane];                          \
        return x;                                                   \
    }                                                               \
    INLINE v##T vload_where_##T(const T *p, vboolean m) {           \
        if (vall(m)) return vload_##T(p);                           \
        if (!IS_FIRST_HALF(m)) return vload_some_##T(p, m);         \
        v##T x = {0};                                               \
        __builtin_memcpy(&x, p, sizeof x / 2);                      \
        return x;                                                   \
    }                                                               \
    INLINE void vstore_where_##T(T *p, v##T x, vboolean m) {        \
        if (vall(m)) vstore_##T(p, x);                              \
        else if (IS_FIRST_HALF(m)) __builtin_memcpy(p, &x, sizeof x / 2); \
        else EACH_LANE_OF(m) p[lane] = x[lane];                     \
    }
#if LANES == 16
#define DEFINE_NARROW_MASKED(T, plain, name)                                                  \
    typedef plain plain_##T __attribute__((vector_size(sizeof(v##T))));                       \
    INLINE v##T vload_where_##T(const T *p, vboolean m) {                                     \
        return (v##T)__builtin_ia32_load##name##_mask((const void *)p, (plain_##T){0}, m);    \
    }                                                                                         \
    INLINE void vstore_where_##T(T *p, v##T x, vboolean m) { __builtin_ia32_store##name##_mask((void *)p, (plain_##T)x, m); }
DEFINE_NARROW_MASKED(i8, char, dquqi128) DEFINE_NARROW_MASKED(u8, char, dquqi128) DEFINE_NARROW_MASKED(u32, int, dqusi512)
DEFINE_NARROW_MASKED(i16, short, dquhi256) DEFINE_NARROW_MASKED(u16, short, dquhi256)
#else
DEFINE_MASKED(i8) DEFINE_MASKED(u8) DEFINE_MASKED(i16) DEFINE_MASKED(u16) DEFINE_MASKED(u32)
#endif
DEFINE_MASKED(i64) DEFINE_MASKED(u64) DEFINE_MASKED(f64)

#define GATHER(T, p, at, m) ({                                                 \
    v##T x = {0};                                                              \
    if (vall(m)) _Pragma("GCC unroll 16") EACH_LANE x[lane] = (p)[(at)[lane]]; \
    else EACH_LANE_OF(m) x[lane] = (p)[(at)[lane]];                            \
    x;                                                                         \
})
#define SCATTER(p, at, x, m) EACH_LANE_OF(m) (p)[(at)[lane]] = (x)[lane]

#if LANES == 16
INLINE vf32 vload_where_f32(const f32 *p, vboolean m) { return __builtin_ia32_loadups512_mask(p, (vf32){0}, m); }
INLINE void vstore_where_f32(f32 *p, vf32 x, vboolean m) { __builtin_ia32_storeups512_mask(p, x, m); }
INLINE vf32 vgather_f32(const f32 *p, vi32 at, vboolean m) { return __builtin_ia32_gathersiv16sf((vf32){0}, p, at, m, 4); }
#elif LANES == 8
INLINE vf32 vload_where_f32(const f32 *p, vboolean m) { return __builtin_ia32_maskloadps256((const vf32 *)p, m); }
INLINE void vstore_where_f32(f32 *p, vf32 x, vboolean m) {
    if (vall(m)) vstore_f32(p, x); /* AMD's masked stores are slow */
    else if (IS_FIRST_HALF(m)) __builtin_memcpy(p, &x, sizeof x / 2);
    else __builtin_ia32_maskstoreps256((vf32 *)p, m, x);
}
#ifdef __clang__
#define __builtin_ia32_gathersiv8sf __builtin_ia32_gatherd_ps256
#endif
INLINE vf32 vgather_f32(const f32 *p, vi32 at, vboolean m) { return __builtin_ia32_gathersiv8sf((vf32){0}, p, at, (vf32)m, 4); }
#else
DEFINE_MASKED(f32)
INLINE vf32 vgather_f32(const f32 *p, vi32 at, vboolean m) {
    if (vall(m)) return (vf32){p[at[0]], p[at[1]], p[at[2]], p[at[3]]};
    return GATHER(f32, p, at, m);
}
#endif
INLINE vi32 vload_where_i32(const i32 *p, vboolean m) { return (vi32)vload_where_f32((const f32 *)p, m); }
INLINE void vstore_where_i32(i32 *p, vi32 x, vboolean m) { vstore_where_f32((f32 *)p, (vf32)x, m); }
INLINE vi32 vgather_i32(const i32 *p, vi32 at, vboolean m) { return (vi32)vgather_f32((const f32 *)p, at, m); }

/* Elements that lie `step` apart, picked out of the vectors that span them. The last ends at the last element. */
INLINE vf32 vload_close(const f32 *p, int step) {
    vi32 at = LANE_IDS * step;
    vf32 x;
#pragma GCC unroll 4
    for (int first = 0, last = (LANES - 1) * (step - 1); first < step * LANES; first += 2 * LANES) {
        int low = imin(first, last), high = imin(first + LANES, last);
        vi32 which = at - low + ((at >= low + LANES) & low + LANES - high);
        vf32 pair = vpick(vload_f32(p + low), vload_f32(p + high), which & 2 * LANES - 1);
        x = first ? vwhere_f32(vmask(at >= first), pair, x) : pair;
    }
    return x;
}

/* Elements that lie `step` apart. Broadcasts and blends take half as long as a gather. */
INLINE vf32 vload_spaced(const f32 *p, i64 step, vboolean m) {
#if LANES == 16
    if (__builtin_constant_p(step) && step > 0 && step <= 8 && vall(m)) return vload_close(p, step);
#define TWO(i) vwhere_f32(0xaaaa, vsplat_f32(p[(i + 1) * step]), vsplat_f32(p[(i) * step]))
#define FOUR(i) vwhere_f32(0xcccc, TWO(i + 2), TWO(i))
#define EIGHT(i) vwhere_f32(0xf0f0, FOUR(i + 4), FOUR(i))
    if (vall(m)) return vwhere_f32(0xff00, EIGHT(8), EIGHT(0));
#undef EIGHT
#elif LANES == 8
#define TWO(i) __builtin_ia32_blendps256(vsplat_f32(p[(i) * step]), vsplat_f32(p[(i + 1) * step]), 0xaa)
#define FOUR(i) __builtin_ia32_blendps256(TWO(i), TWO(i + 2), 0xcc)
    if (vall(m)) return __builtin_ia32_blendps256(FOUR(0), FOUR(4), 0xf0);
    if (IS_FIRST_HALF(m)) return __builtin_ia32_blendps256(FOUR(0), (vf32){0}, 0xf0);
#endif
#undef FOUR
#undef TWO
    return vgather_f32(p, LANE_IDS * (i32)step, m);
}

/* A gather whose lanes usually rise by less than one element each, so that one load holds them all. */
INLINE vf32 vgather_near(const f32 *p, vi32 at, vboolean m) {
    if (!vall(m)) return vgather_f32(p, at, m);
    vi32 apart = at - at[0];
    u32 span = apart[LANES - 1];
    if (span == LANES - 1 && vall(veq_i32(apart, LANE_IDS))) return vload_f32(p + at[0]);
    if (LANES > 4 && span < LANES && vall(vle_i32((vi32){0}, apart) & vle_i32(apart, vsplat_i32(span)))) {
        vf32 run = vload_where_f32(p + at[0], vfirst(span + 1));
        return vpick(run, run, apart);
    }
    return vgather_f32(p, at, vsplat_boolean(1));
}

INLINE void vscatter_f32(f32 *p, vi32 at, vf32 x, vboolean m) {
#if LANES == 16
    __builtin_ia32_scattersiv16sf(p, m, at, x, 4);
#else
    if (vall(m)) _Pragma("GCC unroll 8") EACH_LANE p[at[lane]] = x[lane];
    else SCATTER(p, at, x, m);
#endif
}

typedef f32 quarter __attribute__((vector_size(16), aligned(4), may_alias));
typedef struct {
    vf32 at[4];
} vfour;

#if LANES == 8
INLINE vf32 vload_halves(const f32 *low, const f32 *high) {
    vf32 x;
    __asm__("vmovups %1, %x0; vinsertf128 $1, %2, %0, %0" : "=x"(x) : "m"(*(const quarter *)low), "m"(*(const quarter *)high));
    return x;
}
#endif

/* Transposes each 4 × 4 square that four vectors make. */
INLINE vfour vtranspose_fours(vfour x) {
    vi32 base = LANE_IDS & ~3, singles = base + (LANE_IDS >> 1 & 1) + (LANE_IDS & 1) * LANES;
    vi32 pairs = base + (LANE_IDS & 1) + (LANE_IDS >> 1 & 1) * LANES;
    vf32 a = vpick(x.at[0], x.at[1], singles), b = vpick(x.at[0], x.at[1], singles + 2);
    vf32 c = vpick(x.at[2], x.at[3], singles), d = vpick(x.at[2], x.at[3], singles + 2);
    return (vfour){{vpick(a, c, pairs), vpick(a, c, pairs + 2), vpick(b, d, pairs), vpick(b, d, pairs + 2)}};
}

/* The sum of each vector's lanes, in the first four lanes. */
INLINE vf32 vsum_fours(vfour x) {
    x = vtranspose_fours(x);
    vf32 sums = (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]);
    if (LANES > 8) sums += SWAPPED(sums, 8 % LANES);
    return LANES > 4 ? sums + SWAPPED(sums, 4 % LANES) : sums;
}

/* Offsets that are not negative, kept in memory, because loading a lane is cheaper than extracting it. */
typedef union {
    vi32 all;
    u32 each[LANES];
} places;
#define PLACES(name, at) places name = {at}; __asm__("" : "+m"(name))

/* The two adjacent elements at each place, as the first two vectors. It takes half as long as two gathers. */
INLINE vfour vgather_2(const f32 *p, const places *at) {
    typedef f64 pair __attribute__((aligned(4), may_alias));
    typedef f64 pairs __attribute__((vector_size(sizeof(vf32))));
#define PAIRS(lane) *(const pair *)(p + at->each[lane]), *(const pair *)(p + at->each[lane + 1])
#if LANES == 16
    pairs a = {PAIRS(0), PAIRS(4), PAIRS(8), PAIRS(12)}, b = {PAIRS(2), PAIRS(6), PAIRS(10), PAIRS(14)};
#elif LANES == 8
    pairs a = {PAIRS(0), PAIRS(4)}, b = {PAIRS(2), PAIRS(6)};
#else
    pairs a = {PAIRS(0)}, b = {PAIRS(2)};
#endif
#undef PAIRS
    vi32 firsts = (LANE_IDS & ~3) + (LANE_IDS & 1) * 2 + (LANE_IDS >> 1 & 1) * LANES;
    return (vfour){{vpick((vf32)a, (vf32)b, firsts), vpick((vf32)a, (vf32)b, firsts + 1)}};
}

/* The four adjacent elements at each place. */
INLINE vfour vgather_4(const f32 *p, const places *at) {
    vfour x;
#define PIXEL(lane) *(const quarter *)(p + at->each[lane])
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
#if LANES == 16
        __asm__("vmovups %1, %x0; vinsertf32x4 $1, %2, %0, %0; vinsertf32x4 $2, %3, %0, %0; vinsertf32x4 $3, %4, %0, %0"
                : "=v"(x.at[i]) : "m"(PIXEL(i)), "m"(PIXEL(i + 4)), "m"(PIXEL(i + 8)), "m"(PIXEL(i + 12)));
#elif LANES == 8
        x.at[i] = vload_halves(p + at->each[i], p + at->each[i + 4]);
#else
        x.at[i] = PIXEL(i);
#endif
    }
#undef PIXEL
    return vtranspose_fours(x);
}

/* Every other element, with `way` 1 from `p` on and with -1 back from it. No load passes the last one that is wanted. */
INLINE vf32 vload_alternate(const f32 *p, int way) {
    p -= way > 0 ? 0 : 2 * (LANES - 1);
#if LANES == 8
    /* Loads place the halves, because shuffles across them are slow. */
    vf32 a = vload_halves(p + 4 - 4 * way, p + 4 + 4 * way), b = vload_halves(p + 7 - 4 * way, p + 7 + 4 * way);
    return vpick(a, b, way > 0 ? (vi32){0, 2, 9, 11, 4, 6, 13, 15} : (vi32){11, 9, 2, 0, 15, 13, 6, 4});
#else
    vi32 at = 2 * (way > 0 ? LANE_IDS : LANES - 1 - LANE_IDS);
    return vpick(vload_f32(p), vload_f32(p + LANES - 1), at - (at >= LANES));
#endif
}
INLINE vf32 vload_even_f32(const f32 *p) { return vload_alternate(p, 1); }
INLINE vf32 vload_even_where_f32(const f32 *p, vboolean m) {
    if (vall(m)) return vload_even_f32(p);
    vf32 bits = (vf32)vbits(m), off = {0};
    vi32 which = LANE_IDS >> 1 | (LANE_IDS & 1) * LANES;
    vf32 low = vload_where_f32(p, vmask((vi32)vpick(bits, off, which)));
    return vpick(low, vload_where_f32(p + LANES, vmask((vi32)vpick(bits, off, which + LANES / 2))), 2 * LANE_IDS);
}

/* `p` and the elements before it. */
INLINE vf32 vreversed(vf32 x) { return vpick(x, x, LANES - 1 - LANE_IDS); }
INLINE vf32 vload_back_f32(const f32 *p) { return vreversed(vload_f32(p - (LANES - 1))); }
INLINE vf32 vload_back_where_f32(const f32 *p, vboolean m) {
    return vreversed(vload_where_f32(p - (LANES - 1), vmask((vi32)vreversed((vf32)vbits(m)))));
}
INLINE vf32 vload_even_back_f32(const f32 *p) { return vload_alternate(p, -1); }
INLINE vf32 vload_even_back_where_f32(const f32 *p, vboolean m) {
    return vreversed(vload_even_where_f32(p - 2 * (LANES - 1), vmask((vi32)vreversed((vf32)vbits(m)))));
}

/* Each element `count` times. */
INLINE vf32 vload_repeated(const f32 *p, int count) {
    vf32 few = vload_where_f32(p, vfirst(LANES / count));
    return vpick(few, few, LANE_IDS / count);
}

/* The lanes of `count` vectors in turn make as many vectors. This is the one numbered `part`. */
INLINE vf32 vinterleaved(vfour x, int count, int part) {
    vi32 at = LANE_IDS + part * LANES, source = at % count, which = at / count + (source & 1) * LANES;
    vf32 early = vpick(x.at[0], x.at[1], which);
    return count > 2 ? vwhere_f32(vmask(source >= 2), vpick(x.at[2], x.at[3], which), early) : early;
}

/* Which lanes of that vector come from the first few lanes, which `live` marks. */
INLINE vboolean vinterleaved_live(vboolean live, int count, int part) {
    return vfirst(imax(__builtin_ctz(~vlanes_on(live)) * count - part * LANES, 0));
}
