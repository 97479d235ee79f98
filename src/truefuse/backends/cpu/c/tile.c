/* The register-tile product, compiled once for each tile of ROWS rows by VECTORS vectors. routines.h describes it. */
#include "vector.h"

#define UNROLLED _Pragma("GCC unroll 8")
#define JOINED(a, b) a##b
#define NAMED(vectors) JOINED(tf_multiply_, vectors)

/* How far ahead of its use the panel is brought from the second-level cache into the first, in vectors.
   Asking for every other line is enough. */
enum { AHEAD = 1024 / sizeof(vf32) };

/* How far prefetching has got, from one tile to the next. */
typedef struct {
    const char *soon;
    const void *const *wanted;
} progress;

INLINE void step(int count, vf32 sums[ROWS][VECTORS], const f32 *const *rows, i64 k, const vf32 *b) {
    vf32 weights[VECTORS];
    UNROLLED for (int j = 0; j < VECTORS; j++) {
        weights[j] = b[j];
        if (j * sizeof(vf32) % 128 == 0) __builtin_prefetch(b + AHEAD + j, 0, 3);
    }
    UNROLLED for (int i = 0; i < count; i++)
        UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] += rows[i][k] * weights[j];
}

INLINE void tile(int count, const product *p, const f32 *const *rows, f32 *c, progress *done) {
    vf32 sums[ROWS][VECTORS];
    UNROLLED for (int i = 0; i < count; i++)
        UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] = (vf32){0};
    const vf32 *b = (const vf32 *)p->panel;
    const char *soon = done->soon;
    for (i64 tap = 0, pace = p->soon_step; tap < p->taps; tap++) {
        const f32 *ends[ROWS];
        UNROLLED for (int i = 0; i < count; i++) ends[i] = rows[i * p->row_step + tap] + p->start + p->depth;
        i64 k = -p->depth, listed = imin(p->wanted_end - done->wanted, p->depth);
        if (listed) {
            const void *const *line = done->wanted + p->depth;
            done->wanted += listed;
            for (i64 stop = k + listed; k != stop; k++, b += VECTORS, soon += pace) {
                __builtin_prefetch(line[k], 0, 2);
                __builtin_prefetch(soon, 0, 2);
                step(count, sums, ends, k, b);
            }
        }
        for (; k; k++, b += VECTORS, soon += pace) {
            __builtin_prefetch(soon, 0, 2);
            step(count, sums, ends, k, b);
        }
    }
    done->soon = soon;
    i64 c_step = p->c_step, accumulate = p->accumulate;
    UNROLLED for (int i = 0; i < count; i++, c += c_step) {
        __asm__("" : "+r"(c)); /* or the compiler works out every address beforehand, and spills them */
        if (accumulate) UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] += vload_f32(c + j * LANES);
        UNROLLED for (int j = 0; j < VECTORS; j++) vstore_f32(c + j * LANES, sums[i][j]);
    }
}

typedef void tile_function(const product *p, const f32 *const *rows, f32 *c, progress *done);

#define DEFINE_TILE(count)                                                                       \
    static void tile_##count(const product *p, const f32 *const *rows, f32 *c, progress *done) { \
        if (count <= ROWS) tile(count, p, rows, c, done);                                        \
    }
DEFINE_TILE(1) DEFINE_TILE(2) DEFINE_TILE(3) DEFINE_TILE(4) DEFINE_TILE(5) DEFINE_TILE(6) DEFINE_TILE(7) DEFINE_TILE(8)

void NAMED(VECTORS)(const product *p) {
    static tile_function *const tiles[] = {0, tile_1, tile_2, tile_3, tile_4, tile_5, tile_6, tile_7, tile_8};
    progress done = {p->soon, p->wanted};
    for (i64 row = 0, count; row < p->count; row += count) {
        /* The last two tiles share their rows evenly, because a tile of one or two rows waits for its loads. */
        i64 left = p->count - row;
        count = left >= 2 * ROWS ? ROWS : left > ROWS ? (left + 1) / 2 : left;
        tiles[count](p, p->rows + row * p->row_step, p->c + row * p->c_step, &done);
    }
}
