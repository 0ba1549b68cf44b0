#include "common/data/division.h"

#include <assert.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "kernels/counts.h"

enum { NO_BIN = -1 };

struct lm_division_bin {
    int64_t load;
    int32_t number;
};

void lm_division_open(lm_division *division, lm_division_spec spec) {
    *division = (lm_division){
        .spec = spec,
        .sizes = lm_alloc(spec.max_sequences, sizeof(int32_t)),
        .sequences = lm_alloc(spec.max_sequences, sizeof(int32_t)),
        .starts = lm_alloc(spec.max_sequences + 2, sizeof(int32_t)),
        .order = lm_alloc(spec.max_sequences, sizeof(int32_t)),
        .bin_of = lm_alloc(spec.max_sequences, sizeof(int32_t)),
        .rank_starts = lm_alloc((int64_t)spec.world_size + 1, sizeof(int32_t)),
        .size_starts = lm_alloc(spec.max_size + 1, sizeof(int32_t)),
        .heap = lm_alloc(spec.max_sequences, sizeof(lm_division_bin)),
    };
}

void lm_division_close(lm_division *division) {
    free(division->sizes);
    free(division->sequences);
    free(division->starts);
    free(division->order);
    free(division->bin_of);
    free(division->rank_starts);
    free(division->size_starts);
    free(division->heap);
    *division = (lm_division){0};
}

/* This is a stable counting sort of `sequences` (NULL for 0, 1, ...) by bin, into out[starts[bin] .. starts[bin +
 * 1]). */
static void sort_by_bin(int32_t *out, int32_t *starts, const int32_t *bin_of, const int32_t *sequences, int64_t count,
                        int64_t bins) {
    memset(starts, 0, (size_t)(bins + 1) * sizeof *starts);
    for (int32_t i = 0; i < count; i++) {
        int32_t bin = bin_of[sequences ? sequences[i] : i];
        if (bin != NO_BIN) starts[bin]++;
    }
    for (int64_t bin = 0; bin < bins; bin++)
        starts[bin + 1] += starts[bin];
    for (int32_t i = (int32_t)count - 1; i >= 0; i--) {
        int32_t sequence = sequences ? sequences[i] : i;
        if (bin_of[sequence] != NO_BIN) out[--starts[bin_of[sequence]]] = sequence;
    }
}

static bool lighter(lm_division_bin a, lm_division_bin b) {
    return a.load < b.load || (a.load == b.load && a.number < b.number);
}

static void sink_top(lm_division_bin *heap, int64_t count) {
    lm_division_bin top = heap[0];
    int64_t at = 0;
    for (int64_t child = 1; child < count; at = child, child = 2 * at + 1) {
        if (child + 1 < count && lighter(heap[child + 1], heap[child])) child++;
        if (!lighter(heap[child], top)) break;
        heap[at] = heap[child];
    }
    heap[at] = top;
}

/* This gives the sequences, in order, each to the lightest bin, and returns the heaviest load. */
static int64_t deal(lm_division *division, const int32_t *sequences, int64_t count, int64_t bins) {
    lm_division_bin *heap = division->heap;
    int64_t used = lm_min(bins, count), heaviest = 0;
    for (int32_t bin = 0; bin < used; bin++)
        heap[bin] = (lm_division_bin){0, bin};
    for (int64_t i = 0; i < count; i++) {
        division->bin_of[sequences[i]] = heap[0].number;
        heap[0].load += division->sizes[sequences[i]];
        heaviest = lm_max(heaviest, heap[0].load);
        sink_top(heap, used);
    }
    return heaviest;
}

static int64_t deal_rank(lm_division *division, int rank, int64_t micro_batches) {
    const int32_t *starts = division->rank_starts + rank;
    return deal(division, division->order + starts[0], starts[1] - starts[0], micro_batches);
}

static bool all_ranks_fit(lm_division *division, int64_t micro_batches) {
    for (int rank = 0; rank < division->spec.world_size; rank++)
        if (deal_rank(division, rank, micro_batches) > division->spec.capacity) return false;
    return true;
}

/* The bound from the heaviest rank's load nearly always fits, or one more; so gallop up from it, then bisect.
 * A micro-batch for each sequence always fits. */
static int64_t fewest_micro_batches(lm_division *division, int64_t heaviest_rank, int64_t sequences) {
    int64_t enough = lm_max(1, lm_ceil_div(heaviest_rank, division->spec.capacity));
    int64_t too_few = enough - 1;
    for (int64_t step = 1; !all_ranks_fit(division, enough); step *= 2) {
        too_few = enough;
        enough = lm_min(enough + step, sequences);
    }
    while (enough - too_few > 1) {
        int64_t middle = too_few + (enough - too_few) / 2;
        if (all_ranks_fit(division, middle))
            enough = middle;
        else
            too_few = middle;
    }
    return enough;
}

void lm_divide(lm_division *division, int64_t count) {
    const lm_division_spec *spec = &division->spec;
    int32_t *bin_of = division->bin_of, *largest_first = division->sequences;
    assert(count >= 0 && count <= spec->max_sequences && spec->capacity >= spec->max_size);

    for (int64_t sequence = 0; sequence < count; sequence++)
        bin_of[sequence] = division->sizes[sequence] > 0 ? (int32_t)spec->max_size - division->sizes[sequence] : NO_BIN;
    sort_by_bin(largest_first, division->size_starts, bin_of, NULL, count, spec->max_size);
    int64_t filled = division->size_starts[spec->max_size];

    int64_t heaviest_rank = deal(division, largest_first, filled, spec->world_size);
    sort_by_bin(division->order, division->rank_starts, bin_of, largest_first, filled, spec->world_size);
    division->micro_batches = fewest_micro_batches(division, heaviest_rank, filled);

    for (int64_t sequence = 0; sequence < count; sequence++)
        bin_of[sequence] = NO_BIN;
    deal_rank(division, spec->rank, division->micro_batches);
    sort_by_bin(division->sequences, division->starts, bin_of, NULL, count, division->micro_batches);
}
