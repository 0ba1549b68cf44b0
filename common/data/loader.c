#include "common/data/loader.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/data/division.h"
#include "common/data/permutation.h"
#include "common/data/sequences.h"
#include "kernels/counts.h"
#include "kernels/random.h"

struct lm_loader_state {
    lm_sequence_reader reader;
    lm_sequence *selected;  /* [max_sequences] */
    int64_t first_sequence; /* The selection starts at this sequence. */
    lm_division division;
    lm_batch buffers; /* This batch is always empty. */
};

lm_batch lm_batch_alloc(int64_t capacity) {
    return (lm_batch){.tokens = lm_alloc(capacity, sizeof(int32_t)),
                      .targets = lm_alloc(capacity, sizeof(int32_t)),
                      .positions = lm_alloc(capacity, sizeof(int32_t)),
                      .cu_seqlens = lm_alloc(capacity + 1, sizeof(int32_t)),
                      .token_index = lm_alloc(capacity, sizeof(int64_t))};
}

void lm_batch_free_arrays(lm_batch *batch) {
    free(batch->tokens);
    free(batch->targets);
    free(batch->positions);
    free(batch->cu_seqlens);
    free(batch->token_index);
}

lm_status lm_loader_check_capacity(int64_t capacity, int64_t max_length, lm_error *err) {
    if (capacity >= max_length && capacity <= LM_MAX_CAPACITY) return LM_OK;
    return lm_refuse(err,
                     "a micro-batch of %" PRId64 " tokens; keep --batch_size x --max_length from %" PRId64 " to %d",
                     capacity, max_length, LM_MAX_CAPACITY);
}

static lm_status check_spec(const lm_loader_spec *spec, lm_error *err) {
    assert(spec->rank >= 0 && spec->rank < spec->world_size);
    if (spec->max_length < 1 || spec->max_length > LM_MAX_LENGTH)
        return lm_refuse(err, "sequences of %" PRId64 " tokens; set --max_length from 1 to %d", spec->max_length,
                         LM_MAX_LENGTH);
    LM_TRY(lm_loader_check_capacity(spec->capacity, spec->max_length, err));
    if (spec->max_sequences < 1 || spec->max_sequences > LM_MAX_BATCH_SEQUENCES)
        return lm_refuse(err, "a batch of %" PRId64 " sequences; set --total_batch_size from 1 to %d",
                         spec->max_sequences, LM_MAX_BATCH_SEQUENCES);
    return LM_OK;
}

lm_status lm_loader_open(lm_loader *loader, lm_corpus *corpus, lm_loader_spec spec, lm_error *err) {
    lm_sequence_reader reader;
    *loader = (lm_loader){0};
    LM_TRY(check_spec(&spec, err));
    LM_TRY(lm_sequence_reader_open(&reader, corpus, &spec, err));
    spec.layout = reader.layout;

    lm_loader_state *state = lm_alloc(1, sizeof *state);
    state->reader = reader;
    state->selected = lm_alloc(spec.max_sequences, sizeof *state->selected);
    lm_division_open(&state->division, (lm_division_spec){spec.max_sequences, spec.max_length, spec.capacity, spec.rank,
                                                          spec.world_size});
    state->buffers = lm_batch_alloc(spec.capacity);
    *loader = (lm_loader){spec, reader.count, state};
    return LM_OK;
}

void lm_loader_close(lm_loader *loader) {
    lm_loader_state *state = loader->state;
    if (state) {
        lm_sequence_reader_close(&state->reader);
        lm_division_close(&state->division);
        free(state->selected);
        lm_batch_free_arrays(&state->buffers);
    }
    free(state);
    *loader = (lm_loader){0};
}

/* This finds sequence `index` of the endless order. */
static lm_status locate(const lm_loader *loader, lm_sequence *sequence, int64_t index, lm_error *err) {
    int64_t epoch = index / loader->sequences, number = index % loader->sequences;
    if (loader->spec.shuffle) {
        uint64_t key = lm_random_bits(lm_random_bits(loader->spec.seed, LM_RANDOM_SEQUENCE_ORDER), (uint64_t)epoch);
        number = lm_permute(number, loader->sequences, key);
    }
    return lm_sequence_locate(&loader->state->reader, sequence, number, err);
}

lm_status lm_loader_select(lm_loader *loader, lm_global_batch *global, int64_t first_sequence, int64_t sequences,
                           lm_error *err) {
    assert(first_sequence >= 0 && sequences >= 0 && sequences <= loader->spec.max_sequences);
    lm_loader_state *state = loader->state;
    lm_global_batch sum = {0};
    *global = (lm_global_batch){.micro_batches = 1};
    state->division.micro_batches = 0;
    state->first_sequence = first_sequence;
    for (int64_t i = 0; i < sequences; i++) {
        lm_sequence *sequence = &state->selected[i];
        LM_TRY(locate(loader, sequence, first_sequence + i, err));
        state->division.sizes[i] = (int32_t)lm_sequence_positions(sequence);
        sum.targets += lm_sequence_positions(sequence);
        sum.tokens += lm_min(sequence->length, loader->spec.max_length);
    }
    lm_divide(&state->division, sequences);
    sum.micro_batches = state->division.micro_batches;
    *global = sum;
    return LM_OK;
}

lm_status lm_loader_read(lm_loader *loader, lm_batch *batch, int64_t index, lm_error *err) {
    assert(index >= 0);
    lm_loader_state *state = loader->state;
    const lm_division *division = &state->division;
    lm_batch filled = *batch = state->buffers;
    if (index >= division->micro_batches) return LM_OK;
    for (int32_t i = division->starts[index]; i < division->starts[index + 1]; i++)
        LM_TRY(lm_sequence_append(&state->reader, &filled, &state->selected[division->sequences[i]],
                                  state->first_sequence + division->sequences[i], err));
    *batch = filled;
    return LM_OK;
}

lm_status lm_loader_sequences_for(lm_loader *loader, int64_t *sequences, int64_t targets, lm_error *err) {
    int64_t length = loader->spec.max_length;
    if (targets > (loader->sequences - 1) * length) { /* No sequence has more than `length` targets. */
        *sequences = loader->sequences;
        return LM_OK;
    }
    *sequences = 0;
    for (int64_t found = 0; found < targets && *sequences < loader->sequences; ++*sequences) {
        lm_sequence sequence;
        LM_TRY(locate(loader, &sequence, *sequences, err));
        found += lm_sequence_positions(&sequence);
    }
    return LM_OK;
}
