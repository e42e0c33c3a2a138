/* Runs one operation of the fastest target, for a CPU that Python cannot run on or that is only emulated.
 *
 *   driver matmul THREADS TYPE DEPTH ROWS EXPERTS TOKENS SLOTS INPUTS_PER_TOKEN < weights, inputs, choices
 *   driver attention THREADS HEADS ROWS KV_HEADS CELLS KEY_SIZE VALUE_SIZE IN_BYTES < q, k, v, mask, sinks
 *
 * Each array follows its size in 8 bytes, and an empty one is absent. It prints the target's name and the result. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/kernels.h"

static const apollia_kernels *kernels;
static apollia_matmul m;
static apollia_attention a;

static char *next_array(void) {
    uint64_t size = 0;
    if (!fread(&size, sizeof size, 1, stdin) || !size) return NULL;
    char *array = malloc(size);
    if (!fread(array, size, 1, stdin)) abort();
    return array;
}

static void *work(void *thread) {
    if (m.out) kernels->matmul(&m, *(apollia_thread *)thread);
    else kernels->attention(&a, *(apollia_thread *)thread);
    return NULL;
}

int main(int count, char **arguments) {
    int64_t n[9] = {0};
    for (int i = 2; i < count; i++) n[i - 2] = atoll(arguments[i]);
    char *arrays[5];
    for (int i = 0; i < 5; i++) arrays[i] = next_array();
    kernels = apollia_runnable_kernels(0);
    const int threads = n[0], is_matmul = !strcmp(arguments[1], "matmul");
    const size_t results = is_matmul ? n[3] * n[5] * n[6] : n[1] * n[2] * n[6];
    float *out = memset(malloc(4 * results), 0xFF, 4 * results);
    const size_t k_cell = n[5] / 32 * (n[7] ? 34 : 64), v_cell = n[6] / 32 * (n[7] ? 34 : 64);
    if (is_matmul)
        m = (apollia_matmul){arrays[0], arrays[1], arrays[2], out, .type = n[1], .depth = n[2], .rows = n[3], .experts = n[4],
                             .tokens = n[5], .slots = n[6], .inputs_per_token = n[7], 4 * n[2], 4 * n[6]};
    else
        a = (apollia_attention){arrays[0], arrays[1], arrays[2], arrays[3], .sinks = (float *)arrays[4], .out = out, .slices = 1,
                                .heads = n[1], .rows = n[2], .kv_heads = n[3], .columns = n[4], .cell_count = n[4],
                                .key_size = n[5], .value_size = n[6], .q_row = 4 * n[5], .q_head = 4 * n[5] * n[2],
                                .k_cell = k_cell, .k_head = k_cell * n[4], .v_cell = v_cell, .v_head = v_cell * n[4],
                                .mask_row = 2 * n[4], .scale = 1 / sqrt(n[5]), .may_round = 1, .in_bytes = n[7]};
    const size_t size = is_matmul ? kernels->matmul_scratch(&m, threads) : kernels->attention_scratch(&a, threads);
    void *scratch;
    if (posix_memalign(&scratch, 128, size)) abort();
    memset(scratch, 0, size);
    pthread_t handles[threads];
    apollia_thread team[threads];
    for (int i = 0; i < threads; i++) {
        team[i] = (apollia_thread){i, threads, threads, scratch};
        pthread_create(handles + i, NULL, work, team + i);
    }
    for (int i = 0; i < threads; i++) pthread_join(handles[i], NULL);
    puts(kernels->name);
    return fwrite(out, 4, results, stdout) != results;
}
