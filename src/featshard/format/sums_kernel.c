/* One pass over an array where NumPy takes several, or has no vector code for float16.
 *
 * Each function returns 0 on a CPU that lacks the instructions, and NumPy takes over. See sums_kernel.py.
 */
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__)
#include <immintrin.h>

#define WIDE __attribute__((target("avx2,fma,f16c")))
enum { LANES = 8, GROUPS = 4 };
enum { BLOCK = 32 }; /* float32 sums of this many rows are exact enough, and stay in the cache */

static int usable(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

WIDE static inline __m256 load(const void *values, int halves, ptrdiff_t at) {
    if (halves) return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)((const uint16_t *)values + at)));
    return _mm256_loadu_ps((const float *)values + at);
}

WIDE static inline void add_to(double *totals, __m256 part) {
    const __m256d low = _mm256_cvtps_pd(_mm256_castps256_ps128(part));
    const __m256d high = _mm256_cvtps_pd(_mm256_extractf128_ps(part, 1));
    _mm256_storeu_pd(totals, _mm256_add_pd(_mm256_loadu_pd(totals), low));
    _mm256_storeu_pd(totals + 4, _mm256_add_pd(_mm256_loadu_pd(totals + 4), high));
}

/* Several groups of columns go side by side, so that no addition waits for the last. */
WIDE __attribute__((always_inline)) static inline void sum_groups(
    const void *values, int halves, ptrdiff_t at, ptrdiff_t rows, ptrdiff_t width, double *totals, int groups) {
    __m256 sums[GROUPS] = {{0}}, squares[GROUPS] = {{0}};
    for (; rows--; at += width) {
#pragma GCC unroll 4
        for (int group = 0; group < groups; group++) {
            const __m256 x = load(values, halves, at + group * LANES);
            sums[group] = _mm256_add_ps(sums[group], x);
            squares[group] = _mm256_fmadd_ps(x, x, squares[group]);
        }
    }
#pragma GCC unroll 4
    for (int group = 0; group < groups; group++) {
        add_to(totals + group * LANES, sums[group]);
        add_to(totals + width + group * LANES, squares[group]);
    }
}

WIDE __attribute__((always_inline)) static inline void sum_block(
    const void *values, int halves, ptrdiff_t first, ptrdiff_t end, ptrdiff_t width, double *totals) {
    ptrdiff_t column = 0;
    for (; column + GROUPS * LANES <= width; column += GROUPS * LANES)
        sum_groups(values, halves, first * width + column, end - first, width, totals + column, GROUPS);
    for (; column + LANES <= width; column += LANES)
        sum_groups(values, halves, first * width + column, end - first, width, totals + column, 1);
    for (; column < width; column++) {
        double sum = 0, squares = 0;
        for (ptrdiff_t at = first * width + column; at < end * width; at += width) {
            const double x = halves ? _cvtsh_ss(((const uint16_t *)values)[at]) : ((const float *)values)[at];
            sum += x;
            squares += x * x;
        }
        totals[column] += sum;
        totals[width + column] += squares;
    }
}

WIDE static void sum_rows(const void *values, int halves, ptrdiff_t rows, ptrdiff_t width, double *totals) {
    for (ptrdiff_t row = 0; row < rows; row += BLOCK) {
        const ptrdiff_t end = row + BLOCK < rows ? row + BLOCK : rows;
        halves ? sum_block(values, 1, row, end, width, totals) : sum_block(values, 0, row, end, width, totals);
    }
}

WIDE static void narrow(const float *values, ptrdiff_t count, uint16_t *out) {
    ptrdiff_t at = 0;
    for (; at + LANES <= count; at += LANES)
        _mm_storeu_si128((__m128i *)(out + at), _mm256_cvtps_ph(_mm256_loadu_ps(values + at), 0));
    for (; at < count; at++) out[at] = _cvtss_sh(values[at], 0);
}

WIDE static int exponents_below_the_top(const uint16_t *values, ptrdiff_t count) {
    const __m256i mask = _mm256_set1_epi16(0x7c00);
    __m256i found = _mm256_setzero_si256();
    ptrdiff_t at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES) {
        const __m256i exponents = _mm256_and_si256(_mm256_loadu_si256((const __m256i *)(values + at)), mask);
        found = _mm256_or_si256(found, _mm256_cmpeq_epi16(exponents, mask));
    }
    int finite = _mm256_testz_si256(found, found);
    for (; at < count; at++) finite &= (values[at] & 0x7c00) != 0x7c00;
    return finite;
}

WIDE static void measure(const float *values, ptrdiff_t count, float limit, double *totals) {
    const __m256 top = _mm256_set1_ps(limit), sign = _mm256_set1_ps(-0.0f), one = _mm256_set1_ps(1);
    double squares[LANES] = {0}, reached[LANES] = {0};
    ptrdiff_t at = 0;
    while (at + GROUPS * LANES <= count) {
        __m256 parts[GROUPS] = {{0}}, hits[GROUPS] = {{0}};
        for (int row = 0; row < BLOCK && at + GROUPS * LANES <= count; row++, at += GROUPS * LANES) {
#pragma GCC unroll 4
            for (int group = 0; group < GROUPS; group++) {
                const __m256 x = _mm256_andnot_ps(sign, _mm256_loadu_ps(values + at + group * LANES));
                parts[group] = _mm256_fmadd_ps(x, x, parts[group]);
                hits[group] = _mm256_add_ps(hits[group], _mm256_and_ps(_mm256_cmp_ps(x, top, _CMP_GE_OQ), one));
            }
        }
#pragma GCC unroll 4
        for (int group = 0; group < GROUPS; group++) add_to(squares, parts[group]), add_to(reached, hits[group]);
    }
    for (; at < count; at++) {
        squares[0] += (double)values[at] * values[at];
        reached[0] += __builtin_fabsf(values[at]) >= limit;
    }
    for (int lane = 0; lane < LANES; lane++) totals[0] += squares[lane], totals[1] += reached[lane];
}

/* Adds the sum of squares to totals[0], and the number of values as large as `limit` to totals[1]. */
int levels(const float *values, ptrdiff_t count, float limit, double *totals) {
    if (!usable()) return 0;
    measure(values, count, limit, totals);
    return 1;
}

/* Each item has `rows[item]` rows, and 2 width totals: for each column's sum, and then for that of its squares. */
int items_column_sums(
    const char *values, int halves, const int64_t *rows, ptrdiff_t items, ptrdiff_t width, double *totals) {
    if (!usable()) return 0;
    for (ptrdiff_t item = 0; item < items; item++) {
        sum_rows(values, halves, rows[item], width, totals + item * 2 * width);
        values += rows[item] * width * (halves ? 2 : 4);
    }
    return 1;
}

int to_halves(const float *values, ptrdiff_t count, uint16_t *out) {
    if (!usable()) return 0;
    narrow(values, count, out);
    return 1;
}

/* Here 0 also means that a value is not finite, which NumPy then confirms. */
int halves_are_finite(const uint16_t *values, ptrdiff_t count) {
    return usable() && exponents_below_the_top(values, count);
}

#else
int levels(void) { return 0; }
int items_column_sums(void) { return 0; }
int to_halves(void) { return 0; }
int halves_are_finite(void) { return 0; }
#endif
