#include "train/checkpoint/tensor_writer.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/runtime/agreement.h"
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
    int offset, bytes; /* These locate it in the writer's buffer for that round. */
} array_piece;

/* Who writes which file, and when each piece is sent, is a pure function of the sharding, so every rank works it out
 * alone. In a round, each writer gets the next LM_STAGED_BYTES of its files. A snapshot is the buffers of all rounds,
 * end to end. */
struct lm_tensor_writer {
    const lm_optimizer *optimizer;
    const lm_comm *comm;
    int file_count;
    lm_file_contents *files;
    int *writers;        /* [file_count] */
    lm_h5 *outputs;      /* [file_count]; the files of other writers stay closed. */
    array_piece *pieces; /* This rank sends or writes these. They are sorted by round, and then in the files' order. */
    int64_t piece_count, piece_capacity;
    int64_t rounds;       /* All ranks have this many. */
    lm_request *receipts; /* [piece_count] */
    int64_t snapshot_bytes, largest_snapshot;
};

/* This finds a rank whose local shard has the entries from `first`. The writer is preferred, since then nothing is
 * sent, and then the rest of its shard group, which is on its node. */
static void choose_sender(array_piece *piece, const lm_optimizer *optimizer, int world_size, int64_t first) {
    int group_size = optimizer->setup.shards->storage.group_size;
    piece->sender = piece->writer;
    piece->entries = (lm_interval){first, 0};
    for (int offset = 0; offset < world_size; offset++) {
        int group = piece->writer / group_size + offset / group_size;
        int rank = (group * group_size + (piece->writer + offset) % group_size) % world_size;
        lm_interval local = lm_contents_local_entries(optimizer, piece->array, rank);
        if (first < local.first || first >= local.first + local.count) continue;
        piece->sender = rank;
        piece->entries.count = local.first + local.count - first;
        return;
    }
    assert(lm_h5_entries(piece->array->shape) == 0);
}

/* *position counts the bytes of the writer's rounds so far. */
static void cut_array(lm_tensor_writer *w, array_piece piece, int64_t *position) {
    int64_t entry_bytes = lm_dtype_bytes(piece.array->shape.dtype), first = 0;
    do {
        choose_sender(&piece, w->optimizer, w->comm->world_size, first);
        piece.round = *position / LM_STAGED_BYTES;
        piece.offset = (int)(*position % LM_STAGED_BYTES);
        piece.entries.count = lm_min(piece.entries.count, (LM_STAGED_BYTES - piece.offset) / entry_bytes);
        piece.bytes = (int)(piece.entries.count * entry_bytes);
        *position += lm_ceil_div(piece.bytes, PIECE_ALIGNMENT) * PIECE_ALIGNMENT;
        first += piece.entries.count;
        w->rounds = lm_max(w->rounds, piece.round + 1);
        if (piece.sender != w->comm->rank && piece.writer != w->comm->rank) continue;
        w->pieces = lm_grow(w->pieces, &w->piece_capacity, w->piece_count + 1, sizeof piece);
        w->pieces[w->piece_count++] = piece;
    } while (first < lm_h5_entries(piece.array->shape));
}

static int by_round(const void *left, const void *right) {
    const array_piece *a = left, *b = right;
    if (a->round != b->round) return a->round < b->round ? -1 : 1;
    if (a->file != b->file) return a->file < b->file ? -1 : 1;
    if (a->array != b->array) return a->array < b->array ? -1 : 1;
    return a->offset - b->offset;
}

static void plan_rounds(lm_tensor_writer *w) {
    int64_t *bytes = lm_alloc(w->file_count, sizeof *bytes);
    int64_t *positions = lm_alloc(w->comm->world_size, sizeof *positions);
    for (int f = 0; f < w->file_count; f++) {
        w->files[f] = lm_contents_of(w->optimizer, f % 2 ? LM_CHECKPOINT_OPTIMIZER : LM_CHECKPOINT_WEIGHTS, f / 2);
        bytes[f] = lm_contents_bytes(&w->files[f]);
    }
    w->writers = lm_balance_over_ranks(bytes, w->file_count, w->comm->world_size);
    for (int f = 0; f < w->file_count; f++) {
        const lm_file_contents *file = &w->files[f];
        int writer = w->writers[f];
        for (const lm_saved_array *array = file->arrays; array < file->arrays + file->count; array++)
            cut_array(w, (array_piece){.file = file, .array = array, .writer = writer}, &positions[writer]);
    }
    w->snapshot_bytes = positions[w->comm->rank];
    for (int rank = 0; rank < w->comm->world_size; rank++)
        w->largest_snapshot = lm_max(w->largest_snapshot, positions[rank]);
    free(positions);
    free(bytes);
    if (w->pieces) qsort(w->pieces, (size_t)w->piece_count, sizeof *w->pieces, by_round);
}

lm_tensor_writer *lm_tensor_writer_open(const lm_optimizer *optimizer) {
    lm_tensor_writer *w = lm_alloc(1, sizeof *w);
    *w = (lm_tensor_writer){optimizer, optimizer->model->device->comm, 2 * optimizer->model->parameters.unit_count};
    w->files = lm_alloc(w->file_count, sizeof *w->files);
    w->outputs = lm_alloc(w->file_count, sizeof *w->outputs);
    plan_rounds(w);
    w->receipts = lm_alloc(w->piece_count, sizeof *w->receipts);
    return w;
}

void lm_tensor_writer_close(lm_tensor_writer *w) {
    if (!w) return;
    for (int f = 0; f < w->file_count; f++)
        lm_contents_free(&w->files[f]);
    free(w->receipts);
    free(w->pieces);
    free(w->writers);
    free(w->outputs);
    free(w->files);
    free(w);
}

int64_t lm_tensor_writer_snapshot_bytes(const lm_tensor_writer *w) {
    return w->snapshot_bytes;
}

int64_t lm_tensor_writer_largest_snapshot(const lm_optimizer *optimizer) {
    lm_tensor_writer *w = lm_tensor_writer_open(optimizer);
    int64_t bytes = w->largest_snapshot;
    lm_tensor_writer_close(w);
    return bytes;
}

/* This returns the indices of the round's pieces, which come after those of the round before. */
static lm_interval pieces_of_round(const lm_tensor_writer *w, int64_t round, lm_interval before) {
    lm_interval found = {before.first + before.count, 0};
    while (found.first + found.count < w->piece_count && w->pieces[found.first + found.count].round == round)
        found.count++;
    return found;
}

/* Every writer expects all of its pieces before any rank sends, so no two ranks wait for each other. Only a device can
 * fail here, and with other ranks about that ends the job. */
static lm_status gather_round(lm_tensor_writer *w, lm_interval round, char *incoming, char *outgoing, lm_error *err) {
    int me = w->comm->rank, expected = 0;
    const array_piece *first = w->pieces + round.first, *end = first + round.count;
    for (const array_piece *piece = first; piece < end; piece++)
        if (piece->sender != me)
            w->receipts[expected++] = lm_comm_irecv(incoming + piece->offset, piece->bytes, piece->sender);
    for (const array_piece *piece = first; piece < end; piece++) {
        if (piece->sender != me) continue;
        char *host = piece->writer == me ? incoming + piece->offset : outgoing;
        if (piece->entries.count > 0) lm_contents_fetch(w->optimizer, host, piece->array, piece->entries);
        LM_TRY(lm_device_status(w->optimizer->model->device, err));
        if (piece->writer != me) lm_comm_send(outgoing, piece->bytes, piece->writer);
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

static lm_status create(lm_tensor_writer *w, const lm_file_contents *file, const char *folder, lm_error *err) {
    if (!lm_is_folder(folder)) return lm_checkpoint_fail_unshared(folder, err);
    return lm_checkpoint_create_file(&w->outputs[file - w->files], folder, file->part, file->unit, err);
}

static lm_status write_piece(lm_tensor_writer *w, const array_piece *piece, const void *data, const char *folder,
                             lm_error *err) {
    const lm_saved_array *array = piece->array;
    const lm_file_contents *file = piece->file;
    lm_interval entries = piece->entries;
    lm_h5 *output = &w->outputs[file - w->files];
    if (array->shape.dtype == LM_F32 && !all_finite(data, entries.count))
        return lm_fail(err, "%s: " LM_NOT_FINITE_IN_SAVE "; lower --lr", array->name);
    if (!output->path) LM_TRY(create(w, file, folder, err));
    LM_TRY(lm_h5_put_piece(output, array->name, array->shape, entries.first, entries.count, data, err));
    bool is_last =
        array == file->arrays + file->count - 1 && entries.first + entries.count == lm_h5_entries(array->shape);
    return is_last ? lm_h5_finish(output, err) : LM_OK;
}

static lm_status write_round(lm_tensor_writer *w, lm_interval round, const char *gathered, const char *folder,
                             lm_error *err) {
    for (int64_t i = round.first; i < round.first + round.count; i++)
        if (w->pieces[i].writer == w->comm->rank)
            LM_TRY(write_piece(w, &w->pieces[i], gathered + w->pieces[i].offset, folder, err));
    return LM_OK;
}

/* This syncs and closes the files, or removes them if `status` is a failure. Syncing comes after the rounds, since
 * within one it would keep all other ranks waiting. */
static lm_status close_files(lm_tensor_writer *w, lm_status status, const char *folder, lm_unit_checksums *checksums,
                             lm_error *err) {
    for (int f = 0; f < w->file_count; f++) {
        const lm_file_contents *file = &w->files[f];
        if (w->writers[f] != w->comm->rank) continue;
        if (!status && file->count == 0) status = create(w, file, folder, err);
        if (!status) status = lm_checkpoint_publish_file(&w->outputs[f], &checksums[file->unit].of[file->part], err);
        lm_h5_close(&w->outputs[f]);
    }
    return status;
}

lm_status lm_tensor_writer_stream(lm_tensor_writer *w, const char *folder, lm_unit_checksums *checksums,
                                  lm_error *err) {
    char *incoming = lm_alloc(LM_STAGED_BYTES, 1), *outgoing = lm_alloc(LM_STAGED_BYTES, 1);
    lm_status status = LM_OK;
    lm_interval pieces = {0};
    for (int64_t round = 0; round < w->rounds && !status; round++) {
        pieces = pieces_of_round(w, round, pieces);
        status = gather_round(w, pieces, incoming, outgoing, err);
        status = lm_agree(w->comm, status ? status : write_round(w, pieces, incoming, folder, err), err);
    }
    lm_free_large(outgoing);
    lm_free_large(incoming);
    status = close_files(w, status, folder, checksums, err);
    return lm_agree(w->comm, status ? status : lm_device_check(w->optimizer->model->device, err), err);
}

/* A rank may still have to send after the rounds that fill its own snapshot. */
static int64_t round_offset(const lm_tensor_writer *w, int64_t round) {
    return lm_min(round * LM_STAGED_BYTES, w->snapshot_bytes);
}

lm_status lm_tensor_writer_gather(lm_tensor_writer *w, char *snapshot, lm_error *err) {
    char *outgoing = lm_alloc(LM_STAGED_BYTES, 1);
    lm_status status = LM_OK;
    lm_interval pieces = {0};
    for (int64_t round = 0; round < w->rounds && !status; round++) {
        pieces = pieces_of_round(w, round, pieces);
        status = gather_round(w, pieces, snapshot + round_offset(w, round), outgoing, err);
    }
    lm_free_large(outgoing);
    return lm_agree(w->comm, status ? status : lm_device_check(w->optimizer->model->device, err), err);
}

lm_status lm_tensor_writer_write(lm_tensor_writer *w, const char *snapshot, const char *folder,
                                 lm_unit_checksums *checksums, lm_error *err) {
    lm_status status = LM_OK;
    lm_interval pieces = {0};
    for (int64_t round = 0; round < w->rounds && !status; round++) {
        pieces = pieces_of_round(w, round, pieces);
        status = write_round(w, pieces, snapshot + round_offset(w, round), folder, err);
    }
    return close_files(w, status, folder, checksums, err);
}
