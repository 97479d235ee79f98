/* The fixed routines that kernels call. They are compiled once, and linked into the modules that need them. */
#pragma once

/* Sorting compares signed integers. NaN is the greatest, and the two zeros are equal. */
#define DEFINE_KEY(F, I, greatest)                                       \
    HELPER I key_of_##F(F x) {                                           \
        I bits = BITCAST(F, I, x + 0);                                   \
        return x != x ? greatest : bits ^ bits >> 8 * sizeof x - 1 & greatest; \
    }
DEFINE_KEY(f32, i32, 0x7fffffff) DEFINE_KEY(f64, i64, 0x7fffffffffffffff)

/* The positions of the `wanted` least of `count` keys, in stable order. `keys` has room for four times as many. */
const i32 *tf_sort_i32(i32 *keys, i64 count, i64 wanted);
const i64 *tf_sort_i64(i64 *keys, i64 count, i64 wanted);

/* For each of `count` rows i, sets (or adds to) the vectors at c + i * c_step:

       the sum, over tap < taps and k < depth, of rows[i * row_step + tap][start + k] * panel[tap][k]

   Rows are reached through pointers, so a convolution needs no copy of its image.

   Memory traffic hides behind the arithmetic only if it is spread evenly. So each step of k in each tile prefetches the
   next `soon_step` bytes from `soon`, and the next of the cache lines that are listed from `wanted` to `wanted_end`. */
typedef struct {
    const void *rows;
    i64 count, row_step, taps, start, depth;
    const void *panel;
    void *c;
    i64 c_step, accumulate;
    const void *soon;
    i64 soon_step;
    const void *const *wanted, *const *wanted_end;
    const f32 *factors; /* of block-scaled weights */
} product;

/* A kernel declares the one that it calls, since there is one for each type and width of panel. */
typedef void multiplier(const product *);
typedef void widener(const void *panel, const f32 *factors, i64 depth, f32 *floats);

/* Puts the runs of `bytes` bytes that a table points at side by side: `taps` of them in each of `count` rows. */
HELPER void join_runs(const void *table, i64 count, i64 taps, i64 bytes, void *rows, i64 row_bytes) {
    const char *const *runs = table;
    for (i64 row = 0; row < count; row++)
        for (i64 tap = 0; tap < taps; tap++) {
            const char *from = *runs++;
            char *to = (char *)rows + row * row_bytes + tap * bytes;
            for (i64 at = 0; at + 64 <= bytes; at += 64) __builtin_memcpy(to + at, from + at, 64);
            __builtin_memcpy(to + (bytes & -64), from + (bytes & -64), bytes & 63);
        }
}

/* Adds cache lines to a list that ends at `end`, and gives its new end. */
HELPER const void **want(const void **end, const void *first, i64 lines) {
#pragma GCC unroll 5
    for (i64 line = 0; line < lines; line++) end[line] = (const char *)first + 64 * line;
    return end + lines;
}

/* Writes the first `count` columns of a square of LANES × LANES floats as rows, `step` floats apart. */
void tf_transpose(const f32 *square, i64 count, f32 *rows, i64 step);

/* Copies planes to pixels of a multiple of four channels. */
void tf_interleave(const f32 *planes, i64 channels, i64 pixels, f32 *out);

/* Winograd's transforms for one tile of n × n outputs, which reads (n + 2)² pixels and has as many planes. Those are
   more streams than the hardware follows, so the next tile's are prefetched: they lie this many floats further on. */
typedef struct {
    const f32 *const *pixels;
    i64 channels;
    f32 *planes;
    i64 plane_step, next_pixels, next_planes;
    const f32 *padding; /* where the pixels outside the image point */
    boolean has_holes;
} image_tile;

/* The first transform also judges its tile. Its verdict is UNEVEN if the tile must be summed directly. Otherwise it has
   a bit for each output whose window is all zeros, which the second transform keeps clear of rounding errors. */
enum { UNEVEN = -1 };
i64 tf_winograd_in_2(const image_tile *), tf_winograd_in_4(const image_tile *);
void tf_winograd_out_2(const f32 *planes, i64 channels, f32 *outputs, i64 verdict);
void tf_winograd_out_4(const f32 *planes, i64 channels, f32 *outputs, i64 verdict);
