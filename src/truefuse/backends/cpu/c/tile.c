/* The register-tile product, compiled once for each tile of ROWS rows by VECTORS vectors. routines.h describes it. */
#include "vector.h"

#define UNROLLED _Pragma("GCC unroll 8")
#define JOINED(a, b) a##b
#define NAMED(vectors) JOINED(tf_multiply_, vectors)

/* How far ahead of its use the panel is brought from the second-level cache into the first, in vectors. */
enum { AHEAD = 1024 / sizeof(vf32) };

INLINE void tile(int count, const product *p, const f32 *const *rows, f32 *c, const char *soon, i64 step) {
    vf32 sums[ROWS][VECTORS];
    UNROLLED for (int i = 0; i < count; i++)
        UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] = (vf32){0};
    const vf32 *b = (const vf32 *)p->panel;
    for (i64 tap = 0; tap < p->taps; tap++) {
        const f32 *ends[ROWS];
        UNROLLED for (int i = 0; i < count; i++) ends[i] = rows[i * p->row_step + tap] + p->start + p->depth;
        for (i64 k = -p->depth; k; k++, b += VECTORS, soon += step) {
            vf32 weights[VECTORS];
            UNROLLED for (int j = 0; j < VECTORS; j++) {
                weights[j] = b[j];
                if (j * sizeof(vf32) % 64 == 0) __builtin_prefetch(b + AHEAD + j, 0, 3);
            }
            __builtin_prefetch(soon, 0, 2);
            UNROLLED for (int i = 0; i < count; i++)
                UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] += ends[i][k] * weights[j];
        }
    }
    i64 c_step = p->c_step;
    if (p->accumulate)
        UNROLLED for (int i = 0; i < count; i++)
            UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] += vload_f32(c + i * c_step + j * LANES);
    UNROLLED for (int i = 0; i < count; i++)
        UNROLLED for (int j = 0; j < VECTORS; j++) vstore_f32(c + i * c_step + j * LANES, sums[i][j]);
}

typedef void tile_function(const product *p, const f32 *const *rows, f32 *c, const char *soon, i64 step);

#define DEFINE_TILE(count)                                                                                  \
    static void tile_##count(const product *p, const f32 *const *rows, f32 *c, const char *soon, i64 step) { \
        if (count <= ROWS) tile(count, p, rows, c, soon, step);                                             \
    }
DEFINE_TILE(1) DEFINE_TILE(2) DEFINE_TILE(3) DEFINE_TILE(4) DEFINE_TILE(5) DEFINE_TILE(6) DEFINE_TILE(7) DEFINE_TILE(8)

void NAMED(VECTORS)(const product *p) {
    static tile_function *const tiles[] = {0, tile_1, tile_2, tile_3, tile_4, tile_5, tile_6, tile_7, tile_8};
    const char *soon = p->soon;
    for (i64 row = 0, count; row < p->count; row += count, soon += p->soon_step * p->taps * p->depth) {
        /* The last two tiles share their rows evenly, because a tile of one or two rows waits for its loads. */
        i64 left = p->count - row;
        count = left >= 2 * ROWS ? ROWS : left > ROWS ? (left + 1) / 2 : left;
        tiles[count](p, p->rows + row * p->row_step, p->c + row * p->c_step, soon, p->soon_step);
    }
}
