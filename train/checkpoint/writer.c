#include "train/checkpoint/writer.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/runtime/runtime.h"
#include "train/checkpoint/contents.h"

enum { PIECE_ALIGNMENT = 8 };

/* A piece is the entries of one array that one rank sends to the file's writer, which may be that rank itself. */
typedef struct {
    const lm_file_contents *file;
    const lm_saved_array *array;
    lm_interval entries;
    int sender, writer;
    int64_t round;
    int offset, bytes; /* These locate it in the writer's buffer. */
} array_piece;

/* The plan says who writes which file, and when each piece is sent. It is a pure function of the sharding, so every
 * rank works it out alone. In a round, each writer gets the next LM_STAGED_BYTES of its files. */
typedef struct {
    lm_file_contents *files;
    int *writers; /* [file_count] */
    int file_count;
    array_piece *pieces; /* This rank sends or writes these. They are sorted by round, and then in the files' order. */
    int64_t piece_count, piece_capacity;
    int64_t count; /* All ranks have this many rounds. */
} round_plan;

/* The largest file that is left goes to the rank that has the least to write. */
static void choose_writers(round_plan *rounds, int world_size) {
    int64_t *left = lm_alloc(rounds->file_count, sizeof *left), *loads = lm_alloc(world_size, sizeof *loads);
    for (int f = 0; f < rounds->file_count; f++)
        left[f] = lm_contents_bytes(&rounds->files[f]);
    for (int chosen = 0; chosen < rounds->file_count; chosen++) {
        int largest = 0, idlest = 0;
        for (int f = 1; f < rounds->file_count; f++)
            if (left[f] > left[largest]) largest = f;
        for (int rank = 1; rank < world_size; rank++)
            if (loads[rank] < loads[idlest]) idlest = rank;
        rounds->writers[largest] = idlest;
        loads[idlest] += left[largest];
        left[largest] = -1;
    }
    free(loads);
    free(left);
}

/* Finds a rank whose local shard has the entries from `first`. The writer is preferred, since then nothing is sent. */
static void choose_sender(array_piece *piece, const lm_optimizer *optimizer, int world_size, int64_t first) {
    piece->sender = piece->writer;
    piece->entries = (lm_interval){first, 0};
    for (int offset = 0; offset < world_size; offset++) {
        int rank = (piece->writer + offset) % world_size;
        lm_interval local = lm_contents_local_entries(optimizer, piece->array, rank);
        if (first < local.first || first >= local.first + local.count) continue;
        piece->sender = rank;
        piece->entries.count = local.first + local.count - first;
        return;
    }
    assert(lm_h5_entries(piece->array->shape) == 0);
}

/* *position counts the bytes of the writer's rounds so far. */
static void cut_array(round_plan *rounds, array_piece piece, int64_t *position, const lm_optimizer *optimizer,
                      const lm_comm *comm) {
    int64_t entry_bytes = lm_dtype_bytes(piece.array->shape.dtype), first = 0;
    do {
        choose_sender(&piece, optimizer, comm->world_size, first);
        piece.round = *position / LM_STAGED_BYTES;
        piece.offset = (int)(*position % LM_STAGED_BYTES);
        piece.entries.count = lm_min(piece.entries.count, (LM_STAGED_BYTES - piece.offset) / entry_bytes);
        piece.bytes = (int)(piece.entries.count * entry_bytes);
        *position += lm_ceil_div(piece.bytes, PIECE_ALIGNMENT) * PIECE_ALIGNMENT;
        first += piece.entries.count;
        rounds->count = lm_max(rounds->count, piece.round + 1);
        if (piece.sender != comm->rank && piece.writer != comm->rank) continue;
        rounds->pieces = lm_grow(rounds->pieces, &rounds->piece_capacity, rounds->piece_count + 1, sizeof piece);
        rounds->pieces[rounds->piece_count++] = piece;
    } while (first < lm_h5_entries(piece.array->shape));
}

static int by_round(const void *left, const void *right) {
    const array_piece *a = left, *b = right;
    if (a->round != b->round) return a->round < b->round ? -1 : 1;
    if (a->file != b->file) return a->file < b->file ? -1 : 1;
    if (a->array != b->array) return a->array < b->array ? -1 : 1;
    return a->offset - b->offset;
}

static void plan_rounds(round_plan *rounds, const lm_optimizer *optimizer, const lm_comm *comm) {
    int count = 2 * optimizer->model->parameters.unit_count;
    *rounds = (round_plan){.files = lm_alloc(count, sizeof *rounds->files),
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
            cut_array(rounds, (array_piece){.file = file, .array = array, .writer = writer}, &positions[writer],
                      optimizer, comm);
    }
    free(positions);
    if (rounds->pieces) qsort(rounds->pieces, (size_t)rounds->piece_count, sizeof *rounds->pieces, by_round);
}

static void free_rounds(round_plan *rounds) {
    for (int f = 0; f < rounds->file_count; f++)
        lm_contents_free(&rounds->files[f]);
    free(rounds->files);
    free(rounds->writers);
    free(rounds->pieces);
    *rounds = (round_plan){0};
}

typedef struct {
    const lm_optimizer *optimizer;
    const lm_comm *comm;
    const char *folder;
    lm_unit_checksums *checksums;
    round_plan rounds;
    lm_h5 *outputs;       /* [rounds.file_count]; the files of other writers stay closed. */
    lm_request *receipts; /* [rounds.piece_count] */
    char *incoming, *outgoing;
} tensor_writer;

static lm_status fetch(const tensor_writer *w, void *host, const array_piece *piece, lm_error *err) {
    if (piece->entries.count > 0) lm_contents_fetch(w->optimizer, host, piece->array, piece->entries);
    return lm_device_status(w->optimizer->model->device, err);
}

/* Every writer expects all of its pieces before any rank sends, so no two ranks wait for each other. Only a device can
 * fail here, and with other ranks about that ends the job. */
static lm_status gather_pieces(tensor_writer *w, const array_piece *first, const array_piece *end, lm_error *err) {
    int me = w->comm->rank, expected = 0;
    for (const array_piece *piece = first; piece < end; piece++)
        if (piece->sender != me)
            w->receipts[expected++] = lm_comm_irecv(w->incoming + piece->offset, piece->bytes, piece->sender);
    for (const array_piece *piece = first; piece < end; piece++) {
        if (piece->sender != me) continue;
        LM_TRY(fetch(w, piece->writer == me ? w->incoming + piece->offset : w->outgoing, piece, err));
        if (piece->writer != me) lm_comm_send(w->outgoing, piece->bytes, piece->writer);
    }
    for (int i = 0; i < expected; i++)
        lm_comm_wait(w->receipts[i]);
    return LM_OK;
}

static bool all_finite(const float *values, int64_t count) {
    bool finite = true;
    for (int64_t i = 0; i < count; i++)
        finite &= isfinite(values[i]) != 0;
    return finite;
}

static lm_status create(tensor_writer *w, const lm_file_contents *file, lm_error *err) {
    if (!lm_is_folder(w->folder)) return lm_checkpoint_fail_unshared(w->folder, err);
    return lm_checkpoint_create_file(&w->outputs[file - w->rounds.files], w->folder, file->part, file->unit, err);
}

static lm_status write_piece(tensor_writer *w, const array_piece *piece, lm_error *err) {
    const lm_saved_array *array = piece->array;
    const lm_file_contents *file = piece->file;
    const void *data = w->incoming + piece->offset;
    lm_interval entries = piece->entries;
    lm_h5 *output = &w->outputs[file - w->rounds.files];
    if (array->shape.dtype == LM_F32 && !all_finite(data, entries.count))
        return lm_fail(err, "%s: not finite, so the run has diverged and is not saved; lower --lr", array->name);
    if (!output->path) LM_TRY(create(w, file, err));
    LM_TRY(lm_h5_put_piece(output, array->name, array->shape, entries.first, entries.count, data, err));
    bool is_last =
        array == file->arrays + file->count - 1 && entries.first + entries.count == lm_h5_entries(array->shape);
    return is_last ? lm_h5_finish(output, err) : LM_OK;
}

static lm_status write_round(tensor_writer *w, const array_piece *first, const array_piece *end, lm_error *err) {
    LM_TRY(gather_pieces(w, first, end, err));
    for (const array_piece *piece = first; piece < end; piece++)
        if (piece->writer == w->comm->rank) LM_TRY(write_piece(w, piece, err));
    return LM_OK;
}

/* Syncing comes after the rounds, since within one it would keep all other ranks waiting. */
static lm_status publish(tensor_writer *w, lm_error *err) {
    for (int f = 0; f < w->rounds.file_count; f++) {
        const lm_file_contents *file = &w->rounds.files[f];
        if (w->rounds.writers[f] != w->comm->rank) continue;
        if (file->count == 0) LM_TRY(create(w, file, err));
        LM_TRY(lm_checkpoint_publish_file(&w->outputs[f], &w->checksums[file->unit].of[file->part], err));
    }
    return lm_device_check(w->optimizer->model->device, err);
}

static lm_status write_all(tensor_writer *w, lm_error *err) {
    const array_piece *pieces = w->rounds.pieces;
    for (int64_t round = 0, first = 0, end = 0; round < w->rounds.count; round++, first = end) {
        while (end < w->rounds.piece_count && pieces[end].round == round)
            end++;
        LM_TRY(lm_agree(w->comm, first < end ? write_round(w, pieces + first, pieces + end, err) : LM_OK, err));
    }
    LM_TRY(lm_agree(w->comm, publish(w, err), err));
    /* Every rank but a file's writer adds 0 to its checksum. */
    lm_comm_all_reduce(w->comm, w->checksums, w->rounds.file_count, LM_I64, LM_REDUCE_SUM);
    return LM_OK;
}

lm_status lm_writer_save_tensors(lm_unit_checksums *checksums, const lm_optimizer *optimizer, const char *folder,
                                 lm_error *err) {
    tensor_writer w = {
        .optimizer = optimizer, .comm = optimizer->model->device->comm, .folder = folder, .checksums = checksums};
    plan_rounds(&w.rounds, optimizer, w.comm);
    w.outputs = lm_alloc(w.rounds.file_count, sizeof *w.outputs);
    w.receipts = lm_alloc(w.rounds.piece_count, sizeof *w.receipts);
    w.incoming = lm_alloc(LM_STAGED_BYTES, 1);
    w.outgoing = lm_alloc(LM_STAGED_BYTES, 1);
    lm_status status = write_all(&w, err);
    for (int f = 0; f < w.rounds.file_count; f++)
        lm_h5_close(&w.outputs[f]);
    free(w.outgoing);
    free(w.incoming);
    free(w.receipts);
    free(w.outputs);
    free_rounds(&w.rounds);
    return status;
}
