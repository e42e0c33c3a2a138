# cython: language_level=3, cdivision=True
# distutils: include_dirs = csrc
# distutils: extra_compile_args = -O3
"""Puts our kernels into llama.cpp's compute graph.

llama.cpp shows each node to `cb_eval` before it runs. A node that we fully support is rewritten as a
custom operation, and the answer is always "not needed", so the graph still runs in one piece on ggml's
threads. Graphs are reused with the same shapes, so a rewritten node stays valid.
"""

from libc.stdint cimport INT32_MAX, int32_t, int64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from apollia_core.libllama.simd cimport (
    APOLLIA_HEAD_STEP,
    APOLLIA_MAX_HEAD,
    APOLLIA_ROW_STEP,
    apollia_attention,
    apollia_kernels,
    apollia_matmul,
    apollia_thread,
    kernels_named,
)


cdef extern from "<stdbool.h>":
    ctypedef bint c_bool "bool"

cdef enum:
    F32 = 0
    F16 = 1
    Q8_0 = 8  # as a type of KV cache
    I32 = 26
    TYPES = 64  # More than ggml has.
    OP_NONE = 0
    ALL_THREADS = -1

cdef enum Outcome:
    TAKEN, NO_FORMAT, REPACKED, SLOWER, ODD_PRODUCT, NO_PRODUCTS, ODD_ATTENTION, ELSEWHERE, NO_MEMORY
    OUTCOMES

REASONS = {
    TAKEN: "",
    NO_FORMAT: "no kernel for {} weights",
    REPACKED: "llama.cpp repacked the {} weights",
    SLOWER: "llama.cpp's {} kernel is faster on this CPU",
    ODD_PRODUCT: "{} products of an unsupported shape",
    NO_PRODUCTS: "no matrix kernels for this CPU, or llama.cpp was built with another backend",
    ODD_ATTENTION: "an unsupported kind of attention",
    ELSEWHERE: "tensors outside main memory",
    NO_MEMORY: "no memory for the kernels' scratch space",
}

ctypedef void (*CustomFunction)(Tensor *, int, int, void *) noexcept nogil
ctypedef c_bool (*BufferIsHost)(void *) noexcept nogil

cdef struct CustomParams:
    CustomFunction function
    int tasks
    void *hook
    float scale  # Or a norm's epsilon. Ours: ggml reads only the fields above.
    double work

cdef struct AttentionParams:
    float scale, max_bias, soft_cap

cdef union Params:
    int32_t words[16]
    AttentionParams attention
    float epsilon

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
    int attention_op, dense_op, experts_op, norm_op, times_op, idle_op, custom_op, threads
    bint multiplies
    bint is_coarse  # The model's products round their inputs far more than attention in integers does.
    char is_slower[TYPES][2][2]  # By whether the weights are experts, and whether there is only one token.
    Scratch attention, matmul
    size_t adopted, fused
    double work[<int>OUTCOMES][TYPES]  # Multiplications so far.
    void *key_buffer
    Tensor *last_visited


cdef bint reserve(Scratch *scratch, size_t size) noexcept nogil:
    if size <= scratch.size:
        return True
    size += size // 2
    cdef void *allocation = calloc(size + 128, 1)
    if allocation == NULL:
        return False
    free(scratch.allocation)
    scratch[0] = Scratch(allocation, <char *>((<uintptr_t>allocation + 127) & ~<uintptr_t>127), size)
    return True


cdef CustomParams custom_params(const Tensor *node) noexcept nogil:
    cdef CustomParams params
    memcpy(&params, &node.params, sizeof(params))
    return params


cdef enum:
    MOST_UNMASKED = 1 << 16  # keys
cdef char[2 * MOST_UNMASKED] UNMASKED  # A mask's row of zeros, for an image encoder, which has no mask.


cdef apollia_attention attention_of(const Tensor *node, float scale) noexcept nogil:
    cdef Tensor *q = node.src[0]
    cdef Tensor *k = node.src[1]
    cdef Tensor *v = node.src[2]
    cdef Tensor *mask = node.src[3]
    cdef apollia_attention a
    a.q, a.k, a.v, a.out = q.data, k.data, v.data, <float *>node.data
    a.cells = <int32_t *>node.src[5].data if node.src[5] != NULL else NULL
    a.sinks = <float *>node.src[4].data if node.src[4] != NULL else NULL
    a.key_size, a.rows, a.heads, a.slices = q.ne[0], q.ne[1], q.ne[2], q.ne[3]
    a.cell_count, a.kv_heads, a.value_size = k.ne[1], k.ne[2], v.ne[0]
    a.q_row, a.q_head, a.q_slice = q.nb[1], q.nb[2], q.nb[3]
    a.k_cell, a.k_head, a.v_cell, a.v_head = k.nb[1], k.nb[2], v.nb[1], v.nb[2]
    if mask == NULL:
        a.mask, a.columns, a.mask_row, a.mask_slice = UNMASKED, k.ne[1], 0, 0
    else:
        a.mask, a.columns, a.mask_row, a.mask_slice = mask.data, mask.ne[0], mask.nb[1], mask.nb[3]
    a.scale, a.in_bytes = scale, k.type == Q8_0
    a.may_round = False
    return a


cdef apollia_matmul matmul_of(const Tensor *node) noexcept nogil:
    cdef Tensor *weights = node.src[0]
    cdef Tensor *inputs = node.src[1]
    cdef Tensor *choices = node.src[2]
    cdef apollia_matmul m
    m.weights, m.input, m.out, m.type = weights.data, inputs.data, <float *>node.data, weights.type
    m.depth, m.rows, m.experts = weights.ne[0], weights.ne[1], weights.ne[2]
    m.input_stride = inputs.nb[1] if inputs.ne[1] > 1 else inputs.nb[2]
    if choices == NULL:  # Recurrent layers give each sequence a plane, which is just more tokens.
        m.choices, m.choices_stride = NULL, 0
        m.tokens, m.slots, m.inputs_per_token = inputs.ne[1] * inputs.ne[2], 1, 1
    else:
        m.choices, m.choices_stride = choices.data, choices.nb[1]
        m.tokens, m.slots, m.inputs_per_token = choices.ne[1], choices.ne[0], inputs.ne[1]
    return m


cdef apollia_thread thread_of(Hook *hook, Scratch *scratch, int index, int count) noexcept nogil:
    """OpenMP may grant fewer threads than the scratch memory was planned for."""
    return apollia_thread(index, min(count, hook.threads), hook.threads, scratch.aligned)


cdef void run_attention(Tensor *node, int thread, int threads, void *user_data) noexcept nogil:
    cdef Hook *hook = <Hook *>user_data
    cdef apollia_attention a = attention_of(node, custom_params(node).scale)
    a.may_round = hook.is_coarse or a.in_bytes
    if thread < hook.threads:
        hook.kernels.attention(&a, thread_of(hook, &hook.attention, thread, threads))


cdef void run_matmul(Tensor *node, int thread, int threads, void *user_data) noexcept nogil:
    cdef Hook *hook = <Hook *>user_data
    cdef apollia_matmul m = matmul_of(node)
    if thread < hook.threads:
        hook.kernels.matmul(&m, thread_of(hook, &hook.matmul, thread, threads))


cdef void run_norm(Tensor *node, int thread, int threads, void *user_data) noexcept nogil:
    cdef Tensor *rows = node.src[0]
    cdef int64_t i, count = node.ne[1] * node.ne[2]
    for i in range(count * thread // threads, count * (thread + 1) // threads):
        (<Hook *>user_data).kernels.normalise(
            <float *>(rows.data + i % node.ne[1] * rows.nb[1] + i // node.ne[1] * rows.nb[2]),
            <float *>node.src[1].data, node.ne[0], custom_params(node).scale,
            <float *>node.data + i * node.ne[0],
        )


cdef bint is_head_size(int64_t size) noexcept nogil:
    return size % APOLLIA_HEAD_STEP == 0 and 0 < size <= APOLLIA_MAX_HEAD


cdef bint supports_mask(const Tensor *node) noexcept nogil:
    cdef Tensor *q = node.src[0]
    cdef Tensor *mask = node.src[3]
    if mask == NULL:
        return node.src[5] == NULL and node.src[1].ne[1] <= MOST_UNMASKED
    return (
        # Without ALiBi, a mask that is an input of the graph holds only 0 and -inf.
        mask.op == OP_NONE and mask.type == F16
        and mask.ne[1] >= q.ne[1] and mask.ne[2] == 1 and mask.ne[3] == q.ne[3]
        and (node.src[5] != NULL or mask.ne[0] == node.src[1].ne[1])
    )


cdef bint supports_attention(const Tensor *node) noexcept nogil:
    cdef Tensor *q = node.src[0]
    cdef Tensor *k = node.src[1]
    cdef Tensor *v = node.src[2]
    return (
        supports_mask(node)
        and node.params.attention.max_bias == 0 and node.params.attention.soft_cap == 0
        and (node.src[4] == NULL or node.src[4].type == F32)
        and node.src[6] == NULL  # Nothing newer than this code.
        and q.type == F32 and k.type in (F16, Q8_0) and v.type == k.type
        and q.nb[0] == 4 and k.nb[0] == v.nb[0] == (2 if k.type == F16 else 34)
        and is_head_size(k.ne[0]) and is_head_size(v.ne[0])
        and k.ne[1] == v.ne[1] and k.ne[2] == v.ne[2] and k.ne[3] == 1 and v.ne[3] == 1
        and q.ne[1] > 0 and q.ne[2] % k.ne[2] == 0
    )


cdef bint supports_matmul(const Tensor *node, int depth_step) noexcept nogil:
    cdef Tensor *weights = node.src[0]
    cdef Tensor *inputs = node.src[1]
    cdef Tensor *choices = node.src[2]
    return (
        inputs.type == F32 and node.type == F32 and weights.op == OP_NONE  # Stored rows, not a view.
        and node.params.words[1] == 0 and node.src[3] == NULL  # Nothing that changes the meaning.
        and weights.ne[0] % depth_step == 0 and weights.ne[1] % APOLLIA_ROW_STEP == 0 and weights.ne[3] == 1
        and inputs.nb[0] == 4 and inputs.ne[3] == 1 and 0 < node.ne[1] * node.ne[2] <= INT32_MAX
        # Input vectors are evenly spaced.
        and (inputs.ne[1] == 1 or inputs.ne[2] == 1 or inputs.nb[2] == inputs.nb[1] * <size_t>inputs.ne[1])
        and (
            weights.ne[2] == 1 if choices == NULL
            else choices.type == I32 and choices.nb[0] == 4 and inputs.ne[1] in (1, choices.ne[0])
        )
    )


cdef bint is_on_host(Hook *hook, const Tensor *node) noexcept nogil:
    cdef int i
    for i in range(10):
        if node.src[i] != NULL and node.src[i].buffer != NULL and not hook.buffer_is_host(node.src[i].buffer):
            return False
    return node.buffer == NULL or hook.buffer_is_host(node.buffer)


cdef Outcome prepare_attention(Hook *hook, const Tensor *node) noexcept nogil:
    if not supports_attention(node):
        return ODD_ATTENTION
    if not is_on_host(hook, node):
        return ELSEWHERE
    cdef apollia_attention a = attention_of(node, 0)
    if not reserve(&hook.attention, hook.kernels.attention_scratch(&a, hook.threads)):
        return NO_MEMORY
    hook.key_buffer = node.src[1].buffer
    return TAKEN


cdef Outcome prepare_matmul(Hook *hook, const Tensor *node) noexcept nogil:
    cdef Tensor *weights = node.src[0]
    cdef int depth_step = hook.kernels.depth_step(weights.type)
    hook.is_coarse |= weights.type not in (F32, F16)
    if not hook.multiplies:
        return NO_PRODUCTS
    if not depth_step:
        return NO_FORMAT
    if weights.extra != NULL:
        return REPACKED
    if not supports_matmul(node, depth_step):
        return ODD_PRODUCT
    if not is_on_host(hook, node):
        return ELSEWHERE
    cdef apollia_matmul m = matmul_of(node)
    if hook.is_slower[weights.type][node.op == hook.experts_op][m.tokens == 1]:
        return SLOWER
    return TAKEN if reserve(&hook.matmul, hook.kernels.matmul_scratch(&m, hook.threads)) else NO_MEMORY


cdef void fuse_norm(Hook *hook, Tensor *norm, Tensor *times) noexcept nogil:
    """ggml lets a product overwrite a norm only if nothing else reads it, so the norm can do both."""
    cdef Tensor *gains = times.src[1]
    cdef CustomParams params = CustomParams(run_norm, ALL_THREADS, hook, norm.params.epsilon, 0)
    if (
        norm.op == hook.norm_op and times.data == norm.data and norm.view_src == NULL
        and norm.src[0].type == F32 and norm.src[0].nb[0] == 4 and norm.src[1] == NULL
        and norm.ne[0] % APOLLIA_HEAD_STEP == 0 and norm.ne[3] == 1
        and gains.type == F32 and gains.op == OP_NONE
        and gains.ne[0] == norm.ne[0] and gains.ne[1] * gains.ne[2] * gains.ne[3] == 1
    ):
        memcpy(&norm.params, &params, sizeof(params))
        norm.op, norm.src[1], times.op = hook.custom_op, gains, hook.idle_op
        hook.fused += 1


cdef c_bool visit(Tensor *node, c_bool _ask, void *user_data) noexcept nogil:
    cdef Hook *hook = <Hook *>user_data
    cdef CustomParams params = CustomParams(NULL, ALL_THREADS, hook, node.params.attention.scale, 0)
    cdef Outcome outcome = TAKEN
    # With no other backend, two nodes in a row run in one piece, so the first has not run yet.
    if node.op == hook.times_op and node.src[0] == hook.last_visited and hook.multiplies:
        fuse_norm(hook, node.src[0], node)
    hook.last_visited = node
    if node.op == hook.attention_op:
        outcome, params.function = prepare_attention(hook, node), run_attention
        params.work = <double>node.ne[1] * node.ne[2] * node.ne[3] * (node.src[0].ne[0] + node.ne[0])
        params.work *= node.src[3].ne[0] if node.src[3] != NULL else node.src[1].ne[1]
    elif node.op == hook.dense_op or node.op == hook.experts_op:
        outcome, params.function = prepare_matmul(hook, node), run_matmul
        params.work = <double>node.ne[0] * node.ne[1] * node.ne[2] * node.ne[3] * node.src[0].ne[0]
    elif node.op == hook.custom_op and custom_params(node).hook == hook:  # In a graph that is used again.
        params.work = custom_params(node).work
    else:
        return False
    hook.work[<int>outcome][node.src[0].type % TYPES] += params.work
    if outcome == TAKEN and params.function != NULL:
        memcpy(&node.params, &params, sizeof(params))
        node.op = hook.custom_op
        hook.adopted += 1
    return False


def operation_of(uintptr_t node):
    return (<Tensor *>node).op


cdef class GraphHook:
    """The callback and scratch memory of one context, which it must outlive."""

    cdef Hook hook

    def __init__(self, dict ops, uintptr_t buffer_is_host, int threads, *, bint matmul, str target):
        self.hook.kernels = kernels_named(target)
        self.hook.buffer_is_host = <BufferIsHost>buffer_is_host
        self.hook.attention_op, self.hook.custom_op = ops["attention"], ops["custom"]
        self.hook.dense_op, self.hook.experts_op = ops["dense"], ops["experts"]
        self.hook.norm_op, self.hook.times_op, self.hook.idle_op = ops["norm"], ops["times"], ops["idle"]
        self.hook.multiplies = matmul and self.hook.kernels.matmul != NULL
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
        return self.hook.multiplies

    def has_kernel(self, int kind):
        """Whether it takes products with weights of this ggml type."""
        return self.hook.multiplies and self.hook.kernels.depth_step(kind) > 0

    def leave(self, int kind, *, bint experts, bint one_token):
        """Leave these products to llama.cpp, whose kernel is faster."""
        if self.has_kernel(kind):
            self.hook.is_slower[kind][experts][one_token] = True

    def work(self):
        """(reason, ggml type, multiplications) for all graphs so far. What we took has an empty reason."""
        return [
            (reason, kind, self.hook.work[outcome][kind])
            for outcome, reason in REASONS.items() for kind in range(TYPES) if self.hook.work[outcome][kind]
        ]

    @property
    def adopted(self):
        """How many nodes have been rewritten."""
        return self.hook.adopted

    @property
    def fused(self):
        """How many norms have been joined with their gains."""
        return self.hook.fused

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
