# What the index uses from C: csrc/vector_kernels.h, which documents each name, and POSIX locks.

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int8_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport malloc

ctypedef uint32_t Slot  # 0 is never a vector, so zeroed memory reads as "none".


cdef extern from "vector_kernels.h" nogil:
    enum:
        CODE_BLOCK
        ROW_BLOCK
        BATCH_SLOTS

    ctypedef struct RecordHeader:
        float scale, bias, error, step
        uint64_t key
        uint32_t checksum
        float length

    ctypedef struct VectorLayout:
        uint8_t *records
        uint8_t *rows
        size_t record_bytes, row_bytes
        int code_dim, row_dim
        bint packed, inner_product

    ctypedef struct CodedQuery:
        int8_t *code
        float scale, constant
        int code_sum
        float doubt

    ctypedef struct Slots:
        const Slot *slots
        int count

    ctypedef struct Candidate:
        Slot slot
        float distance

    ctypedef struct VectorKernels:
        double (*squared_length)(const float *, int) noexcept nogil
        void (*rotate)(float *, float *, const float *, int, int) noexcept nogil
        float (*quantise)(const float *, int, CodedQuery *) noexcept nogil
        uint32_t (*estimate)(
            const VectorLayout *, const CodedQuery *, Slots, Slots, float, float *
        ) noexcept nogil
        void (*measure)(const VectorLayout *, const float *, const Slot *, int, float *) noexcept nogil
        void (*decode)(const VectorLayout *, Slot, float *) noexcept nogil
        uint32_t (*unvisited)(const Slot *, int, const uint64_t *, Slot *) noexcept nogil
        int (*insert)(Candidate *, int, Candidate) noexcept nogil

    const VectorKernels *vector_kernels(const char *)
    RecordHeader *record_at(const VectorLayout *, Slot)
    uint32_t *row_at(const VectorLayout *, Slot)
    void prefetch_bytes(const void *, size_t)
    int lowest_bit(uint64_t)
    bint bit_at(const uint64_t *, Slot)
    void set_shared_bit(uint64_t *, Slot)
    void clear_shared_bit(uint64_t *, Slot)
    Slot load_slot(const Slot *)
    void store_slot(Slot *, Slot)


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_rwlock_t:
        pass
    int pthread_mutex_init(pthread_mutex_t *, void *)
    int pthread_mutex_lock(pthread_mutex_t *)
    int pthread_mutex_unlock(pthread_mutex_t *)
    int pthread_rwlock_init(pthread_rwlock_t *, void *)
    int pthread_rwlock_rdlock(pthread_rwlock_t *)
    int pthread_rwlock_wrlock(pthread_rwlock_t *)
    int pthread_rwlock_unlock(pthread_rwlock_t *)


cdef struct FairLock:  # A waiting writer holds the turnstile, so a stream of readers cannot starve it.
    pthread_mutex_t turnstile
    pthread_rwlock_t room


cdef inline void init_lock(FairLock *lock) noexcept nogil:
    pthread_mutex_init(&lock.turnstile, NULL)
    pthread_rwlock_init(&lock.room, NULL)


cdef inline void lock_shared(FairLock *lock) noexcept nogil:
    pthread_mutex_lock(&lock.turnstile)
    pthread_rwlock_rdlock(&lock.room)
    pthread_mutex_unlock(&lock.turnstile)


cdef inline void lock_exclusive(FairLock *lock) noexcept nogil:
    pthread_mutex_lock(&lock.turnstile)
    pthread_rwlock_wrlock(&lock.room)
    pthread_mutex_unlock(&lock.turnstile)


cdef inline void unlock(FairLock *lock) noexcept nogil:
    pthread_rwlock_unlock(&lock.room)


cdef inline void *address(array) except? NULL:
    """The memory of a contiguous array, valid while the array lives."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)
    cdef void *start = view.buf
    PyBuffer_Release(&view)
    return start


cdef inline void *allocate(size_t size) except NULL nogil:
    cdef void *memory = malloc(size + 1)
    if not memory:
        with gil:
            raise MemoryError
    return memory


cdef inline size_t bitmap_bytes(Py_ssize_t slots) noexcept nogil:
    return (slots // 64 + 1) * sizeof(uint64_t)


cdef inline uint64_t scramble(uint64_t value) noexcept nogil:
    # Saved files depend on it, through the rotation and the levels.
    value = (value ^ (value >> 32) ^ 0x5851F42D4C957F2DULL) * 0x9E3779B97F4A7C15ULL
    return (value ^ (value >> 29)) * 0xD6E8FEB86659FD93ULL
