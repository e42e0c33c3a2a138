/* Sorts the columns of a product into groups, each of which is multiplied by one matrix. */
#pragma once
#include "../kernels.h"
#include "tiles.h"

enum { GROUP_COLUMNS = 168 }; /* whose inputs stay in the L2 cache */

typedef struct {
    int32_t expert, count;
    const int32_t *columns; /* each is `token * slots + slot` */
} Group;

typedef struct {
    Group *groups;
    int64_t count;
} Routing;

INLINE int64_t most_groups(const apollia_matmul *m) { return m->experts + m->tokens * m->slots / GROUP_COLUMNS; }

INLINE size_t routing_bytes(const apollia_matmul *m) {
    return ROUND_UP(most_groups(m) * sizeof(Group) + (m->tokens * m->slots + m->experts) * sizeof(int32_t), 128);
}

/* -1 for none. A number that names no expert counts as none, so that it cannot lead outside the weights. */
INLINE int32_t expert_of(const apollia_matmul *m, int64_t token, int64_t slot) {
    const int32_t expert = m->choices ? ((const int32_t *)(m->choices + token * m->choices_stride))[slot] : 0;
    return expert >= 0 && expert < m->experts ? expert : -1;
}

/* Each thread does this for itself, which costs less than waiting for one. */
OUTLINE Routing route(const apollia_matmul *m, char *memory, int writes_zeros) {
    Routing r = {(Group *)memory, 0};
    int32_t *columns = (int32_t *)(r.groups + most_groups(m)), *places = columns + m->tokens * m->slots;
    memset(places, 0, m->experts * sizeof *places);
    for (int64_t token = 0; token < m->tokens; token++)
        for (int64_t slot = 0; slot < m->slots; slot++)
            if (expert_of(m, token, slot) >= 0) places[expert_of(m, token, slot)]++;
    for (int32_t expert = 0, first = 0; expert < m->experts; expert++) {
        const int32_t count = places[expert];
        if (!count) continue;
        const int32_t width = ROUND_UP(CEIL_DIV(count, CEIL_DIV(count, GROUP_COLUMNS)), COLUMN_TILE);
        for (int32_t c = 0; c < count; c += width) r.groups[r.count++] = (Group){expert, MIN(width, count - c), columns + first + c};
        places[expert] = first;
        first += count;
    }
    for (int64_t token = 0, column = 0; token < m->tokens; token++)
        for (int64_t slot = 0; slot < m->slots; slot++, column++) {
            const int32_t expert = expert_of(m, token, slot);
            if (expert >= 0) columns[places[expert]++] = column;
            else if (writes_zeros) memset(m->out + column * m->rows, 0, m->rows * sizeof(float));
        }
    return r;
}
