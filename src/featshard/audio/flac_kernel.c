/* Decodes the frames of a whole 16-bit FLAC file (RFC 9639), which is most of what a job does on the host.
 *
 * A sample is predicted from those before it, so a decoder waits on each. Subframes are independent:
 * here eight are restored side by side, one in each lane of a vector.
 *
 * Anything unusual or damaged returns 0, and libsndfile then reads the file or says what is wrong.
 */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

enum { LANES = 8, MAX_ORDER = 32, BITS = 16, WINDOW_BITS = 57, LEFT_SIDE = 8, SIDE_RIGHT = 9, MID_SIDE = 10 };
typedef uint32_t lanes __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t signed_lanes __attribute__((vector_size(LANES * 4)));
typedef float floats __attribute__((vector_size(LANES * 4), aligned(4)));
typedef uint64_t word __attribute__((aligned(1), may_alias));

#define INLINE static inline __attribute__((always_inline))

/* Positions count bits. Eight bytes past `end` can be read, and no read starts after it. */
typedef struct { uint8_t *data; uint64_t at, end; } reader;

typedef struct {
    /* Folded residuals, and then samples. What lies past a lane's size, or in the MAX_ORDER rows before the first,
     * is read but has no weight. */
    uint32_t (*rows)[LANES];
    uint32_t weights[MAX_ORDER][LANES], order[LANES], shift[LANES], size[LANES], bits[LANES], wasted[LANES];
    int coding[LANES]; /* of the frame that starts at a lane */
    int used;
} batch;

/* Checks a frame's CRC, and destroys its bytes. The polynomial is (x + 1)(x^15 + x + 1), and both must divide.
 * The first asks for an even parity. Under the second, x^(15 * 64) equals x^64 + 1, so whole words move on. */
INLINE int has_valid_crc(uint8_t *p, const uint8_t *end) {
    uint64_t parity = 0, rest = 0;
    for (; end - p >= 16 * 8; p += 8) {
        word *words = (word *)p, first = words[0];
        parity ^= first, words[14] ^= first, words[15] ^= first;
    }
    for (; p < end; p++) {
        parity ^= *p;
        rest = (rest << 8 & 0x7fff) ^ *p ^ rest >> 7 ^ rest >> 7 << 1;
    }
    return !rest && !__builtin_parityll(parity);
}

INLINE uint64_t window_at(const uint8_t *data, uint64_t at) {
    const uint64_t bytes = *(const word *)(data + (at >> 3));
    return (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? __builtin_bswap64(bytes) : bytes) << (at & 7);
}

/* Past the end it gives zeros, and the frame is refused when its checksum is looked for. */
INLINE uint32_t take(reader *r, unsigned count) {
    const uint64_t window = r->at <= r->end ? window_at(r->data, r->at) : 0;
    r->at += count;
    return window >> 32 >> (32 - count);
}

INLINE uint32_t take_signed(reader *r, unsigned count) {
    return count ? (uint32_t)((int32_t)(take(r, count) << (32 - count)) >> (32 - count)) : 0;
}

INLINE uint32_t take_unary(reader *r) {
    uint32_t zeros = 0;
    while (r->at <= r->end && !take(r, 1)) zeros++;
    return zeros;
}

/* Gives a number as a Rice code would: with its sign in the lowest bit. */
INLINE uint32_t take_folded(reader *r, unsigned count) {
    const uint32_t value = take_signed(r, count);
    return value << 1 ^ -(value >> 31);
}

/* Takes `group` Rice codes from one load. Where they turn out not to fit in it, one is read bit by bit. */
INLINE void read_rice(reader *r, uint32_t *out, int count, unsigned k, const int group) {
    for (int n = 0; n < count;) {
        uint64_t at = r->at;
        for (; n + group <= count && at <= r->end; n += group) {
            uint64_t window = window_at(r->data, at);
            unsigned length = 0;
#pragma GCC unroll 4
            for (int j = 0; j < group; j++) {
                const unsigned zeros = __builtin_clzll(window | 1);
                out[(n + j) * LANES] = (window << zeros >> (63 - k)) + ((zeros - 1) << k);
                window = window << (k + 1) << zeros;
                length += zeros + k + 1;
            }
            if (length > WINDOW_BITS) break;
            at += length;
        }
        r->at = at;
        if (n < count) {
            const uint32_t high = take_unary(r);
            out[n++ * LANES] = high << k | take(r, k);
        }
    }
}

INLINE int read_residuals(reader *r, uint32_t *out, int size, int order) {
    const unsigned method = take(r, 2), partitions = 1 << take(r, 4), width = 4 + method;
    const int share = size / partitions;
    if (method > 1 || size % partitions || share < order) return 0;
    for (int first = order, end = share; end <= size; first = end, end += share) {
        const unsigned k = take(r, width);
        if (k == (1u << width) - 1) {
            const unsigned bits = take(r, 5);
            for (int n = first; n < end; n++) out[n * LANES] = take_folded(r, bits);
        } else if (k <= 9)
            read_rice(r, out + first * LANES, end - first, k, 4);
        else
            read_rice(r, out + first * LANES, end - first, k, 2);
    }
    return 1;
}

INLINE int read_subframe(reader *r, batch *b, int size, unsigned bits) {
    static const int32_t fixed[5][4] = {{0}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
    const int lane = b->used++, kind = take(r, 7);
    const int is_lpc = kind >= 32 && kind < 64, is_fixed = kind >= 8 && kind <= 12;
    const int order = is_lpc ? kind - 31 : is_fixed ? kind - 8 : 0;
    const uint32_t wasted = take(r, 1) ? take_unary(r) + 1 : 0;
    uint32_t *out = (uint32_t *)b->rows + lane;
    if (wasted >= bits || order > size || !(is_lpc || is_fixed || kind <= 1)) return 0;
    bits -= wasted;
    b->order[lane] = order, b->size[lane] = size, b->bits[lane] = bits, b->wasted[lane] = wasted;
    if (kind <= 1) {
        for (int n = 0; n < size; n++) out[n * LANES] = kind || !n ? take_folded(r, bits) : out[0];
        return 1;
    }
    for (int n = 0; n < order; n++) out[n * LANES] = take_folded(r, bits);
    const unsigned precision = is_lpc ? take(r, 4) + 1 : 0;
    b->shift[lane] = is_lpc ? take(r, 5) : 0;
    if (precision > 15 || b->shift[lane] > 15) return 0;
    for (int j = 0; j < order; j++)
        b->weights[j][lane] = is_lpc ? take_signed(r, precision) : (uint32_t)fixed[order][j];
    return read_residuals(r, out, size, order);
}

/* Returns the frame's samples for each channel, or 0. It must be frame `number`, and start at `sample`. */
INLINE int read_frame(reader *r, batch *b, int channels, int most, uint64_t number, uint64_t sample) {
    uint8_t *start = r->data + r->at / 8;
    const unsigned sync = take(r, 15), counts_samples = take(r, 1), size_code = take(r, 4);
    const unsigned rate_code = take(r, 4), coding = take(r, 4), depth = take(r, 4);
    if (sync != 0x7ffc || !size_code || coding > MID_SIDE || (depth & ~8)) return 0;
    if ((coding < LEFT_SIDE ? (int)coding + 1 : 2) != channels) return 0;

    uint64_t place = take(r, 8);
    const int ones = __builtin_clz(~((uint32_t)place << 24));
    place &= 0x7f >> ones;
    for (int more = ones - 1; more > 0; more--) place = place << 6 | (take(r, 8) & 63);
    if (place != (counts_samples ? sample : number)) return 0;

    const int size = size_code == 1  ? 192
                     : size_code < 6 ? 144 << size_code
                     : size_code < 8 ? (int)take(r, size_code == 6 ? 8 : 16) + 1
                                     : 1 << size_code;
    if (size > most || rate_code == 15) return 0;
    r->at += (rate_code == 12 ? 8 : rate_code > 12 ? 16 : 0) + 8; /* the frame's checksum covers these */

    b->coding[b->used] = coding;
    const int side = coding < LEFT_SIDE ? -1 : coding != SIDE_RIGHT;
    for (int channel = 0; channel < channels; channel++)
        if (!read_subframe(r, b, size, BITS + (channel == side))) return 0;
    r->at = (r->at + 7) / 8 * 8 + 16;
    return r->at <= r->end && has_valid_crc(start, r->data + r->at / 8) ? size : 0;
}

/* Sums wrap at 32 bits. One that did so moves its sample by 2^17 or more, out of its range. */
INLINE int restore(batch *b, int rows, const int most) {
    const lanes order = *(lanes *)b->order, size = *(lanes *)b->size, bits = *(lanes *)b->bits;
    const lanes *weights = (lanes *)b->weights, half = ((lanes){0} + 1) << bits >> 1;
    const signed_lanes shift = (signed_lanes) * (lanes *)b->shift;
    lanes *row = (lanes *)b->rows, last = {0}, second = {0}, third = {0}, outside = {0}, n = {0};
    for (; rows--; row++, n += 1) {
        const lanes is_predicted = (lanes)((signed_lanes)n >= (signed_lanes)order);
        lanes older = {0};
#pragma GCC unroll 12
        for (int j = most - 1; j > 2; j--) older += weights[j] * row[-1 - j];
        __asm__("" ::: "memory"); /* keeps the older rows out of registers, of which there are too few */
        /* Masking the parts, and not their sum, leaves the fewest steps from one sample to the next. */
        older += weights[2] * third + weights[1] * second;
        const lanes sum = (older & is_predicted) + (weights[0] & is_predicted) * last;
        third = second, second = last;
        *row = last = (*row >> 1 ^ -(*row & 1)) + (lanes)((signed_lanes)sum >> shift);
        outside |= (last + half) >> bits & (lanes)((signed_lanes)n < (signed_lanes)size);
    }
    for (int lane = 0; lane < LANES; lane++)
        if (outside[lane]) return 0;
    return 1;
}

INLINE float *write_frame(const batch *b, int lane, int channels, float *out) {
    const int size = b->size[lane], coding = b->coding[lane];
    const float scale = 1.0f / (1 << (BITS - 1));
    for (int channel = 0; coding < LEFT_SIDE && channel < channels; channel++) {
        const float factor = scale * (1 << b->wasted[lane + channel]);
        int n = 0;
        for (; channels == 1 && n + LANES <= size; n += LANES) {
            const uint32_t *p = &b->rows[n][lane];
            const lanes samples = {p[0], p[8], p[16], p[24], p[32], p[40], p[48], p[56]};
            *(floats *)(out + n) = ((floats)(samples + 0x4b400000) - 0x1.8p23f) * factor; /* as a cast does */
        }
        for (; n < size; n++) out[n * channels + channel] = (int32_t)b->rows[n][lane + channel] * factor;
    }
    for (int n = 0; coding >= LEFT_SIDE && n < size; n++) {
        const int32_t first = b->rows[n][lane] << b->wasted[lane];
        const int32_t second = b->rows[n][lane + 1] << b->wasted[lane + 1];
        const int32_t right = coding == SIDE_RIGHT ? second : first - (coding == MID_SIDE ? second >> 1 : second);
        out[2 * n] = (right + (coding == SIDE_RIGHT ? first : second)) * scale;
        out[2 * n + 1] = right * scale;
    }
    return out + size * channels;
}

INLINE float *write_batch(batch *b, int channels, float *out) {
    uint32_t rows = 0, order = 0;
    for (int lane = 0; lane < b->used; lane++) {
        rows = b->size[lane] > rows ? b->size[lane] : rows;
        order = b->order[lane] > order ? b->order[lane] : order;
    }
    if (!(order <= 8 ? restore(b, rows, 8) : order <= 12 ? restore(b, rows, 12) : restore(b, rows, MAX_ORDER)))
        return NULL;
    for (int lane = 0; lane < b->used; lane += channels) out = write_frame(b, lane, channels, out);
    *b = (batch){.rows = b->rows};
    return out;
}

INLINE int decode(reader r, batch *b, int channels, int block, int64_t total, float *out) {
    for (int64_t done = 0, number = 0; done < total; number++) {
        const int size = read_frame(&r, b, channels, total - done < block ? total - done : block, number, done);
        if (!size) return 0;
        done += size;
        if ((done == total || b->used + channels > LANES) && !(out = write_batch(b, channels, out))) return 0;
    }
    return 1;
}

#if defined(__x86_64__)
__attribute__((target("avx2,bmi,bmi2,lzcnt,movbe"))) static int decode_wide(
    reader r, batch *b, int channels, int block, int64_t total, float *out) {
    return decode(r, b, channels, block, total, out);
}
#endif

/* Fills `out` with `total` samples of each channel, interleaved, and destroys `data`.
 * `block` is the most samples that a frame has. */
int decode_flac_file(uint8_t *data, ptrdiff_t size, int channels, int block, int64_t total, float *out) {
    reader r = {data, 32, (uint64_t)size * 8};
    for (int is_last = 0; !is_last;) { /* the blocks of metadata */
        const uint32_t header = take(&r, 32);
        is_last = header >> 31, r.at += (uint64_t)(header & 0xffffff) * 8;
        if (r.at >= r.end) return 0;
    }
    uint32_t(*rows)[LANES] = malloc((MAX_ORDER + block) * sizeof *rows);
    if (!rows) return 0;
    batch b = {.rows = rows + MAX_ORDER};
    int done;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"))
        done = decode_wide(r, &b, channels, block, total, out);
    else
#endif
        done = decode(r, &b, channels, block, total, out);
    free(rows);
    return done;
}
