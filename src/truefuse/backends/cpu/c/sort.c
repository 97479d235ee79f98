/* Stable sorting and selection. KEY is i32 or i64, and is the type of the positions too. */
#include "vector.h"

#define UNROLLED _Pragma("GCC unroll 8")

typedef KEY vkey __attribute__((vector_size(sizeof(vf32)), aligned(sizeof(KEY)), may_alias));
enum { WIDTH = sizeof(vkey) / sizeof(KEY), RADIX_FROM = 32 * WIDTH, BATCH = 4 };

typedef struct {
    KEY *keys, *positions;
} row;

/* A key's place is the number of those that precede it. That is quadratic, but has no branch to mispredict. */
static row rank_sort(row from, row to, i64 count) {
    vkey lanes;
    for (int lane = 0; lane < WIDTH; lane++) lanes[lane] = lane;
    for (i64 first = 0; first < count; first += WIDTH) {
        vkey own = *(vkey *)(from.keys + first), places = (KEY)first + (vkey){0};
        i64 end = imin(first + WIDTH, count);
        UNROLLED for (i64 i = 0; i < first; i++) places += from.keys[i] > own;
        for (i64 i = first; i < end; i++)
            places -= from.keys[i] < own | from.keys[i] == own & (KEY)(i - first) < lanes;
        UNROLLED for (i64 i = end; i < count; i++) places -= from.keys[i] < own;
        for (i64 i = first; i < end; i++) {
            KEY place = places[i - first];
            to.keys[place] = from.keys[i], to.positions[place] = from.positions[i];
        }
    }
    return to;
}

INLINE int digit_of(KEY key, KEY least, int shift) { return key - least >> shift & 255; }

/* Moves `count` keys to their digits' next places. A load may wait for an earlier store's address, so loads go first. */
INLINE void deal(row from, row to, i64 first, int count, KEY *starts, KEY least, int shift) {
    KEY keys[BATCH], positions[BATCH], places[BATCH];
    UNROLLED for (int i = 0; i < count; i++) keys[i] = from.keys[first + i], positions[i] = from.positions[first + i];
    UNROLLED for (int i = 0; i < count; i++) places[i] = starts[digit_of(keys[i], least, shift)]++;
    UNROLLED for (int i = 0; i < count; i++) to.keys[places[i]] = keys[i], to.positions[places[i]] = positions[i];
}

/* Sorts by the distance from the least key. Bytes of that which are always zero cost nothing. */
static row radix_sort(row from, row to, i64 count) {
    KEY least = from.keys[0], varying = 0, counts[sizeof(KEY)][256] = {0};
    for (i64 i = 0; i < count; i++) least = imin(least, from.keys[i]);
    for (i64 i = 0; i < count; i++) {
        KEY key = from.keys[i];
        varying |= key - least;
        UNROLLED for (int byte = 0; byte < sizeof key; byte++) counts[byte][digit_of(key, least, 8 * byte)]++;
    }
    for (int byte = 0; byte < sizeof(KEY); byte++) {
        if (!digit_of(varying, 0, 8 * byte)) continue;
        KEY *starts = counts[byte], total = 0;
        for (int digit = 0; digit < 256; digit++) total += starts[digit], starts[digit] = total - starts[digit];
        i64 i = 0;
        for (; i + BATCH <= count; i += BATCH) deal(from, to, i, BATCH, starts, least, 8 * byte);
        for (; i < count; i++) deal(from, to, i, 1, starts, least, 8 * byte);
        row sorted = to;
        to = from, from = sorted;
    }
    return from;
}

static row sort(row from, row to, i64 count) { return (count < RADIX_FROM ? rank_sort : radix_sort)(from, to, count); }

/* A key that at least `wanted` do not exceed, and few more: the keys are dealt into groups, whose minima are sorted. */
static KEY bound(const KEY *keys, i64 count, i64 wanted, i64 groups, row spare) {
    __builtin_memcpy(spare.keys, keys, groups * sizeof(KEY));
    for (i64 first = groups; first + groups <= count; first += groups)
        for (i64 i = 0; i < groups; i += WIDTH) {
            vkey *least = (vkey *)(spare.keys + i), next = *(const vkey *)(keys + first + i);
            *least ^= (*least ^ next) & next < *least;
        }
    return sort(spare, (row){spare.keys + groups, spare.positions + groups}, groups).keys[wanted - 1];
}

const KEY *NAME(KEY *keys, i64 count, i64 wanted) {
    row all = {keys, keys + count}, spare = {keys + 2 * count, keys + 3 * count};
    i64 groups = (imax(2 * wanted, imin(count / 64, 64)) + WIDTH - 1) / WIDTH * WIDTH, kept = 0;
    if (wanted > 0 && 4 * groups <= count) {
        KEY most = bound(keys, count, wanted, groups, spare);
        for (i64 i = 0, ties = 0; i < count; i++)
            if (__builtin_expect(keys[i] <= most, 0) && (keys[i] < most || ties++ < wanted))
                all.keys[kept] = keys[i], all.positions[kept++] = i;
    } else
        for (; kept < count; kept++) all.positions[kept] = kept;
    return sort(all, spare, kept).positions;
}
