/* Distance kernels of the vector index, in portable C, for AVX2 and for AVX-512 with VNNI.
 *
 * A vector is stored twice.
 * Its record is a RecordHeader and then a 2-bit code per rotated coordinate. In each block of
 * 32 bytes, bits 2p and 2p+1 of byte j belong to coordinate 32p + j.
 * Its row holds the coordinates themselves as 16-bit integers. In each group of 8 words, the low
 * half of word j is coordinate j and the high half is coordinate 8 + j. A packed row leaves out
 * every fourth group, whose top 12 bits ride in the low nibbles of the three groups before it.
 */
#ifndef APOLLIA_VECTOR_KERNELS_H
#define APOLLIA_VECTOR_KERNELS_H

#include <stddef.h>
#include <stdint.h>

enum { CODE_BLOCK = 128, ROW_BLOCK = 64 }; /* Codes and rows are padded to this many coordinates. */

typedef struct {
    float scale, bias; /* Turn the code's dot product into a distance. */
    float error;       /* The standard deviation of that dot product, for a query of length 1. */
    float step;        /* What one unit of the row is worth; 0 in a vacant slot. */
    uint64_t key;
    uint32_t checksum; /* Of the row. */
    float length;
} RecordHeader;

typedef struct {
    uint8_t *records, *rows;
    size_t record_bytes, row_bytes;
    int code_dim, row_dim;
    int packed, inner_product;
} VectorLayout;

typedef struct {
    int8_t *code; /* Every second run of 32 counts four times, which spares the records' codes a shift. */
    float scale, constant;
    int code_sum;
    float doubt; /* Each estimate is lowered by this many times its record's error. */
} CodedQuery;

enum { BATCH_SLOTS = 32 };

typedef struct {
    const uint32_t *slots; /* Always BATCH_SLOTS valid ones, to spare the kernels a branch. */
    int count;
} Slots;

typedef struct {
    uint32_t slot;
    float distance; /* Last, so that its comparison lands in the sign bit of a 64-bit lane. */
} Candidate;

typedef struct {
    double (*squared_length)(const float *values, int count);
    /* An even number of butterfly stages; `signs` holds count + stages values. */
    void (*rotate)(float *values, float *spare, const float *signs, int count, int stages);
    /* Fills the code and its sum, and returns what one unit of the code is worth. */
    float (*quantise)(const float *values, int count, CodedQuery *query);
    /* constant + bias - both scales * dot product. Fills `out` to a multiple of 4, and returns a bit for
     * each estimate below the limit. Meanwhile it fetches the records of `next`. */
    uint32_t (*estimate)(const VectorLayout *, const CodedQuery *, Slots now, Slots next, float limit,
                         float *out);
    /* The squared distance to each row, or minus the inner product. */
    void (*measure)(const VectorLayout *, const float *query, const uint32_t *slots, int count, float *out);
    void (*decode)(const VectorLayout *, uint32_t slot, float *out);
    /* Copies `count` links, a multiple of 8, and returns a bit for each that is not in the bitmap. */
    uint32_t (*unvisited)(const uint32_t *links, int count, const uint64_t *visited, uint32_t *copy);
    /* Inserts into a sorted pool, which has room for 4 more, and returns the place. */
    int (*insert)(Candidate *pool, int size, Candidate candidate);
} VectorKernels;

/* The fastest that this processor runs. `most` holds it to "portable" or to "avx2". */
const VectorKernels *vector_kernels(const char *most);

static inline RecordHeader *record_at(const VectorLayout *layout, uint32_t slot) {
    return (RecordHeader *)(layout->records + slot * layout->record_bytes);
}

static inline uint32_t *row_at(const VectorLayout *layout, uint32_t slot) {
    return (uint32_t *)(layout->rows + slot * layout->row_bytes);
}

static inline void prefetch_bytes(const void *start, size_t count) {
    for (size_t offset = 0; offset < count; offset += 64) __builtin_prefetch((const char *)start + offset);
}

static inline int lowest_bit(uint64_t bits) { return __builtin_ctzll(bits); }

/* For bitmaps and links that other threads use meanwhile. */
static inline int bit_at(const uint64_t *bits, uint32_t slot) {
    return __atomic_load_n(bits + (slot >> 6), __ATOMIC_RELAXED) >> (slot & 63) & 1;
}

static inline void set_shared_bit(uint64_t *bits, uint32_t slot) {
    __atomic_fetch_or(bits + (slot >> 6), 1ull << (slot & 63), __ATOMIC_SEQ_CST);
}

static inline void clear_shared_bit(uint64_t *bits, uint32_t slot) {
    __atomic_fetch_and(bits + (slot >> 6), ~(1ull << (slot & 63)), __ATOMIC_SEQ_CST);
}

static inline uint32_t load_slot(const uint32_t *from) { return __atomic_load_n(from, __ATOMIC_RELAXED); }

static inline void store_slot(uint32_t *to, uint32_t slot) { __atomic_store_n(to, slot, __ATOMIC_RELEASE); }

#endif
