#include "train/checkpoint/rounds.h"

#include <stdlib.h>

#include "common/base/memory.h"

enum { PIECE_ALIGNMENT = 8 };

static int64_t file_bytes(const lm_file_contents *file) {
    int64_t bytes = 0;
    for (const lm_saved_array *array = file->arrays; array < file->arrays + file->count; array++)
        bytes += lm_h5_entries(array->shape) * lm_dtype_bytes(array->shape.dtype);
    return bytes;
}

/* The largest file that is left goes to the rank that has the least to write. */
static void choose_writers(lm_rounds *rounds, int rank_count) {
    int64_t *left = lm_alloc(rounds->file_count, sizeof *left), *loads = lm_alloc(rank_count, sizeof *loads);
    for (int f = 0; f < rounds->file_count; f++)
        left[f] = file_bytes(&rounds->files[f]);
    for (int chosen = 0; chosen < rounds->file_count; chosen++) {
        int largest = 0, idlest = 0;
        for (int f = 1; f < rounds->file_count; f++)
            if (left[f] > left[largest]) largest = f;
        for (int rank = 1; rank < rank_count; rank++)
            if (loads[rank] < loads[idlest]) idlest = rank;
        rounds->writers[largest] = idlest;
        loads[idlest] += left[largest];
        left[largest] = -1;
    }
    free(loads);
    free(left);
}

/* The run of entries from `first` that one rank holds: the writer if it can, as then nothing is sent. */
static void choose_holder(lm_piece *piece, const lm_optimizer *optimizer, int rank_count, int64_t first) {
    piece->holder = piece->writer;
    piece->entries = (lm_interval){first, 0};
    for (int turn = 0; turn < rank_count; turn++) {
        int rank = (piece->writer + turn) % rank_count;
        lm_interval held = lm_held_entries(optimizer, piece->array, rank);
        if (first < held.first || first >= held.first + held.count) continue;
        piece->holder = rank;
        piece->entries.count = held.first + held.count - first;
        return;
    }
    assert(lm_h5_entries(piece->array->shape) == 0);
}

/* *position counts the bytes of the writer's rounds so far. */
static void cut_array(lm_rounds *rounds, lm_piece piece, int64_t *position, const lm_optimizer *optimizer,
                      const lm_comm *comm) {
    int64_t entry_bytes = lm_dtype_bytes(piece.array->shape.dtype), first = 0;
    do {
        choose_holder(&piece, optimizer, comm->world_size, first);
        piece.round = *position / LM_STAGED_BYTES;
        piece.offset = (int)(*position % LM_STAGED_BYTES);
        piece.entries.count = lm_min(piece.entries.count, (LM_STAGED_BYTES - piece.offset) / entry_bytes);
        piece.bytes = (int)(piece.entries.count * entry_bytes);
        *position += lm_ceil_div(piece.bytes, PIECE_ALIGNMENT) * PIECE_ALIGNMENT;
        first += piece.entries.count;
        rounds->count = lm_max(rounds->count, piece.round + 1);
        if (piece.holder != comm->rank && piece.writer != comm->rank) continue;
        rounds->pieces = lm_grow(rounds->pieces, &rounds->piece_capacity, rounds->piece_count + 1, sizeof piece);
        rounds->pieces[rounds->piece_count++] = piece;
    } while (first < lm_h5_entries(piece.array->shape));
}

static int by_round(const void *left, const void *right) {
    const lm_piece *a = left, *b = right;
    if (a->round != b->round) return a->round < b->round ? -1 : 1;
    if (a->file != b->file) return a->file < b->file ? -1 : 1;
    if (a->array != b->array) return a->array < b->array ? -1 : 1;
    return a->offset - b->offset;
}

void lm_rounds_plan(lm_rounds *rounds, const lm_optimizer *optimizer, const lm_comm *comm) {
    int count = 2 * optimizer->model->parameters.unit_count;
    *rounds = (lm_rounds){.files = lm_alloc(count, sizeof *rounds->files),
                          .writers = lm_alloc(count, sizeof *rounds->writers),
                          .file_count = count};
    for (int f = 0; f < count; f++)
        rounds->files[f] = lm_contents_of(optimizer, f % 2 ? LM_CHECKPOINT_OPTIMIZER : LM_CHECKPOINT_WEIGHTS, f / 2);
    choose_writers(rounds, comm->world_size);

    int64_t *positions = lm_alloc(comm->world_size, sizeof *positions);
    for (int f = 0; f < count; f++) {
        const lm_file_contents *file = &rounds->files[f];
        int writer = rounds->writers[f];
        for (const lm_saved_array *array = file->arrays; array < file->arrays + file->count; array++)
            cut_array(rounds, (lm_piece){.file = file, .array = array, .writer = writer}, &positions[writer], optimizer,
                      comm);
    }
    free(positions);
    if (rounds->pieces) qsort(rounds->pieces, (size_t)rounds->piece_count, sizeof *rounds->pieces, by_round);
}

void lm_rounds_free(lm_rounds *rounds) {
    for (int f = 0; f < rounds->file_count; f++)
        lm_contents_free(&rounds->files[f]);
    free(rounds->files);
    free(rounds->writers);
    free(rounds->pieces);
    *rounds = (lm_rounds){0};
}
