# cython: language_level=3, cdivision=True
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""Puts our kernels into llama.cpp's compute graph.

llama.cpp shows each node to `cb_eval` before it runs. A node that we fully support is rewritten as a
custom operation, and the answer is always "not needed", so the graph still runs in one piece on ggml's
threads. Graphs are reused with the same shapes, so a rewritten node stays valid.
"""

from libc.stdint cimport int32_t, int64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from apollia_core.libllama.simd cimport (
    APOLLIA_HEAD_STEP,
    APOLLIA_MAX_HEAD,
    APOLLIA_PANEL,
    APOLLIA_Q4_K,
    APOLLIA_Q5_K,
    APOLLIA_Q6_K,
    APOLLIA_Q8_0,
    apollia_attention,
    apollia_format,
    apollia_kernels,
    apollia_matmul,
    choose_kernels,
)


cdef extern from "<stdbool.h>":
    ctypedef bint c_bool "bool"

cdef enum:
    F32 = 0
    F16 = 1
    OP_NONE = 0
    ALL_THREADS = -1

ctypedef void (*CustomFunction)(Tensor *, int, int, void *) noexcept nogil
ctypedef c_bool (*BufferIsHost)(void *) noexcept nogil

cdef struct CustomParams:
    CustomFunction function
    int tasks
    void *hook
    float scale  # Ours: ggml reads only the fields above.

cdef struct AttentionParams:
    float scale, max_bias, soft_cap

cdef union Params:
    int32_t words[16]
    AttentionParams attention

cdef struct Tensor:  # ggml_tensor; `matches_layout` checks it against the loaded library.
    int type
    void *buffer
    int64_t ne[4]
    size_t nb[4]
    int op
    Params params
    int32_t flags
    Tensor *src[10]
    Tensor *view_src
    size_t view_offs
    char *data
    char name[64]
    void *extra
    char padding[8]

cdef struct Scratch:
    void *allocation
    char *aligned
    size_t size

cdef struct Hook:
    const apollia_kernels *kernels
    BufferIsHost buffer_is_host
    int attention_op, matmul_op, custom_op, threads
    Scratch attention, matmul
    size_t adopted
    void *key_buffer


cdef bint reserve(Scratch *scratch, size_t size) noexcept nogil:
    if size <= scratch.size:
        return True
    size += size // 2
    cdef void *allocation = calloc(size + 64, 1)
    if allocation == NULL:
        return False
    free(scratch.allocation)
    scratch[0] = Scratch(allocation, <char *>((<uintptr_t>allocation + 63) & ~<uintptr_t>63), size)
    return True


cdef CustomParams custom_params(const Tensor *node) noexcept nogil:
    cdef CustomParams params
    memcpy(&params, &node.params, sizeof(params))
    return params


cdef apollia_attention attention_of(const Tensor *node, float scale) noexcept nogil:
    cdef Tensor *q = node.src[0]
    cdef Tensor *k = node.src[1]
    cdef Tensor *v = node.src[2]
    cdef Tensor *mask = node.src[3]
    cdef apollia_attention a
    a.q, a.k, a.v, a.mask, a.out = q.data, k.data, v.data, mask.data, <float *>node.data
    a.cells = <int32_t *>node.src[5].data if node.src[5] != NULL else NULL
    a.key_size, a.rows, a.heads, a.slices = q.ne[0], q.ne[1], q.ne[2], q.ne[3]
    a.cell_count, a.kv_heads, a.value_size, a.columns = k.ne[1], k.ne[2], v.ne[0], mask.ne[0]
    a.q_row, a.q_head, a.q_slice = q.nb[1], q.nb[2], q.nb[3]
    a.k_cell, a.k_head, a.v_cell, a.v_head = k.nb[1], k.nb[2], v.nb[1], v.nb[2]
    a.mask_row, a.mask_slice = mask.nb[1], mask.nb[3]
    a.scale = scale
    return a


cdef apollia_matmul matmul_of(const Tensor *node) noexcept nogil:
    cdef Tensor *weights = node.src[0]
    cdef Tensor *inputs = node.src[1]
    return apollia_matmul(
        weights.data, inputs.data, <float *>node.data,
        weights.ne[0], weights.ne[1], inputs.ne[1] * inputs.ne[2], inputs.nb[1], weights.nb[1],
        <apollia_format>weights.type,
    )


cdef void run_attention(Tensor *node, int thread, int threads, void *user_data) noexcept nogil:
    cdef Hook *hook = <Hook *>user_data
    cdef apollia_attention a = attention_of(node, custom_params(node).scale)
    # OpenMP may grant fewer threads than the scratch memory was planned for.
    while thread < hook.threads:
        hook.kernels.attention(&a, thread, hook.threads, hook.attention.aligned)
        thread += threads


cdef void run_matmul(Tensor *node, int thread, int threads, void *user_data) noexcept nogil:
    cdef Hook *hook = <Hook *>user_data
    cdef apollia_matmul m = matmul_of(node)
    while thread < hook.threads:
        hook.kernels.matmul(&m, thread, hook.threads, hook.matmul.aligned)
        thread += threads


cdef bint is_head_size(int64_t size) noexcept nogil:
    return size % APOLLIA_HEAD_STEP == 0 and 0 < size <= APOLLIA_MAX_HEAD


cdef bint supports_attention(const Tensor *node) noexcept nogil:
    cdef Tensor *q = node.src[0]
    cdef Tensor *k = node.src[1]
    cdef Tensor *v = node.src[2]
    cdef Tensor *mask = node.src[3]
    return (
        # Without ALiBi, a mask that is an input of the graph holds only 0 and -inf.
        mask != NULL and mask.op == OP_NONE and mask.type == F16
        and node.params.attention.max_bias == 0 and node.params.attention.soft_cap == 0
        and node.src[4] == NULL and node.src[6] == NULL  # No sinks, and nothing newer than this code.
        and q.type == F32 and k.type == F16 and v.type == F16
        and q.nb[0] == 4 and k.nb[0] == 2 and v.nb[0] == 2
        and is_head_size(k.ne[0]) and is_head_size(v.ne[0])
        and k.ne[1] == v.ne[1] and k.ne[2] == v.ne[2] and k.ne[3] == 1 and v.ne[3] == 1
        and q.ne[1] > 0 and q.ne[2] % k.ne[2] == 0
        and mask.ne[1] >= q.ne[1] and mask.ne[2] == 1 and mask.ne[3] == q.ne[3]
        and (node.src[5] != NULL or mask.ne[0] == k.ne[1])
    )


cdef bint supports_matmul(const Tensor *node) noexcept nogil:
    cdef Tensor *weights = node.src[0]
    cdef Tensor *inputs = node.src[1]
    return (
        <apollia_format>weights.type in (APOLLIA_Q8_0, APOLLIA_Q4_K, APOLLIA_Q5_K, APOLLIA_Q6_K)
        and inputs.type == F32 and node.type == F32
        and weights.extra == NULL and weights.op == OP_NONE  # Stored rows: neither repacked nor a view.
        and node.params.words[1] == 0  # No hint that changes the meaning.
        and weights.ne[1] % APOLLIA_PANEL == 0 and weights.ne[2] * weights.ne[3] == 1
        and inputs.nb[0] == 4 and inputs.ne[1] * inputs.ne[2] > 0 and inputs.ne[3] == 1
        # Recurrent layers give each sequence a plane. Evenly spaced, they are just more columns.
        and (inputs.ne[2] == 1 or inputs.nb[2] == inputs.nb[1] * <size_t>inputs.ne[1])
    )


cdef bint is_on_host(Hook *hook, const Tensor *node) noexcept nogil:
    cdef int i
    for i in range(10):
        if node.src[i] != NULL and node.src[i].buffer != NULL and not hook.buffer_is_host(node.src[i].buffer):
            return False
    return node.buffer == NULL or hook.buffer_is_host(node.buffer)


cdef void adopt(Hook *hook, Tensor *node, CustomFunction function) noexcept nogil:
    cdef CustomParams params = CustomParams(function, ALL_THREADS, hook, node.params.attention.scale)
    memcpy(&node.params, &params, sizeof(params))
    node.op = hook.custom_op
    hook.adopted += 1


cdef c_bool visit(Tensor *node, c_bool _ask, void *user_data) noexcept nogil:
    cdef Hook *hook = <Hook *>user_data
    cdef apollia_attention a
    cdef apollia_matmul m
    if node.op == hook.attention_op and supports_attention(node) and is_on_host(hook, node):
        a = attention_of(node, 0)
        if reserve(&hook.attention, hook.kernels.attention_scratch(&a, hook.threads)):
            adopt(hook, node, run_attention)
            hook.key_buffer = node.src[1].buffer
    elif node.op == hook.matmul_op and supports_matmul(node) and is_on_host(hook, node):
        m = matmul_of(node)
        if reserve(&hook.matmul, hook.kernels.matmul_scratch(&m, hook.threads)):
            adopt(hook, node, run_matmul)
    return False


cdef class GraphHook:
    """The callback and scratch memory of one context, which it must outlive."""

    cdef Hook hook

    def __init__(self, dict ops, uintptr_t buffer_is_host, int threads, *, bint matmul, bint portable):
        self.hook.kernels = choose_kernels(portable)
        self.hook.buffer_is_host = <BufferIsHost>buffer_is_host
        self.hook.attention_op = ops["FLASH_ATTN_EXT"]
        self.hook.matmul_op = ops["MUL_MAT"] if matmul and self.hook.kernels.matmul != NULL else -1
        self.hook.custom_op = ops["CUSTOM"]
        self.hook.threads = threads

    def __dealloc__(self):
        free(self.hook.attention.allocation)
        free(self.hook.matmul.allocation)

    @property
    def name(self):
        return self.hook.kernels.name.decode()

    @property
    def multiplies(self):
        """Whether it takes matrix products as well as attention."""
        return self.hook.matmul_op >= 0

    @property
    def adopted(self):
        """How many nodes have been rewritten."""
        return self.hook.adopted

    @property
    def key_buffer(self):
        """The ggml buffer that held the keys of the last attention node taken, or 0."""
        return <uintptr_t>self.hook.key_buffer

    @property
    def callback(self):
        return <uintptr_t>visit

    @property
    def user_data(self):
        return <uintptr_t>&self.hook

    def visit(self, uintptr_t node):
        visit(<Tensor *>node, True, &self.hook)

    def matches_layout(self, uintptr_t custom_node, uintptr_t source, uintptr_t data, uintptr_t name):
        """Whether `ggml_custom_4d(F16, 2, 3, 4, 5, [source], callback, 7, user_data)` reads back."""
        cdef Tensor *node = <Tensor *>custom_node
        cdef CustomParams params = custom_params(node)
        return (
            node.type == F16 and node.ne == [2, 3, 4, 5] and node.nb == [2, 4, 12, 48]
            and node.op == self.hook.custom_op and node.src[0] == <Tensor *>source and node.src[1] == NULL
            and node.data == <char *>data and <char *>node.name == <char *>name
            and <uintptr_t>params.function == self.callback
            and params.tasks == 7 and params.hook == &self.hook
        )
