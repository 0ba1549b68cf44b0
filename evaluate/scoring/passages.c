#include "evaluate/scoring/passages.h"

#include <assert.h>
#include <stdlib.h>

#include "kernels/counts.h"

int32_t *lm_passages_add(lm_passages *passages, lm_passage passage) {
    assert(passage.scored > 0 && passage.scored <= passage.positions);
    int32_t *ids = lm_ids_reserve(&passages->ids, passage.positions + 1);
    passage.first = passages->ids.count;
    passages->ids.count += passage.positions + 1;
    passages->items = lm_grow(passages->items, &passages->capacity, passages->count + 1, sizeof *passages->items);
    passages->items[passages->count++] = passage;
    passages->positions += passage.positions;
    passages->targets += passage.scored;
    passages->longest = lm_max(passages->longest, passage.positions);
    return ids;
}

void lm_passages_clear(lm_passages *passages) {
    passages->ids.count = passages->count = passages->positions = passages->targets = passages->longest = 0;
}

void lm_passages_free(lm_passages *passages) {
    free(passages->ids.data);
    free(passages->items);
    *passages = (lm_passages){0};
}
